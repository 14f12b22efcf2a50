"""Ambiguity sets and their worst cases."""
