"""How the cells of a table are grouped by its effects, and the solvers that need only that."""
