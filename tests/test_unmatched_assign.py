"""`assign` with `unmatched`, against SciPy on a larger matrix and against exact enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgap as jg
from tests.partial_oracles import best_partial, exact_total

inf = np.inf
B = np.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]], "float32")
COUNT = 96


def problems(shape, dtype="float32"):
    """Costs of both signs with many pairs forbidden, and prices of both signs."""
    rng = np.random.default_rng(shape)
    cost = rng.normal(size=(COUNT, *shape)) + 1
    cost[rng.random(cost.shape) < rng.random((COUNT, 1, 1))] = inf
    prices = (rng.normal(size=(COUNT, size)) + 3 * rng.random((COUNT, 1)) for size in shape)
    return rng, cost.astype(dtype), tuple(side.astype(dtype) for side in prices)


def assert_proved(cost, rows, columns, value, u, v):
    tolerance = 100 * float(np.finfo(u.dtype).eps)
    assert value == pytest.approx(best_partial(cost.astype(float), rows, columns)[1], abs=tolerance)
    assert u.sum() + v.sum() == pytest.approx(value, abs=2 * tolerance)
    assert (u[:, None] + v <= cost + tolerance).all() and (u <= rows).all() and (v <= columns).all()


def test_known_answers():
    gated = np.array([[1, inf, inf], [2, inf, inf], [3, 4, 5]], "float32")
    for cost, unmatched, columns, value in [
        (B, 0.25, [-1, 1, -1], 1),
        (B, 2, [1, 0, 2], 5),
        (gated, (10, 0), [0, -1, 1], 15),
        (gated, "fewest", [0, -1, 1], 5),
        (B + inf, 1, [-1] * 3, 6),
        (B + inf, "fewest", [-1] * 3, 0),
        (B, (inf, -9), [1, 0, 2], 5),
        (B[:0], 2, [], 6),
        (B[:, :0], 2, [-1] * 3, 6),
    ]:
        found = jg.assign(cost, unmatched=unmatched)
        assert (found.columns.tolist(), found.value, found.status) == (columns, value, 0)
        assert unmatched == "fewest" or found.row_duals.sum() + found.column_duals.sum() == value
    assert jg.assign(B, unmatched=1.25).value == 4.5
    # Matching in full and then dropping the dear pairs would keep the wrong ones.
    assert jg.assign([[0.1, 0.45], [0.45, 0.9]], unmatched=0.25).columns.tolist() == [0, -1]


def test_masked_and_maximised_with_a_price_for_each(dtype):
    shape = (5, 7) if dtype == "float32" else (7, 5)
    rng, cost, prices = problems(shape, dtype)
    masks = [rng.random((COUNT, size)) < rng.random((COUNT, 1)) + 0.4 for size in shape]
    padded = np.where(masks[0][:, :, None] & masks[1][:, None], -cost, np.nan)
    scores = tuple(np.where(mask, -side, np.nan) for mask, side in zip(masks, prices, strict=True))
    found = jax.device_get(jg.assign(padded, True, *masks, unmatched=scores))
    for k, (i, j) in enumerate(zip(*masks, strict=True)):
        u, v, real = -found.row_duals[k], -found.column_duals[k], cost[k][i][:, j]
        assert_proved(real, prices[0][k, i], prices[1][k, j], -found.value[k], u[i], v[j])
        assert not u[~i].any() and not v[~j].any() and (found.columns[k, ~i] == -1).all()


@pytest.mark.parametrize("shape", [(6, 6), pytest.param((7, 5), marks=pytest.mark.thorough)])
def test_huge_prices_cost_no_digits(shape):
    rng, cost, prices = problems(shape)
    huge = 10 ** rng.choice([4.0, 8, 20, 30, 37], (COUNT, 1)).astype("float32")
    shares = rng.choice([0, 0.5, 1], (2, COUNT, 1))
    rows, columns = (
        np.where(rng.random(side.shape) < share, huge, side)
        for side, share in zip(prices, shares, strict=True)
    )
    found = np.asarray(jg.assign(cost, unmatched=(rows, columns)).columns)
    for *problem, chosen in zip(cost, rows, columns, found, strict=True):
        assert exact_total(*problem, chosen) - exact_total(*problem) < 2e-3


def test_fewest_makes_the_most_pairs_at_the_least_cost():
    _, cost, _ = problems((6, 6))
    found = jax.device_get(jg.assign(cost, unmatched="fewest"))
    for k, table in enumerate(cost):
        best, total = best_partial(table.astype(float), 1e3, 1e3)
        assert (found.columns[k] < 0).sum() == (best < 0).sum()
        assert found.value[k] == pytest.approx(total - 2e3 * (best < 0).sum(), abs=1e-5)
        u, v, left = found.row_duals[k], found.column_duals[k], found.columns[k] < 0
        assert (u[:, None] + v <= table + 1e-4).all() and (u[left] >= u.max() - 1e-4).all()


@pytest.mark.thorough
def test_float64_and_integers_keep_their_digits():
    whole = B.astype("int32") + 2**30
    traced = jax.jit(lambda cost, price: jg.assign(cost, unmatched=(price + 2**29, 2**29)).columns)
    for price, columns in [(1, [-1, 1, -1]), (4, [1, 0, 2])]:
        assert traced(whole, price).tolist() == columns
        far = jg.assign(B.astype(float) + 2**40, unmatched=2**39 + price / 2)
        assert far.columns.tolist() == columns
    assert jg.assign(B, unmatched=1e300).columns.tolist() == [1, 0, 2]


def test_gradients_mark_the_pairs_and_what_is_left_out():
    def value(cost, rows, price):
        return jg.assign(cost, unmatched=(rows, price)).value

    slopes = jax.jit(jax.vmap(jax.grad(value, (0, 1, 2)), (None, None, 0)))
    of_cost, of_rows, of_price = slopes(B, jnp.full(3, 0.25), jnp.array([0.25, 9]))
    np.testing.assert_array_equal(of_cost, [np.diag([0, 1, 0]), np.eye(3)[[1, 0, 2]]])
    assert of_rows.tolist() == [[1, 0, 1], [0, 0, 0]] and of_price.tolist() == [2, 0]


@pytest.mark.thorough
def test_large_warm_and_sharded_problems():
    rng = np.random.default_rng(0)
    cost = rng.random((4, 120, 120), "float32")
    prices = tuple(rng.random((2, 4, 120), "float32") * np.float32([[0.01], [0.05], [0.3], [1]]))
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))
    sharded = jax.device_put(cost, NamedSharding(mesh, PartitionSpec("batch")))
    cold = jax.device_get(jg.assign(sharded, unmatched=prices))
    warm = jax.device_get(jg.assign(cost, init=cold.column_duals, unmatched=prices))
    for found in (cold, warm):
        for one in zip(
            cost, *prices, found.value, found.row_duals, found.column_duals, strict=True
        ):
            assert_proved(*one)


def test_bad_input_names_its_cause():
    for unmatched, message in [
        ("most", "or 'fewest', not 'most'"),
        (True, "not True"),
        ((1, 2, 3), r"a tuple \(rows, columns\)"),
        (np.ones(3), r"one array of shape \(3,\)"),
        ((np.ones(2), 1), "disagree on the rows"),
        (np.nan, "`unmatched` holds NaN"),
        ((1, -inf), "`unmatched` holds NaN or -inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.assign(B, unmatched=unmatched)
    stranded = B + np.float32([[0], [inf], [0]])
    for cost, unmatched, message in [
        (B * np.nan, 1, "Invalid cost"),
        (B - inf, "fewest", "Invalid cost"),
        (stranded, (inf, 0), "prices at"),
        (stranded, None, "unmatched='fewest'"),
    ]:
        with pytest.raises(jg.SolveError, match=message):
            jg.assign(cost, unmatched=unmatched)
