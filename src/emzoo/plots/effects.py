"""What covariates do: each coefficient with its interval, and the probabilities that follow."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from scipy.special import softmax

from ..display.estimates import axes_of, cells_of, quick_intervals, spreads_of
from ..errors import ModelError
from ..models import Model
from ..results.answers import Arrays
from ..results.coefficients import OF_COVARIATES, coefficient_sites
from ..results.fitted import Fitted
from ..results.intervals import intervals
from .canvas import (
    first_of,
    heading,
    label_ticks,
    legend,
    line,
    mark,
    new_figure,
    panels,
    rows_for,
    safe,
    safe_all,
)
from .scene import Scene, component_name

MOST_COEFFICIENTS = 80
MOST_COVARIATES = 6
MOST_ORIGINS = 4
MOST_AVERAGED = 500
GRID = 25
ZEROS = ("Poisson count", "structural zero")
WIDEST = 25.0
"""A logarithm this large, or an interval this long, is off the scale: it would squeeze the others."""


def effect_kinds(scene: Scene) -> list[str]:
    """Those of the two plots that the fit has."""
    kinds = []
    with suppress(ModelError):
        kinds += ["effects"] * bool(coefficient_sites(scene.fit))
    has_logits = isinstance(scene.fit.model, Model) and scene.fit.params.keys() & set(OF_COVARIATES)
    return kinds + ["covariates"] * bool(has_logits and scene.data)


def _shown(fit: Fitted, site: str) -> list[tuple[tuple[int, ...], str]]:
    """Each coefficient's place and label, term by term. An intercept is no effect, unless it is alone."""
    cells = [(cell.place, cell.label) for cell in cells_of(fit, site)]
    if not (axes := axes_of(fit, site)):
        return cells
    terms = [*axes.values()][-1] or ()
    cells = [x for x in cells if not terms or terms[x[0][-1]] != "intercept"] or cells
    cells.sort(key=lambda cell: cell[0][-1])
    first = {"component": "from " if site in OF_COVARIATES else "component "}.get(next(iter(axes)), "")
    return [(place, first + label[len(site) + 1 : -1]) for place, label in cells]


def _scale_for_ratios(ax: Any, logs: np.ndarray) -> np.ndarray:
    """From [row, (estimate, low, high)], set a logarithmic axis, and return the limits of the logarithms."""
    is_shown = (abs(logs[:, 0]) < WIDEST) & ~(logs[:, 2] - logs[:, 1] > WIDEST)
    low, high = np.nanmin([0, *logs[is_shown].flat]), np.nanmax([0, *logs[is_shown].flat])
    margin = 0.05 * (high - low) or 1.0
    ax.set(xscale="log", xlim=np.exp([low - 1.5 * margin, high + 1.5 * margin]))
    by_powers = LogLocator(subs=(1, 2, 5) if high - low < 7 else (1,))
    ax.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]) if high - low < 2 else by_powers)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(NullLocator())
    return np.array([low - margin, high + margin])


def _intervals(fit: Fitted) -> Arrays:
    """The default ones, or Wald's if those would take long."""
    try:
        return quick_intervals(fit).values
    except ModelError:
        return intervals(fit, by="wald")


def effects(scene: Scene) -> Figure:
    """A forest plot for each site of coefficients, as odds or rate ratios where they are such."""
    fit, kinds, ends = scene.fit, coefficient_sites(scene.fit), {}
    with suppress(ModelError):
        ends = _intervals(fit) if spreads_of(fit)[0] else {}
    cells = {site: _shown(fit, site) for site in kinds}
    counts = [min(len(own), MOST_COEFFICIENTS // len(kinds)) for own in cells.values()]
    figure = new_figure(0.7 + 1.1 * len(kinds) + 0.22 * sum(counts))
    axes = panels(figure, len(kinds), 1, height_ratios=[count + 1 for count in counts])
    for ax, count, (site, kind) in zip(axes, counts, kinds.items(), strict=True):
        places, labels = zip(*cells[site][:count], strict=True)
        found = np.array([[fit.params[site][x], *(ends[site][x] if ends else [np.nan] * 2)] for x in places])
        shown = np.exp(found.clip(*(limits := _scale_for_ratios(ax, found)))) if kind else found
        for row, (place, (x, low, high)) in enumerate(zip(places, shown, strict=True)):
            has_class = len(place) > 1 and isinstance(fit.model, Model)
            style = mark(place[0] + (site == "membership") if has_class else 0)
            if kind and not limits[0] < found[row, 0] < limits[1]:
                style["marker"] = "<>"[int(x > 1)]
                side = "right" if x > 1 else "left"
                ax.text(x, row, "   off the scale   ", ha=side, va="center", fontsize=8)
            ax.plot([low, high], [row, row], color=style["color"], linewidth=1.4)
            ax.plot(x, row, markersize=5, **style)
        ax.axvline(1 if kind else 0, color="black", linewidth=0.7, zorder=0)
        ax.set_yticks(range(count), safe_all(labels, "coefficient", 48))
        ax.set(ylim=(count - 0.4, -0.6), xlabel=f"{kind} ratio" if kind else "coefficient")
        ax.set_title(safe(site, "coefficients") + first_of(count, len(cells[site]), "cells"), fontsize=10)
    heading(figure, scene.title + "\nper unit of each term" + ", with 95% intervals" * bool(ends))
    return figure


def _covariate_rows(scene: Scene, columns: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """The covariates of each row, or of each group, that has them all; and their weights."""
    model, (data,) = scene.fit.model, scene.fit.binding.cleaned(scene.data)
    table = pd.concat([model.table(x, model.named_columns) for x in model.sequences(data)], ignore_index=True)
    table = (
        table[columns]
        if (units := model.units(data)) is None
        else table[columns][units >= 0].groupby(units[units >= 0]).first()
    )
    given = scene.given_weights
    weights = given.numpy() if given is not None and len(given) == len(table) else np.ones(len(table))
    is_kept = table.notna().all(axis=1).to_numpy() & (weights > 0)
    return table[is_kept], weights[is_kept]


def _grid(column: pd.Series, is_label: bool) -> Any:
    if is_label:
        return column.drop_duplicates().sort_values().tolist()
    return np.linspace(column.quantile(0.01), column.quantile(0.99), GRID)


def covariates(scene: Scene) -> Figure:
    """The probability of each class, or of each move, were every row to have each value of a covariate."""
    fit, design = scene.fit, scene.fit.model.design("covariates")
    site, names = next(x for x in OF_COVARIATES if x in fit.params), design.formula.columns
    coefficients = fit.params[site].reshape((1,) * (3 - fit.params[site].ndim) + fit.params[site].shape)
    is_chain, (table, weights) = site == "transition_coefficients", _covariate_rows(scene, names)
    rows = np.random.default_rng(0).permutation(len(table))[:MOST_AVERAGED]
    origins, count = min(len(coefficients), MOST_ORIGINS), min(len(names), 3 if is_chain else MOST_COVARIATES)
    across = count if is_chain else 2 if count == 4 else 3
    figure = new_figure(1.8 + 2.2 * rows_for(origins * count, across))
    axes = panels(figure, origins * count, across, sharey=True)
    for i, name in enumerate(names[:count]):
        is_label = name in design.label_columns or table[name].nunique() <= 2
        grid = _grid(table[name], is_label)
        moved = table.iloc[np.tile(rows, len(grid))].reset_index(drop=True)
        moved[name] = pd.Series(grid).repeat(len(rows)).to_numpy()
        w = design.matrix(moved, np.zeros(len(moved), bool)).numpy()
        for origin, ax in enumerate(axes[i::count]):
            probs = softmax(np.pad(w @ coefficients[origin].T, [(0, 0), (1, 0)]), 1)
            for j, curve in enumerate(
                np.average(probs.reshape(len(grid), len(rows), -1), 1, weights[rows]).T
            ):
                style = line(j) | (mark(j) if is_label else {})
                label = ZEROS[j] if site == "zero_coefficients" else "to " * is_chain + component_name(fit, j)
                ax.plot(range(len(grid)) if is_label else grid, curve, label=label, **style)
            if is_label:
                label_ticks(ax.xaxis, safe_all(grid, "level", 16), 90 // min(count, across))
            ax.set(
                xlabel=safe(name, f"covariate {i}"), ylim=(-0.02, 1.02), xmargin=0.15 if is_label else 0.03
            )
    for origin, ax in enumerate(axes[::across]):
        ax.set_ylabel("probability" + f", from\n{component_name(fit, origin)}" * is_chain)
    notes = first_of(count, len(names), "covariates") or first_of(origins, len(coefficients), "states")
    heading(figure, scene.title + notes + "\naveraged over the other covariates" * (len(names) > 1))
    legend(figure, axes)
    return figure
