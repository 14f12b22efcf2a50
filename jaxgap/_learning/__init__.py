"""The minimiser, and fitting costs with it."""
