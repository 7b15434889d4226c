"""`shoal tune`: it times the alternatives on this card, and writes the table that a start then reads."""
