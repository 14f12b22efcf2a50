"""Cost models, observations, and exact and entropic transport."""
