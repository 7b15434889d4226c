"""How work is divided among ranks, and how they talk."""
