"""Tables of probabilities: class profiles, confusion matrices and transitions."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from ..results.classification import class_name
from .canvas import (
    WIDTH,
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
from .scene import Scene, component_name, visible_components

FEW_PANELS = 16
MOST_PANELS = 48
MOST_IN_LINE = 32
MOST_BARS = 200
MOST_CLASSES = 10
MOST_ANSWERS = 12
MOST_RATERS = 12
ACROSS = 4
LETTERS_ACROSS = 96
"""About how many letters of tick labels fit across a figure."""


def _draw_profile(ax: Any, scene: Scene, probs: np.ndarray, labels: list[str], room: int) -> None:
    for j in visible_components(scene.fit):
        style = line(j) | mark(j) | {"markersize": 5 if len(labels) <= 30 else 2, "linewidth": 1.2}
        ax.plot(probs[j], label=component_name(scene.fit, j), **style)
    label_ticks(ax.xaxis, labels, room)
    ax.set(xlim=(-0.4, len(labels) - 0.6), ylim=(-0.04, 1.04))


def _draw_numeric(ax: Any, scene: Scene, name: str, kind: str) -> None:
    params, shown = scene.fit.params, visible_components(scene.fit)
    means = params[f"{name}_means" if kind == "normal" else f"{name}_rates"]
    variances = params[f"{name}_variances"] if kind == "normal" else means
    for j in shown:
        ax.errorbar(j, means[j], np.sqrt(variances[j]), capsize=3, **mark(j))
        ax.plot([], label=component_name(scene.fit, j), **line(j) | mark(j))
    label_ticks(ax.xaxis, [str(j) for j in range(len(means))], LETTERS_ACROSS // ACROSS)
    ax.set(xlim=(-0.5, len(means) - 0.5), xlabel="component", ylabel="mean ± sd")


def _bars(scene: Scene, columns: list[tuple[str, str, Any]]) -> Figure:
    """For many columns of answers: a panel for each class, with a bar for each column."""
    fit, shown, classes = scene.fit, columns[:MOST_BARS], visible_components(scene.fit)
    answers = [*dict.fromkeys(x for _, _, own in sorted(shown, key=lambda x: -len(x[2])) for x in own)]
    figure = new_figure(1.9 + 0.16 * len(shown), max(WIDTH, 2 + 0.9 * min(len(classes), MOST_CLASSES)))
    axes = panels(figure, min(len(classes), MOST_CLASSES), MOST_CLASSES, sharey=True)
    shades = colormaps["cividis"](np.linspace(0, 1, len(answers)))
    for ax, j in zip(axes, classes, strict=False):
        probs = np.zeros((len(answers), len(shown)))
        for i, (name, _, own) in enumerate(shown):
            probs[[*map(answers.index, own)], i] = fit.params[f"{name}_probs"][j]
        for widths, ends, shade, label in zip(
            probs, probs.cumsum(0), shades, safe_all(answers, "answer", 24), strict=True
        ):
            ax.barh(range(len(shown)), widths, 0.85, left=ends - widths, color=shade, label=label)
        ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5), xlabel="probability")
        ax.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        ax.set_title(component_name(fit, j).replace(" (", "\n("), fontsize=9)
    axes[0].set_yticks(range(len(shown)), safe_all([name for name, _, _ in shown], "column", 28))
    notes = first_of(len(shown), len(columns), "columns") or first_of(len(axes), len(classes), "classes")
    heading(figure, scene.title + notes)
    legend(figure, axes, 7)
    return figure


def profiles(scene: Scene) -> Figure:
    """One line across the columns if all have the same two categories; otherwise a panel for each.

    Many columns that share their answers are drawn as bars.
    """
    params, columns = scene.fit.params, list(scene.fit.model.described())
    names, (_, kind, categories) = [name for name, _, _ in columns], columns[0]
    is_line = kind == "categorical" and len(categories) == 2 and all(x[1:] == columns[0][1:] for x in columns)
    are_answers = (
        all(x[1] == "categorical" for x in columns)
        and len({y for x in columns for y in x[2]}) <= MOST_ANSWERS
    )
    if are_answers and len(columns) > (MOST_IN_LINE if is_line else FEW_PANELS):
        return _bars(scene, columns)
    if is_line:
        figure, note = new_figure(), ""
        axes = panels(figure, 1, 1)
        probs = np.stack([params[f"{name}_probs"][:, 1] for name in names], 1)
        _draw_profile(axes[0], scene, probs, safe_all(names, "column", 20), LETTERS_ACROSS)
        axes[0].set_ylabel(f"probability of {safe_all(categories, 'category')[1]}")
    else:
        count = min(len(columns), MOST_PANELS)
        figure = new_figure(1.2 + 2.1 * rows_for(count, ACROSS))
        note = first_of(count, len(columns), "columns")
        axes, room = panels(figure, count, ACROSS), LETTERS_ACROSS // min(count, ACROSS) - 6
        titles = safe_all(names, "column", room + 2)
        for i, (ax, title, (name, kind, prior)) in enumerate(zip(axes, titles, columns, strict=False)):
            if kind == "categorical":
                _draw_profile(ax, scene, params[f"{name}_probs"], safe_all(prior, "category", 16), room)
                ax.set_ylabel("" if i % ACROSS else "probability")
            else:
                _draw_numeric(ax, scene, name, kind)
            ax.set_title(title, fontsize=10)
    heading(figure, scene.title + note)
    legend(figure, axes)
    return figure


def _draw_matrix(ax: Any, probs: np.ndarray, labels: list[str], room: int) -> Any:
    image = ax.imshow(probs, cmap="Blues", vmin=0, vmax=1)
    if len("0.00") * len(probs) <= room:
        for (row, column), p in np.ndenumerate(probs):
            ink = "white" if p > 0.55 else "black"
            ax.text(column, row, f"{p:.2f}", ha="center", va="center", fontsize=8, color=ink)
    label_ticks(ax.xaxis, labels, room)
    label_ticks(ax.yaxis, labels, room)
    return image


def confusion(scene: Scene) -> Figure:
    """A matrix for each of the first few raters."""
    model, matrices = scene.fit.model, scene.fit.params["confusion"]
    count = min(len(matrices), MOST_RATERS)
    across = 3 if count in (5, 6, 9) else min(count, ACROSS)
    figure = new_figure(1 + min(3.6, 7 / across + 0.2) * rows_for(count, across))
    axes, labels = panels(figure, count, across), safe_all(model.categories, "category", 12)
    for ax, rater, probs in zip(axes, safe_all(model.raters[:count], "rater", 20), matrices, strict=False):
        image = _draw_matrix(ax, probs, labels, 72 // across)
        ax.set_title(rater, fontsize=10)
    figure.colorbar(image, ax=axes, shrink=0.7, aspect=30, label="probability")
    figure.supxlabel("rating given", fontsize=10)
    figure.supylabel("true class", fontsize=10)
    heading(figure, f"{scene.title}: each rater's confusion{first_of(count, len(matrices), 'raters')}")
    return figure


def transitions(scene: Scene) -> Figure:
    """A chain's transition matrix."""
    figure, probs = new_figure(width=6.4), scene.fit.params["transitions"]
    ax = figure.subplots()
    image = _draw_matrix(
        ax, probs, [safe(class_name(scene.fit, j, "").strip(), str(j), 16) for j in range(len(probs))], 48
    )
    figure.colorbar(image, label="probability")
    ax.set(xlabel="next component", ylabel="component")
    heading(figure, scene.title)
    return figure
