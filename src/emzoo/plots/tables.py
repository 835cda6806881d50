"""Tables of probabilities: class profiles, confusion matrices and transitions."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .canvas import first_of, heading, label_ticks, legend, line, mark, new_figure, panels, rows_for, safe_all
from .scene import Scene, component_name, visible_components

MOST_PANELS = 24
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


def profiles(scene: Scene) -> Figure:
    """One line across the columns if all have the same two categories; otherwise a panel for each."""
    params, columns = scene.fit.params, list(scene.fit.model.described())
    names, (_, kind, categories) = [name for name, _, _ in columns], columns[0]
    if kind == "categorical" and len(categories) == 2 and all(each[1:] == columns[0][1:] for each in columns):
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
    image = _draw_matrix(ax, probs, [str(j) for j in range(len(probs))], 48)
    figure.colorbar(image, label="probability")
    ax.set(xlabel="next component", ylabel="component")
    heading(figure, scene.title)
    return figure
