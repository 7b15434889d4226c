"""The table of running requests on the device, and the `Step` that is built from it."""
