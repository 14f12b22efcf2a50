"""Newton's method on a likelihood whose logits are linear in the parameters.

The effects are solved for at every step. Logits are moved rather than rebuilt, so their rounding
shrinks with the steps.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.loops import cond, while_loop
from jaxgap._core.numerics import finite, log_mass
from jaxgap._core.trees import replace
from jaxgap._fit.design import MOST_IN_GRAM
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.gram import Gram
from jaxgap._fit.likelihood import AbstractLikelihood, Cells, by_observation
from jaxgap._fit.separation import FIRST_TOLERANCE, drained_cells
from jaxgap._optimize.proximal import (
    AbstractHessian,
    DenseHessian,
    ImplicitHessian,
    ProximalTerm,
    Vector,
    minimise_quadratic,
)
from jaxgap._solvers.layouts.base import Effects

# A step raises no logit further than this above zero: the quadratic model knows nothing of there.
_CEILING = 100.0
# Nor any cell this far above what was seen in it, from where it would come back by 1 a step.
_OVERSHOOT = 3.0
# Above this moment residual a search has neither ended nor run away.
_NEAR = 0.03
# Each regression on the effects starts from the last, and the Hessian is off by the square of this.
_ROUGHLY = 0.03
# The value may rise by this many roundings and still count as level.
_ROUNDINGS = 32
# A search whose value has not fallen in this many steps is lost in rounding.
_PATIENCE = 100


class Regression(eqx.Module):
    """A likelihood and its features. The point is the parameters over `units`."""

    likelihood: AbstractLikelihood
    features: AbstractFeatures
    shares: Float[Array, " g"]
    units: Vector
    # About each feature's mean square, less its effects.
    squares: Vector
    # The point nearest to zero, and its logits up to effects.
    origin: Vector
    origin_logits: Cells | Float[Array, ""]

    def value(self, logits: Cells) -> Float[Array, ""]:
        return jnp.sum(by_observation(self.shares, logits) * self.likelihood.terms(logits))

    def derivatives(self, logits: Cells) -> tuple[Cells, Cells]:
        slopes, curvatures = self.likelihood.derivatives(logits)
        shares = by_observation(self.shares, logits)
        return shares * slopes, shares * curvatures

    def on(self, cells: Bool[Array, "g *cells"]) -> "Regression":
        """Without some empty cells."""
        parts = {
            name: replace(getattr(self, name), cells=cells) for name in ("likelihood", "features")
        }
        return replace(self, **parts)

    @property
    def is_dense(self) -> bool:
        """Whether there are so few parameters that their Hessian is worth forming."""
        return len(self.units) <= MOST_IN_GRAM


class Iterate(NamedTuple):
    """The best point so far, and the step from it that is to be tried next."""

    point: Vector
    logits: Cells
    # Those of the features. Where the plan has all but split into blocks it no longer fixes them,
    # and the last known ones are the best guess.
    effects: Effects
    value: Float[Array, ""]
    gradient: Vector
    curvature: Gram | None
    target: Vector
    # How the logits move on the way to `target`.
    change: Cells
    # The distance between the observed and fitted means of the features, in standard deviations.
    residual: Float[Array, ""]
    # Whether the step is, or is to be, the first from afar.
    is_opening: Bool[Array, ""]
    is_last: Bool[Array, ""]
    converged: Bool[Array, ""]
    # Empty cells that a step could drain for ever, to within a tolerance.
    drained: Bool[Array, "g *cells"]
    tolerance: Float[Array, ""]
    finished: Bool[Array, ""]
    idle: Int32[Array, ""]
    steps: Int32[Array, ""]
    history: Float[Array, " max_steps"]

    @staticmethod
    def at(regression: Regression, point: Vector, logits: Cells, is_far: bool) -> "Iterate":
        no, far, size = jnp.array(False), jnp.array(jnp.inf, point.dtype), len(point)
        blank = (
            Gram(jnp.zeros((size, size), point.dtype), 0 * point) if regression.is_dense else None
        )
        nowhere, zero = jnp.zeros(logits.shape, bool), jnp.int32(0)
        state = point, logits, regression.features.effects, far, 0 * point, blank
        step = point, jnp.zeros_like(logits), far, jnp.array(is_far), no, no
        return Iterate(
            *state, *step, nowhere, jnp.full_like(far, FIRST_TOLERANCE), no, zero, zero, point[:0]
        )

    def restarted(self, hopeless: Bool[Array, ""], max_steps: int) -> "Iterate":
        """A search for another penalty, from this point. A hopeless one ends at its first step."""
        fresh = optax.tree.zeros_like((self.change, self.drained, self.finished, self.steps))
        return self._replace(
            value=jnp.full_like(self.value, jnp.inf),
            target=self.point,
            change=fresh[0],
            is_last=hopeless,
            converged=fresh[2],
            drained=fresh[1],
            tolerance=jnp.full_like(self.value, FIRST_TOLERANCE),
            finished=fresh[2],
            idle=fresh[3],
            steps=fresh[3],
            history=jnp.full(max_steps, jnp.nan, self.value.dtype),
        )


@eqx.filter_jit
def advance(regression: Regression, term: ProximalTerm, run: Iterate, until: ArrayLike) -> Iterate:
    """Take steps until the search converges, stalls, or finds cells to drain for ever."""

    def step(now: Iterate) -> Iterate:
        logits, settled = regression.likelihood.settle(now.logits + now.change)
        value = regression.value(logits) + term.penalty(now.target)
        rounding = _ROUNDINGS * jnp.finfo(value.dtype).eps * (1 + now.value)
        improved = settled.all() & (value <= now.value + rounding)
        idle = jnp.where(improved & ~(now.value - value <= finite(rounding)), 0, now.idle + 1)
        tried = now.target, logits, value
        point, logits, value = optax.tree.where(improved, tried, (now.point, now.logits, now.value))
        # An opening step need not lead downhill, so one that fails is replaced and not shortened.
        aims = ~now.is_last & (improved | (now.is_opening & (now.steps > 0)))
        kept = now._replace(
            point=point, logits=logits, value=value, is_opening=now.is_opening & (now.steps == 0)
        )
        halved = kept._replace(target=(point + now.target) / 2, change=now.change / 2)
        following = cond(aims, lambda: _aim(regression, term, kept), lambda: halved)
        return following._replace(
            converged=now.is_last,
            finished=now.is_last | following.drained.any() | (idle >= _PATIENCE),
            idle=idle,
            steps=now.steps + 1,
            history=now.history.at[now.steps].set(value),
        )

    return while_loop(lambda now: (now.steps < until) & ~now.finished, step, run)


def _aim(regression: Regression, term: ProximalTerm, now: Iterate) -> Iterate:
    """Expand the loss at the point, take the next target, and judge the step to it."""
    point, logits, eps = now.point, now.logits, jnp.finfo(now.point.dtype).eps
    features = replace(regression.features, effects=now.effects)
    slopes, curvatures = regression.derivatives(logits)
    if regression.is_dense:
        if not regression.likelihood.is_pairwise:
            opening = Partial(_halfway, regression, logits, slopes, curvatures)
            slopes, curvatures = cond(now.is_opening, opening, lambda: (slopes, curvatures))
        features = features.absorbed(curvatures, _ROUGHLY)
        # Curvature that is lost in rounding must not draw a long step.
        matrix, noise = features.gram(curvatures), features.rounding(curvatures) / 4
        hessian: AbstractHessian = DenseHessian(matrix + jnp.diag(noise))
        curvature, moved = Gram(matrix, noise + (4 * eps) ** 2), features.dot
    else:
        curvature, moved = (
            None,
            lambda step: features.residual(features.dot(step), curvatures, _ROUGHLY**2),
        )
        diagonal = regression.squares * curvatures.sum()
        hessian = ImplicitHessian(lambda step: features.total(curvatures * moved(step)), diagonal)
    gradient = features.total(slopes)
    target = minimise_quadratic(point, gradient, hessian, term)
    step, change = target - point, moved(target - point)
    residual = jnp.sqrt(jnp.abs(jnp.sum(step * hessian.times(step))))

    def judge() -> tuple[Array, Array]:
        """The moments also come to match as an estimate runs away, but the logits keep moving."""
        still = jnp.all(jnp.abs(change) <= eps**0.4 * (1 + jnp.abs(logits)))
        ways = (step, change), (point - regression.origin, logits - regression.origin_logits)
        drained = [drained_cells(regression.likelihood, term, *way, now.tolerance) for way in ways]
        # One more step squares what error is left.
        return still & (residual <= eps**0.5), drained[0] | drained[1]

    is_near = (residual < _NEAR) & ~now.is_opening
    is_last, drained = cond(is_near, judge, lambda: (now.is_last, now.drained))
    fraction = _safe_fraction(regression.likelihood, logits, change)
    return now._replace(
        effects=features.effects,
        gradient=gradient,
        curvature=curvature,
        target=jnp.where(fraction < 1, point + fraction * step, target),
        change=fraction * change,
        residual=residual,
        is_last=is_last & ~drained.any(),
        drained=drained,
    )


def _halfway(
    regression: Regression, logits: Cells, slopes: Cells, plan: Cells
) -> tuple[Cells, Cells]:
    """The expansion about the mean of the fitted and observed plans, as in a GLM's first step.

    It is a regression on logarithms, which lands near cells that are off by a large factor.
    """
    mean = jnp.where(regression.features.cells, plan - slopes / 2, 0)
    apart = finite(logits + log_mass(by_observation(regression.shares, logits)) - log_mass(mean))
    return jnp.where(mean > 0, slopes / 2 + mean * apart, 0), mean


def _safe_fraction(
    likelihood: AbstractLikelihood, logits: Cells, change: Cells
) -> Float[Array, ""]:
    room = _CEILING - jnp.minimum(logits, 0)
    if not likelihood.is_pairwise:
        overshoot = _OVERSHOOT + jnp.maximum(log_mass(likelihood.seen) - logits, 0)
        room = jnp.where(likelihood.seen > 0, overshoot, room)
    # Fused into the reduction, the division is five times slower on a CPU.
    return 1 / jnp.maximum(lax.optimization_barrier(change / room).max(), 1)
