"""Bind a model to its data, and state the task for the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.core.tensors import own_autograd
from ..inference.reading.latent_sites import Integration
from ..inference.task import Task
from ..models import Model
from .alignment import in_order, index_of
from .binding import Binding
from .deterministic import with_deterministics
from .missing import refuse_codes
from .partitions import NO_WEIGHT, Source, partitioned, renumbered
from .weights import are_whole, as_weights, check_weight_type, labels_for, weights_for

Prepared = tuple[Binding, Task]


def as_device(device: Any) -> torch.device:
    """The CPU, or a GPU that exists."""
    try:
        chosen = torch.device(device or "cpu")
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ModelError(f"The device {device!r} is not supported. Choose 'cpu' or 'cuda'.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ModelError.of(
            "{option:device='{device}'} needs a GPU, but torch finds no such CUDA device. Use "
            "{option:device='cpu'}.",
            device=device,
        )
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def _task(binding: Binding, data: Sequence[Any], fixed: Mapping[str, Any] | None) -> Task:
    args = binding.encode(*data)
    sites = with_deterministics(binding, args, fixed).sites_only(fixed) if fixed else None
    return replace(
        binding.task(args), fixed=sites, columns=binding.columns, integration=Integration(binding.integrate)
    )


def _scaled(at_scale: Callable[[float], Prepared], weights: Tensor) -> Prepared:
    """Sampling weights get a mean of 1. Which rows have a value is known only once the model is bound."""
    scale = float(weights.count_nonzero() / weights.sum())
    binding, task = at_scale(scale)
    if abs((further := task.weight_scale()) - 1) > 1e-12:
        binding, task = at_scale(scale * further)
    return binding, replace(task, weight_type="sampling")


def weigh(scale: float, *chunks: Any) -> Tensor | None:
    """The weights of a partition, which come after its data."""
    return as_weights(in_order(chunks[-1], index_of(chunks[:-1]), "sample_weight"), scale)


def _look(binding: Binding, *chunks: Any) -> tuple[Any, bool]:
    """At one partition: what would show a missing code, and whether its weights are whole."""
    return binding.digests(*chunks[:-1]) if binding.missing is None else {}, are_whole(weigh(1.0, *chunks))


def _streamed(unbound: Binding, source: Source, fixed: Any, weight_type: str | None) -> Prepared | None:
    """None if the model needs its rows all at once."""
    has_labels = any(getattr(unbound.model, name, None) for name in ("takes_labels", "named_columns"))
    sample, seen = source.sample(has_labels, partial(_look, unbound))
    refuse_codes((digests for digests, _ in seen), unbound.model)

    def at_scale(scale: float) -> Prepared:
        # From here on, the sample stands in for the data.
        with renumbered(lambda row: sample.numbers[row]):
            binding = unbound.bound(sample.data, as_weights(sample.weights, scale))
            task = _task(binding, sample.data, fixed)
            task.traced(priors=False)
        return binding, replace(task, partitions=source.encoded(binding.encode, partial(weigh, scale)))

    with renumbered(lambda row: sample.numbers[row]):
        binding = unbound.bound(sample.data, as_weights(sample.weights))
    if not source.suits(binding):
        return None
    if weight_type == "sampling" or (weight_type is None and not all(is_whole for _, is_whole in seen)):
        return _scaled(at_scale, torch.from_numpy(sample.weights))
    return at_scale(1.0)


def _in_memory(
    unbound: Binding, data: Sequence[Any], fixed: Any, sample_weight: Any, weight_type: str | None
) -> Prepared:
    weights = weights_for(unbound, data, sample_weight)
    if weights is not None and not weights.any():
        raise DataError(NO_WEIGHT)

    def under(weights: Tensor | None) -> Prepared:
        binding = unbound.bound(data, weights)
        binding.check_codes(data)
        return binding, replace(_task(binding, data, fixed), weights=weights)

    if weights is None or weight_type == "frequency" or (weight_type is None and are_whole(weights)):
        return under(weights)
    return _scaled(lambda scale: under(weights * scale), weights)


def _site_names(integrate: Any) -> tuple[str, ...]:
    names = tuple(integrate) if isinstance(integrate, list | tuple | set | frozenset) else (integrate,)
    if not all(isinstance(name, str) for name in names):
        raise ModelError.of("{option:integrate} must name sites, as in ['b']; [] says that there are none.")
    return names


def written_in(model: Any, values: Any) -> Any:
    """A zoo model that has two forms, in the one whose sites are given these values."""
    has_forms = isinstance(model, Model) and hasattr(model, "written_in") and isinstance(values, Mapping)
    return model.written_in(values) if has_forms else model


@own_autograd()
def prepare(
    model: Any,
    data: Sequence[Any],
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    device: Any = None,
    may_stream: bool = True,
    *,
    weight_type: str | None = None,
    missing: Any = None,
    integrate: Any = None,
    init: Any = None,
) -> Prepared:
    """Bind the model once, and encode the data. `arguments_of` gives `data` with keywords."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise ModelError("fixed must be a dict from site names to values.")
    check_weight_type(weight_type, sample_weight)
    unbound, place = Binding.of(written_in(written_in(model, init), fixed), data, missing), as_device(device)
    if integrate is not None:
        unbound = replace(unbound, integrate=_site_names(integrate))
    data = unbound.data_among(data)
    needs_memory = labels is not None or place.type != "cpu"
    source = partitioned(data, sample_weight, may_map=may_stream and not needs_memory)
    if source is not None and needs_memory:
        raise ModelError(
            "Dask data take neither labels nor a device. Leave those out, or call .compute() first."
        )
    if source is not None and (streamed := _streamed(unbound, source, fixed, weight_type)):
        return streamed
    binding, task = _in_memory(unbound, data, fixed, sample_weight, weight_type)
    return binding, replace(task, labels=labels_for(binding, data, labels), device=place)
