"""A response against the terms of its formula, with each component's mean."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

from ..models import ZeroInflatedPoisson
from .canvas import first_of, heading, legend, mark, new_figure, panels, rows_for, safe
from .groups import coefficient_panels, draw_means
from .scene import MOST_POINTS, Scene

MOST_TERMS = 6


def _means(scene: Scene) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The design, the responses and [row, component] their means. Successes are given as shares."""
    model, params = scene.fit.model, scene.fit.params
    if isinstance(model, ZeroInflatedPoisson):
        y, x, offset = (each.numpy() for each in scene.args[:3])
        return x, y, np.exp(offset + x @ params["count_coefficients"])[:, None] * [1, 0]
    x, y, offset, trials = (each.numpy() for each in scene.args[:4])
    linear = offset[:, None] + x @ params["coefficients"].T
    if model.family == "binomial":
        return x, y / np.where(trials > 0, trials, np.nan), expit(linear)
    return x, y, linear if model.family == "normal" else np.exp(linear)


def response(scene: Scene) -> Figure:
    """A panel for each of the first terms. A line is a component's mean over the rows near each value."""
    if not scene.n:
        return coefficient_panels(scene)
    (x, y, means), model = _means(scene), scene.fit.model
    components, is_used = scene.whole.components(None).numpy(), ~np.isnan(y)
    has_weight = (
        np.ones(len(components), bool) if scene.given_weights is None else scene.given_weights.numpy() > 0
    )
    units = scene.args[4].numpy() if getattr(model, "group", None) else slice(None)
    x, y, means, components = (each[is_used & has_weight[units]] for each in (x, y, means, components[units]))
    varying, rng = np.flatnonzero(np.ptp(x, axis=0)).tolist() or [0], np.random.default_rng(0)
    terms, rows = varying[:MOST_TERMS], rng.permutation(len(y))[:MOST_POINTS]
    figure = new_figure(2.6 + 2.2 * rows_for(len(terms), 3))
    axes = panels(figure, len(terms), 3, sharey=True)
    for ax, term in zip(axes, terms, strict=True):
        is_contrast = np.isin(x[:, term], (0, 1)).all()
        places = x[:, term] + is_contrast * rng.uniform(-0.08, 0.08, len(y))
        for j in np.unique(components):
            own = rows[components[rows] == j]
            ax.scatter(
                places[own], y[own], np.clip(4000 / len(rows), 5, 22), alpha=0.45, linewidths=0, **mark(j)
            )
        draw_means(ax, scene, x[:, term], means)
        ax.set(xlabel=safe(model.design().terms[term], "term"), **({"xticks": [0, 1]} if is_contrast else {}))
    for ax in axes[::3]:
        ax.set_ylabel(
            safe(model.design().formula.response, "response") + " / trials" * (model.family == "binomial")
        )
    heading(figure, scene.title + first_of(len(terms), len(varying), "terms"))
    legend(figure, axes)
    return figure
