"""What a set hands to the base class, and what the base class hands to the caller."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int32, PyTree

from jaxgap._core.status import Check, Status

# One way to fail: whether it did, the status, the message, and the numbers that go in it.
Failure = tuple[Bool[Array, ""], Status, str, dict[str, Array]] | Check


def as_checks(failures: Sequence[Failure]) -> list[Check]:
    return [each if isinstance(each, Check) else Check(*each) for each in failures]


class Plan(NamedTuple):
    """Row `i` sends the share `weight[i]` to `columns[i, 0]`, and the rest to `columns[i, 1]`."""

    columns: Int32[Array, "*batch n 2"]
    weight: Float[Array, "*batch n"]


class SaddlePoint(NamedTuple):
    """What `AmbiguitySet.maximize` returns: one problem's worst distribution, and its duals.

    Attributes:
        distribution: The worst distribution, shaped like the loss. The rest is optional.
        multiplier: The dual of the radius. With it the value has gradients in the set's fields.
        level: The dual of the total mass. `worst_case` reports it if there is no `multiplier`.
        extra: Any other arrays that the set's own `lagrangian` needs.
        certified: The set's own proof that the distribution lies in it and is optimal. By default
            `measure` must find it within the radius, and at the radius if `multiplier` is positive.
        failures: Ways in which the problem may have failed, as in `AmbiguitySet.validate`.
        plan: What `worst_case` reports as its `plan`.

    Examples:
        >>> jg.SaddlePoint(jnp.array([0.25, 0.75]), multiplier=jnp.array(2.0)).level is None
        True
    """

    distribution: Float[Array, "..."]
    multiplier: Float[Array, ""] | None = None
    level: Float[Array, ""] | None = None
    extra: PyTree = None
    certified: Bool[Array, ""] | None = None
    failures: Sequence[Failure] = ()
    plan: Plan | None = None


class WorstCase(eqx.Module):
    """The worst distribution in an ambiguity set. A failed problem holds NaN.

    Attributes:
        value: The greatest expected loss.
        distribution: A distribution that attains it, shaped like the loss.
        multiplier: The slope of the value in the radius. For CVaR it is the value at risk, and for
            a set of your own that gives no dual it is NaN.
        status: A `Status` for each problem.
        plan: For a Wasserstein set, how the mass moves: row `i` sends the share `plan.weight[i]`
            of its mass to `plan.columns[i, 0]`, and the rest to `plan.columns[i, 1]`. Else None.

    Examples:
        >>> worst = jg.TotalVariationAmbiguitySet([1, 1], 0.25).worst_case([0, 2])
        >>> float(worst.value), worst.distribution.tolist(), float(worst.multiplier)
        (1.5, [0.25, 0.75], 2.0)
    """

    value: Float[Array, "*batch"]
    distribution: Float[Array, "..."]
    multiplier: Float[Array, "*batch"]
    status: Int32[Array, "*batch"]
    plan: Plan | None
