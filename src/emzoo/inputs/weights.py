"""What a user says of each row beside the data: its weight, and its known label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import DataError, ModelError
from ..models import Model
from ..models.support.formats import has_index, is_table, plain
from ..models.support.tables import codes_of, frame
from .alignment import for_units, in_order, index_of
from .arguments import numbers_of
from .binding import Binding

WEIGHT_TYPES = ("frequency", "sampling")
NOT_COMPONENTS = "labels must be whole numbers: a component for each row, or -1 where it is unknown."


def check_weight_type(weight_type: Any, sample_weight: Any) -> None:
    """Refuse a type that does not exist, or one without weights."""
    if weight_type is not None and weight_type not in WEIGHT_TYPES:
        raise ModelError.of(
            "{option:weight_type} is {weight_type!r}. Choose 'frequency' or 'sampling'.",
            weight_type=weight_type,
        )
    if weight_type == "sampling" and sample_weight is None:
        raise ModelError.of(
            "{option:weight_type} describes {option:sample_weight}, which was not given. Pass the "
            "weights too."
        )


def as_weights(sample_weight: Any, scale: float = 1.0) -> Tensor | None:
    """A new vector of finite weights, none of them negative."""
    if sample_weight is None:
        return None
    weights = torch.atleast_1d(numbers_of(sample_weight, "sample_weight"))
    weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
    wrong = ~(weights.isfinite() & (weights >= 0))
    if wrong.any():
        row = int(wrong.nonzero()[0, 0])
        raise DataError.of(
            "{option:sample_weight} is {weight} in row {row}. Weights must be 0 or more.",
            weight=weights[row].tolist(),
            row=row,
        )
    return (weights * scale).contiguous()


def are_whole(weights: Tensor | None) -> bool:
    """Whether these could be frequencies, but for the rounding of a share times a total."""
    return weights is None or bool(((weights - weights.round()).abs() <= 1e-12 * weights).all())


def _by_row(binding: Binding, data: Sequence[Any], values: Any, title: str, may_lack: bool) -> Any:
    """In the order of the rows, or of the items."""
    if not has_index(values):
        return values
    model = binding.model
    if (ids := binding.unit_ids(*data)) is not None:
        assert isinstance(model, Model)
        data = binding.cleaned(data)
        units = model.units(*model.check_inputs(tuple(data)))
        assert units is not None
        return for_units(values, frame(data[0]), units, ids, title, may_lack)
    rows = index_of(data)
    # Fewer weights than rows may be for sequences or groups; the engine counts those.
    is_for_groups = rows is not None and len(values) < len(rows) and not may_lack
    if is_for_groups and (len(values) == 1 or not isinstance(model, Model)):
        return values
    return in_order(values, rows, title, may_lack=may_lack)


def weights_for(binding: Binding, data: Sequence[Any], sample_weight: Any) -> Tensor | None:
    """A weight for each row, item or sequence."""
    model = binding.model
    if has_index(sample_weight) and isinstance(model, Model) and (long := model.sequence_ids(*data)):
        return as_weights(for_units(sample_weight, frame(data[0]), *long, "sample_weight", may_lack=False))
    weights = as_weights(_by_row(binding, data, sample_weight, "sample_weight", may_lack=False))
    if weights is not None and isinstance(binding.model, Model) and data:
        sequences = binding.model.sequences(binding.model.plain(data[0]))
        if len(weights) == len(sequences) > 1:  # an empty sequence is no unit
            return weights[[len(x) > 0 for x in sequences]]
    return weights


def labels_for(binding: Binding, data: Sequence[Any], labels: Any) -> Any:
    """Whole numbers as a tensor, with -1 where a label is missing; for a dict, each site's."""
    if labels is None:
        return None
    if isinstance(labels, Mapping):
        return {name: labels_for(binding, data, each) for name, each in labels.items()}
    model, labels = binding.model, plain(labels)
    if isinstance(labels, list | tuple) and any(is_table(x) or isinstance(x, list | tuple) for x in labels):
        labels = _end_to_end(binding, data, labels)
    by_name = isinstance(model, Model) and model.class_labels is not None and has_index(labels)
    labels = _by_row(binding, data, labels, "labels", may_lack=True)
    if by_name:
        labels = _class_numbers(frame(labels, width=1).iloc[:, 0], getattr(model, "class_labels"))  # noqa: B009
    try:
        known = numbers_of(labels, "labels").nan_to_num(-1)
    except DataError:
        raise DataError(f"{NOT_COMPONENTS} For names, pass pandas.Categorical(names).codes.") from None
    if (known != known.round()).any():
        raise DataError(NOT_COMPONENTS)
    if (rows := binding.step_rows(*data)) is not None and len(known) > rows.max():
        known = known[rows]
    return known.long()


def _class_numbers(labels: pd.Series, classes: Sequence[Any]) -> Tensor:
    is_unknown = labels.isin([-1]) & (-1 not in classes)
    return codes_of(labels.astype(object).mask(is_unknown), classes, "of labels")


def _end_to_end(binding: Binding, data: Sequence[Any], labels: Sequence[Any]) -> Any:
    """From a list with the labels of each sequence, where None stands for a sequence with none."""
    if not isinstance(binding.model, Model):
        is_ragged = len({np.shape(x) for x in labels}) > 1
        return torch.cat([numbers_of(x, "labels").flatten() for x in labels]) if is_ragged else labels
    sequences = binding.model.sequences(binding.model.plain(data[0]))
    if len(sequences) != len(labels):
        return labels
    found = []
    for number, (steps, own) in enumerate(zip(sequences, labels, strict=True)):
        own = (
            np.full(len(steps), -1)
            if own is None
            else in_order(own, index_of([steps]), "labels", may_lack=True)
        )
        found.append(numbers_of(own, "labels").flatten())
        if len(found[-1]) != len(steps):
            raise DataError(
                f"Sequence {number} has {len(steps)} steps but {len(found[-1])} labels. Give one for each "
                "step, -1 if unknown."
            )
    return torch.cat(found)
