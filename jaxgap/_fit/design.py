"""The design stage: what the data say of a linear model before any solve, whatever the loss."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, product, reciprocal
from jaxgap._core.status import Check, Status
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.features import AbstractFeatures, features_of
from jaxgap._fit.gram import Gram, even_weights, gram_of
from jaxgap._fit.likelihood import LIKELIHOODS, AbstractLikelihood, by_observation
from jaxgap._fit.task import Task
from jaxgap._fit.vectors import entries, from_vector, to_vector, vector_names
from jaxgap._fit.whitening import Whitening, from_moments, inverse_root, metric_scale, moments_of
from jaxgap._losses.exact_gap import chance_saving

# Beyond this many parameters, embeddings are judged by their covariances alone.
MOST_IN_GRAM = 400
# The same where `allowed` hides some pairs, of which covariances know nothing.
_MOST_IN_GRAM_IF_RESTRICTED = 2048
# An exact fit measures its features on this many pairs of a group.
_SAMPLED_ROWS = 1024
# A base of which the features leave fewer roundings than this has been cancelled.
_BASE_ROUNDINGS = 256
# No canonical correlation is trusted beyond this.
_MOST_CORRELATION = 0.99

_ADDITIVE = (
    "Not identified: {culprits}. On the allowed cells such a feature is a term of the origin plus "
    "a term of the destination plus one of any further effect, such as the pair's (to six digits). "
    "The effects absorb it. Drop it, or fix it."
)
_COLLINEAR = (
    "Not identified: {culprits}. Once terms of the origin alone and of the destination alone are "
    "removed, these features are collinear at this precision. Drop or fix one, or add a `ridge`."
)


class Design(eqx.Module):
    whitening: Whitening
    # How much the cost varies with each parameter: zero for one that the data cannot see.
    spread: Array
    unidentified: Bool[Array, "..."]
    # Of the vector of parameters, in the units of the features. None if it would be too large.
    gram: Gram | None
    # How much of a fixed base the features cannot cancel, and the parameters that cancel the rest.
    base_left: Float[Array, ""]
    cancelling: Array

    def identification_checks(
        self, cost: AbstractLinearCost, among: Bool[Array, " p"]
    ) -> list[Check]:
        """Fail, naming them, if the data leave any of the chosen entries of the vector open."""
        additive = to_vector(cost, self.spread == 0) if self.gram is None else self.gram.additive()
        if self.gram is None:
            collinear = to_vector(cost, self.unidentified) & ~additive
        else:
            collinear = self.gram.collinear(among)
        among &= ~to_vector(cost, jnp.asarray(cost.unused_parameters()))
        faults = {_ADDITIVE: among & additive, _COLLINEAR: among & collinear}
        return [
            Check(
                marks.any(), Status.NOT_IDENTIFIED, text, labels=vector_names(cost), culprits=marks
            )
            for text, marks in faults.items()
        ]


def likelihood_of(task: Task, observed: AbstractObservation, costs: Array) -> AbstractLikelihood:
    """On the cells that count: those of finite cost, in observations that have weight."""
    weighed = by_observation(jnp.asarray(task.weights) > 0, costs)
    return LIKELIHOODS[task.loss].of(observed, weighed & jnp.isfinite(costs))


def design_of(
    task: Task, features: AbstractFeatures | None = None
) -> tuple[Design, AbstractFeatures | None]:
    """The design of a pooled task, and any `features` less their effects.

    Without those, the data's units are measured where no outlier sways them.
    """
    cost, values, boxed = task.cost, task.cost.parameters, task.bounds is not None
    observed = (
        task.observed if features else jax.vmap(lambda one: one.without_outliers())(task.observed)
    )
    moments = jax.eval_shape(jax.vmap(lambda one: moments_of(cost, one)), observed)
    restricted, size = observed.option("allowed") is not None, len(entries(cost))
    most = _MOST_IN_GRAM_IF_RESTRICTED if restricted else 0 if features is None else MOST_IN_GRAM
    gram, base = None, None
    if moments is None or size <= most:
        if features is None:
            sample = jax.vmap(lambda one: one.sample(_SAMPLED_ROWS))(observed)
            base = jax.vmap(lambda one: one.costs(cost.with_parameters(0 * values)))(sample)
            features = features_of(cost, sample, likelihood_of(task, sample, base))
        gram, features = gram_of(features)
    zero = jnp.zeros((), values.dtype)
    if moments is None:
        assert gram is not None and features is not None
        return _from_gram(cost, gram, features, base, boxed), features
    moments = task.mean(Partial(moments_of, cost), observed)
    whitening, spread, unidentified = from_moments(cost, *moments, boxed=boxed)
    if gram is not None:
        # If matches are allowed only within a sex, say, then that coordinate can have no weight.
        hidden, unidentified = (
            from_vector(cost, gram.additive()),
            from_vector(cost, gram.unidentified()),
        )
        if cost.cone == "semidefinite":
            # Only a whole row and column can go without the matrix ceasing to be a metric.
            hidden = hidden.all(axis=0, keepdims=True) | hidden.all(axis=1, keepdims=True)
        # Under bounds on its eigenvalues, a metric has one scale for all its entries.
        scale = jnp.where(hidden, 0, whitening.scale) if whitening.scale.ndim else whitening.scale
        whitening, spread = (
            Whitening(scale, whitening.left, whitening.right),
            jnp.where(hidden, 0, spread),
        )
    return Design(whitening, spread, unidentified, gram, zero, jnp.zeros_like(values)), features


def _from_gram(
    cost: AbstractLinearCost,
    gram: Gram,
    features: AbstractFeatures,
    base: Array | None,
    boxed: bool,
) -> Design:
    seen = ~gram.additive()
    matrix = jnp.where(seen[:, None] & seen[None], gram.matrix, 0)
    sizes, root = jnp.sqrt(jnp.diagonal(matrix)), inverse_root(matrix)
    spread = from_vector(cost, sizes / features.scale)
    left, cancelling = jnp.zeros_like(sizes[0]), jnp.zeros_like(sizes)
    if base is not None:
        even, eps = even_weights(features), jnp.finfo(sizes.dtype).eps
        base = jnp.where(features.cells, base, 0).astype(sizes.dtype)
        rest = features.residual(base, even, 0.0)
        square, cancelled = (
            jnp.sum(even * rest**2),
            product(root, divide(features.total(even * rest), sizes)),
        )
        left = square - jnp.sum(cancelled**2)
        noise = _BASE_ROUNDINGS * eps * (square + _BASE_ROUNDINGS * eps * jnp.sum(even * base**2))
        left = jnp.sqrt(jnp.where(left > noise, left, 0))
        cancelling = -divide(product(root, cancelled), sizes) * features.scale
    # A cone survives only a rescaling, and the semidefinite one only that of `metric_scale`.
    scale = metric_scale(spread, boxed) if cost.cone == "semidefinite" else reciprocal(spread)
    whitening = Whitening(scale, root if cost.cone == "free" and not boxed else None)
    unidentified = from_vector(cost, gram.unidentified()) & ~cost.unused_parameters()
    return Design(whitening, spread, unidentified, gram, left, from_vector(cost, cancelling))


def chance_slope(task: Task, observed: AbstractObservation | None = None) -> tuple[Array, Array]:
    """The pooled saving on chance where the parameters are zero, and its gradient in them."""

    def saving(cost: AbstractLinearCost, one: AbstractObservation) -> tuple[Array, Array]:
        zero = jnp.zeros_like(cost.parameters)
        return jax.value_and_grad(lambda at: chance_saving(cost.with_parameters(at), one))(zero)

    return task.mean(Partial(saving, task.cost), observed)


def gaussian_estimate(correlations: Float[Array, "d e"]) -> Float[Array, "d e"]:
    """The most likely matrix at epsilon = 1, if white embeddings so correlated were Gaussian.

    It is minus the off-diagonal block of their precision (Dupuy and Galichon, 2014).
    """
    left, canonical, right = jnp.linalg.svd(correlations, full_matrices=False)
    gains = canonical / (1 - jnp.minimum(canonical, _MOST_CORRELATION) ** 2)
    return product(left * gains[None], right)


def is_two_sided(cost: AbstractLinearCost, design: Design) -> bool:
    """Whether the parameters are a free matrix between two whitened sides."""
    return cost.cone == "free" and design.whitening.right is not None
