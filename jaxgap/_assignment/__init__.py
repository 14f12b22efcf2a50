"""Exact linear assignment."""

from jaxgap._assignment.assign import Assignment, assign, linear_sum_assignment
from jaxgap._assignment.match import Matching, match
from jaxgap._assignment.rows import match_rows

__all__ = ["Assignment", "Matching", "assign", "linear_sum_assignment", "match", "match_rows"]
