"""Gap losses, inverse optimal transport and worst-case expectations in JAX."""

from jaxgap._status import SolveError, Status

__all__ = ["SolveError", "Status"]
