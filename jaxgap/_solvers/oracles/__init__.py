"""Exact minimisers of a linear cost over some set of decisions, all behind one call."""
