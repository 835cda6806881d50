"""The `pyro.deterministic` sites of a user's program, as functions of its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.core.tensors import own_autograd
from ..inference.reading.derived import derived_names, deterministics
from ..inference.reading.probes import FAILURES
from ..inference.reading.tracing import run
from ..models import ZOO
from .binding import Binding

MOST_CELLS = 2**22
"""Draws are taken so many at a time that they and the data have at most this many cells."""


@own_autograd()
def with_deterministics(binding: Binding, args: Sequence[Any], given: Mapping[str, Any]) -> Binding:
    """The binding that knows those sites which follow from the `given` parameters alone."""
    if type(binding.model) in ZOO.values() or binding.deterministic:
        return binding
    try:
        values = {site.name: site.value for site in run(binding.program, args, {}, None).having("parameter")}
        names = derived_names(binding.program, args, {name: values[name] for name in values.keys() & given})
    except (*FAILURES, DataError, ModelError):  # the engine says what is wrong with the program
        return binding
    return replace(binding, deterministic=tuple(names))


def _at(binding: Binding, args: Sequence[Any], values: dict[str, Tensor]) -> dict[str, Tensor]:
    found = deterministics(binding.program, args, values)
    return {name: found[name].double() for name in binding.deterministic}


def derived(
    binding: Binding, args: Sequence[Any], values: dict[str, Tensor], axes: int = 0
) -> dict[str, Tensor]:
    """All that is reported beside the parameters, whose values have so many leading axes of draws."""
    if not binding.deterministic:
        return binding.derived(values)
    at = partial(_at, binding, args)
    if not axes:
        return binding.derived(values) | at(values)
    shape = next(iter(values.values())).shape[:axes]
    flat = {name: x.flatten(0, axes - 1) for name, x in values.items()}
    size = max(1, MOST_CELLS // (1 + sum(x.numel() for x in args if isinstance(x, Tensor))))
    try:
        found = torch.vmap(at, chunk_size=size)(flat)
    except FAILURES:  # the program branches on a parameter's value
        each = [at({name: x[i] for name, x in flat.items()}) for i in range(shape.numel())]
        found = {name: torch.stack([one[name] for one in each]) for name in binding.deterministic}
    return binding.derived(values) | {name: x.unflatten(0, shape) for name, x in found.items()}
