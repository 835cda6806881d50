"""A criterion against the number of components."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..display.blocks import CRITERION_NAMES
from ..results.several import CRITERIA, LEVEL, SelectionRecord
from .canvas import (
    colour,
    finish,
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

FAR = 4
"""A candidate so many times further behind than the next worst is off the scale."""


def _series(table: pd.DataFrame) -> pd.Series | None:
    """Each candidate's line: its model's class and covariance type. None unless k then tells them apart."""
    if "k" not in table or table["k"].isna().any():
        return None
    parts = [table["model"].str.partition("(")[0], table.get("covariance", table["model"].str[:0]).fillna("")]
    names = [
        " ".join(words).strip()
        for words in zip(*([x for x in parts if x.nunique() > 1] or parts[:1]), strict=True)
    ]
    series = pd.Series(names, table.index)
    return None if table.assign(series=series).duplicated(["series", "k"]).any() else series


def _edge(scores: pd.Series, sign: int) -> float | None:
    """Where the axis should stop, if the worst few candidates would flatten the rest."""
    behind = np.sort(sign * scores.dropna().to_numpy(float))
    behind = behind[np.isfinite(behind)]
    best, behind = behind[0], behind - behind[0]
    for i in range(max(2, (len(behind) + 1) // 2), len(behind)):
        if behind[i] > FAR * max(behind[i - 1], 2):
            return float(sign * (best + 1.3 * max(behind[i - 1], 2)))
    return None


def plot_selection(selection: SelectionRecord) -> Figure:
    """The criterion against k, with a line for each covariance type; other candidates come by name.

    >>> import emzoo
    >>> candidates = [emzoo.models.GaussianMixture(k) for k in (1, 2)]
    >>> found = emzoo.select(candidates, emzoo.datasets.load("faithful"))
    >>> plot_selection(found).axes[0].get_ylabel()
    'BIC (lower is better)'
    """
    figure, by, series = new_figure(), selection.by, _series(selection.table)
    (ax,), table = panels(figure, 1, 1), selection.table
    table = table.assign(x=np.arange(len(table)) if series is None else table["k"], series=series)
    groups = [("", table)] if series is None else table.groupby("series", sort=False)
    direction, sign = CRITERIA[by], -1 if CRITERIA[by] == "higher" else 1
    edge = None if direction == "test" else _edge(table[by], sign)
    for j, (name, rows) in enumerate(groups):
        rows = rows.sort_values("x")
        style = line(j) | mark(j) | ({"linestyle": ""} if series is None else {})
        ax.plot(rows["x"], rows[by], label=safe(name, f"model {j}") if name else None, **style)
        if "loo_error" in rows:
            ax.errorbar(rows["x"], rows[by], rows["loo_error"], fmt="none", color=colour(j), capsize=3)
        far = rows[:0] if edge is None else rows[sign * (rows[by] - edge) > 0]
        if len(far):
            ax.plot(
                far["x"], [edge] * len(far), "^v"[sign < 0], color=colour(j), fillstyle="none", markersize=9
            )
        failed = rows["x"][rows["reason"] != ""]
        ax.plot(
            failed, [0.98 - 0.035 * j] * len(failed), "x", color=colour(j), transform=ax.get_xaxis_transform()
        )
    if edge is not None:
        ax.plot([], "^v"[sign < 0], color="black", fillstyle="none", label="off the scale")
        nearest = sign * (sign * table[by]).min()
        ax.set_ylim(sorted([nearest - 0.08 * (edge - nearest), edge + 0.04 * (edge - nearest)]))
    if (table["reason"] != "").any():
        ax.plot([], "x", color="black", label="not fitted")
        low, high = ax.get_ylim()
        ax.set_ylim(low, high + 0.05 * (j + 1) * (high - low))
    best = table[table["best"]]
    ax.plot(best["x"], best[by], "o", markersize=15, color="black", fillstyle="none", label="chosen")
    if direction == "test":
        ax.axhline(LEVEL, color="grey", linestyle=":", label=f"{LEVEL:.0%} level")
    ax.set_ylabel(CRITERION_NAMES[by] + ("" if direction == "test" else f" ({direction} is better)"))
    ax.set_xlim(table["x"].min() - 0.4, table["x"].max() + 0.4)
    if series is None:
        label_ticks(ax.xaxis, safe_all(table["model"], "candidate"), 90)
    else:
        ax.set_xlabel("components, k")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    heading(figure, f"Chosen: {safe(selection.best.name, 'the ringed candidate', 70)}")
    legend(figure, [ax])
    return finish(figure)
