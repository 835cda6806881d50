"""A term: one site in one run of the program, with its tensors arranged as [state, position, row, ...]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ..core.tensors import FLOAT, broadcast, has_nan, pick, unbroadcast
from ..families import family_of
from ..families.densities import hide, log_density
from ..families.family import EVENT_DIMS, Arguments, Family
from ..families.support import is_outside, unwrap
from .tracing import precise


@dataclass(frozen=True)
class Axes:
    """Which of a site's batch axes stand for latents and which for rows. The others are positions."""

    shape: tuple[int, ...]
    latents: tuple[int | None, ...]  # None for a latent that the site does not depend on
    sizes: tuple[int, ...]
    rows: tuple[int, ...]
    lead_in: bool = False  # whether an unobserved step goes before each run of the last row axis

    @cached_property
    def positions(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.shape)) if i not in self.latents + self.rows)

    def extent(self, axes: tuple[int, ...]) -> list[int]:
        """The lengths of these axes."""
        return [self.shape[i] for i in axes]

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """How many states, positions and rows there are."""
        rows = self.extent(self.rows)
        rows[-1:] = [size + self.lead_in for size in rows[-1:]]
        return math.prod(self.sizes), math.prod(self.extent(self.positions)), math.prod(rows)

    def arrange(self, x: Tensor, event_dim: int, unobserved: float | None = None) -> Tensor:
        """[state, position, row, *event], with length 1 on each of the three along which `x` is constant."""
        x = unbroadcast(x, event_dim)
        batch, event = x.shape[: x.dim() - event_dim], x.shape[x.dim() - event_dim :]
        x = x.reshape(((1,) * len(self.shape) + batch)[len(batch) :] + event)
        order = [i for i in self.latents if i is not None] + [*self.positions, *self.rows]
        groups = [self.latents, self.positions, self.rows]
        own = [[1 if i is None else x.shape[i] for i in group] for group in groups]
        full = [list(self.sizes), self.extent(self.positions), self.extent(self.rows)]
        varies = [math.prod(sizes) > 1 for sizes in own]
        varies[2] |= self.lead_in and unobserved is not None
        full = [wide if vary else narrow for wide, narrow, vary in zip(full, own, varies, strict=True)]
        x = x.permute(*order, *range(len(order), x.dim())) if x.dim() else x
        x = x.reshape(*sum(own, []), *event, 1).expand(*sum(full, []), *event, 1)
        if self.lead_in and varies[2]:
            steps = -2 - event_dim
            first = x.narrow(steps, 0, 1)
            x = torch.cat([first if unobserved is None else torch.full_like(first, unobserved), x], steps)
        return x.reshape(math.prod(full[0]), math.prod(full[1]), -1, *event)

    def table(self, x: Tensor) -> Tensor:
        """[position, row] in full, of one number for each cell of a site that has no states."""
        return self.arrange(x, 0).expand(self.counts)[0]


@dataclass
class Term:
    """A site's distribution and value, with the axes by which to arrange them."""

    distribution: Any
    value: Tensor
    mask: Any
    axes: Axes
    role: str

    @cached_property
    def base(self) -> Any:
        return unwrap(self.distribution)[0]

    @cached_property
    def family(self) -> Family | None:
        return family_of(self.base)

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.axes.counts

    @property
    def has_data(self) -> bool:
        """Not so for a latent, a prior or a `pyro.factor`."""
        return self.role == "observed" and self.value.numel() > 0

    @property
    def _is_choice(self) -> bool:
        """A latent's own site needs only the probability of each state's value."""
        return self.role == "latent" and self.family is not None and self.family.takes_codes

    def arguments(self) -> Arguments:
        """The family's arguments by kind, each as [state, position, row, ...]."""
        return self._arguments

    @cached_property
    def _arguments(self) -> Arguments:
        assert self.family is not None
        arguments = self.family.arguments(self.base)
        if self._is_choice:
            arguments = {"probs": pick(arguments["probs"], self.value[..., None])}
        if self.role == "parameter":
            arguments["value"] = self.family.observe(self.base, self.value)[0]
        return {kind: self.axes.arrange(x.to(FLOAT), EVENT_DIMS[kind]) for kind, x in arguments.items()}

    def seen(self) -> Tensor:
        """The value in the program's own shape, with NaN where it is masked."""
        mask = None if self.role == "latent" else unwrap(self.distribution, self.mask)[2]
        return hide(self.value.to(FLOAT), mask, len(self.base.event_shape))

    def raw(self) -> Tensor:
        """The observations as [state, position, row, cell]."""
        events = self.base.event_shape
        value = self.seen()
        value = value.flatten(-len(events)) if events else value[..., None]
        if self._is_choice:
            value = value[..., :1]
        return self._at_every_position(self.axes.arrange(value, 1, math.nan))

    def has_value(self) -> Tensor:
        """[row or 1]: where the site observes anything. A `pyro.factor` does wherever it is not masked."""
        if self.value.numel():
            raw = self.raw()
            return ~raw.isnan().all((0, 1, 3)) if has_nan(raw) else torch.ones(1, dtype=torch.bool)
        mask = unwrap(self.distribution, self.mask)[2]
        return self.axes.arrange(torch.as_tensor(True if mask is None else mask), 0).any((0, 1))

    def cells(self) -> tuple[Tensor, Tensor]:
        """The value as its family's factor holds it, and the log base measure [state, row]."""
        assert self.family is not None
        none = torch.zeros(1, 1, dtype=FLOAT)
        if self._is_choice or self.role == "parameter":
            width = 1 if self._is_choice else self.base.event_shape.numel()
            return none.new_zeros(1, self.counts[1], 1, width), none
        value = self.seen()
        outside = is_outside(self.base, value)
        if outside is not None and outside.any():  # under some states only: see `checks.check_term`
            value = value.where(~outside[(..., *[None] * len(self.base.event_shape))], math.nan)
            none = self._per_row(outside.to(FLOAT) * IMPOSSIBLE, 0)
        cells, log_base = self.family.observe(self.base, value)
        cells = self._at_every_position(self.axes.arrange(cells, 1, math.nan))
        return cells, none if log_base is None else self._per_row(log_base.nan_to_num(), 0) + none

    def logs(self, complete: bool = False) -> Tensor:
        """The program's own log density, as [state, row]."""
        mask = False if self.role == "latent" else unwrap(self.distribution, self.mask)[2]
        with precise():
            logs = log_density(self.base, self.value, None if mask is False else mask, complete)
        return self._per_row(logs, 0 if self.role == "observed" else None)

    def _at_every_position(self, x: Tensor) -> Tensor:
        return x.expand(-1, self.counts[1], *x.shape[2:])

    def _per_row(self, x: Tensor, unobserved: float | None) -> Tensor:
        return self._at_every_position(self.axes.arrange(x.to(FLOAT), 0, unobserved)).sum(1)


class Stack(Term):
    """The like sites of a loop, end to end along the rows, so that they are one factor."""

    def __init__(self, terms: list[Term]) -> None:
        first = terms[0]
        super().__init__(first.distribution, first.value, first.mask, first.axes, first.role)
        self.terms = terms

    @property
    def counts(self) -> tuple[int, int, int]:
        states, positions, rows = zip(*(term.counts for term in self.terms), strict=True)
        return states[0], max(positions), sum(rows)

    def _join(self, pieces: list[Tensor], axis: int) -> Tensor:
        shape = list(broadcast(*[(*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in pieces]))
        sizes = [shape[:axis] + [term.counts[2]] + shape[axis + 1 :] for term in self.terms]
        return torch.cat([x.expand(size) for x, size in zip(pieces, sizes, strict=True)], axis)

    def _padded(self, pieces: Sequence[Tensor], filler: float | None) -> Tensor:
        """Give ragged sites the positions of the longest: `filler`, or with None their last one again."""
        longest, padded = max(x.shape[1] for x in pieces), []
        for x in pieces:
            if x.shape[1] < longest:
                rest = x[:, -1:].expand(-1, longest - x.shape[1], *x.shape[2:])
                x = torch.cat([x, rest if filler is None else torch.full_like(rest, filler)], 1)
            padded.append(x)
        return self._join(padded, 2)

    @cached_property
    def _arguments(self) -> Arguments:
        each = [term.arguments() for term in self.terms]
        return {kind: self._padded([arguments[kind] for arguments in each], None) for kind in each[0]}

    def raw(self) -> Tensor:
        return self._padded([term.raw() for term in self.terms], math.nan)

    def has_value(self) -> Tensor:
        return self._join([term.has_value() for term in self.terms], 0)

    def cells(self) -> tuple[Tensor, Tensor]:
        cells, log_bases = zip(*[term.cells() for term in self.terms], strict=True)
        return self._padded(cells, math.nan), self._join(list(log_bases), 1)

    def logs(self, complete: bool = False) -> Tensor:
        return self._join([term.logs(complete) for term in self.terms], 1)
