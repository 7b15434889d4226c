"""Finding a checkpoint, and reading its config and its weights. Only `loader` and `slices` need torch."""
