"""An unbiased estimate of the log joint from a few random rows."""

import dataclasses

import torch
from torch import Tensor

from ...errors import ModelError
from ..problem import Problem
from ..reading.matching import Values
from ..search.subsample import rerun_on, slice_rows
from ..task import Task
from ..tensors import FLOAT
from .wrapped import ExactMarginal


class Minibatches:
    """Stands in for `ExactMarginal`, on a new draw of `size` rows at every call."""

    def __init__(self, task: Task, problem: Problem, size: int) -> None:
        self.part, self.args = problem.data[0], problem.structure.runner.args
        self.size = min(size, self.part.latents.units)
        rows = torch.arange(self.part.latents.units)[-self.size :]
        is_flat = self.part.rows == self.part.latents.units and not problem.structure.runner.layout.local
        smaller = rerun_on(problem, rows, None) if is_flat else None
        if smaller is None:
            raise ModelError(
                "Minibatches need independent rows with no continuous latent each. Leave out batch_size."
            )
        self.marginal = ExactMarginal(dataclasses.replace(task, args=smaller.structure.runner.args), smaller)

    def __call__(self, values: Values) -> Tensor:
        units = self.part.latents.units
        rows = torch.randint(units, (self.size,))
        weights = torch.ones(self.size, dtype=FLOAT) if self.part.weights is None else self.part.weights[rows]
        self.marginal.structure.runner.args = slice_rows(self.args, rows, units)
        batch = next(part for part in self.marginal.parts if part.role == "data")
        batch.weights = weights * units / self.size
        batch.labels = self.part.labels_of(rows)
        return self.marginal(values)
