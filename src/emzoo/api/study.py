"""`study`: simulate from a known truth, refit by each method, and see how far each can be trusted."""

import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from ..display.document import as_html, as_text
from ..display.estimates import Cell, cells_of, sites_of
from ..display.progress import progress_bar
from ..display.studies import study_blocks
from ..errors import DataError, InputError, ModelError
from ..inference.task import Options
from ..inputs import name_of, prepare
from ..inputs.preparing import written_in
from ..models import Model
from ..results.fitted import Fitted
from ..results.replicates import has_covariates, replicate
from ..results.studies import StudyRecord
from ..results.truth import known, needs_data
from .fitting import default_method, run, split_options
from .sharing import check_honoured, for_method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HELD_OUT_ROWS = 1000
PREDICTIVE_DRAWS = 250
ALIKE = 0.5
"""Two fits whose log likelihoods are so close are taken for one optimum under other labels."""
Kinds = Sequence[str | None]
_RUN_COLUMNS = ["method", "replicate", "held_out_loss", "seconds", "converged", "failure"]
_ESTIMATE_COLUMNS = ["method", "replicate", "parameter", "truth", "estimate", "low", "high"]


@dataclass(repr=False)
class Study(StudyRecord):
    """What `study` returns: how each method did, in `table`, and on each parameter, in `parameters`."""

    def summary(self) -> str:
        """The tables, as text."""
        return as_text(study_blocks(self))

    def plot(self, kind: str | None = None) -> "Figure":
        """Each method's "measures", and the spread of its "estimates" about the truth; by default both."""
        from ..plots import plot_study

        return plot_study(self, kind)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """One self-contained page, written to `path` if that is given."""
        from ..report import study_page, write_page

        return write_page(study_page(self), path)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return as_html(study_blocks(self))


def _truth(model: Any, truth: Any, n: Any, keywords: Mapping[str, Any], integrate: Any) -> Fitted:
    """The truth as a fit, whose data are the template of the replicates."""
    if not isinstance(truth, Fitted | Mapping):
        raise ModelError("truth must be a fit, or a dict from site names to values, as a fit's params are.")
    values = truth.params if isinstance(truth, Fitted) else truth
    if not isinstance(n, numbers.Number | None | str):
        return known(model, values, n if isinstance(n, tuple) else (n,), keywords, integrate)
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 1:
        raise DataError(f"n is {n!r}, but it must be a whole number of at least 1, or data to simulate on.")
    if isinstance(truth, Fitted) and truth.data is not None:
        by_place = len(truth.data) - len(truth.binding.keywords)
        own = dict(zip(truth.binding.keywords, truth.data[by_place:], strict=True))
        return known(model, values, tuple(truth.data[:by_place]), {**own, **keywords}, integrate)
    found = known(model, values, (), keywords, integrate)
    if has_covariates(found):
        raise needs_data(model)
    return found


def _kinds(by: Any, methods: Sequence[str]) -> dict[str, Kinds]:
    """For each method, the kinds of interval to judge. None is its default."""
    by = by if isinstance(by, Mapping) else dict.fromkeys(methods, by)
    if others := by.keys() - set(methods):
        raise ModelError(f"by names '{min(others)}', but the methods are: {', '.join(methods)}.")
    given = {method: by.get(method) or [None] for method in methods}
    return {method: [x] if isinstance(x, str) else list(dict.fromkeys(x)) for method, x in given.items()}


def _bound_like(truth: Fitted, model: Any, *choices: tuple[Any, ...]) -> Any:
    """A zoo model is bound to a replicate, unless that lacks a category and so some of the parameters."""

    def sizes(bound: Model) -> list[int]:
        return [len(labels or ()) for axes in bound.axes().values() for labels in axes.values()]

    if not isinstance(model, Model):
        return model
    bound = (model.bind(*data) for data in choices)
    return next((each for each in bound if sizes(each) == sizes(truth.model)), truth.model)


def _aligned(fit_from: Callable[[Mapping[str, Any]], Fitted], init: Any, truth: Fitted) -> Fitted:
    """The fit, with its components in the truth's order.

    Where no swap of cells reorders them, as with a reference logit, its optimum is sought from the truth.
    """
    fit = fit_from(init)
    fit.relabel(truth)
    try:
        overlap = truth.predict_proba(*fit.binding.data_among(fit.data or ())).T @ fit.predict_proba()
    except (ModelError, ValueError):  # it has no discrete latent, or several
        return fit
    if overlap.ndim != 2 or (np.diff(linear_sum_assignment(overlap, maximize=True)[1]) > 0).all():
        return fit
    other = fit_from(truth.params)
    return other if abs(other.log_likelihood - fit.log_likelihood) < ALIKE else fit


def _held_out_loss(fit: Fitted, truth: Fitted, test: tuple[Any, ...]) -> float:
    """For each new row, the true log density less the fit's."""
    if fit.draws is not None:
        step = math.ceil(math.prod(next(iter(fit.draws.values())).shape[:2]) / PREDICTIVE_DRAWS)
        fit = dataclasses.replace(fit, draws={name: x[:, ::step] for name, x in fit.draws.items()})
    data = truth.binding.data_among(test)
    loss = truth.log_prob(*data).sum() - fit.predictive_log_prob(*data).sum()
    return float(loss / _rows(truth, test))


def _rows(truth: Fitted, data: tuple[Any, ...]) -> int:
    first = truth.binding.data_among(data)[0]
    return sum(map(len, truth.model.sequences(first))) if isinstance(truth.model, Model) else len(first)


@dataclass
class _Trials:
    """The fits of a study, and the rows that they give to its tables."""

    truth: Fitted
    cells: list[Cell]
    level: float
    runs: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    estimates: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)

    def note(self, fit: Fitted, kinds: Kinds, number: int, test: tuple[Any, ...]) -> None:
        """All of a fit's rows, or none if it fails on the way."""
        loss, found = _held_out_loss(fit, self.truth, test), {}
        for kind in kinds:
            began = time.perf_counter()
            found[kind] = self._intervals(fit, kind), fit.seconds + time.perf_counter() - began
        for kind, (ends, seconds) in found.items():
            name = _titled(fit.method, kind)
            self.runs.append((name, number, loss, seconds, fit.converged, None))
            for site, place, label in self.cells:
                values = self.truth.params[site][place], fit.params[site][place], *ends[site][place]
                self.estimates.append((name, number, label, *values))

    def _intervals(self, fit: Fitted, kind: str | None) -> Mapping[str, np.ndarray]:
        if fit.method == "hard-em" and kind is None:  # it has estimates alone
            return {name: np.full((*x.shape, 2), math.nan) for name, x in fit.params.items()}
        return fit.intervals(self.level, kind)  # type: ignore[attr-defined]

    def note_failure(self, method: str, kinds: Kinds, number: int, error: InputError) -> None:
        self.runs += [(_titled(method, x), number, math.nan, math.nan, False, str(error)) for x in kinds]

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A cell that is fixed, or that the model holds constant, would flatter every method."""
        cells = pd.DataFrame(self.estimates, columns=_ESTIMATE_COLUMNS)
        is_held = ~((cells["estimate"] - cells["truth"]).abs() > 1e-12 * cells["truth"].abs())
        is_held &= ~(cells["high"] - cells["low"] > 1e-12 * cells["truth"].abs())
        cells = cells[~is_held.groupby(cells["parameter"]).transform("all").astype(bool)]
        return cells.reset_index(drop=True), pd.DataFrame(self.runs, columns=_RUN_COLUMNS)


def _titled(method: str, kind: str | None) -> str:
    return method if kind is None else f"{method} ({kind})"


def study(
    model: Callable[..., Any],
    truth: Any,
    n: Any,
    methods: Sequence[str] | None = None,
    replicates: int = 100,
    seed: int = 0,
    *,
    by: Any = None,
    level: float = 0.95,
    fixed: Mapping[str, Any] | None = None,
    integrate: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Draw data sets from `truth`, fit each by every method, and measure the fits against the truth.

    Args:
        truth: a value for every parameter, by site; or a fit, whose data then give any covariates and groups.
        n: the number of rows. Or the covariates and groups to simulate on: a table, or a tuple of the
            model's arguments. Any observations in them are drawn anew.
        methods: by default the model's own, and "vb" if it applies.
        by: the kinds of interval to judge in place of each fit's default, as in `Fit.intervals`: a list
            for all the methods, or a dict of lists by method. In a list, None is the default.
        options: those of `fit`. Each goes to the methods that honour it.

    >>> import emzoo
    >>> truth = {"weights": [0.4, 0.6], "rates": [2.0, 15.0]}
    >>> found = emzoo.study(emzoo.models.PoissonMixture(2), truth, 300, ["em"], replicates=5)
    >>> bool(found.table.loc["em", "rmse"] < 0.5)
    True
    """
    if isinstance(replicates, bool) or not isinstance(replicates, numbers.Integral) or replicates < 1:
        raise ModelError(f"replicates is {replicates!r}, but it must be a whole number of at least 1.")
    settings, keywords = split_options(options | {"seed": seed})
    truth = _truth(model, truth, n, keywords, integrate)
    model, rows = written_in(model, truth.params), int(n) if isinstance(n, numbers.Integral) else None
    given = [methods] if isinstance(methods, str) else methods
    kinds = _kinds(by, list(dict.fromkeys(given or [default_method(model), "vb"])))
    check_honoured(truth.task_for(()), settings, list(kinds))
    trials = _Trials(truth, [cell for site in sites_of(truth) for cell in cells_of(truth, site)], level)
    test_rows = (
        rows if rows is None or has_covariates(truth) or _is_bounded(model) else max(rows, HELD_OUT_ROWS)
    )
    notes: list[str] = []

    def fit_to(bound: Any, data: tuple[Any, ...], method: str, settings: Options, init: Any) -> Fitted:
        binding, task = prepare(bound, data, fixed, may_stream=False, missing=[], integrate=integrate)
        task, settings = for_method(method, task, settings, init or {})
        return run(binding, task, data, method, settings)

    with progress_bar("study", progress, replicates, "replicates") as on_step:
        for number, random in enumerate(np.random.default_rng(seed).spawn(replicates)):
            data, test = replicate(truth, rows, random), replicate(truth, test_rows, random)
            its_settings = settings.but(seed=int(random.integers(2**31)))
            for method, its_kinds in list(kinds.items()):
                try:
                    fit_from = partial(
                        fit_to, _bound_like(truth, model, data, test), data, method, its_settings
                    )
                    trials.note(_aligned(fit_from, settings.init, truth), its_kinds, number, test)
                except (DataError, ModelError) as error:
                    # On the first replicate, a fault of the model or the options is no matter of chance.
                    if number or isinstance(error, DataError):
                        trials.note_failure(method, its_kinds, number, error)
                    elif given or method != "vb":
                        raise
                    else:
                        notes.append(f"Left out {method}: {error}")
                        del kinds[method]
            on_step()
    return Study(name_of(model), _rows(truth, data), level, *trials.tables(), notes)


def _is_bounded(model: Any) -> bool:
    """Documents and networks are dear to draw and to score, and have only a bound."""
    return default_method(model) == "vem"
