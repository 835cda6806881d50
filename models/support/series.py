"""One series of measurements or several, laid side by side for a program with a plate over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...errors import DataError
from ..base import Model
from .measurements import refuse_categories
from .sequences import split
from .spread import row_weights
from .tables import by_name, column_names, matrix

FEWEST_STEPS = 3


def end_to_end(x: Tensor, lengths: Tensor) -> Tensor:
    """From [series, step, ...] to the steps that each series has, one series after another."""
    return x[0] if len(x) == 1 else x[torch.arange(x.shape[1]) < lengths[:, None]]


def observe(step: Any, x: Tensor, lengths: Tensor) -> None:
    """Observe each series up to its end. `step` is a distribution of each cell [series, step, column]."""
    if (lengths == x.shape[1]).all():
        pyro.sample("x", step.to_event(2), obs=x)
    else:
        is_step = torch.arange(x.shape[1]) < lengths[:, None]
        pyro.sample("x", step.to_event(1).mask(is_step).to_event(1), obs=x.where(is_step[..., None], 0))


@dataclass(frozen=True, repr=False)
class TimeSeries(Model):
    """Its program takes the values [series, step, column], padded, and each series' length."""

    inputs = ("sequences",)

    @property
    def width(self) -> int | None:
        """The columns of a step, if that is known."""
        return 1

    def sequences(self, data: Any) -> list[Any]:
        return split(data, self.width, False, None)

    def _with_steps(self, data: Any) -> list[Any]:
        sequences = [each for each in self.sequences(data) if not hasattr(each, "__len__") or len(each)]
        if not sequences:
            raise DataError("The data have no rows. Pass some.")
        return sequences

    def encode(self, *data: Any, names: Sequence[str] | None = None) -> tuple[Tensor, ...]:
        sequences, names = self._with_steps(data[0]), self.names or names
        width = self.width or matrix(sequences[0], names).shape[1]
        steps = [matrix(each, names, width) for each in sequences]
        x = steps[0][None] if len(steps) == 1 else pad_sequence(steps, True, torch.nan)
        return x, torch.tensor([len(each) for each in steps])

    def steps_of(self, data: Any, sample_weight: Any) -> tuple[Tensor, Tensor, np.ndarray, Any]:
        """What priors are learnt from: `encode`'s answers, each series' weight, and the columns' names."""
        first = self._with_steps(data)[0]
        names = self.names or column_names(first)
        refuse_categories(by_name(first, names))
        x, lengths = self.encode(data, names=names)
        if (seen := int((~x.isnan().all(-1)).sum())) < FEWEST_STEPS:
            raise DataError(
                f"Only {seen} step(s) have a value, but telling change from noise takes at least "
                f"{FEWEST_STEPS}. Pass a longer series."
            )
        return x, lengths, row_weights(sample_weight, len(x)), names

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return torch.zeros(1, n, self.width or 1, dtype=torch.float64), torch.tensor([n])

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        return self.by_step(drawn["x"], tensors[1]).numpy()

    def by_step(self, x: Tensor, lengths: Tensor) -> Tensor:
        """A site's values as results are given: [step, ...], with the series end to end."""
        return end_to_end(x, lengths)
