"""From what a user passes to what a program and the engines take."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import DataError, ModelError
from .inference.task import Task
from .inference.tensors import own_autograd
from .models import Model
from .models.tables import as_numbers, by_name, column_names, shared_tensor
from .partitions import NO_WEIGHT, partitioned, renumbered

Names = Sequence[str] | None


def name_of(model: Any) -> str:
    """A function's name, or a zoo model as it was written."""
    return getattr(model, "__name__", None) or repr(model)


@dataclass(frozen=True)
class Binding:
    """A bound zoo model, or a user's function with the column names of its arguments."""

    model: Callable[..., Any]
    names: Sequence[Names] = ()

    @classmethod
    def of(cls, model: Any, data: Sequence[Any], weights: Any = None) -> "Binding":
        """Bind a model to the data that it is about to be fitted to."""
        if isinstance(model, type) or not callable(model):
            raise ModelError(
                f"{model!r} is not a model. Pass one, as GaussianMixture(2), or a Pyro function."
            )
        if isinstance(model, Model):
            return cls(model.bind(*data, sample_weight=weights))
        return cls(model, [column_names(each) for each in data])

    @property
    def program(self) -> Callable[..., Any]:
        return self.model.program if isinstance(self.model, Model) else self.model

    @property
    def columns(self) -> Sequence[str]:
        """The names of the observed columns, where the data are one table that has them."""
        if isinstance(self.model, Model):
            return (self.model.names or ()) if len(self.model.inputs) == 1 else ()
        return (self.names[0] or ()) if len(self.names) == 1 else ()

    def encode(self, *data: Any) -> tuple[Any, ...]:
        """The program's arguments for these data, with named columns in the order that was bound."""
        if isinstance(self.model, Model):
            return self.model.encode(*self.model.check_inputs(data))
        if len(data) != len(self.names):
            raise DataError(
                f"The model was fitted to {len(self.names)} argument(s), but got {len(data)}. Pass them all."
            )
        return tuple(as_argument(by_name(each, names)) for each, names in zip(data, self.names, strict=True))

    def groups_rows(self, *data: Any) -> bool:
        """Whether the model gathers several rows into one unit, as an item's ratings are."""
        return isinstance(self.model, Model) and self.model.units(*self.model.check_inputs(data)) is not None

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """What a zoo model reports beside its sites."""
        return self.model.derived(values) if isinstance(self.model, Model) else {}

    def sites_only(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Without the values that the model derives from the others, so that `params` can serve as `init`."""
        try:
            derived = self.derived({name: numbers_of(x, name) for name, x in values.items()})
        except (KeyError, DataError):
            derived = {}
        return {name: x for name, x in values.items() if name not in derived}


def as_argument(data: Any) -> Any:
    """Tensors and plain settings pass as they are. Tables become float64, or int64 if they are integers."""
    if isinstance(data, Tensor):
        data = data.clone() if data.is_inference() else data
        return data.detach().cpu() if data.requires_grad or data.is_cuda else data
    if data is None or isinstance(data, numbers.Number | Mapping):
        return data
    x = shared_tensor(as_numbers(data))
    return x.bool() if getattr(data, "dtype", None) == np.bool_ else x


def numbers_of(data: Any, name: str) -> Tensor:
    """The data as a float64 tensor. An error says that they were given as `name`."""
    try:
        return shared_tensor(as_numbers(data)).to(torch.float64)
    except DataError as error:
        raise DataError(f"In {name}: {error}") from None


def as_weights(sample_weight: Any) -> Tensor | None:
    """A vector of finite frequencies, none of them negative."""
    if sample_weight is None:
        return None
    weights = torch.atleast_1d(numbers_of(sample_weight, "sample_weight"))
    weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
    wrong = ~(weights.isfinite() & (weights >= 0))
    if wrong.any():
        row = int(wrong.nonzero()[0, 0])
        raise DataError(
            f"sample_weight is {weights[row].tolist()} in row {row}. Weights are frequencies: 0 or more."
        )
    return weights.contiguous()


def as_labels(labels: Any) -> Any:
    """Whole numbers as a tensor, with -1 where a label is missing; for a dict, each site's."""
    if labels is None:
        return None
    if isinstance(labels, Mapping):
        return {name: as_labels(each) for name, each in labels.items()}
    known = numbers_of(labels, "labels").nan_to_num(-1)
    if (known != known.round()).any():
        raise DataError("labels must be whole numbers: a component for each row, or -1 where it is unknown.")
    return known.long()


def as_device(device: Any) -> torch.device:
    """The CPU, or a GPU that exists."""
    try:
        chosen = torch.device(device or "cpu")
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ModelError(f"The device {device!r} is not supported. Choose 'cpu' or 'cuda'.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ModelError(
            f"device='{device}' needs a GPU, but torch finds no such CUDA device. Use device='cpu'."
        )
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def _task(binding: Binding, data: Sequence[Any], fixed: Mapping[str, Any] | None) -> Task:
    sites = binding.sites_only(fixed) if fixed else None
    return Task(binding.program, binding.encode(*data), sites, columns=binding.columns)


@own_autograd()
def prepare(
    model: Any,
    data: Sequence[Any],
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    device: Any = None,
    may_stream: bool = True,
) -> tuple[Binding, Task]:
    """Bind the model once, and encode the data."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise ModelError("fixed must be a dict from site names to values.")
    place = as_device(device)
    needs_memory = labels is not None or place.type != "cpu"
    source = partitioned(data, sample_weight, may_map=may_stream and not needs_memory)
    if source is not None and needs_memory:
        raise ModelError(
            "Dask data take neither labels nor a device. Leave those out, or call .compute() first."
        )
    if source is not None:
        sample = source.sample(every_label=getattr(model, "takes_labels", False))
        with renumbered(lambda row: sample.numbers[row]):
            binding = Binding.of(model, sample.data, as_weights(sample.weights))
        if source.suits(binding):
            # From here on, the sample stands in for the data.
            with renumbered(lambda row: sample.numbers[row]):
                task = _task(binding, sample.data, fixed)
                task.survey(priors=False)
            return binding, replace(task, partitions=source.encoded(binding.encode, as_weights))
    weights = as_weights(sample_weight)
    if weights is not None and not weights.any():
        raise DataError(NO_WEIGHT)
    binding = Binding.of(model, data, weights)
    return binding, replace(
        _task(binding, data, fixed), weights=weights, labels=as_labels(labels), device=place
    )
