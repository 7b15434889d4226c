"""A batch in, tokens out: the device's work in a step, and the kernels and graphs that do it."""
