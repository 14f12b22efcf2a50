"""Explore the gap loss between two Gaussian mixtures: `python -m jaxgap.explorer`.

The cost is (theta dx^2 + dy^2) / 2, and the observed pairing is the optimal one at theta = 1.
"""

import argparse
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap import datasets, plot
from jaxgap._analysis.curve import GapCurve, gap_curve
from jaxgap._core.double_word import DoubleWord
from jaxgap._costs.diagonal import DiagonalCost
from jaxgap._data.pairs import Pairs
from jaxgap._solvers.assignment.match import match

try:
    import matplotlib.pyplot as plt
    from matplotlib.collections import LineCollection
    from matplotlib.widgets import Button, CheckButtons, Slider
except ImportError:
    raise ImportError(
        "The explorer needs matplotlib: install jaxgap with its `plot` extra."
    ) from None

THETAS, SIZES = (0.2, 2.6), (10, 400)
COMPARED = {10: "tab:purple", 40: "tab:olive", 120: "tab:pink", 400: "tab:brown"}
MOST_SEGMENTS = 120
# A small sample's curve is quick to trace to its last kink.
EXACT_UP_TO, TOLERANCE = 50, 2e-4


class Sample:
    """One draw of both clouds. Smaller sizes mask its tail, so that they share one compilation."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.x, self.y = map(np.asarray, datasets.gaussian_mixtures(jax.random.key(seed), SIZES[1]))
        self._curves: dict[int, GapCurve] = {}

    def pairing(self, theta: float, n: int) -> np.ndarray:
        """The partners of the first `n` sources among the first `n` targets."""
        return np.asarray(_pairing(self.x, self.y, float(theta), n))[:n]

    def curve(self, n: int) -> GapCurve:
        if n not in self._curves:
            partners = np.concatenate([self.y[self.pairing(1, n)], self.y[n:]])
            observed = Pairs(self.x, partners, mask=np.arange(SIZES[1]) < n)
            start, stop = (DiagonalCost([theta, 1]) for theta in THETAS)
            self._curves[n] = gap_curve(start, stop, observed, TOLERANCE * (n > EXACT_UP_TO))
        return self._curves[n]

    def segments(self, theta: float, n: int) -> list[np.ndarray]:
        """The pairs to draw."""
        pairs = np.stack([self.x[:n], self.y[self.pairing(theta, n)]], axis=1)
        return list(pairs[:MOST_SEGMENTS])


@jax.jit
def _pairing(x: Array, y: Array, theta: Array, n: Array) -> Array:
    # Centring each cloud changes no pairing, and keeps more digits.
    costs = DiagonalCost(jnp.array([theta, 1])).pairwise(x - x.mean(0), y - y.mean(0))
    return match(DoubleWord(costs), jnp.arange(len(x)) < n, jnp.arange(len(y)) < n).columns


def _as_theta(t: Array) -> np.ndarray:
    return THETAS[0] + (THETAS[1] - THETAS[0]) * np.asarray(t)


class Explorer:
    """The figure and its controls. Keep a reference to it, or the controls stop responding."""

    def __init__(self, theta: float = 1.6, n: int = 120, seed: int = 0) -> None:
        self.sample = Sample(seed)
        self.figure = plt.figure(figsize=(12, 6))
        self.left = self.figure.add_axes((0.04, 0.28, 0.5, 0.64))
        self.right = self.figure.add_axes((0.62, 0.28, 0.36, 0.64))

        def box(*bounds: float) -> Any:
            return self.figure.add_axes(bounds)  # pyright: ignore[reportCallIssue, reportArgumentType]

        self.theta = Slider(box(0.06, 0.12, 0.44, 0.04), "θ", *THETAS, valinit=theta, valfmt="%.2f")
        # The slider holds log n, so that equal moves multiply n by the same factor.
        low, high = map(math.log, SIZES)
        self.size = Slider(box(0.06, 0.05, 0.44, 0.04), "n", low, high, valinit=math.log(n))
        options = ["Reference pairs", "Compare sample sizes"]
        self.options = CheckButtons(box(0.62, 0.04, 0.2, 0.13), options, useblit=False)
        self.resample = Button(box(0.85, 0.07, 0.13, 0.07), "New sample", useblit=False)

        self._background = None
        self.theta.drawon = self.size.drawon = False
        self.theta.vline.remove()
        self.size.vline.remove()
        self.theta.on_changed(lambda _: self._move_theta())
        self.size.on_changed(lambda _: self._redraw())
        self.options.on_clicked(lambda _: self._redraw())
        self.resample.on_clicked(lambda _: self._draw_new_sample())
        self.figure.canvas.mpl_connect("draw_event", self._keep_background)
        self._redraw()

    @property
    def n(self) -> int:
        return round(math.exp(self.size.val))

    def _draw_new_sample(self) -> None:
        self.sample = Sample(self.sample.seed + 1)
        self._redraw()

    def _redraw(self) -> None:
        with_reference, compared = self.options.get_status()
        self.size.valtext.set_text(str(self.n))
        self._draw_clouds(with_reference)
        self._draw_curves(compared)
        # These alone follow theta. They are drawn over a saved copy of the rest, which is quick.
        slider = [self.theta.poly, *self.theta.ax.lines, self.theta.valtext]
        self._moving = [*self.left.collections[:3], self.marker, *slider]
        for artist in self._moving:
            artist.set_animated(self.figure.canvas.supports_blit)
        self._background = None
        self._move_theta()

    def _draw_clouds(self, with_reference: bool) -> None:
        self.left.clear()
        plot.pairing(self.sample.x[: self.n], self.sample.y[: self.n], ax=self.left)
        self.pairs: Any = self.left.collections[0]
        self.pairs.set_label("optimal pairing")
        if with_reference:
            style: Any = {"colors": "grey", "linestyles": "dashed", "linewidths": 0.7}
            segments = self.sample.segments(1, self.n)
            self.left.add_collection(LineCollection(segments, label="pairing at θ = 1", **style))
        self.left.set(xlim=(-10.5, 9.5), ylim=(-5.5, 5.9), title="Two mixtures and their pairing")
        self.left.legend(loc="upper left", ncols=2)

    def _draw_curves(self, compared: bool) -> None:
        self.right.clear()
        curve = self.sample.curve(self.n)
        plot.gap_curve(curve, THETAS, ax=self.right, color="teal", lw=2, label=f"n = {self.n}")
        for n, color in COMPARED.items():
            if compared and n != self.n:
                other = self.sample.curve(n)
                self.right.plot(_as_theta(other.t), other.gap, color=color, lw=1, label=f"n = {n}")
        low, high = _as_theta(curve.zero_interval)
        title = f"Gap loss: zero on [{low:.3f}, {high:.3f}], error ≤ {float(curve.error):.1e}"
        self.right.set(xlim=THETAS, xlabel="θ", title=title)
        self.right.legend(loc="upper center")
        (self.marker,) = self.right.plot([], [], "o", color="crimson", clip_on=False, zorder=4)

    def _move_theta(self) -> None:
        theta, curve = self.theta.val, self.sample.curve(self.n)
        self.pairs.set_segments(self.sample.segments(theta, self.n))
        gap = np.interp(theta, _as_theta(curve.t), curve.gap)
        self.marker.set_data([theta], [gap])
        canvas: Any = self.figure.canvas
        if self._background is None:
            canvas.draw_idle()
            return
        canvas.restore_region(self._background)
        self._draw_moving()
        canvas.blit(self.figure.bbox)

    def _keep_background(self, _: Any) -> None:
        canvas: Any = self.figure.canvas
        if canvas.is_saving() or not canvas.supports_blit:
            self._background = None
            return
        self._background = canvas.copy_from_bbox(self.figure.bbox)
        self._draw_moving()

    def _draw_moving(self) -> None:
        for artist in self._moving:
            self.figure.draw_artist(artist)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m jaxgap.explorer", description=__doc__)
    parser.add_argument("--save", metavar="FILE", help="write the figure and open no window")
    parser.add_argument("--theta", type=float, default=1.6, help=f"from {THETAS[0]} to {THETAS[1]}")
    parser.add_argument("--n", type=int, default=120, help=f"points, from {SIZES[0]} to {SIZES[1]}")
    parser.add_argument("--seed", type=int, default=0, help="of the first sample")
    options = parser.parse_args(arguments)
    for name, (low, high) in (("theta", THETAS), ("n", SIZES)):
        if not low <= getattr(options, name) <= high:
            parser.error(f"--{name} must be from {low} to {high}")
    if options.save:
        plt.switch_backend("agg")
    explorer = Explorer(options.theta, options.n, options.seed)
    if explorer.figure.canvas.required_interactive_framework:
        plt.get_current_fig_manager().set_window_title("jaxgap explorer")  # pyright: ignore[reportOptionalMemberAccess]
        plt.show()
        return
    path = options.save or "explorer.png"
    try:
        explorer.figure.savefig(path)
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot write {path}: {error}\n")
    print(f"Saved {path}" if options.save else f"No window could open, so the figure is in {path}")


if __name__ == "__main__":
    main()
