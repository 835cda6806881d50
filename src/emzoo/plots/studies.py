"""A simulation study: each method's measures with their Monte Carlo errors, and its estimates' spread."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..results.studies import StudyRecord
from .canvas import Area, chosen_kind, colour, finish, heading, mark, new_figure, panels, rows_for, safe

KINDS = ("measures", "estimates")
MEASURES = {"coverage": "coverage", "width": "median width", "rmse": "RMSE", "held_out_loss": "held-out loss"}
MOST_PANELS = 12
ACROSS = 3


def _name_methods(axes: list[Any], methods: list[str]) -> None:
    for ax in axes:
        ax.set_yticks(range(len(methods)), methods)
        ax.set_ylim(len(methods) - 0.5, -0.5)
        ax.xaxis.set_major_locator(MaxNLocator(3))


def _draw_measures(area: Area, study: StudyRecord) -> None:
    table, axes = study.table.replace(np.inf, np.nan), panels(area, len(MEASURES), len(MEASURES), sharey=True)
    for ax, (name, title) in zip(axes, MEASURES.items(), strict=True):
        for j, (x, error) in enumerate(table[[name, f"{name}_error"]].to_numpy()):
            ax.errorbar(x, j, xerr=np.nan_to_num(2 * error), **mark(j))
        ax.axvline(study.level if name == "coverage" else 0, color="black", linewidth=0.8, linestyle=":")
        ax.set_xlabel(title)
    _name_methods(axes, list(table.index))
    axes[0].set_xlim(right=1.02)
    axes[0].xaxis.set_major_formatter(PercentFormatter(1, 0))
    heading(area, f"Each method and its {100 * study.level:g}% intervals, ± 2 Monte Carlo errors")


def _draw_estimates(area: Area, study: StudyRecord) -> None:
    shown, methods = study.least_covered(MOST_PANELS), list(study.table.index)
    axes = panels(area, len(shown), ACROSS, sharey=True)
    for number, (ax, parameter) in enumerate(zip(axes, shown, strict=True)):
        cells = study.estimates[study.estimates["parameter"] == parameter]
        for j, method in enumerate(methods):
            low, lower, middle, upper, high = cells["estimate"][cells["method"] == method].quantile(
                [0.05, 0.25, 0.5, 0.75, 0.95]
            )
            ax.hlines([j, j], [low, lower], [high, upper], colour(j), linewidths=[1, 4])
            ax.plot(middle, j, **mark(j), markerfacecolor="white")
        ax.axvline(cells["truth"].iloc[0], color="black", linewidth=0.8, linestyle=":")
        ax.set_title(safe(parameter, f"parameter {number}", 32), fontsize=9)
    _name_methods(axes, methods)
    heading(area, "The middle 50% and 90% of the estimates; the dotted line is the truth")


def plot_study(study: StudyRecord, kind: str | None = None) -> Figure:
    """The "measures" or the "estimates"; by default both, one above the other."""
    count, height = len(study.least_covered(MOST_PANELS)), 0.7 + 0.25 * len(study.table)
    kinds = KINDS if count else KINDS[:1]
    kinds = kinds if kind is None else (chosen_kind(kind, kinds),)
    heights = [0.7 + height * (1 if each == "measures" else rows_for(count, ACROSS)) for each in kinds]
    figure = new_figure(sum(heights))
    areas = figure.subfigures(len(kinds), squeeze=False, height_ratios=heights, hspace=0.04)[:, 0]
    for each, area in zip(kinds, areas, strict=True):
        (_draw_measures if each == "measures" else _draw_estimates)(area, study)
    return finish(figure)
