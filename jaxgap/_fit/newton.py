"""Newton's method on a likelihood, as a loss and a solver for the one minimisation loop."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgap._core.numerics import product
from jaxgap._core.slopes import slope_only
from jaxgap._fit.collinearity import Spread
from jaxgap._fit.features import Cells, Features
from jaxgap._fit.likelihood import Model, tie
from jaxgap._fit.quadratic import Restraints, Vector, minimise_quadratic
from jaxgap._optimize.solver import Advice, Solver, Trial

# A step raises no logit further than this above zero: the quadratic model knows nothing of there.
_CEILING = 100.0
# Steps in a row that only empty some cells, after which the data count as separated. Near a true
# minimum steps shrink quadratically, so they cannot look like that for long.
_PATIENCE = 3
# Above this moment residual a search has neither ended nor run away.
_NEAR = 0.03
# Each expansion starts from the last one, and its Hessian is off by only the square of this.
_ROUGHLY = 0.03


class Search(NamedTuple):
    """The best point so far, and the step from it that is to be tried next."""

    point: Vector
    logits: Cells
    # The arrays of the last expansion's features. Where the plan has all but split into blocks, it
    # no longer fixes their u_i + v_j, and the last known one is the best guess.
    features: Features
    value: Float[Array, ""]
    gradient: Vector
    curvature: Spread
    target: Vector
    # How the logits move on the way to `target`.
    change: Cells
    # The distance between the observed and fitted means of the features, in standard deviations.
    residual: Float[Array, ""]
    last_step: Bool[Array, ""]
    receding: Int[Array, ""]
    improved: Bool[Array, ""]
    finished: Bool[Array, ""]

    def separated(self) -> Bool[Array, ""]:
        return self.receding >= _PATIENCE

    def restarted(self, hopeless: Bool[Array, ""]) -> "Search":
        """A search for another loss, from this point. A hopeless one ends at its first step."""
        return self._replace(
            value=jnp.full_like(self.value, jnp.inf),
            target=self.point,
            change=jnp.zeros_like(self.change),
            last_step=hopeless,
            receding=jnp.zeros_like(self.receding),
        )


def begin_search(model: Model, point: Vector) -> Search:
    """A search from the feasible point at which the model was built."""
    no, far = jnp.array(False), jnp.array(jnp.inf, point.dtype)
    return Search(
        point=point,
        logits=model.logits,
        features=eqx.filter(model.likelihood.features, eqx.is_array),
        value=far,
        gradient=jnp.zeros_like(point),
        curvature=model.spread,
        target=point,
        change=jnp.zeros_like(model.logits),
        residual=far,
        last_step=no,
        receding=jnp.int32(0),
        improved=no,
        finished=no,
    )


class NewtonLoss(eqx.Module):
    """The penalised loss at the search's target. The next search is its state.

    Logits are moved rather than rebuilt, so their rounding shrinks with the steps.
    """

    model: Model
    # The parameters nearest to zero, and their logits up to u_i + v_j.
    origin: Vector
    origin_logits: Cells | Float[Array, ""]
    restraints: Restraints
    epsilon: Float[Array, ""]

    def __call__(
        self, point: Vector, _data: Any, _key: Any, search: Search
    ) -> tuple[Array, Search]:
        logits, found = self.model.likelihood.settle(search.logits + search.change)
        value = self.model.likelihood.value(logits) + self.restraints.penalty(search.target)
        rounding = 32 * jnp.finfo(value.dtype).eps * (1 + search.value)
        improved = found & (value <= search.value + rounding)
        moved = search._replace(point=search.target, logits=logits, value=value)
        halved = search._replace(
            target=(search.point + search.target) / 2, change=search.change / 2
        )
        branch = jnp.where(improved, jnp.where(search.last_step, 1, 2), 0)
        following = lax.switch(branch, [lambda: halved, lambda: moved, lambda: self._aim(moved)])
        finished = search.last_step | following.separated()
        value = self.epsilon * (value + jnp.sum(following.gradient * slope_only(point)))
        return value, following._replace(improved=improved, finished=finished)

    def features(self, search: Search) -> Features:
        """How the logits moved with the parameters where the search last aimed from."""
        return eqx.combine(search.features, self.model.likelihood.features)

    def _aim(self, search: Search) -> Search:
        """Expand the loss at the search's point, take the next target, and judge the step to it."""
        likelihood, point, logits = self.model.likelihood, search.point, search.logits
        features = likelihood.follow(logits, self.features(search), _ROUGHLY)
        expansion = likelihood.expand(logits, features)
        gradient, hessian = expansion.gradient(), expansion.hessian()
        # Curvature that is lost in rounding must not draw a long step.
        noise = features.rounding(expansion.curvatures) / 4 + jnp.zeros_like(point)
        target = minimise_quadratic(point, gradient, hessian + jnp.diag(noise), self.restraints)
        step = target - point
        change = features.dot(step)
        residual = jnp.sqrt(jnp.abs(jnp.sum(step * product(hessian, step))))
        search = search._replace(
            features=eqx.filter(features, eqx.is_array),
            gradient=gradient,
            curvature=Spread(hessian, noise + (4 * jnp.finfo(point.dtype).eps) ** 2),
            target=target,
            change=change,
            residual=residual,
        )
        last_step, receding = lax.cond(
            residual < _NEAR,
            lambda: self._judge(search, expansion.curvatures),
            lambda: (jnp.array(False), jnp.int32(0)),
        )
        # Fused into the reduction, the division is five times slower on a CPU.
        rises = lax.optimization_barrier(change / (_CEILING - jnp.minimum(logits, 0)))
        fraction = 1 / jnp.maximum(rises.max(), 1)
        return search._replace(
            target=jnp.where(fraction < 1, point + fraction * step, target),
            change=fraction * change,
            last_step=last_step,
            receding=receding,
        )

    def _judge(self, search: Search, curvatures: Cells) -> tuple[Array, Array]:
        """Whether the step ends the search, and for how many steps the search has been receding.

        The moments also come to match as an estimate runs away, but then the logits keep moving.
        """
        likelihood, eps = self.model.likelihood, jnp.finfo(search.value.dtype).eps
        still = jnp.all(jnp.abs(search.change) <= eps**0.4 * (1 + jnp.abs(search.logits)))
        # One more step squares what error is left.
        last_step = still & (search.residual <= eps**0.5)
        empties = _only_empties(search.change, curvatures, likelihood.occupied())
        empties &= self._unchecked(search.target - search.point)
        # When the observations can be fitted perfectly, the way come so far soon proves it.
        perfect = likelihood.only_gains(search.logits - self.origin_logits)
        perfect &= self._unchecked(search.point - self.origin)
        return last_step, jnp.where(perfect, _PATIENCE, jnp.where(empties, search.receding + 1, 0))

    def _unchecked(self, step: Vector) -> Bool[Array, ""]:
        """Whether no bound or penalty would stop a run along this step."""
        restraints = self.restraints
        held = (restraints.l1 > 0) | (restraints.ridge > 0)
        held |= jnp.isfinite(jnp.where(step > 0, restraints.upper, restraints.lower))
        return jnp.abs(jnp.where(held, step, 0)).max() <= 1e-3 * jnp.abs(step).max()


def _only_empties(change: Cells, curvatures: Cells, occupied: Array) -> Bool[Array, ""]:
    """Whether a step drains cells that hold no observation, and does next to nothing else.

    On a decaying exponential, a Newton step lowers the logit by 1 for ever.
    """
    effect = curvatures * change**2
    drained, raised = jnp.sum(effect, where=change < -0.5), jnp.sum(effect, where=change > 1e-3)
    # The cells of an outlier drain like that too, while all the others move a very little.
    weighty = curvatures > curvatures.max() / 100
    stirred = jnp.where(occupied, jnp.abs(change), jnp.where(weighty, change, 0))
    return (raised < drained / 100) & ~jnp.any(stirred > tie(change))


class Newton(Solver):
    """Follows the `Search` that a `NewtonLoss` carries."""

    def init(self, params: Vector) -> None:
        return None

    def advise(self, memory: None, trial: Trial) -> Advice:
        search: Search = trial.state
        return Advice(memory, search.target, search.improved, search.finished)
