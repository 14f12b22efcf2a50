"""Hard worst-case problems, and their answers in NumPy's widest float.

An oracle takes `(p, loss, radius)`, with `p` summing to one, and gives the worst distribution.
"""

from itertools import pairwise

import numpy as np

WIDE = np.longdouble


def hard_weights(rng, n):
    weights = [
        np.ones(n),
        rng.random(n),
        rng.integers(0, 4, n) + 0.0,
        10 ** rng.uniform(-12, 0, n),
        np.exp(8 * rng.normal(size=n).clip(-4, 4)),
        np.r_[10 ** rng.uniform(-25, -3), np.ones(n - 1)],
        np.r_[10 ** rng.uniform(-20, -3, n - 1), 1],
    ][rng.integers(7)]
    weights[-1] = weights[-1] or 1
    return weights


def hard_losses(rng, n, dtype):
    normal, eps = rng.normal(size=n), np.finfo(dtype).eps
    loss = [
        normal,
        normal.round(),
        np.exp(4 * normal),
        1 - eps * rng.integers(0, 7, n),
        10 ** rng.uniform(-12, 12, n) * np.sign(normal),
        1e6 + normal,
        -rng.random(n),
    ][rng.integers(7)]
    if rng.random() < 0.5:  # The first point is often a light one.
        loss[0] = rng.choice([0, 1e4, 1e8, 1e15, -1e9, -1e25])
    return loss * rng.choice([1, 1, 1, 2.0**-70, 2.0**30])


def hard_radius(rng, least=-9):
    usual = 10 ** rng.uniform(-3, 0.5)
    rare = rng.choice([0, 1 / 3, 0.5, 1, 2, 1e30, np.inf])
    return [usual, usual, 10 ** rng.uniform(least, 3), rare][rng.integers(4)]


def hard_problems(seed, count, n, dtype, least_radius=-9):
    rng = np.random.default_rng(seed)
    rows = [
        (hard_weights(rng, n), hard_losses(rng, n, dtype), hard_radius(rng, least_radius))
        for _ in range(count)
    ]
    return [np.array(column, dtype) for column in zip(*rows, strict=True)]


def hard_costs(rng, n, m):
    """Every row has a finite cost, and most have a zero."""
    x, y = rng.normal(size=(2, max(n, m)))
    cost = [
        rng.random((n, m)),
        rng.integers(1, 4, (n, m)) + 0.0,
        10 ** rng.uniform(-9, 9, (n, m)),
        (x[:n, None] - y[:m]) ** 2,
    ][rng.integers(4)]
    cost[rng.random((n, m)) < rng.choice([0, 0.2, 0.7])] = rng.choice([1e9, 1e30, np.inf])
    cost[np.arange(n), np.arange(n) % m] = 0
    return cost


def root(function, low, high):
    """Where an increasing function passes zero, by bisection."""
    low, high = WIDE(low), WIDE(high)
    for _ in range(72):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) < 0 else (low, middle)
    return low


def on_support(oracle):
    def solve(p, loss, radius):
        q = np.zeros_like(p)
        q[p > 0] = oracle(p[p > 0], loss[p > 0], radius)
        return q

    return solve


@on_support
def kl(p, loss, radius):
    def tilted(log_steepness):
        score = np.exp(log_steepness) * loss
        score = np.exp(log_steepness) * (loss - loss[(score + np.log(p)).argmax()])
        score = np.exp(log_steepness) * (loss - loss.max()) if score.max() > 1e3 else score
        q = p * np.exp(score)
        total, surplus = q.sum(), p @ np.expm1(score)
        return q / total, q @ score / total - (np.log1p(surplus) if total > 0.5 else np.log(total))

    return p if radius == 0 else tilted(root(lambda x: tilted(x)[1] - radius, -150, 150))[0]


@on_support
def chi_square(p, loss, radius):
    """The closed form on the highest losses, as many as keep a positive mass."""
    levels = np.unique(loss)

    def solve(lowest):
        kept = p * (loss >= lowest)
        mass, lead = kept.sum(), loss - loss[kept.argmax()]
        lead = lead - kept @ lead / mass
        room, spread = radius * mass - p[loss < lowest].sum(), kept @ lead**2 / mass
        slope = np.sqrt(max(room, 0) / spread) if spread else 0
        return kept / mass * (1 + slope * lead)

    low, high, radius = -1, len(levels) - 1, min(radius, 1e300)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if solve(levels[middle]).min() < 0 else (low, middle)
    return solve(levels[high])


def first_mass(p, order, mass):
    """The part of `p` that sums to `mass`, taken in this order."""
    part, before = np.zeros_like(p), np.r_[0, p[order].cumsum()[:-1]]
    part[order] = np.clip(mass - before, 0, p[order])
    return part


def total_variation(p, loss, radius):
    order = loss.argsort()
    moved = first_mass(p, order, min(radius, 1)) if radius < 1 else p
    return p - moved + moved.sum() * (np.arange(len(p)) == order[-1])


def cvar(p, loss, tail):
    return p if tail >= 1 else first_mass(p, (-loss).argsort(), tail) / tail


def wasserstein(p, cost, loss, radius):
    """The mass on each move. Steps along each row's concave hull are bought, the steepest first."""
    loss, plan, steps = np.broadcast_to(loss, cost.shape), np.zeros_like(cost), []
    for i in np.flatnonzero(p):
        hull = []

        def slope(a, b, i=i):
            return (loss[i, b] - loss[i, a]) / (cost[i, b] - cost[i, a])

        for j in np.lexsort((-loss[i], cost[i])):
            if cost[i, j] < np.inf and (not hull or loss[i, j] > loss[i, hull[-1]]):
                while len(hull) > 1 and slope(*hull[-2:]) <= slope(hull[-1], j):
                    hull.pop()
                hull.append(j)
        plan[i, hull[0]], radius = p[i], radius - p[i] * cost[i, hull[0]]
        steps += [(slope(a, b), i, a, b) for a, b in pairwise(hull)]
    for _, i, a, b in sorted(steps, reverse=True):
        moved = np.clip(radius / (cost[i, b] - cost[i, a]), 0, plan[i, a])
        plan[i, a], plan[i, b] = plan[i, a] - moved, plan[i, b] + moved
        if moved < p[i]:
            break
        radius -= moved * (cost[i, b] - cost[i, a])
    return plan


def value_error(oracle, weights, loss, radius, value, q, tolerance, reach=None):
    """How many times the allowance `value` and the expected loss under `q` are off.

    That is `tolerance` of the expected absolute loss, and what that share of the radius buys.
    """
    p, loss, q = weights.astype(WIDE) / weights.sum(dtype=WIDE), loss.astype(WIDE), q.astype(WIDE)
    reached = loss[p > 0 if reach is None else reach]
    centre = np.clip(0, reached.min(), reached.max())
    loss, radius = loss - centre, WIDE(radius)
    answers = [oracle(p, loss, radius * (1 + side * WIDE(tolerance))) for side in (-1, 1)]
    low, high = sorted((answer * loss).sum() for answer in answers)
    allowance = tolerance * max((answer * abs(loss)).sum() for answer in answers)
    allowance += tolerance**3 * abs(centre) + 100 * np.finfo(value.dtype).tiny
    last_digit = abs(np.spacing(value))
    return max(
        (max(low - found, found - high) - slack) / allowance
        for found, slack in ((value - WIDE(centre), last_digit), ((q * loss).sum(), 0))
    )
