"""Each parameter's posterior under each method, with the point estimates and an interval."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter1d

from ..display.estimates import Cell, abridged, cells_of, is_corrected, quick_intervals, sites_of
from ..errors import ModelError
from ..results.answers import Arrays
from ..results.fitted import Fitted
from .canvas import Area, colour, heading, legend, line, mark, new_figure, panels, rows_for, safe
from .scene import Scene

MOST_PANELS = 12
ACROSS = 3
BINS = 200


def shown_cells(fit: Fitted) -> tuple[list[Cell], bool]:
    """The cells that get a panel, and whether any were left out."""
    return abridged([cells_of(fit, site) for site in sites_of(fit)], MOST_PANELS)


def posterior_height(fit: Fitted) -> float:
    return 1.2 + 1.5 * rows_for(len(shown_cells(fit)[0]), ACROSS)


def smoothed(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A kernel density over the middle 99% of the draws, reflected at its ends so as not to cross a bound."""
    low, lower, upper, high = np.quantile(draws, [0.005, 0.25, 0.75, 0.995])
    # Heavy tails, as a variance's, would squeeze the bulk out of sight.
    low, high = max(low, lower - 4 * (upper - lower)), min(high, upper + 4 * (upper - lower))
    counts, edges = np.histogram((draws - low) / (high - low), BINS, (0, 1))
    bandwidth = 0.8 * (upper - lower) / (high - low) * len(draws) ** -0.2
    heights = gaussian_filter1d(counts / len(draws), bandwidth * BINS) * BINS / (high - low)
    return low + (edges[1:] + edges[:-1]) / 2 * (high - low), heights


def _draw_cell(ax: Any, cell: Cell, fits: Mapping[str, Fitted], intervals: Mapping[str, Arrays]) -> None:
    site, place, _ = cell
    has_curves, level = any(fit.draws for fit in fits.values()), 0.0
    for j, (method, fit) in enumerate(fits.items()):
        x = fit.params[site][place]
        if np.isnan(x):  # this method did not estimate it
            continue
        draws = np.moveaxis(fit.draws[site], (0, 1), (-2, -1))[place].ravel() if fit.draws else np.zeros(1)
        ends = intervals[method][site][place] if method in intervals else np.full(2, np.nan)
        low, high = np.where(np.isfinite(ends), ends, x)
        label = f"{method}, with its 95% interval" if method in intervals else method
        if is_spread := np.ptp(np.quantile(draws, [0.25, 0.75])) > 1e-14 * abs(x):
            raw = f"{method}, uncorrected" if method in intervals else method
            ax.plot(*smoothed(draws), label=raw, linewidth=1.5, **line(j))
        if has_curves and method in intervals and not fit.draws:
            ax.axvline(x, label=label, linewidth=1.2, **line(j))
            ax.axvspan(low, high, color=colour(j), alpha=0.1, linewidth=0)
        elif method in intervals or not is_spread:
            level += 0.1 if has_curves else 1 / (len(fits) + 1)
            style = mark(j) | {"transform": ax.get_xaxis_transform(), "markevery": [1]}
            ax.plot(
                [low, x, high], [level] * 3, label=None if fit.draws and not is_spread else label, **style
            )
    ax.set_title(safe(cell.label, f"parameter {list(fit.params).index(site)}{list(place)}", 32), fontsize=9)
    ax.set(yticks=[], ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.spines["left"].set_visible(False)


def _intervals(fits: Mapping[str, Fitted]) -> dict[str, Arrays]:
    """Those of em, or of the first point estimate that has any; and those that correct a fit's own draws."""
    found: dict[str, Arrays] = {}
    for method in sorted(fits, key=lambda x: x != "em"):
        is_first_point = fits[method].draws is None and all(fits[x].draws for x in found)
        if is_first_point or is_corrected(fits[method]):
            with suppress(ModelError):  # it has none, or they would take long
                found[method] = quick_intervals(fits[method]).values
    return found


def draw_posteriors(area: Area, fits: Mapping[str, Fitted], title: str) -> None:
    """A panel for each parameter cell."""
    cells, is_cut = shown_cells(next(iter(fits.values())))
    axes, intervals = panels(area, len(cells), ACROSS), _intervals(fits)
    for ax, cell in zip(axes, cells, strict=True):
        _draw_cell(ax, cell, fits, intervals)
    heading(area, f"{title} ({len(cells)} of the parameters)" if is_cut else title)
    legend(area, axes)


def posterior(scene: Scene) -> Figure:
    """A panel for each parameter cell."""
    figure = new_figure(posterior_height(scene.fit))
    draw_posteriors(figure, {scene.fit.method: scene.fit}, scene.title)
    return figure
