"""How methods converge."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from ..results.fitted import Fitted
from .canvas import Area, heading, legend, line, mark, new_figure, panels
from .scene import Scene

SETTLED = 1e-6
"""Smaller distances from the final value are drawn at this floor."""


def optimises(fit: Fitted) -> bool:
    """Whether the fit's history is an ascent."""
    return not fit.is_mcmc and fit.method != "exact"


def convergence(scene: Scene) -> Figure:
    """The objective against the step."""
    figure, fit = new_figure(4), scene.fit
    ax = figure.subplots()
    marker = "o" if fit.n_iter <= 60 else ""
    ax.plot(np.arange(1, fit.n_iter + 1), fit.history, marker=marker, markersize=4, linewidth=1.2, **line(0))
    ax.set(xlabel="draw" if fit.is_mcmc else "step", ylabel=fit.objective[0])
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    heading(figure, f"{scene.title}: {'converged' if fit.converged else 'not converged'}")
    return figure


def _averaged(history: np.ndarray) -> np.ndarray:
    """At each step, the mean over the latest third of the steps so far."""
    sums, ends = np.r_[0, history.cumsum()], np.arange(1, len(history) + 1)
    starts = 2 * ends // 3
    return (sums[ends] - sums[starts]) / (ends - starts)


def draw_race(area: Area, fits: Mapping[str, Fitted]) -> None:
    """Objectives differ between methods, so each is drawn as its distance from its own final value."""
    by_step, by_time = axes = panels(area, 2, 2, sharey=True)
    for j, (method, fit) in enumerate(fits.items()):
        if optimises(fit):
            (objective, final), is_noisy = fit.objective, fit.elbo_error is not None
            distance = np.abs((_averaged(fit.history) if is_noisy else fit.history) - final).clip(SETTLED)
            label = f"{method} ({objective}{', running mean' * is_noisy})"
            style = line(j) | mark(j) | {"markevery": [0, -1], "markersize": 5, "linewidth": 1.3}
            by_step.loglog(np.arange(1, fit.n_iter + 1), distance, label=label, **style)
            by_time.loglog(fit.history_seconds, distance, **style)
    by_step.set(xlabel="E-steps or gradient steps", ylabel="distance from its own final value")
    by_time.set(xlabel="seconds")
    by_time.xaxis.set_major_formatter("{x:g}")
    by_step.xaxis.set_major_formatter("{x:g}")
    for ax in axes:
        low, high = ax.get_xlim()
        ax.set_xlim(low, max(high, 10 * low))
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        ax.xaxis.set_minor_formatter("")
    heading(area, "Convergence, each method on its own objective")
    legend(area, axes, 3)
