"""The record of a simulation study, and its measures with their Monte Carlo errors.

See Morris, White and Crowther (2019), Using simulation studies to evaluate statistical methods.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(repr=False)
class StudyRecord:
    """What each method made of each replicate. A method's name may have a kind of interval in brackets."""

    name: str
    """The model, in a few words."""
    n_rows: float
    level: float
    estimates: pd.DataFrame
    """A row for each method, replicate and parameter: `truth`, `estimate`, `low` and `high`."""
    runs: pd.DataFrame
    """A row for each method and replicate: `held_out_loss`, `seconds`, `converged` and any `failure`."""
    notes: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each method, pooled over the parameters. `x_error` is the Monte Carlo error of `x`.

        `bias` is the mean size of the parameters' biases. `width` and `seconds` are medians over the
        replicates. `failures` is the share that gave no fit, which the other measures leave out.
        """
        rows = {}
        for method, runs in self.runs.groupby("method", sort=False):
            done = runs[runs["failure"].isna()]
            rows[method] = {
                **_accuracy(self.estimates[self.estimates["method"] == method], is_pooled=True),
                **_mean("held_out_loss", done["held_out_loss"]),
                **_median("seconds", done["seconds"]),
                **_mean("failures", runs["failure"].notna()),
                **_mean("unconverged", ~done["converged"].astype(bool)),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    @property
    def parameters(self) -> pd.DataFrame:
        """`truth`, `bias`, `rmse`, `coverage` and `width` for each method and parameter."""
        rows = {
            (method, parameter): {"truth": cell["truth"].iloc[0], **_accuracy(cell, is_pooled=False)}
            for (method, parameter), cell in self.estimates.groupby(["method", "parameter"], sort=False)
        }
        index = pd.MultiIndex.from_tuples(rows, names=["method", "parameter"])
        return pd.DataFrame([*rows.values()], index)

    def least_covered(self, most: int) -> list[str]:
        """At most so many parameters, in the model's order: those whose intervals miss most often."""
        cells = self.estimates
        covers = cells["truth"].between(cells["low"], cells["high"]).groupby(cells["parameter"], sort=False)
        coverage = covers.mean()
        return list(coverage.index[coverage.rank(method="first") <= most])


def _mean(name: str, x: pd.Series) -> dict[str, float]:
    with np.errstate(invalid="ignore"):  # a loss may be infinite
        return {name: float(x.astype(float).mean()), f"{name}_error": float(x.astype(float).sem())}


def _median(name: str, x: pd.Series) -> dict[str, float]:
    """The median's rank has a binomial spread."""
    reach = 0.5 / math.sqrt(max(1, x.count()))
    low, high = x.astype(float).quantile([0.5 - reach, 0.5 + reach], "nearest")
    return {name: float(x.median()), f"{name}_error": (high - low) / 2 if x.count() > 1 else math.nan}


def _accuracy(cells: pd.DataFrame, is_pooled: bool) -> dict[str, float]:
    """Only the replicates are independent, so each gives one number. An interval that is NaN misses."""
    errors = cells["estimate"] - cells["truth"]
    signs = np.sign(errors.groupby(cells["parameter"]).transform("mean")) if is_pooled else 1
    width = cells["high"] - cells["low"]
    covers = cells["truth"].between(cells["low"], cells["high"]).astype(float)
    scores = {"bias": signs * errors, "square": errors**2, "width": width}
    scores["coverage"] = covers if width.notna().any() else width
    each = pd.DataFrame(scores, dtype=float).groupby(cells["replicate"]).mean()
    rmse = math.sqrt(each["square"].mean())
    return {
        **_mean("bias", each["bias"]),
        "rmse": rmse,
        "rmse_error": rmse and each["square"].sem() / (2 * rmse),
        **_mean("coverage", each["coverage"]),
        **_median("width", each["width"]),
    }
