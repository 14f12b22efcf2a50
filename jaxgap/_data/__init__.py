"""Observations: matched pairs and tables."""
