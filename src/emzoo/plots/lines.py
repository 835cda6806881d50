"""Regression lines, and regimes over time."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..models import HiddenMarkov
from ..results.fitted import Fitted
from .canvas import (
    colour,
    first_of,
    heading,
    label_ticks,
    legend,
    line,
    mark,
    new_figure,
    panels,
    rows_for,
    safe_all,
)
from .latents import step_times
from .scene import Scene, component_name, visible_components
from .sequences import MOST_STEPS, paths, sequence_of_each_step

MOST_PREDICTORS = 6
MOST_SERIES = 3
MOST_END_TO_END = 8


def regression_lines(fit: Fitted, scene: Scene, column: int) -> tuple[np.ndarray, np.ndarray]:
    """The ends of one predictor's range, and each line's heights there with the others at their means."""
    centre, slopes = np.array(fit.model.x_mean), fit.params["slopes"]
    ends = centre[column] + np.sqrt(fit.model.x_variance[column]) * np.array([-2, 2])
    if scene.n:
        ends = np.array([scene.points[:, column].min(), scene.points[:, column].max()])
    at_centre = fit.params["intercepts"] + slopes @ centre
    return ends, at_centre[:, None] + slopes[:, [column]] * (ends - centre[column])


def regression(scene: Scene) -> Figure:
    """With several predictors, each point is moved along its own line to the means of the others."""
    fit, predictors = scene.fit, scene.width - 1
    count = min(predictors, MOST_PREDICTORS)
    figure = new_figure(2.6 + 2.2 * rows_for(count, 3))
    axes, x, y = panels(figure, count, 3), scene.points[:, :-1], scene.points[:, -1]
    effects = (x - fit.model.x_mean) * fit.params["slopes"][scene.components]
    for column, ax in enumerate(axes):
        scene.draw_points(ax, np.c_[x[:, column], y - effects.sum(1) + effects[:, column]])
        ends, heights = regression_lines(fit, scene, column)
        for j in visible_components(fit):
            reach = 1.96 * np.sqrt(fit.params["variances"][j])
            ax.plot(
                ends, heights[j], label=None if j in scene.components else component_name(fit, j), **line(j)
            )
            ax.fill_between(
                ends, heights[j] - reach, heights[j] + reach, color=colour(j), alpha=0.1, linewidth=0
            )
        ax.set_xlabel(scene.names[column])
        note = ", others at their means" if predictors > 1 else ""
        ax.set_ylabel("" if column % 3 else scene.names[-1] + note)
    notes = scene.sampled + first_of(count, predictors, "predictors")
    heading(figure, f"{scene.title}{notes}; bands hold 95%")
    legend(figure, axes)
    return figure


def _draw_series(ax: Any, scene: Scene, column: int, steps: Any, x: np.ndarray, path: np.ndarray) -> None:
    params = scene.fit.params
    ax.plot(steps, x, color="darkgrey", linewidth=0.6, zorder=1)
    for j in np.unique(path):
        size = np.clip(3000 / len(x), 4, 20)
        ax.scatter(
            steps[path == j], x[path == j], size, linewidths=0, label=component_name(scene.fit, j), **mark(j)
        )
    ax.set_ylabel(scene.names[column])
    if not isinstance(scene.fit.model, HiddenMarkov):
        return
    model = scene.fit.model
    if model.emission == "categorical":
        label_ticks(ax.yaxis, safe_all(model.categories, "symbol", 16), 40)
    elif model.kinds and [*model.kinds.values()][column] == "categorical":
        label_ticks(ax.yaxis, safe_all(model.priors[column], "symbol", 16), 40)
    elif "rates" in params or "means" in params:
        for j, level in enumerate(params["rates"] if "rates" in params else params["means"][:, column]):
            ax.axhline(level, linewidth=0.9, **line(j))
    for end in scene.args[1].cumsum(0)[:-1].tolist():
        if end < len(x):
            ax.axvline(end - 0.5, color="black", linewidth=0.6)


def regimes(scene: Scene) -> Figure:
    """The series marked by the most probable path, over each step's smoothed probabilities."""
    if len(units := sequence_of_each_step(scene)) == scene.n and units[-1] >= MOST_END_TO_END:
        return paths(scene, units)
    path, probs = (
        x[:MOST_STEPS].detach().numpy()
        for x in (scene.whole.components(None), scene.whole.probabilities(None))
    )
    count, x = min(scene.width, MOST_SERIES), scene.values(slice(MOST_STEPS))
    figure, (times, time) = new_figure(3.6 + 1.3 * count), step_times(scene, scene.n)
    times = np.asarray(times[: len(x)])
    *axes, below = panels(figure, count + 1, 1, sharex=True, height_ratios=[3] * count + [1 + count / 4])
    for column, ax in enumerate(axes):
        _draw_series(ax, scene, column, times, x[:, column], path)
    colours = [colour(j) for j in range(probs.shape[1])]
    below.stackplot(times, probs.T, colors=colours, alpha=0.8, step="mid", linewidth=0)
    below.set(xlabel=time, ylabel="probability", ylim=(0, 1), xmargin=0.01)
    if times.dtype.kind in "iu":
        below.xaxis.set_major_locator(MaxNLocator(integer=True))
    notes = first_of(len(x), scene.n, "steps") or first_of(count, scene.width, "columns")
    heading(figure, scene.title + notes)
    legend(figure, axes)
    return figure
