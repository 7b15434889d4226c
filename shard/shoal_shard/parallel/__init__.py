"""Process groups, and how ranks join them."""
