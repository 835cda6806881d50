"""What a method is asked, and what it answers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .diagnosis.findings import Finding
from .posing import Labels, pose
from .problem import CPU, Problem
from .reading.matching import Values
from .reading.structure import Survey, survey
from .reading.tracing import Program
from .search.climb import Course, Limits
from .streaming.blocks import in_blocks
from .streaming.opening import stream
from .streaming.partitions import Partition, Partitions, SquaredWeights
from .tensors import FLOAT, map_tensors, own_autograd


@own_autograd()
def _count_and_weight(program: Program, fixed: Mapping[str, Any] | None, rows: Partition) -> Tensor:
    parts = pose(survey(program, rows.args, fixed).unread(), rows.weights, rows.labels).data
    weights = torch.cat(
        [torch.ones(x.latents.units, dtype=FLOAT) if x.weights is None else x.weights for x in parts]
    )
    return torch.stack([weights.count_nonzero(), weights.sum()])


@dataclass(frozen=True)
class Task:
    """A program and its data. With `partitions`, `args` are only some rows to read it on."""

    program: Program
    args: Sequence[Any]
    fixed: Mapping[str, Any] | None = None
    weights: Tensor | None = None
    labels: Labels = None
    device: torch.device = CPU
    columns: Sequence[str] = ()
    """The names of the observed columns, for messages."""
    partitions: Partitions | None = None
    weight_type: str = "frequency"
    """Or "sampling": the weights then have mean 1, and the standard errors are the sandwich's."""

    @own_autograd()
    def weight_scale(self) -> float:
        """The factor that gives the weights a mean of 1, over the units that have a value and a weight."""
        count = partial(_count_and_weight, self.program, self.fixed)
        whole = Partition(self.args, self.weights, self.labels)
        units, weight = torch.stack(
            list(self.partitions.map(count)) if self.partitions else [count(whole)]
        ).sum(0)
        return float(units / weight) if units else 1.0

    def with_squared_weights(self) -> "Task":
        """As the filling of the sandwich takes them. They still add up where equal rows are merged."""
        if self.partitions is not None:
            return dataclasses.replace(self, partitions=SquaredWeights(self.partitions))
        return dataclasses.replace(self, weights=map_tensors(torch.square, self.weights))

    def survey(self, priors: bool) -> Survey:
        """Run the program and check its data. With `priors`, they will count in the objective."""
        return survey(self.program, self.args, self.fixed, priors)

    def pose(self, found: Survey, doubts: Sequence[Values] = (), any_sites: bool = False) -> Problem:
        """With `any_sites`, a continuous latent per row is accepted, and nothing is probed."""
        structure = found.unread() if any_sites and found.runner.layout.local else found.read(doubts)
        return pose(structure, self.weights, self.labels, self.device)

    def problem(
        self,
        priors: bool,
        seed: int = 0,
        doubts: Sequence[Values] = (),
        any_program: bool = False,
        check: Callable[[Survey], None] = lambda _: None,
    ) -> Problem:
        """Over all the rows, in partitions if they are many. `seed` draws the sample that is then held.

        Without `any_program`, a subsampled plate or a continuous latent per row is refused. `check` may
        refuse data that are read whole, before they are.
        """

        def survey_on(args: Sequence[Any]) -> Survey:
            found = survey(self.program, args, self.fixed, priors)
            if not any_program:
                found.check_whole()
            return found

        if self.partitions is not None:
            return stream(survey_on(self.args).read(doubts), self.partitions, seed)
        rows = Partition(self.args, self.weights, self.labels)
        cut = (
            in_blocks(survey_on, lambda found: found.read(doubts), rows, seed) if self.device == CPU else None
        )
        if cut:
            return cut
        check(found := survey_on(self.args))
        return self.pose(found, doubts, any_program)


@dataclass(frozen=True)
class Options:
    """The settings of one fit; None leaves the choice to the method. `emzoo.fit` describes them."""

    init: Mapping[str, Any] | None = None
    starts: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    accelerate: bool = True
    seed: int = 0
    guide: str | Callable[..., Any] | None = None
    batch_size: int | None = None
    chains: int | None = None
    ridge: Tensor | None = None
    """For each column, a variance to add in every M-step, as scikit-learn's `reg_covar` does."""
    on_step: Callable[[], None] = lambda: None

    def but(self, **changes: Any) -> "Options":
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)

    @property
    def limits(self) -> Limits:
        given = {name: getattr(self, name) for name in ("max_iter", "tol") if getattr(self, name) is not None}
        return dataclasses.replace(Limits(accelerate=self.accelerate, on_step=self.on_step), **given)


@dataclass
class Result:
    """What every method answers, in the program's own sites."""

    params: Values
    log_likelihood: float
    n_params: int
    n_observations: float
    course: Course
    findings: list[Finding]
    elbo: float | None = None
    elbo_error: float | None = None
    log_evidence: float | None = None
    draws: Values | None = None
    """[chain, draw, *shape] for each site."""
    diagnostics: dict[str, float] = field(default_factory=dict)
