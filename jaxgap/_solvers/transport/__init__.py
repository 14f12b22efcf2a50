"""Transport between any weights: exact and entropic."""
