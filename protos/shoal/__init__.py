"""What both ends of Shoal's wires agree on, and the Python client."""

__version__ = "0.1.0"
