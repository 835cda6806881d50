"""Continuous latents: loadings, item curves, scores, and a smoothed path with its band."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import expit

from ..models.support.series import TimeSeries
from ..results.answers import continuous_sites, moments, result_index
from .canvas import (
    colour,
    first_of,
    heading,
    label_ticks,
    legend,
    line,
    new_figure,
    panels,
    rows_for,
    safe,
    safe_all,
)
from .scene import MOST_POINTS, Scene, component_name

MOST_COLUMNS = 120
MOST_PANELS = 12
MOST_ITEMS = 50
MOST_COMPONENTS = 16
MOST_PATHS = 3
MOST_STEPS = 5_000
ACROSS = 4
REACH = 1.96
HATCHES = ("", "///", "...", "xxx", "\\\\\\")


def loadings(scene: Scene) -> Figure:
    """A panel for each factor. Each loading is a share of the column's spread, so that units do not show."""
    fit, params = scene.fit, scene.fit.params
    raw = params["loadings"].reshape(-1, *params["loadings"].shape[-2:])
    noise = params["noise_variances" if "noise_variances" in params else "noise_variance"]
    shares = (raw / np.sqrt((raw**2).sum(-1) + noise)[..., None])[:MOST_COMPONENTS, :MOST_COLUMNS]
    (k, d, _), factors = shares.shape, [*fit.model.axes()["loadings"].values()][-1]
    count = min(len(factors), MOST_PANELS)
    figure = new_figure(1.4 + min(7.0, 0.8 + 0.14 * d * (k + 1)) * rows_for(count, ACROSS))
    axes = panels(figure, count, ACROSS, sharey=True)
    for factor, ax in enumerate(axes):
        for j in range(k):
            style = {"color": colour(j), "hatch": HATCHES[j % len(HATCHES)], "edgecolor": "white", "lw": 0}
            label = component_name(fit, j) if "weights" in params else None
            places = np.arange(d) + 0.8 * ((j + 0.5) / k - 0.5)
            ax.barh(places, shares[j, :, factor], 0.8 / k, label=label, **style)
        ax.axvline(0, color="black", linewidth=0.7)
        ax.set(
            xlim=(-1.03, 1.03),
            ylim=(d - 0.4, -0.6),
            xticks=[-1, -0.5, 0, 0.5, 1],
            xlabel="standardised loading",
        )
        ax.set_title(factors[factor], fontsize=10)
    label_ticks(axes[0].yaxis, scene.names[:d], 120)
    notes = first_of(d, raw.shape[1], "columns") or first_of(count, len(factors), "factors")
    heading(figure, scene.title + notes)
    legend(figure, axes)
    return figure


def items(scene: Scene) -> Figure:
    """The chance of each answer against ability: one curve for a right-or-wrong item, else a panel."""
    model, params, ability = scene.fit.model, scene.fit.params, np.linspace(-4, 4, 161)
    slopes = np.broadcast_to(params.get("discriminations", params.get("discrimination", 1)), len(model.items))
    names = safe_all(model.items, "item", 20)
    if model.kind == "graded":
        count = min(len(names), MOST_ITEMS)
        across = 3 if count <= 12 else 5
        figure = new_figure(1.4 + 6 / across * rows_for(count, across))
        axes = panels(figure, count, across, sharey=True)
        order = list(dict.fromkeys(x for own in sorted(model.answers, key=len)[::-1] for x in own))
        for j, ax in enumerate(axes):
            above = expit(slopes[j] * ability - params[f"{model.items[j]}_thresholds"][:, None])
            for answer, p in zip(model.answers[j], -np.diff(above, axis=0, prepend=1, append=0), strict=True):
                place = order.index(answer)
                ax.plot(ability, p, label=safe(answer, f"answer {place}", 24), **line(place))
            ax.set_title(names[j], fontsize=10)
        figure.supylabel("probability of each answer", fontsize=10)
    else:
        count, figure = len(names), new_figure()
        axes = panels(figure, 1, 1)
        for j in range(count):
            axes[0].plot(
                ability, expit(slopes[j] * ability + params["intercepts"][j]), label=names[j], **line(j)
            )
        higher = {own[1] for own in model.answers}
        answer = safe(higher.pop(), "the higher answer") if len(higher) == 1 else "the higher answer"
        axes[0].set_ylabel(f"probability of {answer}")
    for ax in axes:
        ax.set(xlabel="ability", xlim=(-4, 4), ylim=(-0.02, 1.02))
    heading(figure, scene.title + first_of(count, len(names), "items"))
    legend(figure, axes, 6)
    return figure


def step_times(scene: Scene, count: int) -> tuple[Any, str]:
    """The data's own index if it is a rising time, or else the steps' numbers; and what to call it."""
    is_in_order = scene.data and scene.fit.binding.step_rows(*scene.data) is None
    index = result_index(scene.fit.binding, scene.data, count) if is_in_order else pd.RangeIndex(count)
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    if index.dtype.kind in "iufM" and index.is_monotonic_increasing:
        return index[:MOST_STEPS], safe(index.name or ("time" if index.dtype.kind == "M" else "step"), "time")
    return np.arange(count)[:MOST_STEPS], "step"


def _draw_band(ax: Any, times: Any, mean: np.ndarray, spread: np.ndarray, label: str) -> None:
    ax.plot(times, mean, color=colour(0), label=label)
    low, high = mean - REACH * spread, mean + REACH * spread
    ax.fill_between(times, low, high, color=colour(0), alpha=0.2, linewidth=0, label="95% band")


def _draw_steps(ax: Any, scene: Scene, times: Any, column: int) -> None:
    x = scene.values(slice(MOST_STEPS))[:, column]
    ax.scatter(times, x, np.clip(1500 / len(x), 2, 14), color="dimgrey", linewidths=0, label="data")
    ax.set_ylabel(scene.names[column])


def _finish_path(figure: Figure, scene: Scene, steps: int, time: str) -> Figure:
    ends = scene.args[1].cumsum(0)[:-1].tolist() if isinstance(scene.fit.model, TimeSeries) else []
    for ax in figure.axes:
        for end in (end for end in ends if end < MOST_STEPS):
            ax.axvline(end - 0.5, color="black", linewidth=0.6)
    figure.axes[-1].set_xlabel(time)
    heading(figure, scene.title + first_of(min(steps, MOST_STEPS), steps, "steps"))
    legend(figure, figure.axes)
    return figure


def _moments(scene: Scene) -> tuple[str, np.ndarray, np.ndarray]:
    """The first continuous latent's name, and its means and spreads [row, cell]."""
    site = continuous_sites(scene.whole)[0]
    mean, spread = (np.atleast_1d(x) for x in moments(scene.whole, scene.fit.binding, site))
    return site, mean.reshape(len(mean), -1), spread.reshape(len(mean), -1)


def level(scene: Scene) -> Figure:
    """The series, under its smoothed level."""
    figure, (_, mean, spread) = new_figure(), _moments(scene)
    (ax,), (times, time) = panels(figure, 1, 1), step_times(scene, len(mean))
    _draw_steps(ax, scene, times, 0)
    _draw_band(ax, times, mean[:MOST_STEPS, 0], spread[:MOST_STEPS, 0], "smoothed level")
    return _finish_path(figure, scene, len(mean), time)


def states(scene: Scene) -> Figure:
    """The first few columns with their fitted means, over the first few smoothed states."""
    (_, mean, spread), params = _moments(scene), scene.fit.params
    columns, count = min(scene.width, MOST_PATHS), min(mean.shape[1], MOST_PATHS)
    figure, (times, time) = new_figure(1.6 + 1.4 * (columns + count)), step_times(scene, len(mean))
    axes = panels(figure, columns + count, 1, sharex=True)
    fitted = params["mean"] + mean[:MOST_STEPS] @ params["loadings"].T
    for j, ax in enumerate(axes[:columns]):
        _draw_steps(ax, scene, times, j)
        ax.plot(times, fitted[:, j], color=colour(1), linewidth=1, label="fitted mean")
    for j, ax in enumerate(axes[columns:]):
        _draw_band(ax, times, mean[:MOST_STEPS, j], spread[:MOST_STEPS, j], "smoothed state")
        ax.set_ylabel(f"state {j}")
    return _finish_path(figure, scene, len(mean), time)


def scores(scene: Scene) -> Figure:
    """A latent's posterior means: along a chain, in a plane, or else sorted with their intervals."""
    figure, (site, mean, spread) = new_figure(), _moments(scene)
    (ax,), name = panels(figure, 1, 1), safe(site, "the latent")
    if len(scene.whole.log_prob()) == 1 and len(mean) == scene.n > 1:
        times, time = step_times(scene, len(mean))
        _draw_band(ax, times, mean[:MOST_STEPS, 0], spread[:MOST_STEPS, 0], "posterior mean")
        ax.set_ylabel(name + "[0]" * (mean.shape[1] > 1))
        return _finish_path(figure, scene, len(mean), time)
    rows = np.random.default_rng(0).permutation(len(mean))[:MOST_POINTS]
    if mean.shape[1] > 1:
        ax.scatter(*mean[rows, :2].T, np.clip(6000 / len(rows), 5, 22), color=colour(0), alpha=0.65, lw=0)
        ax.set(xlabel=f"{name}[0]", ylabel=f"{name}[1]")
    else:
        rows, ranks = rows[mean[rows, 0].argsort()], np.arange(len(rows))
        low, high = (mean[rows, 0] + sign * REACH * spread[rows, 0] for sign in (-1, 1))
        ax.vlines(ranks, low, high, color="#b3d4e8", label="95% interval")
        ax.plot(ranks, mean[rows, 0], ".", color=colour(0), label="posterior mean")
        ax.set(xlabel="rank", ylabel=name)
    note = f" ({len(rows):,} drawn at random)" if len(rows) < len(mean) else ""
    heading(figure, f"{scene.title}: posterior means{note}")
    legend(figure, [ax])
    return figure
