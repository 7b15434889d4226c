"""What `shoal tune` measures, the table that keeps it, and the one choice of kernels that all ranks make from it."""
