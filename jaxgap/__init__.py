"""Gap losses, inverse optimal transport and worst-case expectations in JAX."""

from jaxgap._assignment import Assignment, assign, linear_sum_assignment
from jaxgap._public_flows import *  # noqa: F403
from jaxgap._public_learn import *  # noqa: F403
from jaxgap._public_robust import *  # noqa: F403
from jaxgap._status import SolveError, Status

__all__ = ["Assignment", "SolveError", "Status", "assign", "linear_sum_assignment"]
