"""Lay out a program whose latents are all discrete, for mean field."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ....errors import ModelError
from ...core import Latent, Values
from ...core.tensors import distinct, generator
from ...latents.couplings import Coupling, Slot
from ...latents.mean_field import MeanField
from ..conditional.runs import density_kind, loops
from ..layout import Outline
from ..probes import mild_probes
from ..sites import find_sites, pin
from ..statements import Trace
from ..tracing import Program, run
from .following import Use, own_cells
from .sites import Following, Met, check_against, first_run, size_of, without_latents

MOST_STATES = 2**14
"""Of the latents that one density depends on."""


class _Planner:
    def __init__(self, plain: Trace, sites: dict[str, Met]) -> None:
        self.sites, self.latents = sites, dict[str, Latent]()
        self.homes: dict[str, tuple[str, int]] = {}  # each site's latent, and its first cell there
        for name, steps in loops(plain.having("latent"), lambda x: (size_of(x), x.batch_shape)).items():
            width, names = steps[0].batch_shape.numel(), tuple(x.name for x in steps)
            self.latents[name] = Latent(
                size_of(steps[0]), width * len(steps), names if len(steps) > 1 else ()
            )
            self.homes |= {step: (name, i * width) for i, step in enumerate(names)}
        self.cells = {
            name: [
                (self.homes[use.site][0], met.cells(use).long() + self.homes[use.site][1]) for use in met.uses
            ]
            for name, met in sites.items()
        }
        self.chains = [name for name, latent in self.latents.items() if latent.steps and self._is_chain(name)]
        self.is_padding = {name: torch.zeros(x.rows, dtype=torch.bool) for name, x in self.latents.items()}
        self.kept = self._kept_rows()

    def _is_chain(self, name: str) -> bool:
        """Whether its cells meet, and only ever in pairs of one step and the next."""
        width = self.latents[name].rows // len(self.latents[name].steps)
        met = [[x for own, x in uses if own == name] for uses in self.cells.values()]
        met = [x for x in met if len(x) > 1]
        return bool(met) and all(len(x) == 2 and bool((x[1] - x[0] == width).all()) for x in met)

    def _kept_rows(self) -> dict[str, Tensor]:
        """Without blank rows. A latent that leads to none but those would only loosen the bound."""
        kept, is_needed = {}, {name: x.clone() for name, x in self.is_padding.items()}
        for name, met in reversed(self.sites.items()):
            kept[name], uses = met.has_value(), self.cells[name]
            if met.site.role == "latent" and any(other != uses[-1][0] for other, _ in uses):
                own, cells = uses[-1]
                kept[name] = is_needed[own][cells]
                self.is_padding[own][cells] = ~kept[name]
            for own, cells in uses:
                is_needed[own][cells[kept[name]]] = True
        return kept

    def _slots(self, name: str) -> list[tuple[Tensor, Tensor, list[Slot]]]:
        """The site's rows, states and slots, for each way in which its uses fall on the same cells."""
        uses, sizes, found = self.cells[name], self.sites[name].axes.sizes, []
        pairs = [(a, b) for a, b in itertools.combinations(range(len(uses)), 2) if uses[a][0] == uses[b][0]]
        patterns = torch.zeros(len(self.kept[name]), dtype=torch.long)
        for bit, (a, b) in enumerate(pairs):
            patterns += (uses[a][1] == uses[b][1]) * 2**bit
        for pattern in patterns[self.kept[name]].bincount().nonzero()[:, 0].tolist():
            rows, like = (self.kept[name] & (patterns == pattern)).nonzero()[:, 0], list(range(len(uses)))
            for a, b in (pair for bit, pair in enumerate(pairs) if pattern >> bit & 1):
                like[b] = like[a]
            free = sorted(set(like), key=lambda i: (list(self.latents).index(uses[i][0]), i))
            grid = dict(
                zip(free, torch.meshgrid(*(torch.arange(sizes[i]) for i in free), indexing="ij"), strict=True)
            )
            states = torch.arange(math.prod(sizes)).view(sizes)[tuple(grid[i] for i in like)].flatten()
            slots = []
            for own, same in itertools.groupby(free, lambda i: uses[i][0]):
                cells, count = [uses[i][1][rows] for i in same], self.latents[own].rows
                is_pair = own in self.chains and len(cells) == 2
                slots += (
                    [Slot((own, 2), cells[1], count)]
                    if is_pair
                    else [Slot((own, 1), x, count) for x in cells]
                )
            found.append((rows, states, slots))
        return found

    def couplings(self, factor: int, names: list[str]) -> list[Coupling]:
        alike, start = defaultdict(list), 0
        for name in names:
            for rows, states, slots in self._slots(name):
                alike[tuple(x.key for x in slots), tuple(states.tolist())].append((start + rows, slots))
            start += len(self.kept[name])
        found = []
        for (_, values), pieces in alike.items():
            runs, each = zip(*pieces, strict=True)
            slots = [
                x[0]._replace(cells=torch.cat([slot.cells for slot in x])) for x in zip(*each, strict=True)
            ]
            found.append(Coupling(factor, torch.cat(runs), torch.tensor(values), slots))
        return found

    def independent_units(self) -> dict[str, Tensor] | None:
        """Each cell's unit, unless some row joins two cells of one site, or crossed plates join them all."""
        counts = [x.rows for x in self.latents.values()]
        starts = dict(zip(self.latents, itertools.accumulate([0, *counts]), strict=False))
        if any(len({use.site for use in met.uses}) < len(met.uses) for met in self.sites.values()):
            return None
        edges = [(starts[u[0][0]] + u[0][1], starts[n] + x) for u in self.cells.values() for n, x in u]
        ends = [torch.cat(x).numpy() for x in zip(*edges, strict=True)]
        graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(sum(counts),) * 2)
        first, units = distinct(torch.from_numpy(connected_components(graph, directed=False)[1]).long())
        is_crossed = len(first) == 1 and all(x.rows > max(1, len(x.steps)) for x in self.latents.values())
        return None if is_crossed else dict(zip(self.latents, units.split(counts), strict=True))

    def outline(self) -> Outline:
        def kind(site: Any) -> tuple[Any, ...]:
            return (
                density_kind(site),
                self.sites[site.name].axes.counts[:2],
                *(n for n, _ in self.cells[site.name]),
            )

        terms = {
            key: [x.name for x in steps]
            for key, steps in loops((x.site for x in self.sites.values()), kind).items()
        }
        couplings = [x for i, names in enumerate(terms.values()) for x in self.couplings(i, names)]
        observed = [
            x for x in couplings if self.sites[[*terms.values()][x.factor][0]].site.role == "observed"
        ]
        units = independent = self.independent_units()
        if units is None:  # the latent of the outermost axis
            widest = max(self.sites.values(), key=lambda met: len(met.uses))
            name = self.homes[max(widest.uses, key=lambda use: use.cells.dim()).site][0]
            units = {name: torch.arange(self.latents[name].rows)}
        count = 1 + max(int(x.max()) for x in units.values())
        seen = torch.zeros(len(terms), count, dtype=torch.long)
        for each in observed:
            if slot := next((x for x in each.slots if x.key[0] in units), None):
                seen[each.factor] += units[slot.key[0]][slot.cells].bincount(minlength=count)
        sizes = seen.amax(0) if self.chains or not independent else seen.amax(0).clamp(max=1)
        latents = MeanField(
            self.latents,
            count,
            axes=[[name for name, _ in self.cells[names[0]]] for names in terms.values()],
            sizes=sizes,
            couplings=couplings,
            shapes=[
                (self.sites[x[0]].axes.counts[0], sum(len(self.kept[n]) for n in x)) for x in terms.values()
            ],
            chains=self.chains,
            cell_units=units,
            is_padding=self.is_padding,
            are_independent=bool(independent),
        )
        return Outline(
            "data", latents, {key: [(n, self.sites[n].axes) for n in x] for key, x in terms.items()}
        )


def _beside_a_latent(met: Met, plain: Trace) -> Met:
    """A site that meets no latent still belongs to the units of the one in whose plates it lies."""
    for latent in plain.having("latent") if not met.uses else ():
        if latent.plates and latent.plates.items() <= met.site.plates.items():
            rows = tuple(len(met.site.batch_shape) + axis for axis in sorted(latent.plates.values()))
            axes = replace(met.axes, latents=(None,), sizes=(size_of(latent),), rows=rows)
            return Met(met.site, [Use(latent.name, own_cells(latent.batch_shape))], axes)
    return met


def _check(runner: Following, plain: Trace, trace: Trace, sites: dict[str, Met], values: Values) -> None:
    """Against a run with a random value in each cell."""
    generic = mild_probes(runner, pin(find_sites(trace), {}), values)[0].values
    random, codes, drawn = generator(0), {}, {}
    for site in plain.having("latent"):
        codes[site.name] = x = torch.randint(size_of(site), site.batch_shape, generator=random)
        drawn[site.name] = site.distribution.enumerate_support(expand=False).reshape(
            -1, *site.distribution.event_shape
        )[x]
    enumerated, real = runner.trace(generic), run(runner.program, runner.args, generic | drawn, None)
    for name, met in sites.items():
        states = torch.zeros(met.axes.counts[2], dtype=torch.long)
        for use, size in zip(met.uses, met.axes.sizes, strict=True):
            states = states * size + codes[use.site].flatten()[met.cells(use)]
        check_against(met._replace(site=enumerated.statements[name]), real.statements[name], states=states)


def lay_out_discrete(
    program: Program, args: Sequence[Any], plain: Trace, values: Values, priors: bool, is_indexed: bool
) -> tuple[Following, Trace]:
    """With `is_indexed` the latents are followed; otherwise Pyro's own enumeration serves."""
    followed = [site.name for site in plain.having("latent") if is_indexed]
    runner, trace, sites = first_run(program, args, plain, values, followed, priors)
    for name, met in sites.items():
        if met.axes.counts[0] > MOST_STATES:
            raise ModelError(
                f"'{name}' depends on latents with {met.axes.counts[0]:,} joint values, and the limit is "
                f"{MOST_STATES:,}. Let each site depend on fewer latents.",
                site=name,
            )
    sites = {name: _beside_a_latent(met, plain) for name, met in sites.items()}
    meeting = {name: met for name, met in sites.items() if met.uses}
    rest = without_latents([met for met in sites.values() if not met.uses])
    runner.layout.outlines[:0] = [_Planner(plain, meeting).outline(), *rest]
    if is_indexed:
        _check(runner, plain, trace, meeting, values)
    return runner, trace
