"""Several methods' answers in one figure."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from ..results.fitted import Fitted
from ..results.several import ComparisonRecord
from .canvas import Area, chosen_kind, finish, heading, legend, line, new_figure, panels
from .convergence import draw_race, optimises
from .density import curve_style, draw_histogram, frame_of
from .fits import suitable
from .gaussians import outlines
from .lines import regression_lines
from .posteriors import draw_posteriors, posterior_height
from .scatter import is_gaussian, view_of
from .scene import Scene


def _overlay(scene: Scene) -> str | None:
    """The kind of plot in which the methods' fitted densities can be laid over one another."""
    kinds = suitable(scene)
    able = {"density": True, "scatter": is_gaussian(scene), "regression": scene.width == 2}
    return next((kind for kind in kinds if able.get(kind)), None)


def _draw_densities(area: Area, fits: Mapping[str, Fitted], scene: Scene) -> None:
    (ax,), overlay = panels(area, 1, 1), _overlay(scene)
    # Later lines are thinner, so that methods that agree do not hide one another.
    widths = [{"linewidth": 3 - 1.9 * j / max(len(fits) - 1, 1)} for j in range(len(fits))]
    if overlay == "density":
        frame = frame_of(scene)
        draw_histogram(ax, frame, scene.weights)
        for j, (method, fit) in enumerate(fits.items()):
            ax.plot(frame.grid, frame.curves(fit, True), label=method, **curve_style(frame, j) | widths[j])
        heading(area, "Fitted densities")
    else:
        view = view_of(scene, 2)
        ax.scatter(*view.points.T, 10, color="darkgrey", linewidths=0, label="data")
        for j, (method, fit) in enumerate(fits.items()):
            if overlay == "scatter":
                shapes = [(x - view.origin @ view.basis).T for x in outlines(fit, view.basis).values()]
            else:
                ends, heights = regression_lines(fit, scene, 0)
                shapes = [np.stack([ends, each]) for each in heights]
            for shape in shapes:
                ax.plot(*shape, label=method, **line(j) | widths[j])
        ax.set(xlabel=view.names[0], ylabel=view.names[1])
        heading(area, "Fitted components; ellipses hold 95%" if overlay == "scatter" else "Fitted lines")
    legend(area, [ax], 7)


def comparison_kinds(comparison: ComparisonRecord) -> list[str]:
    """The kinds of plot that suit this comparison."""
    fits = list(comparison.fits.values())
    has_density = _overlay(Scene.of(fits[0])) is not None
    applies = {"convergence": any(map(optimises, fits)), "density": has_density, "posterior": True}
    return [kind for kind in applies if applies[kind]]


def plot_comparison(comparison: ComparisonRecord, kind: str | None = None) -> Figure:
    """One of "convergence", "density" and "posterior"; by default all that apply, one above another.

    >>> import emzoo
    >>> both = emzoo.compare(emzoo.models.GaussianMixture(1), [1.0, 2, 4], methods=["em", "vb"])
    >>> [ax.get_xlabel() for ax in plot_comparison(both, "convergence").axes]
    ['E-steps or gradient steps', 'seconds']
    """
    fits, kinds = comparison.fits, comparison_kinds(comparison)
    first, kinds = next(iter(fits.values())), kinds if kind is None else [chosen_kind(kind, kinds)]
    heights = [posterior_height(first) if each == "posterior" else 4.2 for each in kinds]
    figure = new_figure(sum(heights))
    areas = figure.subfigures(len(kinds), squeeze=False, height_ratios=heights, hspace=0.04)[:, 0]
    for each, area in zip(kinds, areas, strict=True):
        if each == "convergence":
            draw_race(area, fits)
        elif each == "density":
            _draw_densities(area, fits, Scene.of(first))
        else:
            has_draws = any(fit.draws for fit in fits.values())
            draw_posteriors(area, fits, "Posteriors and point estimates" if has_draws else "Estimates")
    return finish(figure)
