"""Rows in groups: how random effects are shrunk, and each class's trajectory."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.special import expit

from ..display.estimates import spreads_of
from .canvas import (
    GREY,
    colour,
    first_of,
    heading,
    label_ticks,
    legend,
    line,
    mark,
    new_figure,
    panels,
    safe,
    safe_all,
)
from .scene import Scene, component_name, visible_components

MOST_EFFECTS = 3
MOST_GROUPS = 30
MOST_TRAJECTORIES = 300
MOST_TIMES = 30


def _has_rows(scene: Scene) -> np.ndarray:
    """For each group, whether it has a response and a weight."""
    _, y, *_, group = (x.numpy() for x in scene.args)
    found = np.bincount(group, ~np.isnan(y)) > 0
    return found if scene.given_weights is None else found & (scene.given_weights.numpy() > 0)


def own_effects(scene: Scene, effects: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """What each group's rows say alone: least squares, or one Newton step from the posterior mean."""
    x, y, offset, trials, z, group = (each.numpy() for each in scene.args)
    linear = offset + x @ scene.fit.params["coefficients"] + (z * effects[group]).sum(1)
    mean, weights = linear, np.ones(len(y))
    if scene.fit.model.family == "poisson":
        mean = weights = np.exp(linear)
    elif scene.fit.model.family == "binomial":
        mean, weights = trials * expit(linear), trials * expit(linear) * expit(-linear)
    found = np.full((len(groups), z.shape[1]), np.nan)
    for i, j in enumerate(groups):
        rows = (group == j) & ~np.isnan(y) & (weights > 0)
        roots = np.sqrt(weights[rows])
        step, _, rank, _ = np.linalg.lstsq(z[rows] * roots[:, None], (y - mean)[rows] / roots, rcond=None)
        found[i] = effects[j] + step if rank == z.shape[1] else np.nan
    return found


def shrinkage(scene: Scene) -> Figure:
    """Each group's effects with their intervals, beside what its own rows would give."""
    fit = scene.fit
    terms = safe_all(fit.model.design("random").terms, "term")[:MOST_EFFECTS]
    figure, note = new_figure(5.4 if scene.n else 2.6), ""
    axes = panels(figure, len(terms), MOST_EFFECTS, sharey=True)
    for ax, term, variance in zip(axes, terms, fit.params["random_covariance"].diagonal(), strict=False):
        reach = 1.96 * np.sqrt(variance)
        ax.axvspan(-reach, reach, color=GREY, alpha=0.35, linewidth=0, label="95% of groups")
        ax.axvline(0, color="black", linewidth=0.6)
        ax.set(xlabel=f"effect on {term}", yticks=[])
    if scene.n:
        means, spreads = (x.numpy() for x in scene.whole.moments("effects"))
        order = np.flatnonzero(_has_rows(scene))
        order = order[means[order, 0].argsort()]
        shown = order[np.linspace(0, len(order) - 1, min(len(order), MOST_GROUPS)).round().astype(int)]
        note = f"\n{len(shown)} of {len(order):,} groups, evenly by rank" if len(shown) < len(order) else ""
        own, places = own_effects(scene, means, shown), np.arange(len(shown))
        for j, ax in enumerate(axes):
            style = {"linestyle": "", "markersize": 4, "linewidth": 0.9, "label": "posterior, with 95%"}
            ax.errorbar(means[shown, j], places, xerr=1.96 * spreads[shown, j], **style, **mark(0))
            ax.scatter(
                own[:, j],
                places,
                22,
                colour(1),
                marker="x",
                linewidths=1,
                zorder=3,
                label="its own rows alone",
            )
        axes[0].set_ylabel(safe(fit.model.group, "group"))
        if fit.task is not None and fit.data and scene.args[-1] is fit.task.args[-1]:
            label_ticks(axes[0].yaxis, safe_all(fit.binding.unit_ids(*fit.data)[shown], "group", 16), 120)  # type: ignore[index]
    heading(figure, scene.title + note)
    legend(figure, axes)
    return figure


def _time_column(scene: Scene) -> int | None:
    """The first term that varies within groups, if there is one."""
    x, y, *_, group = (each.numpy() for each in scene.args)
    is_used = ~np.isnan(y)
    varies = (pd.DataFrame(x[is_used]).groupby(group[is_used]).nunique() > 1).any().to_numpy()
    return int(varies.argmax()) if varies.any() else None


def coefficient_panels(scene: Scene, site: str = "coefficients", most: int = 6) -> Figure:
    """Each term's coefficient in each component, for a fit that has no rows to show."""
    fit = scene.fit
    terms = safe_all([*fit.model.axes()[site].values()][-1], "term")
    figure, values = new_figure(1.6 + 1.6 * min(2, -(-len(terms) // 3))), fit.params[site]
    axes = panels(figure, min(len(terms), most), 3, sharey=True)
    reach = 1.96 * np.nan_to_num(spreads_of(fit)[0].get(site, 0 * values))
    for term, ax in enumerate(axes):
        for j, value in enumerate(values[:, term]):
            ax.errorbar(value, j, xerr=reach[j, term], linestyle="", label=component_name(fit, j), **mark(j))
        ax.set(xlabel=terms[term], yticks=[], ymargin=0.3, xmargin=0.15)
    heading(
        figure,
        scene.title + first_of(len(axes), len(terms), "terms") + "\nwith 95% intervals" * bool(reach.any()),
    )
    legend(figure, axes)
    return figure


def draw_means(ax: Any, scene: Scene, time: np.ndarray, means: np.ndarray) -> None:
    """Each component's mean response [row, component], averaged over the rows near each time."""
    is_few = len(np.unique(time)) <= MOST_TIMES
    bins = time if is_few else pd.qcut(time, min(MOST_TIMES // 2, len(time) // 5), duplicates="drop").codes
    curves = pd.DataFrame(np.c_[time, means]).groupby(bins).mean().to_numpy()
    for j in visible_components(scene.fit):
        ax.plot(curves[:, 0], curves[:, j + 1], linewidth=2.5, label=component_name(scene.fit, j), **line(j))


def trajectories(scene: Scene) -> Figure:
    """Each group's responses in the colour of its most probable class, under the classes' means."""
    if not scene.n or (column := _time_column(scene)) is None:
        return coefficient_panels(scene)
    fit, design = scene.fit, scene.fit.model.design()
    is_used = ~scene.args[1].isnan()
    x, y, offset, *_, group = (each[is_used].numpy() for each in scene.args)
    classes, present = scene.whole.components(None).numpy(), np.flatnonzero(_has_rows(scene))
    shown, time = present[:MOST_TRAJECTORIES], x[:, column]
    paths = [np.c_[time[own], y[own]][time[own].argsort()] for own in (group == j for j in shown)]
    figure = new_figure()
    (ax,) = panels(figure, 1, 1)
    alpha = float(np.clip(12 / len(shown), 0.15, 0.45))
    ax.add_collection(
        LineCollection(paths, colors=[*map(colour, classes[shown])], linewidths=0.8, alpha=alpha)
    )
    draw_means(ax, scene, time, offset[:, None] + x @ fit.params["coefficients"].T)
    ax.set(xlabel=safe(design.terms[column], "time"), ylabel=safe(design.formula.response, "response"))
    heading(figure, scene.title + first_of(len(shown), len(present), "groups"))
    legend(figure, [ax])
    return figure
