"""Refuse data that a program cannot have produced, and programs that no E-step can serve."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ...errors import DataError, ModelError
from ..core.tensors import has_nan
from ..families.densities import has_moving_support
from ..families.support import edges, is_outside, is_real, support_of, unwrap
from .statements import Statement, Trace
from .terms import Term
from .tracing import Program


def check_arguments(args: Sequence[Any]) -> None:
    """Refuse an empty tensor, or one with an infinite cell."""
    for number, x in enumerate(args, 1):
        if not isinstance(x, Tensor):
            continue
        if not x.numel():
            raise DataError(
                f"The data have no rows (argument {number} has shape {tuple(x.shape)}). Pass some."
            )
        if x.is_floating_point() and not x.sum().isfinite() and x.isinf().any():
            row = int(torch.atleast_1d(x).isinf().nonzero()[0, 0])
            raise DataError.of(
                "Row {row} of argument {number} is infinite. Correct it, or write NaN if it is missing.",
                row=row,
                number=number,
            )


def check_call(program: Program, args: Sequence[Any]) -> None:
    """Refuse a number of arguments that the program does not take."""
    if inspect.isfunction(program) or inspect.ismethod(program):
        parameters = inspect.signature(program, follow_wrapped=False)
        try:
            parameters.bind(*args)
        except TypeError as error:
            raise DataError(
                f"The program takes {parameters}, but got {len(args)} argument(s): {error}. Pass one each."
            ) from None


def check_statements(trace: Trace) -> None:
    """Refuse a program that observes nothing, or that scales a site."""
    if all(site.is_hidden for site in trace.having("observed")):
        raise ModelError(
            "The program observes nothing. Pass the data to a site, as pyro.sample(..., obs=data)."
        )
    signature(trace)  # fails if a site's value does not fit its distribution
    for site in trace.statements.values():
        if site.scale.ne(1).any() if isinstance(site.scale, Tensor) else site.scale != 1:
            raise ModelError.of(
                "'{site}' is under poutine.scale, which means different things to different engines. "
                "Remove it, and pass {option:sample_weight} to weight the rows.",
                site=site.name,
            )


def signature(trace: Trace) -> dict[str, Any]:
    """What must be the same in every run of the program."""
    return {name: _form(site) for name, site in trace.statements.items()}


def _form(site: Statement) -> tuple[Any, ...] | None:
    if site.distribution is None:
        return None
    return site.role, type(unwrap(site.distribution)[0]), site.batch_shape, bounds(site)


def bounds(site: Any) -> list[Any]:
    """The lower and upper ends of a site's support, with 0 for an end that it lacks."""
    support = getattr(site.support, "base_constraint", site.support)
    ends = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", 0)
    return [x if isinstance(x, int | float) else x.tolist() for x in ends]


def check_same_structure(expected: dict[str, Any], trace: Trace) -> None:
    """Refuse a run whose sites differ from the `expected` signature."""
    found = signature(trace)
    for name in [*expected, *found]:
        if expected.get(name, "absent") != found.get(name, "absent"):
            raise changing_structure(
                f"the site '{name}' does not keep its presence, family, shape and support"
            )


def changing_structure(how: str) -> ModelError:
    return ModelError(
        f"The program changes from run to run: {how}. Give every run the same sites, choosing with indexing, "
        "torch.where or poutine.mask; or fit it with Pyro's own svi (pyro.infer.SVI) and a guide of yours."
    )


def _check_covariates(name: str, term: Term) -> None:
    tensors = list(term.arguments().values()) if term.family else [term.logs()[:, None]]
    if hasattr(term.base, "total_count"):
        tensors.append(term.axes.arrange(torch.as_tensor(term.base.total_count) + 0.0, 0))
    for x in tensors:
        if has_nan(x):
            row = int(x.isnan().nonzero()[0, 2]) - term.axes.lead_in
            raise DataError.of(
                "The distribution of '{site}' is NaN in row {row}: a covariate is missing. Only "
                "observations may be NaN; fill in or drop that row.",
                site=name,
                row=max(row, 0),
            )


def check_term(name: str, term: Term, has_missing: bool) -> None:
    """Name the first observation outside its distribution's support, or the first covariate that is NaN."""
    base, value = term.base, term.seen()
    if has_missing:
        _check_covariates(name, term)
    if term.role != "observed" or not value.numel() or has_moving_support(base):
        return
    is_elliptical = type(base) in (dist.MultivariateNormal, dist.MultivariateStudentT)
    if has_nan(value) and base.event_shape and not is_elliptical:
        term.logs()  # raises if the missing cells cannot be integrated out
    outside = is_outside(base, value)
    if not base.event_shape and not value.sum().isfinite():
        outside = value.isinf() if outside is None else outside | value.isinf()
    if outside is None or not outside.any():
        return
    # A value that some component can produce is only impossible for the others.
    by_state = term.axes.arrange(outside, 0, False)
    rows = by_state.any(1).all(0)
    if rows.any():
        row = int(rows.nonzero()[0])
        cells = term.axes.arrange(value.expand(*outside.shape, *base.event_shape), len(base.event_shape), 0)
        shown = cells.expand(*by_state.shape, *base.event_shape)[0, :, row][by_state[0, :, row]][0]
        raise DataError.of(
            "Row {row} of '{site}' holds {value}, which a {family} distribution cannot produce: it "
            "takes {support}. Correct the value, or write NaN if it is missing.",
            row=row - term.axes.lead_in,
            site=name,
            value=_plain(shown),
            family=type(base).__name__,
            support=_describe(base),
        )


def _plain(x: Tensor) -> str:
    return f"{float(x):g}" if x.numel() == 1 else str(x.tolist())


def _describe(base: Any) -> str:
    support: Any = support_of(base)
    if isinstance(support, type(constraints.boolean)):
        return "0 or 1"
    if edges(base):
        return "numbers above 0" + " and below 1" * (1 in edges(base))
    if not hasattr(support, "lower_bound"):
        return "finite numbers" if is_real(support) else str(support)
    lower, upper = (torch.as_tensor(getattr(support, x, math.inf)) for x in ("lower_bound", "upper_bound"))
    kind = "whole numbers" if support.is_discrete else "numbers"
    if upper.isinf().all():
        side = "above" if isinstance(support, constraints.greater_than) else "from"
        return f"{kind} {side} {_plain(lower.min())}"
    top = _plain(upper.max()) if upper.min() == upper.max() else "that row's total"
    return f"{kind} from {_plain(lower.min())} to {top}"
