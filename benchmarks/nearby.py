"""`worst_case_nearby` against closed forms, against projected gradients, and beside skwdro.

python -m benchmarks.nearby [forms] [network] [training]
"""

import sys
import warnings
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

import jaxgap as jg
from benchmarks.harness import hardware, peer, print_table, time_best, time_once

LOSSES = {
    "squared": lambda score, y: (score - y) ** 2,
    "logistic": lambda score, y: jnp.logaddexp(0, -y * score),
    "hinge": lambda score, y: jnp.maximum(1 - y * score, 0),
    "absolute": lambda score, y: jnp.abs(score - y),
}


def linear(kind, theta, x, y):
    return LOSSES[kind](x @ theta[1:] + theta[0], y)


def distance(order):
    return lambda x, y: jnp.linalg.norm(x - y, order)


def closed_form(kind, theta, x, y, radius, dual=2):
    """Under the squared distance for the squared loss, and under a distance for the others."""
    mean, slope = linear(kind, theta, x, y).mean(), jnp.linalg.norm(theta[1:], dual)
    return (mean**0.5 + radius**0.5 * slope) ** 2 if kind == "squared" else mean + radius * slope


def form_rows(count=60):
    cases = [("squared", 2, 2), ("logistic", 2, 2), ("hinge", 1, np.inf), ("absolute", np.inf, 1)]
    for kind, order, dual in cases:
        cost = None if kind == "squared" else distance(order)

        @jax.jit
        def shortfalls(theta, x, y, radius, kind=kind, cost=cost, dual=dual):
            loss = partial(linear, kind, theta)
            found = jg.worst_case_nearby(loss, x, y, radius=radius, cost=cost).value
            exact = closed_form(kind, theta, x, y, radius, dual)
            return jnp.abs(exact - found) / jnp.array([exact, exact - loss(x, y).mean()])

        rng, errors = np.random.default_rng(1), []
        for _ in range(count):
            unit = 10 ** rng.uniform(-3, 3)
            x, theta = rng.standard_t(4, (300, 20)), rng.normal(size=21) / 4
            y = x @ theta[1:] + rng.normal(size=300) * 10 ** rng.uniform(-2, 1)
            y = np.sign(y) if kind in ("logistic", "hinge") else y
            radius = (unit * 10 ** rng.uniform(-2.5, 1)) ** (2 if kind == "squared" else 1)
            errors.append(shortfalls(np.r_[theta[0], theta[1:] / unit], x * unit, y, radius))
        name = "squared 2-norm" if cost is None else f"{order}-norm"
        yield kind, name, *map(float, np.max(errors, axis=0))


def network_rows():
    images, labels = load_digits(return_X_y=True)
    images = np.float32(images / 16)
    params, rest = eqx.partition(eqx.nn.MLP(64, 10, 64, 2, key=jax.random.key(0)), eqx.is_array)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(eqx.combine(params, rest)(x), y)

    def fitted(params):
        return jax.vmap(partial(loss, params))(images[:1000], labels[:1000]).mean()

    adam = optax.adam(0.01)
    params = jg.minimize(fitted, params, optimizer=adam, max_steps=60, throw=False).params
    x, y = images[1000:1064], labels[1000:1064]
    losses = partial(jax.vmap(partial(loss, params)), y=y)

    @partial(jax.jit, static_argnums=1)
    def projected(reach, steps):
        """Each sample's loss and cost after ascent within a ball and the pixels' range."""

        def step(_, z):
            slope = jax.grad(lambda z: losses(z).sum())(z)
            size = jnp.linalg.norm(slope, axis=1, keepdims=True) + 1e-30
            move = jnp.clip(z + 2.5 * reach / steps * slope / size, 0, 1) - x
            return x + move * jnp.minimum(1, reach / jnp.linalg.norm(move, axis=1, keepdims=True))

        z = jax.lax.fori_loop(0, steps, step, x)
        return losses(z), ((z - x) ** 2).sum(axis=1)

    @jax.jit
    def ours(radius):
        return jg.worst_case_nearby(partial(loss, params), x, y, radius=radius, bounds=(0, 1)).value

    def ladder():
        return [projected(reach, 100) for reach in np.geomspace(0.02, 8, 40).tolist()]

    jax.block_until_ready([ours(1.0), projected(1.0, 20), projected(1.0, 100)])
    slow, rungs = time_best(ladder)
    values, costs = np.array([(losses(x), np.zeros(len(x))), *rungs]).transpose(1, 2, 0)
    for radius in (0.01, 0.1, 1.0):
        seconds, value = time_best(partial(ours, radius))
        quick, (plain, _) = time_best(partial(projected, radius**0.5, 20))
        ball = jg.WassersteinAmbiguitySet.from_candidates(None, costs, radius)
        found = (value, seconds), (plain.mean(), quick), (ball.worst_case_expectation(values), slow)
        yield radius, *(f"{value:.3g} in {1e3 * time:.3g} ms" for value, time in found)


def training_rows(models):
    """Each answer is judged by the closed form, over its least value."""
    cases = [
        ("Diabetes, squared loss", load_diabetes, "squared", 0.3, "LinearRegression", 2),
        (
            "Breast cancer, logistic loss",
            load_breast_cancer,
            "logistic",
            0.1,
            "LogisticRegression",
            1,
        ),
    ]
    for name, load, kind, reach, estimator, power in cases:
        x, y = load(return_X_y=True)
        x = (x - x.mean(axis=0)) / x.std(axis=0)
        y = (y - y.mean()) / y.std() if kind == "squared" else 2.0 * y - 1
        judge = jax.jit(partial(closed_form, kind, x=x, y=y, radius=reach**power))
        start = np.full(x.shape[1] + 1, 0.1, "float32")
        least = optimize.minimize(jax.value_and_grad(judge), start, jac=True, tol=1e-9).fun
        ball = {"radius": reach**power, "cost": None if power == 2 else distance(2)}

        def risk(theta, data, kind=kind, ball=ball):
            return jg.worst_case_nearby(partial(linear, kind, theta), *data, **ball).value

        def ours(start=start, data=(x, y), risk=risk):
            return jg.minimize(risk, 0 * start, data, progress=False).params

        first, _ = time_once(ours)
        seconds, theta = time_best(ours)
        yield name, "jaxgap", seconds, float(judge(theta) / least - 1), None, first
        # Its general solver has no sampler for a distance that is not squared.
        for solver in ("dedicated", "entropic_torch")[:power] if models else ():
            model = getattr(models, estimator)(reach, cost=f"t-NLC-2-{power}", solver=solver)
            theirs, _ = time_best(partial(model.fit, x, y))
            theta = np.r_[np.ravel(model.intercept_), np.ravel(model.coef_)]
            excess = float(judge(theta) / least - 1)
            yield name, f"skwdro, `{solver}`", theirs, excess, theirs / seconds, None


def main(parts):
    print(hardware())
    if "forms" in parts:
        print_table(["Loss", "Cost", "Largest error of the value", "Of the gain"], form_rows())
    if "network" in parts:
        print_table(["Radius", "jaxgap", "20 steps of PGD", "PGD at 40 radii"], network_rows())
    if "training" in parts:
        warnings.simplefilter("ignore")
        header = ["Problem", "Solver", "Seconds", "Excess", "Speed-up", "First call s"]
        print_table(header, training_rows(peer("skwdro.linear_models")))


if __name__ == "__main__":
    main(sys.argv[1:] or ["forms", "network", "training"])
