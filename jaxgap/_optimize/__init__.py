"""General minimisers, which know nothing of transport."""
