"""One rank's block of a matrix in each form that it can take, and how that is filled from a checkpoint."""
