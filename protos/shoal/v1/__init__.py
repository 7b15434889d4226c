"""The `shoal.v1` contracts and the stubs generated from them (`make stubs`)."""
