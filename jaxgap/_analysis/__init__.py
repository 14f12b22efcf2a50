"""The shape of the gap around a cost."""
