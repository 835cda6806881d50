"""A structure together with the rows to fit it to: the E-step, and the gradient that follows from it."""

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributions import IMPOSSIBLE
from ..errors import DataError, ModelError
from .coordinates import Coordinates
from .families.factor import Factor, Live
from .fast.linear import LinearPass, is_worth_compiling, with_compiled_scan
from .fast.threads import cores_for_kernels
from .latents.mixture import Latent, Latents, Posterior
from .parts import Part, Rule
from .reading.structure import Structure
from .space import Point, Space
from .tensors import FLOAT, map_tensors

CPU = torch.device("cpu")


class Entry(NamedTuple):
    factor: Factor
    statistics: Any
    counts: Tensor  # [batch, state]
    weights: Tensor | None  # the responsibilities, for a factor that the program must evaluate


@dataclass
class Expected:
    """What an E-step found, for a batch of starts."""

    log_likelihood: Tensor
    log_prior: Tensor
    entries: dict[str, Entry]
    point: Point
    rule: Rule

    @property
    def objective(self) -> Tensor:
        return self.log_likelihood + self.log_prior

    def take(self, members: Tensor) -> "Expected":
        entries = {
            key: Entry(e.factor, *map_tensors(lambda x: x[members], e[1:])) for key, e in self.entries.items()
        }
        totals = self.log_likelihood[members], self.log_prior[members]
        return Expected(*totals, entries, self.point.take(members), self.rule)


@dataclass
class Problem:
    structure: Structure
    parts: list[Part]
    device: torch.device = CPU
    compiled: bool | None = None  # None: decide by each part's size
    ridge: Tensor | None = None  # added to the parameters after each M-step
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def space(self) -> Space:
        return self.structure.space

    @property
    def latents(self) -> dict[str, Latent]:
        return {name: latent for part in self.parts for name, latent in part.latents.latents.items()}

    @property
    def labels(self) -> dict[str, Tensor]:
        return {name: x for part in self.parts for name, x in part.labels.items()}

    @property
    def data(self) -> list[Part]:
        return [part for part in self.parts if part.role == "data"]

    @property
    def cost(self) -> int:
        return sum(part.cost for part in self.parts)

    @property
    def n_observations(self) -> float:
        return sum(part.n_observations for part in self.data)

    def compiles(self, part: Part) -> bool:
        wanted = is_worth_compiling(part) if self.compiled is None else self.compiled
        return wanted and self.device == CPU and part.role == "data"

    def with_parts(self, parts: list[Part]) -> "Problem":
        return Problem(self.structure, parts, self.device, self.compiled, self.ridge)

    def compact(self) -> "Problem":
        return self.with_parts([part.compact() for part in self.parts])

    def _move(self, record: Any, device: torch.device) -> Any:
        return record if self.device == CPU else map_tensors(lambda x: x.to(device), record)

    @cached_property
    def _placed(self) -> list[Part]:
        return [self._move(with_compiled_scan(part, self.compiles(part)), self.device) for part in self.parts]

    @cached_property
    def shortcuts(self) -> list[LinearPass | None]:
        return [LinearPass.over(part, self.compiles(part)) for part in self._placed]

    def busy(self) -> AbstractContextManager[None]:
        """The setting in which to run many E-steps."""
        is_compiled = any(shortcut and shortcut.compiled for shortcut in self.shortcuts)
        return cores_for_kernels() if is_compiled else nullcontext()

    def expect(self, point: Point, rule: Rule = Rule(), live: Live | None = None) -> Expected:  # noqa: B008
        live = self.structure.live(point.value) if live is None else live
        totals, entries = torch.zeros(2, len(point), dtype=FLOAT), {}
        placed_point, placed_live, placed_rule = self._move((point, live, rule), self.device)
        for part, placed, shortcut in zip(self.parts, self._placed, self.shortcuts, strict=True):
            if shortcut is None:
                sums = placed.sums(placed_point, placed_live, placed_rule)
            else:
                sums = shortcut.sums(placed_point, placed_rule)
            sums = self._move(sums, CPU)
            totals[int(part.role == "prior")] += sums.log_likelihood
            for i, factor in enumerate(part.factors):
                entries[factor.name] = Entry(
                    factor, sums.statistics[i], sums.counts[i], sums.weights[i] if factor.is_live else None
                )
        if self.structure.conjugate is not None:
            totals[1] += self.structure.conjugate.log_density(self.space, point)
        return Expected(totals[0], totals[1], entries, point, rule)

    def answers(self, point: Point, hard: bool = False) -> Posterior:
        """The log marginal of every unit, and the posterior of every latent."""
        point, live = self._move((point, self.structure.live(point.value)), self.device)
        blocks = (
            each for part in self._placed if part.role == "data" for each in part.answers(point, live, hard)
        )
        found = [self._move(each, CPU) for each in blocks]
        names = dict.fromkeys(name for each in found for name in each.marginals)
        marginals = {
            n: torch.cat([each.marginals[n] for each in found if n in each.marginals], 2) for n in names
        }
        return Posterior(torch.cat([each.log_marginal for each in found], 1), [], marginals)

    def live_term(self, point: Point, live: Live, expected: Expected) -> Tensor | float:
        """The expected log density of the factors that have no statistics."""
        weighted = [
            (e.factor.log_density(point, live), e.weights)
            for e in expected.entries.values()
            if e.weights is not None
        ]
        return sum((logs.where(weights != 0, 0) * weights).sum((1, 2)) for logs, weights in weighted)

    def slope(
        self,
        coordinates: Coordinates,
        u: Tensor,
        expected: Expected | None = None,
        rest: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The expected log joint, or without `expected` the objective itself; and its gradient in `u`."""
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            vector = coordinates.vector(u, rest)
            point, live = self.space.point(vector), self.structure.live(vector)
            with torch.no_grad():
                anchor = expected or self.expect(
                    self.space.point(vector.detach()), live=map_tensors(Tensor.detach, live)
                )
            total = self.live_term(point, live, anchor) + 0 * u.sum(1)
            for factor, statistics, *_ in anchor.entries.values():
                if statistics is not None and not factor.is_live:
                    total = total + factor.expected(point, statistics)
            if self.structure.conjugate is not None:
                total = total + self.structure.conjugate.log_density(self.space, point)
            (gradient,) = torch.autograd.grad(total.sum(), u)
        return total.detach() if expected else anchor.objective, gradient


def pose(
    structure: Structure,
    weights: Tensor | None = None,
    labels: Tensor | Mapping[str, Tensor] | None = None,
    device: torch.device = CPU,
) -> Problem:
    """Attach row weights and known labels to a structure's parts."""
    parts = [dataclasses.replace(part, labels={}) for part in structure.parts]
    problem = Problem(structure, parts, device)
    if weights is not None:
        sizes = [part.latents.units for part in problem.data]
        if weights.shape != (sum(sizes),):
            raise DataError(
                f"sample_weight has shape {tuple(weights.shape)}, but the data have {sum(sizes)} independent "
                "units (rows, items or sequences). Give one weight for each."
            )
        for part, share in zip(problem.data, weights.split(sizes), strict=True):
            part.weights = share
    if isinstance(labels, Tensor):
        labels = {choose_latent(problem.latents, None, "labels as a dict by site"): labels}
    for site, known in (labels or {}).items():
        name = choose_latent(problem.latents, site, "labels")
        part, steps = (
            next(part for part in parts if name in part.latents.latents),
            problem.latents[name].steps,
        )
        if site != name:  # one step of a loop
            known = known.flatten()[:, None].where(torch.tensor([step == site for step in steps]), -1)
        part.labels[name] = _potential(part.latents, name, known) + part.labels.get(name, 0)
    return problem


def choose_latent(latents: Mapping[str, Latent], name: str | None, option: str = "site=") -> str:
    if not latents:
        raise ModelError("The model has no discrete latent, so its rows have no components. Add one.")
    if name is None and len(latents) == 1:
        return next(iter(latents))
    name = next((stem for stem, latent in latents.items() if name in latent.steps), name)
    if name is None or name not in latents:
        problem = "several latents" if name is None else f"no latent '{name}'"
        raise ModelError(f"The model has {problem}. Use {option} to name one of: {', '.join(latents)}.")
    return name


def _potential(latents: Latents, name: str, known: Tensor) -> Tensor:
    latent, shown = latents.latents[name], latents.shown(name)
    known = known.T.flatten() if latent.steps and known.dim() == 2 else known.flatten()
    if len(known) != int(shown.sum()):
        raise DataError(
            f"There are {len(known)} labels for {int(shown.sum())} rows. Give one per row, -1 if unknown."
        )
    wrong = (known < -1) | (known >= latent.size)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise DataError(
            f"The label of row {row} is {int(known[row])}. Labels are 0 to {latent.size - 1}, or -1 if "
            "unknown."
        )
    known = torch.full((latent.rows,), -1).masked_scatter(shown, known)
    return ((known >= 0) & (known != torch.arange(latent.size)[:, None]))[None].to(FLOAT) * IMPOSSIBLE
