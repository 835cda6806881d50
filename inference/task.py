"""What a method is asked, and what it answers."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .algorithms.marginals import Marginal
from .core import Labels, Partition, Rows, Values, count_rows
from .core.tensors import map_tensors, own_autograd
from .data import memory
from .data.condensing import condensed
from .data.memory import in_blocks, spaced_head
from .data.opening import stream
from .data.partitions import SquaredWeights
from .diagnostics.findings import Finding
from .kernels.threads import cores_for_kernels
from .labelling import make_problem
from .problem import CPU, Problem
from .reading.approximate import Bounded
from .reading.forms import Remembered, recall
from .reading.latent_sites import BY_THE_RULE, Integration
from .reading.rereading import LastReading
from .reading.traced import Traced, traced
from .reading.tracing import Program
from .search.runs import History, Limits

FEW_CELLS = 2**16


@own_autograd()
def _count_and_weight(
    program: Program, fixed: Mapping[str, Any] | None, how: Integration, rows: Partition
) -> Tensor:
    parts = make_problem(traced(program, rows.args, fixed, how=how).unread(), rows.weights, rows.labels).data
    weights = torch.cat([part.unit_weights for part in parts])
    return torch.stack([weights.count_nonzero(), weights.sum()])


def _unknown(*_: Any) -> None:
    return None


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
    integration: Integration = BY_THE_RULE
    weight_type: str = "frequency"
    """Or "sampling": the weights then have mean 1, and the standard errors are the sandwich's."""
    mean_field: bool = False
    """Whether q factorises over the discrete latents even where they can be summed out."""
    reading: LastReading = field(default_factory=LastReading)
    identify: Callable[..., Any] = _unknown
    """Of a program and any values: something equal whenever they are the same, or None if that is unknown."""

    @contextmanager
    def read_once(self) -> Iterator["Task"]:
        """Meanwhile its copies share a reading. They may differ in their weights, and in what is observed."""
        reading = LastReading(is_kept=True)
        try:
            yield dataclasses.replace(self, reading=reading)
        finally:
            reading.is_kept, reading.last = False, None

    @own_autograd()
    def weight_scale(self) -> float:
        """The factor that gives the weights a mean of 1, over the units that have a value and a weight."""
        count = partial(_count_and_weight, self.program, self.fixed, self.integration)
        whole = Partition(self.args, self.weights, self.labels)
        counts = list(self.partitions.map(count)) if self.partitions else [count(whole)]
        units, weight = torch.stack(counts).sum(0)
        return float(units / weight) if units else 1.0

    def on_its_cores(self) -> AbstractContextManager[None]:
        """On small data torch's threads gain nothing, and wait for each other whenever a core is busy."""
        cells = sum(x.numel() for x in self.args if isinstance(x, Tensor))
        return cores_for_kernels() if cells <= FEW_CELLS and self.partitions is None else nullcontext()

    def with_squared_weights(self) -> "Task":
        """As the filling of the sandwich takes them. They still add up where equal rows are merged."""
        if self.partitions is not None:
            return dataclasses.replace(self, partitions=SquaredWeights(self.partitions))
        return dataclasses.replace(self, weights=map_tensors(torch.square, self.weights))

    def given(self, parameters: Collection[str]) -> "Task":
        """The task of a finished fit: any continuous site that is not among its parameters is a latent."""
        return dataclasses.replace(self, integration=Integration(parameters=frozenset(parameters)))

    def traced(self, priors: bool, args: Sequence[Any] | None = None) -> Traced:
        """Run the program and check its data, or other `args`. With `priors`, the objective has them."""
        args, fixed = self.args if args is None else args, dict(self.fixed or {})
        kinds = [(x.dtype, x.shape[1:], x.dim()) if isinstance(x, Tensor) else x for x in args]
        # A prior takes its scale from the data, so its form holds for no others.
        key = (
            None if priors or self.mean_field else self.identify(self.program, kinds, fixed, self.integration)
        )
        if key and (known := recall(key, self.program, args)):
            return known
        found = traced(self.program, args, fixed, priors, self.integration, self.mean_field)
        is_plain = type(found) is Traced and found.fixed.keys() == fixed.keys()
        return Remembered(**vars(found), key=key) if key and is_plain else found

    def problem_from(
        self, found: Traced, checkpoints: Sequence[Values] = (), any_sites: bool = False
    ) -> Problem:
        """With `any_sites`, a continuous latent per row is accepted, and nothing is probed."""
        if any_sites and isinstance(found, Bounded) and found.shares and self.integration.parameters is None:
            how = Integration([found.shares], are_sampled=True)
            found = traced(self.program, found.runner.args, self.fixed, found.runner.priors, how)
        structure = found.unread() if any_sites and found.runner.layout.local else found.read(checkpoints)
        return make_problem(structure, self.weights, self.labels, self.device)

    def problem(
        self,
        priors: bool,
        seed: int = 0,
        checkpoints: Sequence[Values] = (),
        any_program: bool = False,
        check: Callable[[Traced], None] = lambda _: None,
        whole: bool = False,
        subsampled: bool = False,
    ) -> Problem:
        """Over all the rows, in partitions if they are many. `seed` draws the sample that is then held.

        Without `any_program`, a subsampled plate or a continuous latent per row is refused. `check` may
        refuse data that are read whole, before they are.
        With `whole`, data in memory are never cut into blocks.
        """

        def traced_on(args: Sequence[Any]) -> Traced:
            found = self.traced(priors, args)
            if not (any_program or subsampled):
                found.check_whole()
            return found

        if self.partitions is not None:
            return stream(traced_on(self.args).read(checkpoints), self.partitions, seed)
        if not checkpoints and (known := self.already_read(priors)):
            return known
        rows, is_long = (
            Partition(self.args, self.weights, self.labels),
            count_rows(self.args) >= memory.FEWEST_ROWS,
        )
        head = spaced_head(traced_on, rows) if is_long else traced_on(self.args)
        if head and (
            fewer := condensed(head, rows, partial(self._traced_at, priors), self.weight_type == "sampling")
        ):
            (args, weights, labels, _), numbers = fewer
            problem = make_problem(traced_on(args).read(checkpoints), weights, labels, self.device)
            problem.data[0].numbers = numbers
            return problem
        if (
            is_long
            and head
            and not whole
            and not isinstance(head, Bounded)
            and self.device == CPU
            and (cut := in_blocks(head, traced_on, lambda found: found.read(checkpoints), rows, seed))
        ):
            return cut
        check(found := head if head and not is_long else traced_on(self.args))
        problem = self.problem_from(found, checkpoints, any_program)
        self.reading.keep(self._inputs(priors), self.program, problem.structure)
        return problem

    def already_read(self, priors: bool) -> Problem | None:
        """Within `read_once`: over the rows as they were given, if that has been read."""
        known = self.reading.recall(self._inputs(priors), self.program)
        return make_problem(known, self.weights, self.labels, self.device) if known else None

    def _inputs(self, priors: bool) -> tuple[Any, ...]:
        return priors, self.mean_field, self.fixed, *self.args

    def _traced_at(self, priors: bool, args: Sequence[Any], values: Values) -> Traced:
        return traced(self.program, args, values, priors, Integration(parameters=values))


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
    until: Callable[[list[Tensor]], Tensor | bool] | None = None
    keep_path: bool = False

    def but(self, **changes: Any) -> "Options":
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)

    @property
    def limits(self) -> Limits:
        given = {name: getattr(self, name) for name in ("max_iter", "tol") if getattr(self, name) is not None}
        given |= {name: getattr(self, name) for name in ("accelerate", "on_step", "until", "keep_path")}
        return Limits(**given)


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
    """With "is_bound", `log_likelihood` is only a lower bound, since the latents cannot be summed out."""
    sample_stats: Values | None = None
    """[chain, draw], under ArviZ's names."""
    path: Values | None = None
    """[step, *shape] for each site."""
    marginals: dict[str, Marginal] | None = None
    """Each site's q, where it has a closed form."""
