"""Which latent cells each row of each site meets, and so which of them hang together.

The cells are coloured so that no row meets two of one colour. Derivatives along (1, 1, ...) and (1, 2, ...)
over a colour then have the number of the cell as their ratio.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ....errors import ModelError
from ...core import Values
from ...core.tensors import FLOAT, derivative, distinct, generator, uniform
from ...families import family_of
from ...families.densities import log_density
from ...families.support import unwrap
from ..probes import FAILURES
from ..statements import Statement
from ..terms import Axes, Stack, Term
from ..tracing import precise
from .runs import Runs, Sites, density_kind, loops

MOST_COLOURS = 400
LONGEST_VECTOR = 64
NONE = -1


def cell_shape(site: Statement) -> tuple[int, ...]:
    return (*site.batch_shape, *site.distribution.event_shape[: unwrap(site.distribution)[1]])


def cell_logs(site: Statement, complete: bool = False) -> Tensor:
    """The log density of each of a site's independent cells."""
    base, _, mask = unwrap(site.distribution, site.mask)
    with precise():
        return log_density(base, site.value, None if site.role == "latent" else mask, complete)


def is_normal(site: Statement) -> bool:
    base = unwrap(site.distribution)[0]
    return (family := family_of(base)) is not None and getattr(family.factor, "is_normal", False)


def _signal(site: Statement) -> Tensor:
    """For each cell, a number that moves with whatever its density does, even where a normal is missing."""
    if not is_normal(site):
        return cell_logs(site)
    base = unwrap(site.distribution)[0]
    family = family_of(base)
    assert family is not None
    arguments, value = family.arguments(base), family.observe(base, site.value.to(FLOAT))[0].nan_to_num()
    mix = 1 + uniform(generator(0), value.shape[-1])
    return ((arguments["mean"] - value) * mix).sum(-1) + arguments["covariance"].sum((-2, -1))


def signals(sites: Sites) -> Tensor:
    """Of all the sites, end to end."""
    return torch.cat([_signal(site).expand(cell_shape(site)).flatten() for site in sites.values()])


def _coloured(runs: Runs, along: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Each colour's cells; the one that each signal meets; and whether it comes of halving, as on a chain."""
    noise, count = 1 + uniform(generator(0), runs.size), 0
    for name, variable in runs.variables.items():
        cells = torch.arange(runs.size)[variable.cells]
        width = variable.shape[-1] if len(variable.shape) > 1 and variable.shape[-1] <= LONGEST_VECTOR else 1
        waiting = [(cells[i::width], False) for i in range(width)]
        while waiting:
            cells, is_halved = waiting.pop(0)
            ones = torch.zeros_like(noise).index_fill_(0, cells, 1)
            slope = along(ones)
            number = along(ones.cumsum(0) * ones).div_(slope).round_().nan_to_num_(0, 0, 0)
            met = torch.cat([cells.new_full((1,), NONE), cells]).int()[number.clamp_(0, len(cells)).long()]
            if not (along(ones * noise).sub_(slope * noise[met]).abs_() > 1e-8 * slope.abs_()).any():
                yield cells, met, is_halved
            elif len(cells) > 1 and (count := count + 1) < MOST_COLOURS:
                waiting += [(cells[::2], True), (cells[1::2], True)]
            else:
                raise ModelError(
                    f"One density depends on over {MOST_COLOURS} cells of '{name}' at once, as under a sum "
                    "or cumsum. Let each step depend on the one before, and each density on its own row; or "
                    "use method='svi' or 'nuts'."
                )


def _chosen_by(runs: Runs, points: list[Values], u: Tensor, units: int) -> Tensor:
    """The unit whose discrete latents each signal depends on, from its number in binary; tested with
    the units in random states.
    """
    values = points[-1] if (signals(runs(points[-1], u, 0)).abs() < 1e20).all() else points[0]
    first = signals(runs(values, u, 0))
    found = torch.full(first.shape, NONE, dtype=torch.int)
    drawn = torch.randint(runs.states, (2, units), generator=generator(0))
    expected = first.expand(2, -1)
    for state in range(1, runs.states):
        other = signals(runs(values, u, state))
        is_open = ((other - first).abs() > 0) & (found == NONE)
        bits = range(max(1, units - 1).bit_length()) if is_open.any() else ()
        found[is_open] = 0
        for bit in bits:
            mixed = signals(runs(values, u, state * (torch.arange(units) >> bit & 1)))
            found += (is_open & (mixed == other)).int() << bit
        expected = other.where(drawn[:, found.clamp_(max=units - 1)] == state, expected)
    for states, x in zip(drawn, expected, strict=True):
        if not torch.allclose(signals(runs(values, u, states)), x, rtol=1e-12, atol=0, equal_nan=True):
            raise ModelError(
                f"Some density depends on several cells of '{next(iter(runs.choices))}', so it cannot be "
                "summed out unit by unit. Use method='vem', or for a chain loop with pyro.markov."
            )
    return found


def _row_axes(tables: list[Tensor]) -> tuple[int, ...]:
    """The axes of a site along which the cell that it meets can change."""
    axes, shape = set(), tables[0].shape
    for x in tables:
        for axis in reversed(range(x.dim())):
            top = x.amax(axis, keepdim=True)
            if ((x == top) | (x == NONE)).all():
                x = top
            else:
                axes.add(axis)
    rows = torch.Size(shape[axis] for axis in axes).numel()
    is_long = shape.numel() // rows > max(256, 4 * rows)  # positions are read one at a time
    return tuple(axis for axis in range(len(shape)) if axis in axes or is_long)


@dataclass
class Met:
    """What the rows of one term meet."""

    axes: dict[str, Axes]  # of its sites
    colours: list[Tensor]  # the cells of each colour that it meets
    order: Tensor | None  # [row, slot]: which of those each slot holds; None for all, in order
    index: Tensor  # [slot, row]: a cell, or NONE
    chosen_by: Tensor  # [row]: a unit, or NONE
    blocks: Tensor = torch.zeros(0)  # [row]
    units: Tensor | None = None  # [row]; None if it has nothing to do with any latent

    def term(self, sites: Sites) -> Term:
        each = [
            Term(x.distribution, x.value, x.mask, self.axes[x.name], x.role)
            for x in map(sites.__getitem__, self.axes)
        ]
        return Stack(each) if len(each) > 1 else each[0]


def _met(steps: list[Statement], tables: dict[str, list[Tensor]], colours: list[tuple[Tensor, bool]]) -> Met:
    axes, pieces = {}, []
    for site in steps:
        own = tables[site.name]
        rows = _row_axes(own) if any((x != NONE).any() for x in own) else tuple(range(own[0].dim()))[:1]
        axes[site.name] = arranged = Axes(cell_shape(site), (), (), rows)
        pieces.append(
            torch.stack([arranged.arrange(x, 0)[0].amax(0).expand(arranged.counts[2]) for x in own])
        )
    *_, chosen_by = index = torch.cat(pieces, 1).long()
    used = (index[:-1] != NONE).any(1).nonzero()[:, 0].tolist()
    index, order = index[used], None
    if any(colours[i][1] for i in used):  # the latest step first, so that all rows have the same loadings
        index, order = (x[: int((index != NONE).sum(0).max())] for x in index.sort(0, descending=True))
    return Met(axes, [colours[i][0] for i in used], None if order is None else order.T, index, chosen_by)


@dataclass
class Incidence:
    """Cells that hang together are a block. A unit is a value of the discrete latents, or else a block."""

    terms: dict[str, Met]
    blocks: Tensor  # of each cell
    block_units: Tensor
    units: int


def _count_units(runs: Runs) -> int:
    counts = {name: sum(shape.numel() for shape in x.shapes.values()) for name, x in runs.choices.items()}
    if len(set(counts.values())) > 1:
        raise ModelError(
            f"The discrete latents ({', '.join(counts)}) lie in different plates, so they cannot be summed "
            "out beside the continuous ones. Put them in one plate, or use method='svi' or 'nuts'."
        )
    return max(counts.values(), default=0)


def find_incidence(runs: Runs, points: list[Values], u: Tensor) -> Incidence:
    """At several values of the parameters, since a dependence can vanish at one, or overflow at another."""
    units, leaf, derivatives = _count_units(runs), u.clone().requires_grad_(), []
    for values in reversed(points):
        with torch.enable_grad(), suppress(*FAILURES if values is not points[0] else ()):
            each = [runs(values, leaf, state) for state in range(runs.states)]
            derivatives.append(
                derivative(reduce(torch.add, (signals(x) * 1.1**i for i, x in enumerate(each))), leaf)
            )
    sites, found = (
        each[0],
        list(_coloured(runs, lambda x: reduce(Tensor.add_, (along(x) for along in derivatives)))),
    )
    flat = [met for _, met, _ in found]
    flat.append(
        _chosen_by(runs, points, u, units)
        if units
        else torch.tensor(NONE, dtype=torch.int).expand(flat[0].shape)
    )
    shapes = [torch.Size(cell_shape(site)) for site in sites.values()]
    by_site = zip(sites, shapes, *(x.split([shape.numel() for shape in shapes]) for x in flat), strict=True)
    tables = {name: [x.view(shape) for x in own] for name, shape, *own in by_site}
    for choice in runs.choices.values():  # its own site, even where its values are equally likely
        numbers = torch.arange(units, dtype=torch.int).split(
            [shape.numel() for shape in choice.shapes.values()]
        )
        for name, own in zip(choice.shapes, numbers, strict=True):
            tables[name][-1] = own.view(tables[name][-1].shape)
    colours = [(cells, is_halved) for cells, _, is_halved in found]
    terms = {
        name: _met(steps, tables, colours) for name, steps in loops(sites.values(), density_kind).items()
    }
    return _with_units(runs, terms, units)


def _with_units(runs: Runs, terms: dict[str, Met], units: int) -> Incidence:
    meeting = [x for x in terms.values() if len(x.index)]
    pairs = [torch.stack([x.index.amax(0).expand_as(x.index), x.index]).flatten(1) for x in meeting]
    edges = torch.cat([torch.zeros(2, 0, dtype=torch.long), *pairs], 1).numpy()
    edges = edges[:, edges[1] != NONE]
    graph = coo_array((np.ones(edges.shape[1]), edges), shape=(runs.size, runs.size))
    first, blocks = distinct(torch.from_numpy(connected_components(graph, directed=False)[1]).long())
    block_units = torch.arange(len(first)) % (units or len(first))
    for x in meeting:
        cells = x.index.amax(0)
        # A row whose loadings are all 0 goes with its neighbour.
        x.blocks = blocks[cells[(torch.arange(len(cells)) * (cells != NONE)).cummax(0).values].clamp(min=0)]
        is_both = (cells != NONE) & (x.chosen_by != NONE)
        block_units[x.blocks[is_both]] = x.chosen_by[is_both]
    a_block_of = torch.zeros(units or len(first), dtype=torch.long).scatter_(
        0, block_units, torch.arange(len(first))
    )
    for x in meeting:
        x.blocks = x.blocks.where((x.index != NONE).any(0) | (x.chosen_by == NONE), a_block_of[x.chosen_by])
        x.units = block_units[x.blocks]
        if ((x.units != x.chosen_by) & (x.chosen_by != NONE)).any():
            raise ModelError(
                f"Units with their own '{next(iter(runs.choices))}' share a continuous latent "
                f"({', '.join(runs.variables)}), so no E-step is exact. Give the discrete latent one value "
                "for each cell of the continuous one, or use method='svi' or 'nuts'."
            )
    units = units or len(first)
    for x in terms.values():
        alike = [other.units for other in meeting if len(other.chosen_by) == len(x.chosen_by)]
        if (
            x.units is None
            and len(x.chosen_by) == units
            and ((x.chosen_by == NONE) | (x.chosen_by == torch.arange(units))).all()
        ):
            x.units = torch.arange(units)
        elif x.units is None and (x.chosen_by != NONE).any():
            x.units = x.chosen_by.clamp(min=0)
        elif x.units is None and alike:
            x.units = alike[-1]
    return Incidence(terms, blocks, block_units, units)
