"""Run by test_sharding.py as each of two `jax.distributed` processes."""

import sys

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding, PartitionSpec
from scipy.optimize import linear_sum_assignment

import jaxgap as jg


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    sharding = NamedSharding(jax.make_mesh((2,), ("batch",)), PartitionSpec("batch"))

    def spread(x):
        return jax.make_array_from_callback(x.shape, sharding, lambda part: x[part])

    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 4, 20, 2)))
    cost = ((x[:, :, None] - y[:, None]) ** 2 @ [3, 1]).astype("float32")
    best = np.array([linear_sum_assignment(c)[1] for c in cost])
    found = jg.assign(spread(cost))
    np.testing.assert_array_equal(process_allgather(found.columns, tiled=True), best)
    with pytest.raises(jg.SolveError, match=r"the first is \[3\]"):
        jg.assign(spread(cost * np.float32([1, 1, 1, np.nan])[:, None, None]))

    y = np.take_along_axis(y, best[..., None], 1)
    model, here, everywhere = (
        jg.DiagonalCost([1, 1]),
        jg.Pairs(x, y),
        jg.Pairs(spread(x), spread(y)),
    )
    gaps = process_allgather(jg.transport_gap(model, everywhere), tiled=True)
    np.testing.assert_allclose(gaps, jg.transport_gap(model, here), atol=1e-6)
    weights = [np.asarray(jg.fit(model, pairs).cost.weights) for pairs in (everywhere, here)]
    np.testing.assert_allclose(*weights, rtol=0.02)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
