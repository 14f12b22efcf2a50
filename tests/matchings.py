"""Observed matchings with a known cost, and answers from SciPy to check against."""

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment, linprog


def random_metric(rng, size, full=True):
    root = rng.normal(size=(size, size))
    return root @ root.T / size + 0.3 * np.eye(size) if full else np.diag(rng.uniform(0.3, 3, size))


def metric_costs(matrix, x, y):
    apart = x[..., :, None, :] - y[..., None, :, :]
    return np.sum(apart @ matrix * apart, axis=-1) / 2


def matched(costs, y):
    """`y` in the order of each group's best matching."""
    return np.stack([own[linear_sum_assignment(c)[1]] for c, own in zip(costs, y, strict=True)])


def metric_pairs(seed, matrix, groups=16, pairs=50, noise=0.0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, groups, pairs, len(matrix)))
    return x, matched(metric_costs(matrix, x, y), y) + noise * rng.normal(size=y.shape)


def gap_of(costs):
    return (np.trace(costs) - costs[linear_sum_assignment(costs)].sum()) / len(costs)


def chance_of(allowed):
    plan = allowed.astype(float)
    for _ in range(2000):
        plan /= plan.sum(axis=0, keepdims=True)
        plan /= plan.sum(axis=1, keepdims=True)
    return plan / len(plan)


def least_gap(features, bounds=(-np.inf, np.inf), allowed=None, fixed=None, heading=None, gap=None):
    """The least pooled gap of `features[g] @ theta`, as one linear programme in theta and duals.

    The scale is set by `fixed @ theta == 1`, or else by a saving of 1 on pairing at random. With a
    `heading`, the answer is instead the least `heading @ theta` whose gap is at most `gap`.
    """
    allowed = allowed or [np.ones(table.shape[:2], bool) for table in features]
    count = sum(map(len, features))
    seen = sum(np.trace(table) for table in features) / count
    if fixed is None:
        tables = zip(features, allowed, strict=True)
        fixed = sum(len(f) * np.einsum("ij,ijk", chance_of(a), f) for f, a in tables) / count - seen
    duals = []
    for cells in allowed:
        rows, columns = np.nonzero(cells)
        identity = sparse.eye_array(len(cells), format="csr")
        duals.append(sparse.hstack([identity[rows], identity[columns]]))
    prices = np.vstack([table[cells] for table, cells in zip(features, allowed, strict=True)])
    objective = np.r_[seen, np.full(2 * count, -1 / count)]
    rows, limits = sparse.hstack([-prices, sparse.block_diag(duals)]), np.zeros(len(prices))
    if heading is not None:
        rows, limits = sparse.vstack([rows, objective[None]]), np.append(limits, gap)
        objective = np.r_[heading, np.zeros(2 * count)]
    return linprog(
        objective,
        A_ub=rows,
        b_ub=limits,
        A_eq=np.r_[fixed, np.zeros(2 * count)][None],
        b_eq=[1],
        bounds=[*np.broadcast_to(bounds, (len(seen), 2))] + [(None, None)] * 2 * count,
    ).fun
