"""The independent units of a fit's data, for what resamples them: folds, the bootstrap and LOO."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inference.core.rows import slice_rows
from ..inference.core.tensors import map_tensors, own_autograd
from ..inference.data.independence import rerun_on
from ..inference.queries import Fixed
from ..inference.reading.probes import FAILURES
from ..inference.task import Task
from .fitted import Fitted


class Units:
    """The rows, items or sequences of a fit's own data, or of `data`."""

    def __init__(self, fit: Fitted, data: Sequence[Any] = ()) -> None:
        self.fit, self.task = fit, fit.task_for(data)
        fixed = Fixed(self.task, fit.values)
        self.problem, self.logs = fixed.problem, fixed.log_prob()
        self.has_value = (self.logs.abs() > 1e-12).numpy()  # a blank unit has probability 1
        self.weights = self.has_value * (1.0 if self.task.weights is None else self.task.weights.numpy())

    def __len__(self) -> int:
        return len(self.logs)

    @cached_property
    def counts(self) -> np.ndarray | None:
        """How often each unit occurs. None for fractions, and for sampling weights that are not all equal."""
        whole = self.weights > 0 if self.task.weight_type == "sampling" else self.weights.round()
        return whole.astype(int) if np.allclose(self.weights, whole, rtol=0, atol=1e-6) else None

    @cached_property
    def order(self) -> np.ndarray:
        """The units that have a weight, in an order that owes nothing to that of rows or named columns."""
        if self.fit.binding.unit_ids(*self.fit.data or ()) is not None:  # they are sorted by their ids
            return np.flatnonzero(self.weights)
        keys = [self.weights]
        for x in self.task.args:
            if isinstance(x, Tensor) and x.shape[:1] == (len(self),):
                columns, names = x.reshape(len(self), -1).numpy().T, self.task.columns
                keys += [columns[i] for i in np.argsort(names)] if len(columns) == len(names) else [*columns]
        order = np.lexsort(keys)
        return order[self.weights[order] > 0]

    @cached_property
    @own_autograd()
    def are_separable(self) -> bool:
        """Whether the program runs on any of its units alone, and gives them the same densities."""
        try:
            return rerun_on(self.problem, torch.tensor([len(self) - 1, 0, 0])) is not None
        except FAILURES:  # sequences that lie end to end are not cut with their lengths
            return False

    def take(self, units: np.ndarray) -> Task:
        """The task on these units, without weights."""
        index = torch.from_numpy(units)
        args = slice_rows(self.task.args, index, len(self))
        labels = map_tensors(lambda x: x[index], self.task.labels)
        return dataclasses.replace(self.task, args=args, labels=labels, weights=None, weight_type="frequency")
