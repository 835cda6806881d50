"""The ordered answers to the items of a test or a questionnaire."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid, pad

from ...errors import DataError
from .ordinal import natural_order
from .tables import categories_of

MOST_ANSWERS = 20
NEVER = 1e3
"""A threshold that nobody passes."""
_PAIRS = [
    tuple(pair.split("/"))
    for pair in (
        "no/yes",
        "n/y",
        "false/true",
        "wrong/right",
        "wrong/correct",
        "incorrect/correct",
        "fail/pass",
    )
]


def answers_of(column: pd.Series, name: str) -> tuple[Any, ...]:
    """Those that occur, from low to high. Text must have an order that is known."""
    if (count := column.nunique()) > MOST_ANSWERS:
        raise DataError(
            f"Column {name} has {count:,} different answers; the limit is {MOST_ANSWERS}. Leave it out, or "
            "use a factor analysis for measurements."
        )
    found = categories_of(column, name)
    if len(found) == 1 or getattr(column.dtype, "ordered", False) or _has_order(found):
        return found
    for ordered in found, found[::-1]:
        if tuple(str(x).strip().casefold() for x in ordered) in _PAIRS:
            return ordered
    raise DataError.of(
        "Column {name} has the answers {found}, whose order is not known. List them from low to high in "
        "{option:categories=}, and name any that means no answer in {option:missing=}.",
        name=name,
        found=", ".join(map(repr, found)),
    )


def _has_order(labels: Sequence[Any]) -> bool:
    are_numbered = all(not isinstance(x, str) or x[:1].isdigit() for x in labels)
    return are_numbered or natural_order([*labels, ""])[-1] == ""  # only a usual scale's words go before ""


class GradedResponse(dist.TorchDistribution):
    """Pyro's `OrderedLogistic`, but it works out only the given answer's probability, and in logs."""

    arg_constraints = {"predictor": constraints.real, "thresholds": constraints.real_vector}

    def __init__(self, predictor: Tensor, thresholds: Tensor) -> None:
        self.predictor, self.thresholds = predictor, thresholds
        super().__init__(predictor.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "GradedResponse":
        return GradedResponse(self.predictor.expand(torch.Size(batch_shape)), self.thresholds)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.thresholds.shape[-1])

    def log_prob(self, value: Tensor) -> Tensor:
        is_given = value[..., None] == torch.arange(self.thresholds.shape[-1] + 1)
        below = (pad(self.thresholds, (1, 0), value=-NEVER) * is_given).sum(-1)
        above = (pad(self.thresholds, (0, 1), value=NEVER) * is_given).sum(-1)
        between = (below - above).expm1().neg().clamp(min=1e-300).log()
        return logsigmoid(self.predictor - below) + logsigmoid(above - self.predictor) + between

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.rand(self._extended_shape(torch.Size(sample_shape)), dtype=self.predictor.dtype).logit()
        return ((self.predictor + noise)[..., None] > self.thresholds).sum(-1).to(noise.dtype)
