"""Runs of a program with its continuous latents at chosen values, and its discrete ones in a chosen state."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from ...core import Values
from ...core.tensors import FLOAT, unbroadcast
from ...families.support import n_categories, of_cells, unwrap
from ..layout import SHORTEST_LOOP, stem
from ..statements import Statement, Trace
from ..tracing import Program, precise, run
from .paths import hidden_states, opened

Sites = dict[str, Statement]


def loops(sites: Iterable[Statement], kind: Callable[[Statement], Any]) -> dict[str, list[Statement]]:
    """The sites that are the steps of one loop, under their stem; any other site under its own name."""
    alike, found = defaultdict(list), {}
    for site in sites:
        alike[stem(site.name), kind(site)].append(site)
    for (name, _), steps in alike.items():
        if len(steps) >= SHORTEST_LOOP or steps[-1].is_markov or steps[-1].turns:
            found[steps[0].name if not name or name in found else name] = steps
        else:
            found |= {site.name: [site] for site in steps}
    return found


def density_kind(site: Statement) -> tuple[Any, ...]:
    base = unwrap(site.distribution)[0]
    return type(base), base.event_shape, n_categories(base), site.role


@dataclass
class Variable:
    """A continuous latent: one site, or the steps of a loop. Its cells are in unconstrained coordinates."""

    shapes: dict[str, torch.Size]
    offset: int
    support: constraints.Constraint
    event: int
    """How many cells in a row make one draw, which mean field keeps whole."""
    lead_in: bool = False
    """Whether it has a step before the first observation."""

    @cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes.values()]

    @property
    def cells(self) -> slice:
        return slice(self.offset, self.offset + sum(self.sizes))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """A loop's steps come first."""
        (name, first), *rest = self.shapes.items()
        if any(shape != first for _, shape in rest):
            return (sum(self.sizes),)
        return (1 + len(rest), *first) if rest else tuple(first)

    def view(self, cells: Tensor) -> Tensor:
        return cells[..., self.cells].reshape(cells.shape[:-1] + self.shape)


@dataclass
class Choice:
    """A discrete latent, with one cell for each unit."""

    shapes: dict[str, torch.Size]
    values: Tensor  # [value, *event]


def _plainest(support: constraints.Constraint) -> constraints.Constraint:
    """With each bound as one number, where it is the same for all cells."""
    support = copy.copy(support)
    bounds = {
        key: x for key, x in vars(support).items() if isinstance(x, Tensor) and (x == x.flatten()[0]).all()
    }
    vars(support).update({key: float(x.flatten()[0]) for key, x in bounds.items()})
    return support


def find_variables(trace: Trace, names: Iterable[str]) -> dict[str, Variable]:
    """These sites, and the hidden states of any `GaussianHMM`."""
    found, offset = {}, 0
    for name, steps in loops(
        [trace.statements[n] for n in names], lambda x: str(of_cells(x.support))
    ).items():
        shapes, event = (
            {site.name: site.value.shape for site in steps},
            torch.Size(steps[0].distribution.event_shape),
        )
        is_chain = len(steps) > 1 and not steps[-1].turns
        cells = sum(shape.numel() for shape in shapes.values()) if is_chain else event.numel()
        found[name] = Variable(shapes, offset, _plainest(of_cells(steps[0].support)), cells)
        offset = found[name].cells.stop
    for site in trace.having("observed"):
        if shape := hidden_states(site):
            found[site.name] = Variable(
                {site.name: shape}, offset, constraints.real, shape[-2:].numel(), True
            )
            offset = found[site.name].cells.stop
    return found


def find_choices(trace: Trace) -> dict[str, Choice]:
    found = {}
    for name, steps in loops(trace.having("latent"), density_kind).items():
        values = steps[0].distribution.enumerate_support(expand=False)
        values = values.reshape(len(values), *steps[0].distribution.event_shape)
        found[name] = Choice({site.name: site.batch_shape for site in steps}, values)
    return found


@dataclass
class Runs:
    """A program with its latents."""

    program: Program
    args: Sequence[Any]
    variables: dict[str, Variable]
    choices: dict[str, Choice]

    @property
    def size(self) -> int:
        return max((variable.cells.stop for variable in self.variables.values()), default=0)

    @property
    def states(self) -> int:
        return math.prod(len(choice.values) for choice in self.choices.values())

    def constrain(self, u: Tensor) -> Tensor:
        pieces = [biject_to(x.support)(u[..., x.cells]) for x in self.variables.values()]
        return torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0] if pieces else u

    def log_jacobian(self, u: Tensor) -> Tensor:
        maps = [(biject_to(x.support), u[x.cells]) for x in self.variables.values()]
        return torch.cat([each.log_abs_det_jacobian(own, each(own)) for each, own in maps])

    def home(self, trace: Trace) -> Tensor:
        """The latents' cells as they are in a run."""
        u = torch.zeros(self.size, dtype=FLOAT)
        for x in self.variables.values():
            if not x.lead_in:
                u[x.cells] = biject_to(x.support).inv(
                    torch.cat([trace.statements[n].value.flatten() for n in x.shapes])
                )
        return u

    def __call__(
        self, values: Values, u: Tensor, state: int | Tensor = 0, kept: Collection[str] = ()
    ) -> Sites:
        """The sites but for priors that are not `kept`. `state` is one for all units, or each unit's own."""
        latents, z = dict[str, Tensor](), self.constrain(u)
        for x in self.variables.values():
            pieces = z[x.cells].split(x.sizes)
            latents |= {
                name: piece.view(shape) for (name, shape), piece in zip(x.shapes.items(), pieces, strict=True)
            }
        hidden = {name: latents.pop(name) for name, x in self.variables.items() if x.lead_in}
        for choice in reversed(self.choices.values()):
            own, state = choice.values[state % len(choice.values)], state // len(choice.values)
            sizes, event = [shape.numel() for shape in choice.shapes.values()], choice.values.shape[1:]
            pieces = own.expand(sum(sizes), *event).split(sizes)
            latents |= {
                name: x.reshape(shape + event)
                for (name, shape), x in zip(choice.shapes.items(), pieces, strict=True)
            }
        found = []
        with precise():
            for name, site in run(self.program, self.args, values | latents, None).statements.items():
                if site.role == "latent":
                    found.append(
                        replace(site, value=unbroadcast(site.value, site.event_dim), extent=site.batch_shape)
                    )
                elif (
                    (name not in values or name in kept)
                    and not site.is_hidden
                    and type(unwrap(site.distribution)[0]) is not dist.ImproperUniform
                ):
                    found += opened(replace(site, role="observed"), hidden.get(name))
        return {site.name: site for site in found}
