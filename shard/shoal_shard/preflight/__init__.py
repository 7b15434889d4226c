"""The checks that run before every start, and as `shoal doctor`."""
