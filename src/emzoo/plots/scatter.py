"""Rows as points, in a plane, in pairs of columns or in space."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from ..models.support.components import GaussianComponents
from .canvas import colour, first_of, heading, legend, line, mark, new_figure
from .gaussians import outlines
from .scene import Scene, component_name, visible_components

MOST_PAIRED = 5
REGION_CELLS = 200


class View(NamedTuple):
    """The points as (x - origin) @ basis."""

    points: np.ndarray
    basis: np.ndarray
    origin: np.ndarray
    names: list[str]


def is_gaussian(scene: Scene) -> bool:
    return isinstance(scene.fit.model, GaussianComponents)


def _columns(scene: Scene, columns: list[int]) -> View:
    basis = (np.arange(scene.width)[:, None] == columns).astype(float)
    return View(scene.points[:, columns], basis, np.zeros(scene.width), [scene.names[j] for j in columns])


def view_of(scene: Scene, d: int) -> View:
    """The columns themselves or, if there are more than d, principal components of the standardised ones."""
    if scene.width == d:
        return _columns(scene, list(range(d)))
    table = pd.DataFrame(scene.points if scene.n else scene.fit.sample(1000))
    if scene.n:  # a missing cell is put at its component's mean
        table = table.fillna(table.groupby(scene.components).transform("mean")).fillna(table.mean()).fillna(0)
    x = table.to_numpy()
    origin, scales = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    _, sizes, axes = np.linalg.svd((x - origin) / scales, full_matrices=len(x) < d)
    shares = np.r_[sizes**2 / max((sizes**2).sum(), 1e-300), np.zeros(d)]
    names = [f"principal component {j + 1} ({shares[j]:.0%})" for j in range(d)]
    basis = axes[:d].T / scales[:, None]
    return View((x[: len(scene.points)] - origin) @ basis, basis, origin, names)


def _outlines(scene: Scene, view: View, *shape: np.ndarray) -> dict[int, np.ndarray]:
    """Only normal components have them."""
    return outlines(scene.fit, view.basis, *shape) if is_gaussian(scene) else {}


def _outline_note(scene: Scene, shapes: str) -> str:
    return f"; {shapes} hold 95%" if is_gaussian(scene) else ""


def _draw_plane(ax: Any, scene: Scene, view: View) -> None:
    scene.draw_points(ax, view.points)
    shift = view.origin @ view.basis
    for j, outline in _outlines(scene, view).items():
        label = None if j in scene.components else component_name(scene.fit, j)
        ax.plot(*(outline - shift).T, linewidth=1.3, label=label, **line(j))
        ax.plot(*(outline[:-1].mean(0) - shift), markersize=7, markeredgecolor="black", **mark(j))
    ax.set(xlabel=view.names[0], ylabel=view.names[1])


def _drawn_components(scene: Scene) -> np.ndarray:
    return np.union1d(scene.components, visible_components(scene.fit) if is_gaussian(scene) else [])


def _draw_regions(ax: Any, scene: Scene) -> bool:
    """Shade the plane by the most probable component, if the model takes any point of it."""
    box = (*ax.get_xlim(), *ax.get_ylim())
    x, y = np.meshgrid(*np.linspace(box[::2], box[1::2], REGION_CELLS).T)
    grid = np.c_[x.ravel(), y.ravel()]
    if not is_gaussian(scene) and not scene.accepts(grid):
        return False
    winners = scene.ask(scene.fit.predict, grid).reshape(x.shape)
    shades = to_rgba_array([colour(j) for j in range(winners.max() + 1)], 0.1)
    shades[~np.isin(range(len(shades)), _drawn_components(scene)), 3] = 0
    ax.imshow(shades[winners], extent=box, origin="lower", aspect="auto", interpolation="bilinear", zorder=0)
    return True


def _missing_note(points: np.ndarray) -> str:
    count = int(np.isnan(points).any(1).sum())
    return f"; rows left out for a missing cell: {count:,}" if count else ""


def scatter(scene: Scene) -> Figure:
    """The rows in a plane, coloured by component."""
    figure, view = new_figure(5.8), view_of(scene, 2)
    ax = figure.subplots()
    _draw_plane(ax, scene, view)
    notes = _outline_note(scene, "ellipses")
    if scene.width == 2 and _draw_regions(ax, scene):
        notes += "; shading is the decision regions"
    notes += _missing_note(view.points)
    heading(figure, scene.title + scene.sampled)
    ax.set_title(notes.removeprefix("; "), fontsize=9, color="dimgrey")
    legend(figure, [ax])
    return figure


def pairs(scene: Scene) -> Figure:
    """A panel for each pair of the first few columns."""
    d, figure = min(scene.width, MOST_PAIRED), new_figure(7.4)
    axes = figure.subplots(d - 1, d - 1, sharex="col", sharey="row", squeeze=False)
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.remove()
        else:
            _draw_plane(ax, scene, _columns(scene, [column, row + 1]))
            ax.label_outer()
    notes = first_of(d, scene.width, "columns") + _outline_note(scene, "ellipses")
    heading(figure, f"{scene.title}{scene.sampled}{notes}")
    legend(figure, [axes[0, 0]])
    return figure


def space(scene: Scene) -> Figure:
    """The rows in three dimensions."""
    figure, view = new_figure(6.6), view_of(scene, 3)
    ax: Any = figure.add_subplot(projection="3d")
    scene.draw_points(ax, view.points)
    turn, tilt = np.meshgrid(np.linspace(0, 2 * np.pi, 49), np.linspace(0, np.pi, 25))
    sphere = np.stack([np.cos(turn) * np.sin(tilt), np.sin(turn) * np.sin(tilt), np.cos(tilt)], -1)
    for j, shell in _outlines(scene, view, sphere).items():
        label = None if j in scene.components else component_name(scene.fit, j)
        x, y, z = np.moveaxis(shell - view.origin @ view.basis, -1, 0)
        ax.plot_wireframe(
            x, y, z, rstride=3, cstride=4, linewidth=0.5, alpha=0.4, color=colour(j), label=label
        )
    ax.set(xlabel=view.names[0], ylabel=view.names[1], zlabel=view.names[2])
    ax.set_box_aspect(None, zoom=0.92)
    heading(figure, scene.title + scene.sampled + _outline_note(scene, "ellipsoids"))
    legend(figure, [ax])
    return figure
