"""Exact and entropic solvers, which know nothing of costs or observations."""
