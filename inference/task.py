"""What a method is asked, and what it answers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .core import Labels, Partition, Rows, Values
from .core.tensors import map_tensors, own_autograd
from .data.memory import in_blocks
from .data.opening import stream
from .data.partitions import SquaredWeights
from .diagnostics.findings import Finding
from .labelling import make_problem
from .problem import CPU, Problem
from .reading.traced import Traced, traced
from .reading.tracing import Program
from .search.runs import History, Limits


@own_autograd()
def _count_and_weight(program: Program, fixed: Mapping[str, Any] | None, rows: Partition) -> Tensor:
    parts = make_problem(traced(program, rows.args, fixed).unread(), rows.weights, rows.labels).data
    weights = torch.cat([part.unit_weights for part in parts])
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
    partitions: Rows | None = None
    weight_type: str = "frequency"
    """Or "sampling": the weights then have mean 1, and the standard errors are the sandwich's."""

    @own_autograd()
    def weight_scale(self) -> float:
        """The factor that gives the weights a mean of 1, over the units that have a value and a weight."""
        count = partial(_count_and_weight, self.program, self.fixed)
        whole = Partition(self.args, self.weights, self.labels)
        counts = list(self.partitions.map(count)) if self.partitions else [count(whole)]
        units, weight = torch.stack(counts).sum(0)
        return float(units / weight) if units else 1.0

    def with_squared_weights(self) -> "Task":
        """As the filling of the sandwich takes them. They still add up where equal rows are merged."""
        if self.partitions is not None:
            return dataclasses.replace(self, partitions=SquaredWeights(self.partitions))
        return dataclasses.replace(self, weights=map_tensors(torch.square, self.weights))

    def traced(self, priors: bool) -> Traced:
        """Run the program and check its data. With `priors`, they will count in the objective."""
        return traced(self.program, self.args, self.fixed, priors)

    def problem_from(
        self, found: Traced, checkpoints: Sequence[Values] = (), any_sites: bool = False
    ) -> Problem:
        """With `any_sites`, a continuous latent per row is accepted, and nothing is probed."""
        structure = found.unread() if any_sites and found.runner.layout.local else found.read(checkpoints)
        return make_problem(structure, self.weights, self.labels, self.device)

    def problem(
        self,
        priors: bool,
        seed: int = 0,
        checkpoints: Sequence[Values] = (),
        any_program: bool = False,
        check: Callable[[Traced], None] = lambda _: None,
    ) -> Problem:
        """Over all the rows, in partitions if they are many. `seed` draws the sample that is then held.

        Without `any_program`, a subsampled plate or a continuous latent per row is refused. `check` may
        refuse data that are read whole, before they are.
        """

        def traced_on(args: Sequence[Any]) -> Traced:
            found = traced(self.program, args, self.fixed, priors)
            if not any_program:
                found.check_whole()
            return found

        if self.partitions is not None:
            return stream(traced_on(self.args).read(checkpoints), self.partitions, seed)
        rows = Partition(self.args, self.weights, self.labels)
        cut = self.device == CPU and in_blocks(traced_on, lambda found: found.read(checkpoints), rows, seed)
        if cut:
            return cut
        check(found := traced_on(self.args))
        return self.problem_from(found, checkpoints, any_program)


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
    until: Callable[[list[Tensor]], Tensor | bool] = lambda objectives: False

    def but(self, **changes: Any) -> "Options":
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)

    @property
    def limits(self) -> Limits:
        given = {name: getattr(self, name) for name in ("max_iter", "tol") if getattr(self, name) is not None}
        return Limits(accelerate=self.accelerate, on_step=self.on_step, until=self.until, **given)


@dataclass
class Result:
    """What every method answers, in the program's own sites."""

    params: Values
    log_likelihood: float
    n_params: int
    n_observations: float
    history: History
    findings: list[Finding]
    elbo: float | None = None
    elbo_error: float | None = None
    log_evidence: float | None = None
    draws: Values | None = None
    """[chain, draw, *shape] for each site."""
    diagnostics: dict[str, float] = field(default_factory=dict)
