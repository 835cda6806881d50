"""`compare`: one model, one starting point, several methods."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import comb

from ..display.estimates import estimates_table, is_corrected
from ..errors import DataError, InputError, Message, ModelError
from ..inference.core.tensors import own_autograd
from ..inference.methods import METHODS, shared_start
from ..inference.queries import Fixed
from ..inference.search.judging import SAME_OPTIMUM
from ..inference.task import Options, Task
from ..inputs import Binding, arguments_of, prepare
from ..results.several import ComparisonRecord
from .fitted import Fit
from .fitting import default_method, run, split_options, warn
from .sharing import check_honoured, for_method, is_needed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAME_OBJECTIVE = (("em", "mle"), ("map-em", "map"))
_YARDSTICKS = ("exact", "gibbs", "nuts")
"""The methods that give the true posterior. The first of them that ran measures the others."""
_WITHOUT_A_BASIN = ("hard-em", *_YARDSTICKS)
"""The methods of which it makes no sense to ask whether they share EM's optimum."""


@dataclass(repr=False)
class Comparison(ComparisonRecord):
    """What `compare` returns: each method's fit, a table of them, and notes on where they differ."""

    fits: dict[str, Fit]

    @property
    def estimates(self) -> pd.DataFrame:
        """A row for each parameter cell; for each method, its `estimate` and its `spread`.

        Where linear response corrects the spread, `raw_spread` is what mean field itself gave.
        """
        tables = {method: estimates_table(fit) for method, fit in self.fits.items()}
        for method in (method for method, fit in self.fits.items() if is_corrected(fit)):
            tables[method]["raw_spread"] = estimates_table(self.fits[method], "posterior")["spread"]
        return pd.concat(tables, axis=1)

    def summary(self) -> str:
        """The table, the estimates and the notes, as text."""
        from ..summary import comparison_text

        return comparison_text(self)

    def plot(self, kind: str | None = None) -> "Figure":
        """Convergence, fitted densities and posteriors. See `emzoo.plots` for the kinds."""
        from ..plots import plot_comparison

        return plot_comparison(self, kind=kind)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """One self-contained page, written to `path` if that is given."""
        from ..report import comparison_page, write_page

        return write_page(comparison_page(self), path)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from ..summary import comparison_html

        return comparison_html(self)


def adjusted_rand_index(first: np.ndarray, second: np.ndarray) -> float:
    """1 for the same clustering, about 0 for unrelated ones."""
    table = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(table, (first.ravel(), second.ravel()), 1)
    both, rows, columns = (comb(x, 2).sum() for x in (table, table.sum(1), table.sum(0)))
    by_chance = rows * columns / max(comb(first.size, 2), 1)
    best = (rows + columns) / 2
    return 1.0 if best == by_chance else float((both - by_chance) / (best - by_chance))


@own_autograd()
def _default_methods(model: Any, task: Task) -> list[str]:
    """Those worth trying. Each says for itself if it does not apply."""
    if default_method(model) == "vem":  # it has no exact E-step
        return ["vem", "vb", "gibbs"]
    found = task.traced(priors=True)
    try:
        problem = task.problem_from(found)
        variables = len(problem.structure.variables)
        has_mean_field = problem.variational or (variables and variables + len(problem.latents) > 1)
    except ModelError:
        has_mean_field = False
    points = ["em", "mle", *["vem"] * bool(has_mean_field)]  # with one latent, mean field is exact
    return [*points, "map-em", "map", "vb", "svi", "gibbs"] if found.runner.layout.with_priors else points


def _gap(fit: Fit, truth: Fit) -> float:
    """The largest distance of an estimate from the true posterior mean, in posterior standard deviations."""
    spreads, gaps = truth.standard_errors(), []
    for name, x in fit.params.items():
        varies = spreads[name] > 1e-12 * np.abs(x)  # false for a site that was not estimated
        gaps.append(np.abs(x - truth.params[name])[varies] / spreads[name][varies])
    return float(np.concatenate(gaps).max(initial=0))


@own_autograd()
def _clustering(fit: Fit, site: str | None) -> np.ndarray:
    return Fixed(fit.task_for(()), fit.values).components(site).numpy()


def _table(fits: dict[str, Fit], test: tuple[Any, ...] | None) -> pd.DataFrame:
    first, truth = next(iter(fits.values())), next((fits[x] for x in _YARDSTICKS if x in fits), None)
    site = next(iter(Fixed(first.task_for(()), first.values).problem.latents), None)
    reference = None if site is None else _clustering(first, site)
    rows = {}
    for method, fit in fits.items():
        objective, value = fit.objective
        row: dict[str, Any] = {
            "engine": METHODS[method].engine,
            "objective": objective,
            "value": value,
            "log_likelihood": fit.log_likelihood,
        }
        if test is not None:
            row["held_out"] = float(fit.predictive_log_prob(*test).mean())
        row |= {"steps": fit.n_iter, "seconds": fit.seconds, "converged": fit.converged}
        if reference is not None:
            row["agreement"] = adjusted_rand_index(reference, _clustering(fit, site))
        if truth is not None:
            row["gap"] = _gap(fit, truth)
        if truth is not None and truth.log_evidence is not None:
            row["evidence_gap"] = np.nan if fit.elbo is None else truth.log_evidence - fit.elbo
        rows[method] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def _agreement_notes(fits: dict[str, Fit]) -> list[str]:
    """Whether the methods that share an objective reached the same value of it."""
    notes = []
    for ours, theirs in _SAME_OBJECTIVE:
        if ours not in fits or theirs not in fits:
            continue
        (objective, first), (_, second) = fits[ours].objective, fits[theirs].objective
        if abs(first - second) > SAME_OPTIMUM:
            notes.append(
                f"{ours} and {theirs} ended at different optima of the {objective}: {first:.4f} and "
                f"{second:.4f}."
            )
        else:
            notes.append(f"{ours} and {theirs} agree on the {objective}, to {abs(first - second):.0e}.")
    return notes


def _left_out_notes(errors: Mapping[str, InputError]) -> list[str]:
    """One for each cause."""
    causes: dict[str, list[str]] = {}
    for name, error in errors.items():
        causes.setdefault(error.message, []).append(name)
    return [
        Message("Left out {names}: {cause}", names=", ".join(names), cause=cause)
        for cause, names in causes.items()
    ]


def _basin_notes(binding: Binding, task: Task, fits: dict[str, Fit]) -> list[str]:
    """The methods with another objective that ended away from the first point estimate."""
    names = [name for name in METHODS if name in fits and name not in _WITHOUT_A_BASIN]
    if not names or fits[names[0]].draws is not None:
        return []
    leader, *others = names
    return [
        f"{leader} and {other} ended at different optima: EM does not lead from one to the other."
        for other in others
        if METHODS[other].objective != METHODS[leader].objective
        and not _leads_to(binding, task, fits[other], fits[leader])
    ]


def _leads_to(binding: Binding, task: Task, start: Fit, end: Fit) -> bool:
    """Methods with different objectives share an optimum if EM leads from one's answer to the other's."""
    method = "map-em" if METHODS[end.method].uses_priors else "em"
    try:
        reached = run(binding, task, None, method, Options(start.params, max_iter=300, tol=1e-5))
    except (DataError, ModelError):
        return False
    return not reached.converged or abs(reached.objective[1] - end.objective[1]) < 10 * SAME_OPTIMUM


def _start(task: Task, options: Options, names: list[str], began: float) -> tuple[Mapping[str, Any], str]:
    """Where every method starts, and a note that says so."""
    if options.init:
        return options.init, "Every method starts from init."
    if "vem" in names and not {"em", "mle", "map-em", "map", "hard-em", "svi", "nuts"} & set(names):
        return {}, "Each method makes its own search."  # there may be no exact E-step to find a start with
    try:
        init, iterations, by = shared_start(task, options, names)
    except (DataError, ModelError):  # any method that shares the trouble will name it
        return {}, "No start serves them all, so each method makes its own search."
    seconds = time.perf_counter() - began
    return init, (
        f"Every method starts from the winning start after {iterations} iteration(s) of {by} (found in "
        f"{seconds:.1f} s)."
    )


def compare(
    model: Callable[..., Any],
    *data: Any,
    methods: Sequence[str] | None = None,
    test: Any = None,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    weight_type: str | None = None,
    labels: Any = None,
    missing: Any = None,
    integrate: Any = None,
    device: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Fit one model by several methods from one point, and set the answers side by side.

    By default: em, mle, vem, map-em, map, vb, svi and, as the yardstick, gibbs. One of these that does not
    apply is left out, with a note. `test` is held-out data, or a tuple of the model's arguments. Other
    options are those of `fit`; each goes to the methods that honour it.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> both = emzoo.compare(GaussianMixture(2), emzoo.datasets.load("exercise-9.3"), methods=["em", "mle"])
    >>> both.table["log_likelihood"].round(4).tolist()
    [-71.0634, -71.0634]
    """
    began, (settings, keywords) = time.perf_counter(), split_options(options)
    data = arguments_of(data, keywords)
    binding, task = prepare(
        model,
        data,
        fixed,
        sample_weight,
        labels,
        device,
        False,
        weight_type=weight_type,
        missing=missing,
        integrate=integrate,
        init=settings.init,
    )
    methods = [methods] if isinstance(methods, str) else methods
    names = list(dict.fromkeys(methods or _default_methods(model, task)))
    check_honoured(task, settings, names)
    init, note = _start(task, settings, names, began)
    fits: dict[str, Fit] = {}
    left_out: dict[str, InputError] = {}
    for name in names:
        its_task, its_options = for_method(name, task, settings, init)
        if not methods and name in _YARDSTICKS:  # a cap that was meant for steps must not spoil it
            its_options = its_options.but(max_iter=None)
        try:
            fits[name] = fit = run(binding, its_task, data, name, its_options, progress)
        except (DataError, ModelError) as error:
            if methods or is_needed(name, names, task, settings):
                raise
            left_out[name] = error
            continue
        if len(fits) > 1:
            fit.relabel(next(iter(fits.values())))
        warn(fit, f"{name}: ")
    if not fits:
        raise left_out[names[0]]
    notes = [note, *_left_out_notes(left_out)]
    table = _table(fits, test if test is None or isinstance(test, tuple) else (test,))
    return Comparison(fits, table, notes + _agreement_notes(fits) + _basin_notes(binding, task, fits))
