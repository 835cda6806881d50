"""`select`: fit several candidates and choose one."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..display.progress import progress_bar
from ..errors import DataError, InputError, Message, ModelError
from ..inference.diagnostics.findings import Finding
from ..inference.task import Options
from ..inputs import arguments_of, name_of, prepare
from ..io.arviz_export import loo
from ..results.goodness import goodness
from ..results.several import CRITERIA, LEVEL, SelectionRecord
from ..results.units import Units
from .bootstrap import bootstrap, check_test
from .cross_validation import cross_validated, split
from .fitted import Fit
from .fitting import default_method, run, split_options, warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Selection(SelectionRecord):
    """What `select` returns: the best fit, and every candidate's with its scores."""

    best: Fit
    fits: list[Fit | None]

    def summary(self) -> str:
        """The table and the choice, as text."""
        from ..summary import selection_text

        return selection_text(self)

    def plot(self) -> "Figure":
        """The criterion against the number of components."""
        from ..plots import plot_selection

        return plot_selection(self)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """One self-contained page, written to `path` if that is given."""
        from ..report import selection_page, write_page

        return write_page(selection_page(self), path)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from ..summary import selection_html

        return selection_html(self)


def _described(model: Any) -> dict[str, Any]:
    settings = {name: getattr(model, name) for name in ("k", "covariance") if hasattr(model, name)}
    return {"model": name_of(model)} | settings


@dataclass
class _Scorer:
    """Gives every candidate its scores on the same terms."""

    by: str
    options: Options
    folds: int
    splits: dict[int, np.ndarray] = field(default_factory=dict)
    """By the number of units, which is the same unless one candidate reads rows and another sequences."""

    def __call__(self, fit: Fit) -> dict[str, float]:
        if math.isnan(fit.log_likelihood):
            raise ModelError(
                f"{fit.name} has latents that '{fit.method}' does not integrate out, so there "
                "is no likelihood to choose by. Use emzoo.fit on each candidate."
            )
        scores = {name: getattr(fit, name) for name in ("log_likelihood", "n_params")} | goodness(fit)
        if self.by == "cv":
            if len(units := Units(fit)) not in self.splits:
                self.splits[len(units)] = split(units, self.folds, self.options.seed)
            scores["cv"] = cross_validated(fit, self.options, self.splits[len(units)])
        if self.by == "loo":
            scores["loo"], scores["loo_error"] = loo(fit)
            scores["pareto_k"] = fit.diagnostics["pareto_k"]
        return scores


def _common_method(models: list[Callable[..., Any]], by: str) -> str:
    """Scores compare only under one method."""
    defaults = {default_method(model) for model in models}
    if by == "loo":
        return "nuts"
    return defaults.pop() if len(defaults) == 1 and by != "lrt" else "em"


def _not_compared(
    best: Fit, fits: list[Fit | None], table: pd.DataFrame, errors: dict[int, InputError]
) -> list[Finding]:
    """The largest of the candidates that were fitted may have won only for want of a rival."""
    if not errors or any(fit and fit.n_params > best.n_params for fit in fits):
        return []
    first, template = min(errors), "No larger candidate was compared with this one. {name}: {reason}"
    return [
        Finding("not-compared", Message(template, name=table["model"][first], reason=errors[first].message))
    ]


def _test(
    table: pd.DataFrame, fits: list[Fit | None], options: Options, replicates: int, every: bool
) -> None:
    """Test each candidate against the one before: `every` larger one, or until a test does not reject."""
    table["lrt"] = math.nan
    for (_, smaller), (i, larger) in pairwise((i, fit) for i, fit in enumerate(fits) if fit is not None):
        if not every or larger.n_params > smaller.n_params:
            table.loc[i, "lrt"] = p_value = bootstrap(smaller, larger, options, replicates).p_value
            if p_value > LEVEL and not every:
                break


def _choose_by_test(table: pd.DataFrame) -> int:
    """Go on to each next candidate for as long as the test rejects the one before."""
    first, *later = table.index[table["reason"] == ""]
    return int([first, *takewhile(lambda i: table["lrt"][i] <= LEVEL, later)][-1])


def select(
    models: Iterable[Callable[..., Any]],
    *data: Any,
    by: str = "bic",
    method: str | None = None,
    folds: int = 5,
    lrt: bool = False,
    replicates: int = 99,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    weight_type: str | None = None,
    labels: Any = None,
    missing: Any = None,
    integrate: Any = None,
    device: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Selection:
    """Fit every candidate and choose the best. Other options and keywords are as for `fit`.

    Args:
        by: "bic", "aic", "sabic", "caic" or "icl"; "cv", the held-out log likelihood over `folds`; "loo",
            ArviZ's estimate of it from a posterior; or "lrt", bootstrap tests at the 5% level of each
            candidate against the next.
        method: by default the candidates' own, if they agree; "em" for "lrt", and "nuts" for "loo".
        lrt: also test each candidate against the one before by the bootstrap, whatever `by` is.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> emzoo.select([GaussianMixture(k) for k in (1, 2, 3)], emzoo.datasets.load("faithful")).best.model.k
    2
    """
    models = [models] if callable(models) else list(models)
    settings, keywords = split_options(options)
    if not models:
        raise ModelError("select was given no models. Pass a list of candidates.")
    if by not in CRITERIA:
        raise ModelError.of(
            "{option:by} is {by!r}. Choose one of: {names}.", by=by, names=", ".join(CRITERIA)
        )
    if not isinstance(folds, numbers.Integral) or folds < 2:
        raise ModelError.of(
            "{option:folds} is {folds!r}, but it must be a whole number from 2 up.", folds=folds
        )
    method = method or _common_method(models, "lrt" if lrt else by)
    if by == "lrt" or lrt:
        check_test(replicates, method)
    data, scores_of = arguments_of(data, keywords), _Scorer(by, settings, folds)
    reading = {"weight_type": weight_type, "missing": missing, "integrate": integrate}
    rows: list[dict[str, Any]] = []
    errors: dict[int, InputError] = {}
    fits: list[Fit | None] = []
    with progress_bar("select", progress, len(models), "models") as on_step:
        for model in models:
            row, task = _described(model), None
            try:
                binding, task = prepare(model, data, fixed, sample_weight, labels, device, **reading)
                with task.on_its_cores(), task.read_once() as task:
                    fit = run(binding, task, data, method, settings)
                    row |= scores_of(fit)
                row |= {"findings": ", ".join(finding.code for finding in fit.findings), "reason": ""}
                fits.append(fit)
            except (DataError, ModelError) as error:
                if task is None and not isinstance(error, ModelError):
                    raise  # The data are at fault, though a model with one component may not notice.
                row |= {"findings": "", "reason": str(error)}
                fits.append(None)
                errors[len(rows)] = error
            rows.append(row)
            on_step()
    if len(errors) == len(models):
        raise errors[0]
    table = pd.DataFrame(rows)
    if by == "lrt" or lrt:
        _test(table, fits, settings, replicates, every=lrt)
    if by == "lrt":
        chosen = _choose_by_test(table)
    else:
        scores = table[by].where(table["reason"] == "")
        chosen = int(scores.idxmin() if CRITERIA[by] == "lower" else scores.idxmax())
    table = table[[name for name in table if name not in ("findings", "reason")] + ["findings", "reason"]]
    best = fits[chosen]
    assert best is not None
    best.findings += _not_compared(best, fits, table, errors)
    table.loc[chosen, "findings"] = ", ".join(finding.code for finding in best.findings)
    warn(best)
    kept = {i: error.saying(error.message) for i, error in errors.items()}  # without their frames
    return Selection(best, table.assign(best=table.index == chosen), fits, by, kept)
