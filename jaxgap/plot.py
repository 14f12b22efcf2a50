"""Pictures of pairings, gap curves, fits, metrics and worst cases.

Each function draws on the matplotlib axes `ax`, or on those of a new figure, and returns them.
They need the `plot` extra.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgap._ambiguity.base import WorstCase
from jaxgap._analysis.curve import GapCurve
from jaxgap._core.inputs import as_numbers
from jaxgap._costs.quadratic import AbstractQuadraticCost
from jaxgap._fit.result import Fit
from jaxgap._optimize.minimize import Minimum

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["gap_curve", "history", "metric", "pairing", "worst_case"]

# More bars than this are thinner than a line, and take seconds to draw.
_MOST_BARS = 100


def pairing(
    x: Any, y: Any, columns: Any = None, *, max_segments: int = 120, ax: "Axes | None" = None
) -> "Axes":
    """Two clouds in the plane, with a segment from `x[i]` to `y[columns[i]]`.

    Args:
        x: Points of shape `(n, 2)`.
        y: Points of shape `(m, 2)`.
        columns: Each row's partner, or -1 for none, as `assign` gives. The default is `y[i]`.
        max_segments: Only this many pairs are joined: the first ones.
        ax: Where to draw.

    Examples:
        >>> ax = jg.plot.pairing([[0, 0], [0, 1]], [[1, 0], [1, 1]], columns=[1, 0])
        >>> len(ax.collections[0].get_segments())
        2
    """
    x, y = _array("x", x), _array("y", y)
    if x.shape[1:] != (2,) or y.shape[1:] != (2,):
        raise ValueError(f"`x` and `y` have shapes {x.shape} and {y.shape}, but need (points, 2).")
    columns = np.arange(len(y)) if columns is None else _array("columns", columns)
    if columns.shape != (len(x),) or columns.dtype.kind not in "iu" or np.any(columns >= len(y)):
        raise ValueError(
            f"`columns` must give each of the {len(x)} rows of `x` a row of `y`, or -1."
        )
    ax = _axes(ax)
    from matplotlib.collections import LineCollection

    segments = list(np.stack([x, y[columns]], axis=1)[columns >= 0][:max_segments])
    ax.add_collection(LineCollection(segments, colors="teal", linewidths=0.8, alpha=0.6))
    ax.scatter(x[:, 0], x[:, 1], s=14, color="tab:blue", marker="o", label="source", zorder=3)
    ax.scatter(y[:, 0], y[:, 1], s=14, color="tab:orange", marker="s", label="target", zorder=3)
    ax.set_aspect("equal")
    return ax


def gap_curve(
    curve: GapCurve, span: tuple[float, float] = (0, 1), *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """A gap curve, with the interval where it is zero shaded.

    Args:
        curve: What `jaxgap.gap_curve` returned.
        span: What the horizontal axis reads at `t = 0` and `t = 1`, such as a parameter's values.
        ax: Where to draw.
        **style: Properties of the line, such as `label` and `color`.

    Examples:
        >>> pairs = jg.Pairs([[0, 0], [1, 1]], [[1, 0], [0, 1]])
        >>> curve = jg.gap_curve(jg.DiagonalCost([0, 1]), jg.DiagonalCost([4, 1]), pairs)
        >>> jg.plot.gap_curve(curve, span=(0, 4)).lines[0].get_xdata().tolist()
        [0.0, 1.0, 4.0]
    """
    t, zeros = (
        span[0] + (span[1] - span[0]) * np.asarray(part) for part in (curve.t, curve.zero_interval)
    )
    ax = _axes(ax)
    (line,) = ax.plot(t, np.asarray(curve.gap), **style)
    if not np.isnan(zeros).any():
        ax.axvspan(zeros[0], zeros[1], color=line.get_color(), alpha=0.15)
    ax.set_ylabel("gap")
    return ax


def history(result: Fit | Minimum, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The loss after each step of `fit` or `minimize`, on a log scale if it falls far enough.

    Examples:
        >>> jg.plot.history(jg.minimize(lambda x: (x - 3) ** 2 + 1, 0.0)).get_xlabel()
        'step'
    """
    losses = np.asarray(result.history)
    if losses.ndim != 1:
        raise ValueError(f"`result.history` has shape {losses.shape}: draw one fit at a time.")
    ax = _axes(ax)
    ax.plot(np.arange(1, len(losses) + 1), losses, **style)
    positive = losses[losses > 0]
    if len(positive) and not np.any(losses < 0) and positive.max() > 100 * positive.min():
        # Linear near zero, which an exact gap can reach.
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(float(positive.min()))))
        ax.autoscale_view()
    ax.set(xlabel="step", ylabel="loss")
    return ax


def metric(cost: AbstractQuadraticCost, names: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """A diagonal metric as bars; a full metric or a bilinear cost as a heat map.

    Args:
        cost: A `DiagonalCost`, `MahalanobisCost` or `BilinearCost`.
        names: A name for each coordinate, if both sides have the same ones.
        ax: Where to draw.

    Examples:
        >>> [float(bar.get_height()) for bar in jg.plot.metric(jg.DiagonalCost([2, 1])).patches]
        [2.0, 1.0]
    """
    if not isinstance(cost, AbstractQuadraticCost):
        raise TypeError(f"`cost` must hold a metric or a matrix, but is a {type(cost).__name__}.")
    values = np.asarray(cost.parameters)
    if names is not None and set(values.shape) != {len(names)}:
        raise ValueError(f"There are {len(names)} `names`, but the cost has shape {values.shape}.")
    ax = _axes(ax)
    if values.ndim == 1:
        ax.bar(np.arange(len(values)), values)
        ax.set(xlabel="coordinate", ylabel="weight")
    else:
        values = (values + values.T) / 2 if cost.symmetric else values
        reach = np.abs(values).max()
        ax.figure.colorbar(ax.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach), ax=ax)
    ax.locator_params("x" if values.ndim == 1 else "both", integer=True)
    if names is not None:
        for axis in (ax.xaxis, ax.yaxis)[: values.ndim]:
            axis.set_ticks(np.arange(len(names)), list(names))
    return ax


def worst_case(
    nominal: Any, worst: WorstCase, support: Any = None, *, ax: "Axes | None" = None
) -> "Axes":
    """A nominal distribution and its worst case, side by side.

    Args:
        nominal: Weights or counts, of shape `(n,)`. None is uniform.
        worst: What `worst_case` returned for one problem on the same `n` points.
        support: Where each point lies on the horizontal axis. The default is its index.
        ax: Where to draw.

    Examples:
        >>> worst = jg.CVaRAmbiguitySet([1, 1], 0.5).worst_case([0, 1])
        >>> [float(bar.get_height()) for bar in jg.plot.worst_case([1, 1], worst).patches]
        [0.5, 0.5, 0.0, 1.0]
    """
    q = np.asarray(worst.distribution)
    p = np.ones_like(q) if nominal is None else _array("nominal", nominal)
    support = np.arange(q.size) if support is None else _array("support", support)
    if not p.shape == q.shape == support.shape == (q.size,):
        raise ValueError(
            f"`nominal`, the worst distribution and `support` have shapes {p.shape}, {q.shape} and "
            f"{support.shape}, but must be vectors of one length."
        )
    width = 0.4 * min(np.diff(np.unique(support.astype(float))), default=1)
    ax = _axes(ax)
    sides = (-1, p / p.sum(), "tab:blue", "nominal"), (1, q, "tab:red", "worst case")
    for side, heights, color, label in sides:
        places = support + side * width / 2
        if q.size <= _MOST_BARS:
            ax.bar(places, heights, width, color=color, label=label)
        else:
            ax.vlines(places, 0, heights, color=color, label=label, alpha=0.5, linewidth=1)
    ax.set_ylim(bottom=0)
    ax.set_ylabel("probability")
    ax.legend()
    return ax


def _array(name: str, values: Any) -> np.ndarray:
    return np.asarray(as_numbers(name, values))


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("Plots need matplotlib: install jaxgap with its `plot` extra.") from None
    return plt.subplots(layout="constrained")[1]
