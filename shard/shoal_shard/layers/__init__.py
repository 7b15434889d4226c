"""The blocks that models are built from, each holding one rank's share of its weights."""
