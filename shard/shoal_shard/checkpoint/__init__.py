"""Finding a checkpoint, and reading its config. It imports no torch."""
