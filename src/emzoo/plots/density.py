"""A fitted density over the histogram of one column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import binom

from ..errors import DataError, ModelError
from ..models import BinomialMixture
from ..models.support.components import GaussianComponents
from ..results.fitted import Fitted
from .canvas import GREY, colour, heading, legend, line, mark, new_figure
from .gaussians import Gaussians
from .scene import FADED, Scene, component_name

MOST_BARS = 60
GRID = 300

Curves = Callable[[Fitted, bool], np.ndarray]
"""A fit's density on a grid: [point, component] at its estimate, or [point, 1] for its predictive."""


class Frame(NamedTuple):
    """What a density is drawn in."""

    values: np.ndarray
    edges: np.ndarray
    grid: np.ndarray
    curves: Curves
    is_count: bool
    label: str


def _curves_at(scene: Scene, points: np.ndarray) -> Curves:
    def curves(fit: Fitted, is_predictive: bool) -> np.ndarray:
        if is_predictive:
            return np.exp(scene.ask(fit.predictive_log_prob, points))[:, None]
        total = np.exp(scene.ask(fit.log_prob, points))[:, None]
        try:
            return total * scene.ask(fit.predict_proba, points).reshape(len(total), -1)
        except (DataError, ModelError):  # no latent or several, or a point that no component can produce
            return total

    return curves


def _proportions(scene: Scene) -> Frame:
    """Where the trials vary, the expected share of rows in each bin of successes / trials."""
    successes, trials = scene.values().T
    values = np.divide(successes, trials, out=np.full(scene.n, np.nan), where=trials > 0)
    edges = np.linspace(-1e-9, 1 + 1e-9, 21)
    weights = np.where(np.isnan(values), 0, scene.weights)[scene.rows]
    counts = trials[scene.rows, None]

    def curves(fit: Fitted, is_predictive: bool) -> np.ndarray:
        below = [weights @ binom.cdf(np.floor(edges * counts), counts, p) for p in fit.params["probs"]]
        parts = np.diff(below).T * fit.params["weights"] / (weights.sum() * np.diff(edges)[:, None])
        return parts.sum(1, keepdims=True) if is_predictive else parts

    return Frame(values, edges, (edges[1:] + edges[:-1]) / 2, curves, False, " / ".join(scene.names))


def _is_count(scene: Scene, seen: np.ndarray) -> bool:
    """Whole numbers are counts if the model refuses what lies between them."""
    if isinstance(scene.fit.model, BinomialMixture):
        return True
    return bool((seen == seen.round()).all()) and not scene.accepts(np.full((3, 1), seen.min() + 0.5))


def frame_of(scene: Scene) -> Frame:
    model, table = scene.fit.model, scene.values()
    if isinstance(model, BinomialMixture) and np.ptp(table[:, 1]):
        return _proportions(scene)
    seen = table[(scene.weights > 0) & ~np.isnan(table[:, 0]), 0]
    extent = seen if len(seen) else np.quantile(scene.fit.sample(2000), [0.001, 0.999], method="nearest")
    low, high, is_count = float(extent.min()), float(extent.max()), _is_count(scene, extent)
    if is_count:
        most = table[0, 1] if scene.width == 2 else getattr(model, "tosses", np.inf)
        low, high = (0, most) if most < MOST_BARS else (low, high)
        step = np.ceil((high - low + 1) / MOST_BARS)
        edges, grid = np.arange(low - 0.5, high + step, step), np.linspace(low, high, GRID).round()
    else:
        edges = np.histogram_bin_edges(extent, int(np.clip(2 * np.sqrt(scene.weights.sum()), 10, MOST_BARS)))
        grid = np.linspace(low, high, GRID)
    if isinstance(model, GaussianComponents):  # finer about each mean, so that no narrow peak is missed
        means, covariances = Gaussians.of(scene.fit)
        near = (means + np.sqrt(covariances[:, 0]) * np.linspace(-4, 4, 81))[:20].ravel()
        low, high = edges[0] - np.ptp(edges) / 10, edges[-1] + np.ptp(edges) / 10
        grid = np.r_[np.linspace(low, high, GRID), near.clip(low, high)]
    grid = np.unique(grid)
    points = np.c_[grid, np.repeat(table[:1, 1:], len(grid), 0)] if scene.width == 2 else grid[:, None]
    return Frame(table[:, 0], edges, grid, _curves_at(scene, points), is_count, scene.names[0])


def draw_histogram(ax: Any, frame: Frame, weights: np.ndarray) -> None:
    seen = ~np.isnan(frame.values)
    if seen.any():
        heights, _ = np.histogram(frame.values[seen], frame.edges, weights=weights[seen], density=True)
        widths = np.diff(frame.edges)
        ax.bar(
            frame.edges[:-1] + widths / 2,
            heights,
            widths * (0.8 if frame.is_count else 0.96),
            color=GREY,
            label="data",
        )
    if frame.is_count:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=frame.label, ylabel="probability" if frame.is_count else "density")


def curve_style(frame: Frame, j: int, dashes: int | None = None) -> dict[str, Any]:
    """Counts get markers, since the line between them is only a guide. Two outcomes need no guide."""
    style = line(j if dashes is None else dashes) | {"color": colour(j)}
    style |= mark(j) | {"markersize": 5, "linewidth": 1} if len(frame.grid) <= MOST_BARS else {}
    return style | ({"linestyle": "", "markersize": 8} if len(frame.grid) <= 2 else {})


def density(scene: Scene) -> Figure:
    """A histogram of one column under the fitted density and its components."""
    figure, frame = new_figure(), frame_of(scene)
    ax, parts = figure.subplots(), frame.curves(scene.fit, False)
    draw_histogram(ax, frame, scene.weights)
    style = curve_style(frame, 0)
    style |= {"color": "black", "markerfacecolor": "none", "markersize": 1.6 * style.get("markersize", 0)}
    ax.plot(frame.grid, parts.sum(1), label="fitted", **style)
    components = list(parts.T) if parts.shape[1] > 1 else []  # a single one is the fitted curve itself
    for j, part in enumerate(components):
        if part.sum() > FADED * parts.sum() / parts.shape[1]:
            style = curve_style(frame, j, dashes=j % 5 + 1)  # the solid line is the total's
            ax.plot(frame.grid, part, label=component_name(scene.fit, j), clip_on=False, **style)
    ax.set_ylim(bottom=0)
    heading(figure, scene.title)
    legend(figure, [ax])
    return figure
