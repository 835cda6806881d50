"""A finished fit, as the kinds of error and interval need to know it."""

import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from scipy.special import ndtri
from torch import Tensor

from ...errors import DataError, ModelError
from ..core import Values
from ..diagnostics.information import Information
from ..problem import Problem
from ..queries import read_at
from ..task import Task
from ..updates.curvature import MOST_COORDINATES


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ModelError(f"level is {level!r}, but it must lie between 0 and 1, as 0.95 does.")
    return float(ndtri((1 + level) / 2))


@dataclass
class Estimate:
    """Its *quantities* are the cells of the sites and of what is derived from them, laid end to end."""

    method: str
    uses_priors: bool
    n_params: int
    params: Values
    """The sites and what is derived, in the order of the quantities."""
    sites: Values
    derive: Callable[..., Values]
    """From the sites, with so many leading `axes`, to what is derived."""
    supports: Callable[[], Values]
    """For each of `params`, the limits [..., (low, high)] of its cells."""
    default_errors: Callable[[], Values]
    draws: Values | None = None
    saved_task: Task | None = None
    clusters: Tensor | None = None
    """For each unit, the number of its cluster, if units are not independent."""
    keeps_units: bool = False
    """Whether equal units must stay apart, as they must with clusters."""
    remembered: dict[Any, Any] = field(default_factory=dict)
    """The fit's own memory, which outlives this."""

    def remember(self, key: Any, compute: Callable[[], Any]) -> Any:
        """`compute()`, which is called only once for a fit. What depends on clusters is not kept."""
        if self.clusters is not None:
            return compute()
        if key not in self.remembered:
            self.remembered[key] = compute()
        return self.remembered[key]

    def on_its_cores(self) -> AbstractContextManager[None]:
        """As `Task.on_its_cores`."""
        return self.saved_task.on_its_cores() if self.saved_task else nullcontext()

    def check_size(self, what: str) -> None:
        """Refuse what needs a matrix over more parameters than that serves."""
        if self.n_params > MOST_COORDINATES:
            raise ModelError.of(
                "{what} of {size:,} parameters is past the limit of {limit:,}. Leave out {option:by}.",
                what=what,
                size=self.n_params,
                limit=MOST_COORDINATES,
            )

    @property
    def task(self) -> Task:
        if self.saved_task is None:
            raise ModelError(
                "This fit was saved without its standard errors or intervals of this kind. Fit it again, and "
                "ask for them before saving."
            )
        return self.saved_task.given(self.sites)

    @cached_property
    def _read(self) -> tuple[Problem, Tensor]:
        if self.method == "hard-em":
            raise ModelError(
                "Hard EM does not maximise the likelihood, so it has no standard errors. Use 'em'."
            )
        task = self.task
        if self.clusters is None and not self.keeps_units:
            problem, vector = read_at(partial(task.problem, self.uses_priors, any_program=True), self.sites)
            return problem.compact(), vector
        if task.partitions is not None:
            raise ModelError("That needs every row at once. Load the data into memory, and fit again.")
        found = read_at(partial(task.problem_from, task.traced(self.uses_priors), any_sites=True), self.sites)
        units = sum(part.latents.units for part in found[0].data)
        if self.clusters is not None and len(self.clusters) != units:
            raise DataError(
                f"cluster has {len(self.clusters)} values, but the data have {units} independent units "
                f"(rows, "
                "items or sequences). Give one for each."
            )
        return found

    @property
    def problem(self) -> Problem:
        return self._read[0]

    @property
    def vector(self) -> Tensor:
        return self._read[1]

    @property
    def units(self) -> float:
        """How many independent units there are."""
        return sum(float(part.unit_weights.sum()) for part in self.problem.data) / self.problem.unit_weight

    @cached_property
    def information(self) -> Information:
        return Information(self.problem.compact(), self.vector)

    @cached_property
    def quantities(self) -> Tensor:
        return self.flat(self.params)

    @cached_property
    def errors(self) -> Tensor:
        return self.flat(self.default_errors())

    @cached_property
    def bounds(self) -> Tensor:
        """[quantity, (low, high)]."""
        supports = self.supports()
        return torch.cat([supports[name].reshape(-1, 2) for name in self.params])

    def flat(self, values: Values, axes: int = 0) -> Tensor:
        """[..., quantity], from values with so many leading axes."""
        return torch.cat([values[name].reshape(*values[name].shape[:axes], -1) for name in self.params], -1)

    def by_site(self, flat: Tensor) -> Values:
        """From [quantity, ...] to [*shape, ...] for each site."""
        pieces = flat.split([x.numel() for x in self.params.values()])
        pairs = zip(self.params.items(), pieces, strict=True)
        return {name: piece.reshape((*x.shape, *flat.shape[1:])) for (name, x), piece in pairs}

    def at(self, vectors: Tensor) -> Tensor:
        """The quantities [batch, quantity] at parameter vectors. Autograd can follow them."""
        values = self.problem.space.restore(vectors)
        return self.flat(self.derive(values, axes=1) | values, axes=1)
