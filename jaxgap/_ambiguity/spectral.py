"""Spectral risk measures (Acerbi, 2002), as ambiguity sets.

Each is given by its distortion: the concave function that takes a share of the mass, counted from
the highest loss, to the weight that the spectrum puts on it.
"""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import AmbiguitySet, Measurement, as_nominal
from jaxgap._ambiguity.digits import as_weights, normalised, positive_floats
from jaxgap._ambiguity.duality import held
from jaxgap._ambiguity.given_phi import GAUSS_NODES
from jaxgap._ambiguity.results import Failure, SaddlePoint
from jaxgap._ambiguity.tolerances import check_tolerance
from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import divide, rank
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Status

# The difference of two values of a distortion is known to this many roundings.
_ROUNDINGS = 4
# Under this aversion the exponential distortion is taken from its series.
_LEAST_AVERSION = 2.0**-20
# Half the bits of a float32.
_HALF = 16

_FALLS = (
    "`spectrum` must not decrease: it weighs the sorted losses, least first. If yours begins with "
    "the greatest, reverse it."
)


class SpectralSet(AmbiguitySet):
    """The distributions that give no event more than the distortion of its nominal mass."""

    motion: ClassVar = "differentiable"

    @abc.abstractmethod
    def _distortion(self, mass: Float[Array, " n"]) -> Float[Array, " n"]:
        """Elementwise and concave, from 0 at 0 to 1 at 1."""

    @property
    def radius(self) -> Float[Array, ""]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The divergence of every distribution in the set: 1."""
        return jnp.asarray(1.0)

    def reachable(self, p: Array) -> Bool[Array, " n"]:
        return p > 0

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        ball, fixed_p, fixed_loss = held((self, p, loss))
        order = _descending(fixed_loss)
        ranked, weights = fixed_loss[order], fixed_p[order]
        worst = _unsorted(weights * ball._ratios(weights, ranked), order)
        q = worst + slope_only(self._masses(p, order))
        # Were the radius to grow, mass would leave the least loss in the spectrum's proportions.
        lowest = jnp.argmin(jnp.where(p > 0, fixed_loss, jnp.inf))
        multiplier = jnp.sum(q * (loss - loss[lowest]))
        in_order = jnp.all(ranked[:-1] >= ranked[1:])
        return SaddlePoint(q, multiplier, extra=(worst, order), certified=in_order)

    def lagrangian(self, p: Array, loss: Array, saddle: SaddlePoint) -> Array:
        worst, order = saddle.extra
        return jnp.sum((worst + slope_only(self._masses(p, order))) * loss)

    def _masses(self, p: Array, order: Int32[Array, " n"]) -> Float[Array, " n"]:
        """The worst distribution for this order: right in its slopes, but rough where small."""
        return _unsorted(jnp.diff(self._distortion(_edges(p[order]))), order)

    def _ratios(self, weights: Array, ranked: Array) -> Float[Array, " n"]:
        """The distortion's mean slope over the mass of each point, and of those tied with it."""
        edges, places = _edges(weights), jnp.arange(len(weights))
        differs = ranked[:-1] != ranked[1:]
        first = lax.cummax(jnp.where(jnp.append(True, differs), places, 0))
        last = lax.cummin(jnp.where(jnp.append(differs, True), places, len(places)), reverse=True)
        start, end, levels = edges[first], edges[last + 1], self._distortion(edges)
        width, rise = end - start, levels[last + 1] - levels[first]
        # Over a narrow band, quadrature of the slope has the digits that a difference loses.
        half = (jnp.full_like(start, 0.5),)
        slope = sum(jax.jvp(self._distortion, (start + at * width,), half)[1] for at in GAUSS_NODES)
        noise = _ROUNDINGS * jnp.finfo(width.dtype).eps * levels[last + 1]
        return jnp.where(jnp.abs(slope * width - rise) <= noise, slope, divide(rise, width))

    def measure(self, p: Array, q: Array) -> Measurement:
        """The events that come nearest to their limits are those with the highest `q / p`."""
        order = _descending(lax.stop_gradient(divide(q, p)))
        ratio = divide(jnp.cumsum(q[order]), self._distortion(_edges(p[order]))[1:]).max()
        return jnp.where(jnp.any((p == 0) & (q > 0)), jnp.inf, ratio), self.radius, ()


class SpectralAmbiguitySet(SpectralSet):
    r"""The mixtures of a spectrum's permutations. The worst case weighs the losses by their rank.

    It is $\sum_i \sigma_i \ell_{(i)}$, for sorted losses $\ell_{(1)} \le \dots \le \ell_{(n)}$.
    Tied losses share their weights. `cvar`, `extremile` and `exponential` give the usual spectra,
    for any number of points. `divergence` is the greatest ratio of an event's mass to the most
    that the set allows it, which is 1 throughout the set.

    Attributes:
        spectrum: $\sigma$, of shape `(..., n)`: non-negative weights that do not decrease.
        nominal: Weights or counts, of shape `(..., n)`. None is uniform. With them each entry of
            the spectrum weighs one $n$-th of the mass, in the order of the losses.

    Examples:
        >>> float(jg.SpectralAmbiguitySet([0, 1, 3]).worst_case_expectation([8, 0, 4]))
        7.0
    """

    nominal: Float[Array, "*batch n"] | None
    spectrum: Float[Array, "*batch n"]

    core_axes: ClassVar = {"nominal": "support", "spectrum": "support"}

    def __init__(self, spectrum: ArrayLike, nominal: ArrayLike | None = None) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.spectrum = as_weights("spectrum", spectrum)

    @staticmethod
    def cvar(tail: ArrayLike, mix: ArrayLike = 1.0, nominal: ArrayLike | None = None) -> "MeanCVaR":
        """`mix` times the mean of the highest losses, over the share `tail`; the rest, the mean.

        Examples:
            >>> float(jg.SpectralAmbiguitySet.cvar(0.5, mix=0.5).worst_case_expectation([0, 4]))
            3.0
        """
        return MeanCVaR(nominal, positive_floats("tail", tail), as_floats("mix", mix))  # pyright: ignore[reportCallIssue]

    @staticmethod
    def extremile(draws: ArrayLike, nominal: ArrayLike | None = None) -> "Extremile":
        """The expected greatest loss of so many `draws`, which need not be whole. 1 is the mean.

        Examples:
            >>> float(jg.SpectralAmbiguitySet.extremile(2).worst_case_expectation([0, 4]))
            3.0
        """
        return Extremile(nominal, as_floats("draws", draws))  # pyright: ignore[reportCallIssue]

    @staticmethod
    def exponential(aversion: ArrayLike, nominal: ArrayLike | None = None) -> "Exponential":
        """The quantile at `u` weighs in proportion to `exp(aversion * u)`. 0 is the mean.

        Examples:
            >>> ball = jg.SpectralAmbiguitySet.exponential(2 * np.log(3))
            >>> round(float(ball.worst_case_expectation([0, 4])), 5)
            3.0
        """
        return Exponential(nominal, as_floats("aversion", aversion))  # pyright: ignore[reportCallIssue]

    def validate(self) -> list[Failure]:
        spectrum, valid = normalised("spectrum", held(self.spectrum), self.spectrum.dtype)
        slack = check_tolerance(spectrum.dtype) * spectrum[-1]
        falls = jnp.any(spectrum < lax.cummax(spectrum) - slack)
        return [valid, (falls, Status.INVALID_INPUT, _FALLS, {})]

    def _shares(self) -> Float[Array, " n"]:
        """The spectrum from the highest loss down, summing to one."""
        return normalised("spectrum", self.spectrum, self.spectrum.dtype)[0][::-1]

    def _distortion(self, mass: Array) -> Array:
        shares = self._shares()
        place = mass * len(shares)
        cell = jnp.minimum(place.astype(jnp.int32), len(shares) - 1)
        return _edges(shares)[cell] + shares[cell] * (place - cell.astype(place.dtype))


class MeanCVaR(SpectralSet):
    """What `SpectralAmbiguitySet.cvar` makes."""

    nominal: Float[Array, "*batch n"] | None
    tail: Float[Array, "*batch"]
    mix: Float[Array, "*batch"]

    core_axes: ClassVar = {"nominal": "support", "tail": "", "mix": ""}

    def validate(self) -> list[Failure]:
        return [
            _must("tail", self.tail, (self.tail > 0) & (self.tail <= 1), "above 0 and at most 1"),
            _must("mix", self.mix, (self.mix >= 0) & (self.mix <= 1), "between 0 and 1"),
        ]

    def _distortion(self, mass: Array) -> Array:
        within = jnp.where(mass < self.tail, mass, self.tail) / self.tail
        return self.mix * within + (1 - self.mix) * mass


class Extremile(SpectralSet):
    """What `SpectralAmbiguitySet.extremile` makes (Daouia, Gijbels and Stupfler, 2019)."""

    nominal: Float[Array, "*batch n"] | None
    draws: Float[Array, "*batch"]

    core_axes: ClassVar = {"nominal": "support", "draws": ""}

    def validate(self) -> list[Failure]:
        valid = (self.draws >= 1) & (self.draws < jnp.inf)
        return [_must("draws", self.draws, valid, "finite and at least 1")]

    def _distortion(self, mass: Array) -> Array:
        inside = _saturating(-self.draws * jnp.log1p(-jnp.where(mass < 1, mass, 0)))
        return jnp.where(mass < 1, inside, jnp.where(self.draws == 1, mass, 1))


class Exponential(SpectralSet):
    """What `SpectralAmbiguitySet.exponential` makes (Cotter and Dowd, 2006)."""

    nominal: Float[Array, "*batch n"] | None
    aversion: Float[Array, "*batch"]

    core_axes: ClassVar = {"nominal": "support", "aversion": ""}

    def validate(self) -> list[Failure]:
        valid = (self.aversion >= 0) & (self.aversion < jnp.inf)
        return [_must("aversion", self.aversion, valid, "finite and zero or more")]

    def _distortion(self, mass: Array) -> Array:
        faint = self.aversion < _LEAST_AVERSION
        rate, bend = jnp.where(faint, 1, self.aversion), self.aversion * (1 - mass)
        series = mass * (1 + bend / 2 + bend * self.aversion * (1 - 2 * mass) / 12)
        return jnp.where(faint, series, _saturating(rate * mass) / _saturating(rate))


def _saturating(x: Array) -> Array:
    """`1 - exp(-x)`. JAX takes the slope of `expm1` from its value, which loses a small one."""
    return jnp.where(x < 1, -jnp.expm1(-x), 1 - jnp.exp(-x))


def _must(name: str, value: Array, valid: Array, rule: str) -> Failure:
    message = f"`{name}` is {{value:g}}, but must be {rule}."
    return ~valid, Status.INVALID_INPUT, message, {"value": value}


def _descending(values: Float[Array, " n"]) -> Int32[Array, " n"]:
    # A CPU compares integers faster than floats, whose order has NaN to mind.
    keys, places = -rank(values), lax.iota("int32", len(values))
    if keys.itemsize > 4 or len(keys) > 2**_HALF:
        return lax.sort_key_val(keys, places, is_stable=False)[1]
    # XLA sorts one array far faster than a pair, so each half of the key is packed with its place.
    low = 2**_HALF - 1
    by_low = lax.sort(lax.bitcast_convert_type(keys << _HALF | places, "uint32"))
    order = by_low.astype("int32") & low
    return order[lax.sort(keys[order] & ~low | places) & low]


def _unsorted(values: Array, order: Int32[Array, " n"]) -> Array:
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def _edges(weights: Float[Array, " n"]) -> Float[Array, " n+1"]:
    """Running sums from exactly 0 to exactly 1."""
    sums = jnp.cumsum(weights)
    return jnp.pad(jnp.minimum(lax.stop_gradient(sums / sums[-1]), 1) + slope_only(sums), (1, 0))
