"""A comparison or a cast turns NaN into a plain answer. Refuse a program whose densities rest on one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...errors import DataError, Message
from ..core.tensors import has_nan
from .probes import FAILURES, Runner, mild_probes
from .sites import find_sites, pin
from .statements import Trace
from .tracing import Program, run

_COMPARISONS = {
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "not_equal",
}
_SWALLOWING = _COMPARISONS | {
    "long",
    "int",
    "short",
    "bool",
    "to",
    "type",
    "bucketize",
    "isin",
    "logical_not",
}


class _Answer(TorchFunctionMode):
    def __init__(self, answer: bool) -> None:
        super().__init__()
        self.answer, self.was_asked = answer, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "").strip("_") not in _SWALLOWING or not isinstance(result, Tensor):
            return result
        tests_for_nan = len(args) > 1 and args[0] is args[1]
        for x in () if result.is_floating_point() or tests_for_nan else args[:2]:
            if isinstance(x, Tensor) and has_nan(x):
                result, self.was_asked = result.masked_fill(x.isnan(), self.answer), True
        return result


@dataclass
class _Guessing:
    """The program, with one answer to every question that it asks of a NaN."""

    program: Program
    answer: bool
    was_asked: bool = False

    def __call__(self, *args: Any) -> None:
        with _Answer(self.answer) as mode:
            self.program(*args)
        self.was_asked = mode.was_asked


def _refusal(what: str, missing: Sequence[str]) -> DataError:
    source = " or ".join(f"'{name}'" for name in missing[:3]) or "a covariate"
    return DataError.of(
        "{what} depends on a missing cell (NaN) of {source}, which the program compares or casts as if it "
        "had a value. Fill it in, or drop the row. To sum over a missing category, give its site obs_mask= "
        "and use the value that pyro.sample returns.",
        what=what,
        source=source,
    )


def check_casts(program: Program, args: Sequence[Any]) -> None:
    """For a program that has failed: whether that came of indexing by a NaN."""
    guessing = _Guessing(program, False)
    try:
        trace = run(guessing, args, {}, None)
    except Exception:  # the first failure is the one to report
        return
    if guessing.was_asked:
        raise _refusal("The program", [x.name for x in trace.having("observed") if has_nan(x.value)])


def check_missing_cells(runner: Runner, trace: Trace) -> None:
    """Try both answers. A row that the program itself masks off is missing either way."""
    no, yes = _Guessing(runner.program, False), _Guessing(runner.program, True)
    values = {site.name: site.value for site in trace.having("parameter")}
    run(no, runner.args, values, None)
    if not no.was_asked:
        return
    try:
        generic = mild_probes(runner, pin(find_sites(trace), {}), values)[0].values
        runs = [replace(runner, program=x, priors=False).terms(generic) for x in (runner.program, no, yes)]
    except (*FAILURES, IndexError):
        return
    for name, term in runs[0].items():
        given, first, second = torch.broadcast_tensors(*(terms[name].logs() for terms in runs))
        rows = ((first != second) & (given != 0) & ~given.isnan()).any(0).nonzero()
        if len(rows):
            missing = [x.name for x in trace.having("observed") if has_nan(x.value) and x.name != name]
            raise _refusal(
                Message(
                    "The density of '{site}' in row {row}",
                    site=name,
                    row=max(0, int(rows[0]) - term.axes.lead_in),
                ),
                missing,
            )
