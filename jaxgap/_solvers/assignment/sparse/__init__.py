"""Assignment on a list of entries, in memory linear in their number."""
