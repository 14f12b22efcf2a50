"""Each oracle against SciPy or brute force."""

import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment, linprog

import jaxgap as jg
from benchmarks.oracles import grid, roads, scipy_paths

thorough = pytest.mark.thorough
COUNT = 48


def random_graph(has_cycles, nodes=7, arcs=22):
    """With parallel arcs, and with self loops if it has cycles. The numbering is shuffled."""
    rng = np.random.default_rng(1)
    ends = np.c_[rng.integers(nodes, size=(2, arcs)), [range(nodes - 1), range(1, nodes)]]
    ends = ends if has_cycles else np.sort(ends[:, ends[0] != ends[1]], axis=0)
    return rng.permutation(nodes)[ends]


def simple_paths(tails, heads, here, target, seen=()):
    if here == target:
        yield ()
        return
    for arc in np.flatnonzero(tails == here):
        if heads[arc] not in (*seen, here):
            yield from (
                (arc, *rest)
                for rest in simple_paths(tails, heads, heads[arc], target, (*seen, here))
            )


def families(rng, size):
    """Whole numbers times a power of two, so that float64 or Python's integers sum them exactly."""
    shape = COUNT, size
    small = rng.integers(0, 4, shape)
    return {
        "random": rng.integers(2**22, size=shape) / 2**22,
        "zeros": np.zeros(shape),
        "mostly zeros": rng.integers(2**22, size=shape) / 2**22 * (small == 0),
        "ties": small,
        "offset": 2**23 + small,
        "sentinels": np.where(rng.random(shape) < 0.4, 2.0**100, small + 1),
        "largest": np.where(small == 0, 2.0**127, small * 2.0**110),
        "magnitudes": (small + 1) * 2.0 ** rng.integers(-8, 8, shape),
        "forbidden": np.where(rng.random(shape) < 0.5, np.inf, small),
        "tiny": small * 2.0**-70,
    }


def exact(costs):
    return (
        sum(int(cost * 2**80) for cost in map(float, costs)) if np.isfinite(costs).all() else np.inf
    )


def assert_shortest(tails, heads, ends, costs, found, name):
    for (source, target), own, marks in zip(ends.T, costs, np.asarray(found), strict=True):
        prices = {
            frozenset(p): exact(own[[*p]]) for p in simple_paths(tails, heads, source, target)
        }
        least = min(prices.values(), default=np.inf)
        if least == np.inf:
            assert np.isnan(marks).all(), name
        else:
            assert prices[frozenset(np.flatnonzero(marks))] == least, name


@pytest.mark.accelerator
@pytest.mark.parametrize("has_cycles", [True, False])
def test_paths_match_brute_force(has_cycles, dtype):
    (tails, heads), rng = random_graph(has_cycles), np.random.default_rng(0)
    ends = rng.integers(7, size=(2, COUNT))
    route = jg.ShortestPath(tails, heads, *ends)
    for name, costs in families(rng, len(tails)).items():
        signs = np.where((costs < 2**30) & (not has_cycles), rng.choice([-1, 1], costs.shape), 1)
        costs = (signs * costs).astype(dtype)
        assert_shortest(tails, heads, ends, costs, route(costs, throw=False), name)


@thorough
@pytest.mark.parametrize("has_cycles", [True, False])
def test_wide_costs_keep_their_digits(has_cycles):
    (tails, heads), rng = random_graph(has_cycles), np.random.default_rng(0)
    ends, small = rng.integers(7, size=(2, COUNT)), rng.integers(-4, 4, (COUNT, len(tails)))
    route = jg.ShortestPath(tails, heads, *ends)
    for costs in 2.0**40 + small, 2**40 + small, 1 + small / 2**40, jnp.int32(2**30 + small):
        assert_shortest(tails, heads, ends, np.float64(costs), route(costs, throw=False), costs)


@thorough
@pytest.mark.accelerator
def test_roads_match_dijkstra():
    """Large enough for shortcuts, and for blocks in threads."""
    rng = np.random.default_rng(0)
    tails, heads, lengths = roads(400, rng)
    kept = rng.random(len(tails)) < 0.97  # Some are one-way.
    tails, heads, lengths, ends = (
        tails[kept],
        heads[kept],
        lengths[kept],
        rng.integers(400, size=(2, 197)),
    )
    # Each arc has a parallel one, and each node a loop.
    more = np.r_[tails, tails, range(400)], np.r_[heads, heads, range(400)]
    route, plain = jg.ShortestPath(*more, *ends), scipy_paths(tails, heads)
    noise = rng.uniform(0.5, 1.5, (197, 2 * len(tails) + 400))
    for costs in noise, noise * (noise > 0.9), np.round(3 * noise), 2**20 + noise, noise**40:
        costs = np.float64(np.float32(costs * np.r_[lengths, lengths, np.ones(400)].clip(max=1)))
        least = costs[:, :-400].reshape(197, 2, -1).min(1)
        expected, found = (
            plain(least + 1e-300, *ends),
            np.asarray(route(np.float32(costs), throw=False)),
        )
        reached = expected.any(1) | (ends[0] == ends[1])
        np.testing.assert_array_equal(np.isnan(found[:, 0]), ~reached)
        paid = (found * costs).sum(1)[reached]
        np.testing.assert_allclose(paid, (expected * least).sum(1)[reached], rtol=1e-7)
        assert all(np.bincount(more[1], marks).max() <= 1 for marks in found[reached])
        assert not route.check_feasible(found)[0].failed[reached].any()
    np.testing.assert_array_equal(
        jax.jit(lambda c: route(c, throw=False))(np.float32(costs)), found
    )
    costs[195, 0] = -1
    with pytest.raises(jg.SolveError, match=r"negative .* the first is \[195\]"):
        route(np.float32(costs))


def test_path_errors_name_their_cause():
    route = jg.ShortestPath([0, 1, 1, 3], [1, 0, 2, 2], 0, 2)
    for costs, words, status in [
        ([1, -2, 1, 1], "negative cycle", "INVALID_INPUT"),
        ([1, np.nan, 1, 1], "NaN", "INVALID_INPUT"),
        ([1, 1, np.inf, 1], "target 2 is unreachable from the source 0", "INFEASIBLE"),
    ]:
        with pytest.raises(jg.SolveError, match=words) as caught:
            route(np.float32(costs))
        assert caught.value.status.name == status
    with pytest.raises(ValueError, match=r"needs \(..., 4\)"):
        route([1, 2, 3])
    with pytest.raises(ValueError, match="no node"):
        jg.ShortestPath([0], [1], 0, 2)
    with pytest.raises(ValueError, match="missing"):
        jg.ShortestPath(["a", None], ["b", "c"], "a", "b")
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda tails: jg.ShortestPath(tails, [1], 0, 1))(np.array([0]))


def test_nodes_may_have_any_labels():
    far = 10**12
    route = jg.ShortestPath([far, far, 7], [7, -1, -1], [far, 7], -1)
    expected = route.arcs_of([[far, 7, -1], [7, -1]])
    np.testing.assert_array_equal(expected, [[1, 0, 1], [0, 0, 1]])
    np.testing.assert_array_equal(route(np.float32([1, 3, 1])), expected)
    with pytest.raises(ValueError, match="from -1 to 7, but 0 arcs"):
        route.arcs_of([[-1, 7]])


@pytest.mark.parametrize("column", [list, tuple, pd.Series])
@pytest.mark.parametrize(
    "nodes", [(5, 2**63 + 1, 2**63 + 2), ("depot", 1, "1"), ((0, 0), (0, 1), "end")], ids=str
)
def test_labels_keep_their_values(nodes, column):
    a, b, c = nodes
    route = jg.ShortestPath(column([a, a, b]), column([b, c, c]), a, [c, b])
    assert route.graph.nodes == 3 and route.source.tolist() == [0, 0]
    assert route.target.tolist() == [2, 1]
    assert route.arcs_of([[a, b, c], (a, c)]).tolist() == [[1, 0, 1], [0, 1, 0]]
    with pytest.raises(ValueError, match=r"holds \(7, 7\), which is no node"):
        jg.ShortestPath([(0, 0)], [(0, 1)], (0, 0), (7, 7))


def test_columns_of_labels_may_differ_in_dtype_but_miss_nothing():
    ids = 2**60 + np.arange(4)
    assert jg.ShortestPath(np.uint64(ids[:2]), ids[2:], ids[0], ids[3]).graph.nodes == 4
    for tails in ["a", np.nan], pd.Series(["a", None], dtype="string"), [0, np.nan]:
        with pytest.raises(ValueError, match="missing"):
            jg.ShortestPath(tails, ["b", "c"], "b", "c")


@thorough
@pytest.mark.accelerator
def test_paths_compose():
    tails, heads, _ = grid(3, two_way=True)
    costs, ends = np.float32(np.random.default_rng(0).random((2, 24))), np.arange(9)
    whole = jg.ShortestPath(tails, heads, ends[:, None, None], ends[:, None])(costs)

    def one(source, target, costs):
        return jg.ShortestPath(tails, heads, source, target)(costs)

    nested = jax.vmap(jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None)), (0, None, None))
    np.testing.assert_array_equal(jax.jit(nested)(ends, ends, costs), whole)
    assert not whole[ends, ends].any()
    routes = jg.ShortestPath(tails, heads, ends, 8)
    np.testing.assert_array_equal(jax.vmap(lambda own: own(costs))(routes), whole[:, 8])
    assert routes(np.zeros((0, 1, 24))).shape == (0, 9, 24)
    with pytest.raises(Exception, match="nodes run from 0 to 8"):
        jax.block_until_ready(jax.jit(one)(0, 9, costs[0]))
    mesh = jax.make_mesh((2,), ("batch",))
    sharded = jax.device_put(costs, jax.NamedSharding(mesh, jax.P("batch")))
    np.testing.assert_array_equal(one(0, 8, sharded), whole[0, 8])
    split = jax.shard_map(
        lambda c: one(0, 8, c), mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch")
    )
    np.testing.assert_array_equal(jax.jit(split)(sharded), whole[0, 8])


SUBSETS = np.array([*itertools.product([0, 1], repeat=7)], bool)


def assert_best_subset(is_feasible, costs, found, name):
    for feasible, own, marks in zip(is_feasible, costs, np.asarray(found), strict=True):
        prices = {tuple(subset): exact(own[subset]) for subset in SUBSETS[feasible]}
        if min(prices.values()) == np.inf:
            assert np.isnan(marks).all(), name
        else:
            assert prices[tuple(marks == 1)] == min(prices.values()), name


def signed_families(rng, dtype):
    for name, costs in families(rng, 7).items():
        signs = np.where(costs == np.inf, 1, rng.choice([-1, -1, 1], costs.shape))
        yield name, (signs * costs).astype(dtype)
    yield "wide", rng.integers(4, size=(COUNT, 7)) - 2.0**40


@pytest.mark.accelerator
def test_knapsacks_match_brute_force(dtype):
    rng = np.random.default_rng(0)
    weights, capacity = rng.integers(0, 12, (COUNT, 7)), rng.uniform(0, 30, COUNT)
    fits = weights @ SUBSETS.T <= capacity[:, None]
    for name, costs in signed_families(rng, dtype):
        assert_best_subset(fits, costs, jg.Knapsack(weights, capacity)(costs), name)


def test_top_k_matches_brute_force(dtype):
    rng = np.random.default_rng(0)
    k = rng.integers(8, size=COUNT)
    for name, costs in signed_families(rng, dtype):
        found = jg.TopK(k)(costs, throw=False)
        assert_best_subset(SUBSETS.sum(1) == k[:, None], costs, found, name)
    assert jg.TopK(2)([0.0, -0.0, 0.0, -0.0]).tolist() == [1, 1, 0, 0]


def test_rounding_costs_no_unit_of_capacity():
    assert 0.29 * 100 < 29
    shop = jg.Knapsack(np.array([0.29, 0.07]) * 100, [0.29 * 100, 28.999, np.inf])
    assert shop.weights.tolist() == [29, 7] and shop.capacity.tolist()[:2] == [29, 28]
    traced = jax.jit(lambda room: jg.Knapsack([29, 7], room).capacity)
    assert traced(np.nextafter(np.float32(29), np.float32(0))) == 29


def test_limits_are_refused_at_once():
    with pytest.raises(ValueError, match="past the limit"):
        jg.Knapsack([10**9, 10**9 + 1], 10**9)
    with pytest.raises(ValueError, match="whole numbers"):
        jg.Knapsack([1.5, 2], 3)
    with pytest.raises(jg.SolveError, match="between 0 and the 2 items"):
        jg.TopK(3)([1.0, 2.0])


@thorough
def test_knapsacks_and_top_k_take_traced_arguments():
    costs = -np.float32([3, 2, 2])
    assert jg.Knapsack([3, 2, 2], 10**12)(costs).tolist() == [1, 1, 1]
    assert jg.Knapsack(np.zeros(0), 3)(np.zeros((2, 0))).shape == (2, 0)
    pack = jax.jit(jax.vmap(lambda weights, room: jg.Knapsack(weights, room)(costs), (None, 0)))
    assert pack(np.array([3, 2, 2]), np.array([3, 4.5])).tolist() == [[1, 0, 0], [0, 1, 1]]
    with pytest.raises(Exception, match="max_capacity"):
        jax.block_until_ready(pack(np.array([3, 2, 2]) * 2000, np.array([3, 9000.0])))
    with pytest.raises(jg.SolveError, match="not be negative"):
        jg.Knapsack([3, 2, -2], 3)(costs)
    assert jax.vmap(lambda k: jg.TopK(k)(costs))(np.arange(2)).tolist() == [[0, 0, 0], [1, 0, 0]]


@thorough
def test_assignment_and_transport_match_scipy():
    costs, a, b = np.random.default_rng(0).normal(size=(5, 3, 4)), [3, 1, 2], [1, 2, 2, 1]
    sums = np.r_[np.kron(np.eye(3), np.ones(4)), np.tile(np.eye(4), 3)]
    matchings, plans = jg.AssignmentOracle()(costs), jg.TransportOracle(a, b)(costs)
    for cost, matching, plan in zip(costs, matchings, plans, strict=True):
        np.testing.assert_array_equal(np.nonzero(matching), linear_sum_assignment(cost))
        np.testing.assert_allclose(plan.ravel(), linprog(cost.ravel(), A_eq=sums, b_eq=a + b).x)
    with pytest.raises(RuntimeError, match="differentiate `transport`"):
        jax.grad(lambda a: jg.TransportOracle(a, b)(costs).sum())(np.float32(a))


@thorough
@pytest.mark.parametrize("oracle", [jg.AssignmentOracle, lambda: jg.TransportOracle(np.ones(6))])
def test_an_offset_blurs_no_matching(oracle):
    small = np.random.default_rng(0).integers(6, size=(COUNT, 6, 6))
    least = [own[linear_sum_assignment(own)].sum() for own in small]
    wide = np.int32(2**30 + small), 2.0**40 + small, 1 + small / 2**40
    for costs in *wide, np.float32(2**24 - 6 + small), np.float32(2**20 + small / 8):
        np.testing.assert_array_equal((oracle()(costs) * small).sum((1, 2)), least)


def test_a_function_may_write_to_its_costs_and_gets_all_their_digits():
    def cheapest(costs):
        costs[0] = np.inf
        return costs == costs.min()

    assert jg.Oracle(cheapest)(2**40 + np.array([0, 2, 1])).tolist() == [0, 0, 1]


def test_a_host_solver_does_not_wrap_integers_round():
    with pytest.raises(Exception, match="1099511627776, which does not fit the int32"):
        jax.block_until_ready(jg.host_solver(lambda _: 2**40, np.int32(0))(1.0))


@pytest.mark.parametrize("batched", [False, True])
def test_a_host_solver_shares_a_nested_batch_among_threads(batched):
    meeting, shapes = threading.Barrier(2, timeout=60), []

    def solve(costs, shift, scale):
        meeting.wait()  # It passes only if two problems are in one callback, on two threads.
        shapes.append(costs.shape)
        return {"order": np.argsort(costs), "total": scale * costs.sum(-1) + shift}

    like = {"order": [0, 1, 2], "total": 0.0}
    on_host = jg.host_solver(solve, like, batched=batched, threads=2)
    both = jax.vmap(jax.vmap(lambda costs, shift: on_host(costs, shift, 2), (0, None)), (None, 0))
    costs, shifts = np.float32([[3, 1, 2], [1, 2, 0]]), np.float32([0, 10, 20])
    found = jax.jit(both)(costs, shifts)
    np.testing.assert_array_equal(found["order"], [np.argsort(costs)] * 3)
    np.testing.assert_array_equal(found["total"], 2 * costs.sum(1) + shifts[:, None])
    assert shapes == ([(3, 3)] * 2 if batched else [(3,)] * 6)
    assert both(costs[:0], shifts)["order"].shape == (3, 0, 3)
