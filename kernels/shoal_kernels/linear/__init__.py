"""Multiplication by a plain, int4 or FP8 matrix."""
