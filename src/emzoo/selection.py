"""`select`: fit several candidates and choose one."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from .bootstrap import bootstrap
from .errors import DataError, ModelError
from .fitted import Fit
from .fitting import options_from, run, warn
from .inference.task import Options
from .inputs import name_of, prepare
from .progress import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CRITERIA = {"bic": "lower", "aic": "lower", "icl": "lower", "cv": "higher", "loo": "higher", "lrt": "test"}
LEVEL = 0.05
_SCORES_OF_EVERY_FIT = ("log_likelihood", "n_params", "aic", "bic", "icl")


@dataclass(repr=False)
class Selection:
    """What `select` returns: the best fit, and every candidate's with its scores."""

    best: Fit
    table: pd.DataFrame
    """A row for each candidate, in the order given. One that could not be fitted has its `reason`."""
    fits: list[Fit | None]
    by: str

    def summary(self) -> str:
        """The table and the choice, as text."""
        from .summary import selection_text

        return selection_text(self)

    def plot(self) -> "Figure":
        """The criterion against the number of components."""
        from .plots import plot_selection

        return plot_selection(self)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """One self-contained page, written to `path` if that is given."""
        from .report import selection_page, write_page

        return write_page(selection_page(self), path)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from .summary import selection_html

        return selection_html(self)


def cross_validated(fit: Fit, options: Options, folds: int) -> float:
    """The total held-out log likelihood. A fold is held out by giving it no weight."""
    task, random = fit.task_for(()), np.random.default_rng(options.seed)
    units = len(fit.log_prob())
    weights = np.ones(units) if task.weights is None else task.weights.numpy()
    if task.weights is not None and (weights == weights.round()).all():
        held_out = random.multinomial(weights.astype(int), [1 / folds] * folds).T.astype(float)
    elif units >= folds:
        held_out = (random.permutation(units) % folds == np.arange(folds)[:, None]) * weights
    else:
        raise DataError(
            f"{folds} folds need {folds} independent rows or sequences, but there are {units}. Use by='bic'."
        )
    total = 0.0
    for held in held_out:
        rest = dataclasses.replace(task, weights=torch.from_numpy(weights - held))
        logs = run(fit.binding, rest, None, fit.method, options).predictive_log_prob()
        total += float(logs[held > 0] @ held[held > 0])
    return total


def _described(model: Any) -> dict[str, Any]:
    settings = {name: getattr(model, name) for name in ("k", "covariance") if hasattr(model, name)}
    return {"model": name_of(model)} | settings


def _costly_scores(fit: Fit, by: str, options: Options, folds: int) -> dict[str, float]:
    """The criterion asked for, if it is not one that every fit has."""
    if by == "cv":
        return {"cv": cross_validated(fit, options, folds)}
    if by == "loo":
        from .arviz_export import loo

        return dict(zip(("loo", "loo_error"), loo(fit), strict=True))
    return {}


def _choose_by_test(table: pd.DataFrame, fits: list[Fit | None], options: Options, replicates: int) -> int:
    """Go on to each next candidate for as long as the test rejects the one before."""
    fitted = [(i, fit) for i, fit in enumerate(fits) if fit is not None]
    table["lrt"], chosen = math.nan, fitted[0][0]
    for (_, smaller), (i, larger) in pairwise(fitted):
        table.loc[i, "lrt"] = p_value = bootstrap(smaller, larger, options, replicates).p_value
        if p_value > LEVEL:
            break
        chosen = i
    return chosen


def select(
    models: Iterable[Callable[..., Any]],
    *data: Any,
    by: str = "bic",
    method: str | None = None,
    folds: int = 5,
    replicates: int = 99,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    device: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Selection:
    """Fit every candidate and choose the best. Other options are those of `fit`.

    Args:
        by: "bic", "aic" or "icl"; "cv", the held-out log likelihood over `folds`; "loo", ArviZ's estimate of
            it from a posterior; or "lrt", bootstrap tests at the 5% level of each candidate against the next.
        method: "em" by default, and "nuts" for "loo".

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> emzoo.select([GaussianMixture(k) for k in (1, 2, 3)], emzoo.datasets.load("faithful")).best.model.k
    2
    """
    models = [models] if callable(models) else list(models)
    settings = options_from(options)
    if by not in CRITERIA or not models or not isinstance(folds, numbers.Integral) or folds < 2:
        raise ModelError(
            "select needs some models, a whole number of folds from 2 up, and by as one of: "
            f"{', '.join(CRITERIA)}."
        )
    method = method or ("nuts" if by == "loo" else "em")
    rows, errors = [], []
    fits: list[Fit | None] = []
    with progress_bar("select", progress, len(models), "models") as on_step:
        for model in models:
            row = _described(model)
            try:
                fit = run(*prepare(model, data, fixed, sample_weight, labels, device), data, method, settings)
                row |= {name: getattr(fit, name) for name in _SCORES_OF_EVERY_FIT}
                row |= _costly_scores(fit, by, settings, folds)
                row |= {"findings": ", ".join(finding.code for finding in fit.findings), "reason": ""}
                fits.append(fit)
            except (DataError, ModelError) as error:
                row |= {"findings": "", "reason": str(error)}
                fits.append(None)
                errors.append(error)
            rows.append(row)
            on_step()
    if len(errors) == len(models):
        raise errors[0]
    table = pd.DataFrame(rows)
    if by == "lrt":
        chosen = _choose_by_test(table, fits, settings, replicates)
    else:
        scores = table[by].where(table["reason"] == "")
        chosen = int(scores.idxmin() if CRITERIA[by] == "lower" else scores.idxmax())
    table = table[[name for name in table if name not in ("findings", "reason")] + ["findings", "reason"]]
    best = fits[chosen]
    assert best is not None
    warn(best)
    return Selection(best, table.assign(best=table.index == chosen), fits, by)
