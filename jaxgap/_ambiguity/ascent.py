"""The search for a continuous Wasserstein adversary, by column generation.

Each round gives every sample a few candidates, and spends the budget on them exactly. The moves
that carry mass stay among the candidates, so the value never falls. The first candidates are a
ladder of lengths along each sample's steepest path. Later ones surround its most promising move:
longer, shorter, or turned towards the path that is steepest from there.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._ambiguity.budget import Rows, spend, take
from jaxgap._ambiguity.paths import Cost, Home, Path, rounded, steepest, units_of
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import divide, finite

# The first lengths, as multiples of the one that costs the radius. Under a distance the supremum
# may need a little mass moved very far, and past a kink the other way may be the steeper.
_FORWARD = 2.0 ** np.array([-10, -6, -3, -2, -1, 0, 1, 2, 3, 4, 5, 7, 11, 17])
_LADDER = np.concatenate([_FORWARD, -(2.0 ** np.array([0, 1, 2, 3, 5, 17]))])
# Later lengths lie these many spacings from the last in their logarithm. The spacing narrows by
# the factor that fills the gaps, unless an end was best.
_RUNGS, _NARROWING = np.array([-2, -1, 1, 2]), 3
_FIRST_SPACING, _WIDEST_SPACING, _FINE_SPACING = math.log(2) / _NARROWING, math.log(16), 0.02
# The shorter of two turns is this share of the longer.
_SHORT_TURN = 0.25
# Each round also tries a length between these powers of two, both ways, for a peak between rungs.
_SCOUTED, _GOLDEN = (-1, 5), (math.sqrt(5) - 1) / 2
# Where a gradient is zero, it is sought at these many lengths away, in a fixed random direction.
_PROBES = np.array([0, 1, -1, 2.0**7, -(2.0**7), 2.0**17, -(2.0**17)])
# The search ends at a round that adds under the first share to the gain. At its limit, one that
# adds over the second shows that the value is still growing.
_SETTLED, _GROWING = 1e-3, 1e-2
# That limit is so many rounds, or a move that costs so many radii or is so near to overflowing.
_MOST_ROUNDS, _MOST_RADII, _HEADROOM = 50, 2.0**40, 2.0**-20
# A move is steep if its gain grows faster than this power of its length. If it still gains a
# growing share within this spacing, it is climbing a pole.
_STEEP, _POLE_SPACING = 8, 2.0**-12
# Without a radius, moves are tried at this share of the cost of crossing the data.
_NO_RADIUS = 2.0**-10
# Candidates are evaluated together while they hold no more than this many numbers.
_TOGETHER = 2**20

Points = Float[Array, "n d"]


class Move(NamedTuple):
    """Where each sample goes, and the loss and the cost that this adds."""

    point: Points
    gain: Float[Array, " n"]
    extra: Float[Array, " n"]


class Ascent(NamedTuple):
    """Each sample sends the share `share` to its `lead` if it `moves`, and the rest to `cheap`.

    The lead of a sample that stays is the move that would be the first to pay.
    """

    lead: Move
    cheap: Move
    moves: Bool[Array, " n"]
    share: Float[Array, ""]
    price: Float[Array, ""]
    certified: Bool[Array, ""]
    gain: Float[Array, ""]
    growth: Float[Array, ""]


class _State(NamedTuple):
    best: Ascent
    spacing: Float[Array, " n"]
    turn: Float[Array, " n"]
    rounds: Int32[Array, ""]
    # Whether a steep move would gain from a finer spacing, and whether one does at any spacing.
    climbing: Bool[Array, ""]
    at_pole: Bool[Array, ""]


def ascend(
    losses: Callable[[Points], Float[Array, " n"]],
    cost: Cost,
    homes: Home,
    p: Float[Array, " n"],
    budget: Float[Array, ""],
) -> tuple[Ascent, Bool[Array, ""]]:
    """The best moves found within the budget, and whether their gain was still growing.

    The budget is for the mean `cost`, which is zero for staying.
    """
    x, info, zeros = homes.x, jnp.finfo(p.dtype), jnp.zeros_like(p)
    stay, plain = Move(x, zeros, zeros), losses(x)
    # A gain that is only rounding would pay for a move that costs next to nothing.
    noise = info.eps * jnp.abs(plain)
    level, units = _scales(cost, x, budget)
    slopes = jax.grad(lambda points: losses(points).sum())
    find_paths = jax.vmap(partial(steepest, cost, units))

    def improved(
        old: Ascent, paths: Path, lengths: Array, offsets: Array, shares: Array
    ) -> tuple[Ascent, Array, Array]:
        """Candidate `k` lies at `lengths[k]` along the path, plus `shares[k]` of the offset."""

        def point(length: Array, share: Array) -> Points:
            along = jax.vmap(Path.at)(paths, homes, length)
            return homes.clip(along + rounded(share[:, None] * offsets))

        def evaluate(place: tuple[Array, Array]) -> tuple[Array, Array]:
            gain = losses(points := point(*place)) - plain - noise
            extra = jax.vmap(cost)(x, points)
            usable = jnp.isfinite(gain) & jnp.isfinite(extra)
            return jnp.where(usable, gain, 0), jnp.where(usable, extra, jnp.inf)

        each = jax.vmap if len(lengths) * x.size <= _TOGETHER else partial(partial, lax.map)
        gains, extras = each(evaluate)((lengths, shares))

        def new_point(column: Array) -> Points:
            return point(take(lengths.T, column), take(shares.T, column))

        return _spent(p, budget, old, stay, gains, extras, new_point), gains, extras

    def step(state: _State) -> _State:
        old, spacing, turn, rounds, *_ = state
        lead, slope = old.lead, finite(slopes(old.lead.point))
        steep, finest = _steepness(homes, lead, slope)
        steep &= old.moves & (p > 0)
        spacing = jnp.where(steep, jnp.clip(finest, spacing, _WIDEST_SPACING), spacing)
        slope = jnp.where(_is_flat(slope), divide(lead.point - x, units[None] ** 2), slope)
        paid = jnp.where(lead.extra > 0, lead.extra, level)
        paths, length = find_paths(homes, slope, lead.point, paid)
        offsets = lead.point - jax.vmap(Path.at)(paths, homes, length)

        stretches = jnp.exp(_RUNGS.astype(p.dtype)[:, None] * spacing[None])
        phase = (rounds.astype(p.dtype) * _GOLDEN) % 1
        scout = first_length * 2 ** (_SCOUTED[0] + (_SCOUTED[1] - _SCOUTED[0]) * phase)
        # Samples that cross the same kink go equally far, so the longest move is worth copying.
        scout = jnp.where(rounds % 2 == 1, jnp.where(old.moves, length, 0).max(), scout)
        lengths = jnp.vstack([stretches * length[None], length, length, scout, -scout])
        shares = jnp.vstack([stretches, 1 - turn, 1 - _SHORT_TURN * turn, zeros, zeros])
        best, gains, extras = improved(old, paths, lengths, offsets, shares)
        # One shorter move may lie as near to a pole as the lead does, on its other side.
        drop = jnp.abs(lead.gain[None] - gains[:2]).max(axis=0)
        steep &= drop > _GROWING * lead.gain + noise / _GROWING
        climbing, at_pole = steep & (spacing > finest), steep & (spacing < _POLE_SPACING)
        adapted = _adapted(state._replace(spacing=spacing), best.price, gains, extras)
        return _State(best, *adapted, rounds + 1, climbing.any(), at_pole.any())

    def keep_going(state: _State) -> Bool[Array, ""]:
        best, most = state.best, info.max * _HEADROOM
        lead = jax.tree.map(lambda part: jnp.where(best.moves & (p > 0), part, 0), best.lead[1:])
        worth = p * jnp.maximum(lead[0], 0)
        coarse = jnp.sum(worth * state.spacing**2) > _FINE_SPACING**2 * worth.sum()
        unsettled = coarse | (best.growth > _SETTLED * best.gain + jnp.sum(p * noise))
        dearest = jnp.minimum(_MOST_RADII * jnp.maximum(budget, level), most)
        within = (lead[0].max() < most) & (lead[1].max() < dearest) & (state.rounds < _MOST_ROUNDS)
        return (state.rounds == 0) | ((unsettled | state.climbing) & within)

    paths, first_length = find_paths(homes, _first_slopes(slopes, homes, units), x, zeros + level)
    lengths = jnp.asarray(_LADDER, p.dtype)[:, None] * first_length[None]
    nothing = Ascent(stay, stay, p < 0, zeros[0], zeros[0], jnp.asarray(True), zeros[0], zeros[0])
    first, *_ = improved(nothing, paths, lengths, jnp.zeros_like(x), jnp.zeros_like(lengths))
    no = jnp.asarray(False)
    start = _State(first, zeros + _FIRST_SPACING, zeros + 1, jnp.int32(0), no, no)
    best, *_, at_pole = while_loop(keep_going, step, start)
    return best, at_pole | ~(best.growth - jnp.sum(p * noise) <= _GROWING * best.gain)


def _steepness(homes: Home, lead: Move, slope: Points) -> tuple[Bool[Array, " n"], Array]:
    """Whether each move ends far steeper than it ran, and the spacing of one rounding there."""
    for bound in homes.bounds or ():
        slope = jnp.where(lead.point == bound, 0, slope)
    rise = jnp.abs(jnp.sum(slope * (lead.point - homes.x), axis=1))
    blur = divide(jnp.sum(jnp.abs(slope * lead.point), axis=1), rise)
    return (lead.gain > 0) & (rise > _STEEP * lead.gain), jnp.finfo(rise.dtype).eps * (1 + blur)


def _scales(cost: Cost, x: Points, budget: Array) -> tuple[Float[Array, ""], Float[Array, " d"]]:
    """What a first move should cost, and how far that takes each coordinate.

    That is the budget, unless it would carry a sample far past the others, and so past any peak.
    """
    spread = x.max(axis=0) - x.min(axis=0)
    spread = jnp.where(spread > 0, spread, jnp.maximum(jnp.abs(x[0]), 1))
    crossing = finite(cost(x[0], x[0] + spread))
    crossing = jnp.where(crossing > 0, crossing, 1)
    level = jnp.where(budget > 0, jnp.minimum(budget, crossing), _NO_RADIUS * crossing)
    return level, units_of(cost, x[0], spread, level)


def _is_flat(slopes: Points) -> Bool[Array, "n 1"]:
    return jnp.all(slopes == 0, axis=1, keepdims=True)


def _first_slopes(slopes: Callable[[Points], Points], homes: Home, units: Array) -> Points:
    """The gradients, or where the loss is flat, as a hinge is, those some way off."""
    direction = units * np.random.default_rng(0).normal(size=len(units)).astype(units.dtype)

    def probe(state: tuple[Array, Points]) -> tuple[Array, Points]:
        count, found = state
        step = jnp.asarray(_PROBES, units.dtype)[count] * direction
        new = finite(slopes(homes.clip(homes.x + step[None])))
        return count + 1, jnp.where(_is_flat(found), new, found)

    def keep_going(state: tuple[Array, Points]) -> Array:
        return (state[0] < len(_PROBES)) & _is_flat(state[1]).any()

    _, found = while_loop(keep_going, probe, (jnp.int32(0), jnp.zeros_like(homes.x)))
    return jnp.where(_is_flat(found), divide(direction, units**2)[None], found)


def _spent(
    p: Array,
    budget: Array,
    old: Ascent,
    stay: Move,
    gains: Float[Array, "k n"],
    extras: Float[Array, "k n"],
    new_point: Callable[[Int32[Array, " n"]], Points],
) -> Ascent:
    """The exact worst case over the old moves and these new ones."""
    kept = stay, old.cheap, old.lead
    gains = jnp.vstack([*(move.gain for move in kept), gains]).T
    extras = jnp.vstack([*(move.extra for move in kept), extras]).T
    best = spend(Rows(lambda rows: (extras[rows], gains[rows]), gains.shape[1]), p, budget)

    def move(column: Array) -> Move:
        point = new_point(jnp.maximum(column - len(kept), 0))
        for place, each in enumerate(kept):
            point = jnp.where((column == place)[:, None], each.point, point)
        return Move(point, take(gains, column), take(extras, column))

    dear = best.dear.column
    moves = (take(gains, dear) != 0) | (take(extras, dear) != 0)
    rates = jnp.where((extras > 0) & (extras < jnp.inf), gains / extras, -jnp.inf)
    lead = move(jnp.where(moves, dear, jnp.argmax(rates, axis=1).astype(dear.dtype)))
    gain = jnp.sum(p * (best.share * best.dear.loss + (1 - best.share) * best.cheap.loss))
    found = best.share, best.price, best.certified, gain, gain - old.gain
    return Ascent(lead, move(best.cheap.column), moves, *found)


def _adapted(state: _State, price: Array, gains: Array, extras: Array) -> tuple[Array, Array]:
    """The next spacing and turn, by how each kind of candidate fared against the old lead."""
    lead = state.best.lead
    # A move that does not pay is judged at the price at which it would.
    price = jnp.minimum(price, jnp.where(lead.extra > 0, lead.gain / lead.extra, price))
    surplus = (gains - lead.gain[None]) - price[None] * (extras - lead.extra[None])
    surplus = jnp.where(extras < jnp.inf, surplus, -jnp.inf)
    least = _SETTLED / 10 * jnp.abs(lead.gain)
    shortest, shorter, longer, longest, turned, nudged, *scouts = surplus

    inner, ends = jnp.maximum(shorter, longer), jnp.maximum(shortest, longest)
    wider = jnp.minimum(2 * state.spacing, _WIDEST_SPACING)
    spacing = jnp.where(ends > jnp.maximum(inner, 0) + least, wider, state.spacing / _NARROWING)
    leapt = jnp.maximum(*scouts) > jnp.maximum(surplus[: -len(scouts)].max(axis=0), 0) + least
    factor = jnp.where(turned >= jnp.maximum(nudged, 0), 2, jnp.where(nudged > 0, 0.5, 0.125))
    turn = jnp.minimum(state.turn * factor, 1)
    return jnp.where(leapt, _FIRST_SPACING, spacing), jnp.where(leapt, 1, turn)
