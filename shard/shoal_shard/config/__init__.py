"""Settings, and the sizes that follow from them. It imports no torch."""
