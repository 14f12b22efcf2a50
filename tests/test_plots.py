"""The plots, and the explorer driven through its controls."""

import math
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.backend_bases import MouseEvent
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from jaxgap import explorer

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _no_window():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_pairing_joins_only_matched_rows():
    x, y, ax = [[0, 0], [0, 1], [0, 2]], [[1, 0], [1, 1]], plt.gca()
    assert jg.plot.pairing(x, y, [1, -1, 0], ax=ax) is ax
    segments = ax.collections[0].get_segments()
    np.testing.assert_array_equal(segments, [[[0, 0], [1, 1]], [[0, 2], [1, 0]]])
    with pytest.raises(ValueError, match="each of the 3 rows"):
        jg.plot.pairing(x, y)
    with pytest.raises(ValueError, match=r"need \(points, 2\)"):
        jg.plot.pairing([0, 1], y)


def test_metric_shows_the_part_that_counts():
    ax = jg.plot.metric(jg.MahalanobisCost([[2, 1], [0, 3]]), names=["age", "height"])
    np.testing.assert_array_equal(ax.images[0].get_array(), [[2, 0.5], [0.5, 3]])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["age", "height"]
    with pytest.raises(TypeError, match="LinearCost"):
        jg.plot.metric(jg.LinearCost([1]))


@pytest.mark.parametrize(
    ("losses", "scale"), [([9, 1e-3, 0], "symlog"), ([1, -5, np.nan], "linear")]
)
def test_history_keeps_every_loss_in_view(losses, scale):
    ax = jg.plot.history(SimpleNamespace(history=losses))
    low, high = ax.get_ylim()
    assert ax.get_yscale() == scale and low <= np.nanmin(losses) < np.nanmax(losses) <= high


def click(ax, where=(0.5, 0.5)):
    canvas = ax.figure.canvas
    for name in ("button_press_event", "button_release_event"):
        canvas.callbacks.process(name, MouseEvent(name, canvas, *ax.transAxes.transform(where), 1))


def check_against_scipy(view):
    x, y = (np.asarray(cloud[: view.n], float) for cloud in (view.sample.x, view.sample.y))
    reference = linear_sum_assignment((x[:, None] - y) ** 2 @ [1, 1])
    cost = (x[:, None] - y) ** 2 @ [view.theta.val, 1] / 2
    best = linear_sum_assignment(cost)
    assert abs(view.marker.get_ydata()[0] - cost[reference].mean() + cost[best].mean()) <= 1e-3
    drawn = view.sample.pairing(view.theta.val, view.n)
    assert cost[np.arange(view.n), drawn].mean() == pytest.approx(cost[best].mean(), abs=1e-5)
    np.testing.assert_array_equal(view.pairs.get_segments(), np.stack([x, y[drawn]], axis=1)[:120])
    return np.stack([x, y[reference[1]]], axis=1)[:120]


def test_explorer_follows_its_controls_without_compiling():
    view = explorer.Explorer()
    check_against_scipy(view)
    with jax.no_tracing():
        before = np.array(view.figure.canvas.buffer_rgba())
        click(view.theta.ax, (0.1, 0.5))
        assert view.theta.val == pytest.approx(0.44, abs=0.01)
        check_against_scipy(view)
        # The quick redraw paints what a full one does.
        quick = np.array(view.figure.canvas.buffer_rgba())
        view.figure.canvas.draw()
        assert (quick != before).any() and (quick == view.figure.canvas.buffer_rgba()).all()

        click(view.options.ax, (0.15, 2 / 3))
        click(view.size.ax)
        assert view.n in (62, 63, 64)
        for n in (400, 10, 37):
            view.size.set_val(math.log(n))
            assert view.n == n == len(view.left.collections[1].get_offsets())
            reference = check_against_scipy(view)
        np.testing.assert_array_equal(view.left.collections[3].get_segments(), reference)

        click(view.options.ax, (0.15, 1 / 3))
        assert len(view.right.get_legend().texts) == 5
        old = view.sample.x
        click(view.resample.ax)
        assert not np.allclose(view.sample.x, old)
        check_against_scipy(view)


def test_explorer_writes_a_file_when_no_window_can_open(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    explorer.main([])
    explorer.main(["--save", "chosen.png"])
    assert "explorer.png" in capsys.readouterr().out
    default, chosen = plt.imread("explorer.png"), plt.imread("chosen.png")
    crimson = np.abs(chosen[..., :3] - [0.863, 0.078, 0.235]).max(axis=2) < 0.01
    assert (default == chosen).all() and crimson.any()
    with pytest.raises(SystemExit):
        explorer.main(["--n", "5"])


def test_a_large_worst_case_is_drawn_as_lines():
    worst = jg.CVaRAmbiguitySet(None, 0.5).worst_case(np.arange(200))
    lines = jg.plot.worst_case(None, worst).collections[1].get_segments()
    np.testing.assert_allclose([line[1, 1] for line in lines], np.repeat([0, 0.01], 100), atol=1e-6)
