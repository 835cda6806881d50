"""A fit's standard errors and intervals, of the kind asked for or else the default, and remembered."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from ..errors import ModelError
from ..inference.core import Values
from ..inference.core.tensors import own_autograd
from ..inference.methods import METHODS
from ..inference.uncertainty import ERRORS, INTERVALS, default
from ..inference.uncertainty.estimate import Estimate, normal_quantile
from ..inference.updates.curvature import MOST_COORDINATES
from ..inputs.clusters import clusters_for
from ..inputs.deterministic import derived
from .answers import Arrays, arrays
from .records import FitRecord
from .supports import bounds


class Spreads(NamedTuple):
    """Standard errors or intervals, and their kind."""

    by: str
    values: Arrays


def _tensors(values: Arrays) -> Values:
    return {name: torch.as_tensor(x) for name, x in values.items()}


def _estimate(fit: FitRecord, cluster: Any = None) -> Estimate:
    return Estimate(
        fit.method,
        METHODS[fit.method].uses_priors,
        fit.n_params,
        _tensors(fit.params),
        fit.values,
        partial(derived, fit.binding, fit.task.args if fit.task else ()),
        lambda: _tensors(bounds(fit)),
        lambda: _tensors(standard_errors(fit)),
        None if fit.draws is None else _tensors(fit.draws),
        fit.task,
        None if cluster is None else clusters_for(fit.binding, fit.data, cluster),
        remembered=fit._replicates,
    )


def forget(fit: FitRecord) -> None:
    """Drop what no longer holds once the components have other labels."""
    fit._replicates.clear()
    for name in ("standard_errors", "spreads"):
        fit.remembered.pop(name, None)


def _check(by: Any, kinds: Collection[str], what: str) -> None:
    if by is not None and not (isinstance(by, str) and by in kinds):
        raise ModelError.of(
            "There are no {what} by {by!r}. Leave out {option:by}, or choose one of: {kinds}.",
            what=what,
            by=by,
            kinds=", ".join(kinds),
        )


def _errors(estimate: Estimate, by: str) -> Arrays:
    with estimate.on_its_cores():
        return arrays(estimate.by_site(ERRORS[by](estimate)))


def default_kind(fit: FitRecord) -> str:
    """Linear response has a limit on the parameters, and an old file lacks it. q's own spread then stands."""
    if fit.draws is None:
        return "sandwich" if fit.weight_type == "sampling" else "information"
    can_respond = fit.method == "vb" and fit.task is not None and fit.n_params <= MOST_COORDINATES
    return "linear-response" if can_respond or "standard_errors" in fit.remembered else "posterior"


@own_autograd()
def default_errors(fit: FitRecord, estimate: Estimate | None = None) -> Spreads:
    """The fit's own copy. An `estimate` that is at hand saves reading the program again."""
    estimate, by = estimate or _estimate(fit), default_kind(fit)
    if by == "posterior":
        return Spreads(by, _errors(estimate, by))
    if "standard_errors" not in fit.remembered:
        fit.remembered["standard_errors"] = _errors(estimate, by)
    return Spreads(by, fit.remembered["standard_errors"])


@own_autograd()
def standard_errors(fit: FitRecord, by: str | None = None, cluster: Any = None) -> Arrays:
    """See `Fit.standard_errors`."""
    _check(by, ERRORS, "standard errors")
    if cluster is not None:
        if by not in (None, "sandwich", "bootstrap"):
            raise ModelError.of(
                "Errors by {by!r} cannot allow for clusters. Use {option:by='sandwich'} or 'bootstrap'.",
                by=by,
            )
        return _errors(_estimate(fit, cluster), by or "sandwich")
    known = fit.remembered.get("spreads", {})
    if by in (None, default_kind(fit)):
        found = default_errors(fit)
    else:
        found = known.get((by, None)) or Spreads(by, _errors(_estimate(fit), by))
        fit.remembered["spreads"] = known | {(by, None): found}
    return {name: found.values[name].copy() for name in fit.params}


def _in_a_file(fit: FitRecord, level: float) -> str:
    """The kind that a loaded fit can still work out, if that was its default."""
    saved = sorted(own for asked, own in fit.remembered["spreads"] if asked is None and own)
    if any(fit.remembered["spreads"][None, own].by != "wald" for own in saved):
        raise ModelError.of(
            "This fit was saved with its default intervals at the levels {saved}, and others need the data. "
            "Use one of those, or {option:by='wald'}; or ask for {level} before saving.",
            saved=", ".join(map(str, saved)),
            level=level,
        )
    return "wald"


@own_autograd()
def named_intervals(fit: FitRecord, level: float, by: str | None = None, passes: float = math.inf) -> Spreads:
    """The fit's own copy. The default gives up if a profile would take more than so many `passes`."""
    normal_quantile(level)
    _check(by, INTERVALS, "intervals")
    known, key = fit.remembered.setdefault("spreads", {}), (by, float(level))
    if key not in known:
        estimate = _estimate(fit)
        by = by or ("posterior" if default_kind(fit) == "posterior" else None)
        with estimate.on_its_cores():
            if by is None and fit.task is not None:
                default_errors(fit, estimate)  # while the program is read
                by, ends = default.intervals(estimate, level, passes)
            else:
                by = by or _in_a_file(fit, level)
                ends = INTERVALS[by](estimate, level)
        found = Spreads(by, arrays(estimate.by_site(ends)))
        if by == "posterior" or key[0] == "wald":  # these take no work, so a file need not hold them
            return found
        known[key] = found
    return known[key]


def intervals(fit: FitRecord, level: float = 0.95, by: str | None = None) -> Arrays:
    """See `Fit.intervals`."""
    return {name: x.copy() for name, x in named_intervals(fit, level, by).values.items()}
