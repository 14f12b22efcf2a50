"""Recover the ratio of a diagonal metric from the matchings that it produced."""

import jax

import jaxgap as jg

x, y = jg.datasets.gaussian_mixtures(jax.random.key(0), (8, 100))  # 8 groups of 100 points a side
partners = jg.predict(jg.DiagonalCost([2.0, 1.0]), x, y)  # matched under a hidden metric
observed = jg.Pairs(x, jax.numpy.take_along_axis(y, partners[..., None], axis=1))

weights = jg.fit(jg.DiagonalCost([1.0, 1.0]), observed).cost.weights
print(f"learned ratio {weights[0] / weights[1]:.2f}, true ratio 2.00")
