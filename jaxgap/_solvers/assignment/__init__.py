"""Exact linear assignment."""
