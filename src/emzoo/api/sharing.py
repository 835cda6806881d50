"""One set of options, shared out among several methods."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..errors import ModelError, option_named
from ..inference.methods import METHODS, method_named, options_given
from ..inference.problem import CPU
from ..inference.task import Options, Task


def check_honoured(task: Task, options: Options, names: list[str]) -> None:
    """Refuse an option that none of the methods can honour. `starts` serves the shared start."""
    honoured = {option for name in names for option in method_named(name).options}
    if task.partitions is not None:
        raise ModelError("Methods are compared on data in memory. Call .compute() first, or pass some rows.")
    if refused := options_given(task, options) - honoured - {"starts"}:
        raise ModelError.of(
            "None of {names} can be compared with {name}. Leave it out.",
            names=", ".join(names),
            name=option_named(min(refused)),
        )


def for_method(name: str, task: Task, options: Options, init: Mapping[str, Any]) -> tuple[Task, Options]:
    """The task and the options, from `init` and without what this method cannot honour."""
    refused = options_given(task, options) - METHODS[name].options
    if "device" in refused:
        task = dataclasses.replace(task, device=CPU)
    defaults = {option: getattr(Options(), option) for option in refused - {"device"}}
    has_own_start = name == "svi" and callable(options.guide)
    return task, options.but(**defaults).but(
        init=None if has_own_start else init, starts=None if init else options.starts
    )


def is_needed(name: str, names: list[str], task: Task, options: Options) -> bool:
    """Whether an option was given that serves this method alone."""
    others = {option for other in names if other != name for option in METHODS[other].options}
    return bool(options_given(task, options) & METHODS[name].options - others)
