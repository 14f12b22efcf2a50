"""Fitting a cost: design, objective, minimiser and result; then inference and prediction."""
