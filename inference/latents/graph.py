"""Variable elimination over nested plates, for any structure that is neither a mixture nor a chain.

Factors are broadcast, added and only then reduced, so the sums stay exact however much the factors
disagree. Each factor's posterior weights are the gradient of the log marginal with respect to it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ...errors import ModelError
from ..core import Index, Latents, Mode, Posterior, Potentials
from ..core.tensors import gumbel

LARGEST_TABLE = 2**27


class Piece(NamedTuple):
    """One site's rows within a factor, and the latents and plates that its axes stand for."""

    site: str
    factor: int
    rows: slice
    latents: tuple[str, ...]
    plates: tuple[str, ...]


class Table(NamedTuple):
    logs: Tensor  # [batch, *latents, *plates]
    latents: tuple[str, ...]
    plates: tuple[str, ...]


def _summed_out(logs: Tensor, mode: Mode) -> Tensor:
    """Over the first latent. The gradient is that latent's responsibilities, given the others."""
    if mode != "draw":
        return logs.max(1).values if mode == "max" else logs.logsumexp(1)
    drawn = (logs + gumbel(logs)).max(1).values
    return logs.detach().logsumexp(1) + (drawn - drawn.detach())


@dataclass
class Graph(Latents):
    """Latents in any nesting of plates and loops, summed out one site at a time."""

    pieces: list[Piece]
    factor_rows: list[int]
    sizes: dict[str, int]  # of every latent site
    plate_sizes: dict[str, int]  # outermost first
    homes: dict[str, tuple[str, ...]]  # the plates around every latent site, in program order
    root: tuple[str, ...]  # the plate of independent units, if there is one
    lengths: Tensor  # each unit's observed steps of a `pyro.markov` loop; 1 without a loop
    padding: dict[str, Tensor] = field(default_factory=dict)  # by latent site: the rows to leave out

    algorithm = "by variable elimination"
    has_shared_states = False
    fewest_compiled_rows = math.inf
    memory = 2  # autograd's own

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor:
        return self.lengths

    def per_row(self, per_unit: Tensor, latent: str | None = None) -> Tensor:
        assert latent is not None
        steps = len(self.sites[latent].steps) or 1
        return per_unit.repeat_interleave(self.sites[latent].rows // steps // self.units).repeat(steps)

    def units_with(self, rows: Tensor, factor: int) -> Tensor:
        own = [rows[piece.rows].view(self.units, -1) for piece in self.pieces if piece.factor == factor]
        return torch.cat(own, 1).any(1)

    def without_padding(
        self, has_value: dict[int, Tensor], labelled: dict[str, Tensor]
    ) -> tuple[Latents, Index]:
        shapes = {site: [self.plate_sizes[plate] for plate in home] for site, home in self.homes.items()}
        counts = {site: torch.zeros(shape, dtype=torch.bool) for site, shape in shapes.items()}
        for name, rows in labelled.items():
            steps = self.sites[name].steps or (name,)
            counts |= {
                site: x.view(shapes[site]) for site, x in zip(steps, rows.chunk(len(steps)), strict=True)
            }
        own = {piece.site: piece for piece in self.pieces}
        observed = [piece for piece in self.pieces if piece.site not in self.homes]
        for piece in [*observed, *map(own.__getitem__, reversed(self.homes))]:  # children before parents
            rows = counts[piece.site] if piece.site in counts else has_value[piece.factor][piece.rows]
            rows = rows.reshape([self.plate_sizes[plate] for plate in piece.plates])
            for parent in piece.latents:
                inner = [i for i, plate in enumerate(piece.plates) if plate not in self.homes[parent]]
                counts[parent] = counts[parent] | (rows.any(inner) if inner else rows)
        return replace(self, padding={site: ~x for site, x in counts.items() if not x.all()}), slice(None)

    def _settled(self, table: Table, site: str) -> Table:
        """A latent's own table, in which its padding takes the first value for certain."""
        if site not in self.padding:
            return table
        values = torch.arange(self.sizes[site], device=table.logs.device)
        trailing = table.logs.dim() - 2 - table.latents.index(site)
        certain = (values > 0).to(table.logs).view(-1, *[1] * trailing) * IMPOSSIBLE
        return table._replace(logs=certain.where(self.padding[site], table.logs))

    def state_axes(self, factor: int) -> list[str]:
        owners = {step: name for name, latent in self.sites.items() for step in latent.steps}
        return [owners.get(name, name) for name in next(p for p in self.pieces if p.factor == factor).latents]

    def _table(self, logs: Tensor, latents: tuple[str, ...], plates: tuple[str, ...]) -> Table:
        shape = [self.sizes[name] for name in latents] + [self.plate_sizes[name] for name in plates]
        return Table(logs.reshape(len(logs), *shape), latents, plates)

    def _tables(self, logs: list[Tensor], potentials: Potentials) -> list[Table]:
        lengths: dict[int, list[int]] = defaultdict(list)
        for piece in self.pieces:
            lengths[piece.factor].append(piece.rows.stop - piece.rows.start)
        chunks = [iter(x.split(lengths[i], 2)) for i, x in enumerate(logs)]
        tables = [self._table(next(chunks[x.factor]), x.latents, x.plates) for x in self.pieces]
        tables = [self._settled(table, x.site) for table, x in zip(tables, self.pieces, strict=True)]
        for name, potential in potentials.items():
            steps = self.sites[name].steps or (name,)
            for step, chunk in zip(steps, potential.chunk(len(steps), 2), strict=True):
                tables.append(self._table(chunk, (step,), self.homes[step]))
        return tables

    def check(self) -> None:
        """Refuse latents that cannot be summed out, by following the elimination without any numbers."""
        turn = {name: i for i, name in enumerate(self._order)}
        buckets: list[set[str]] = [set() for _ in turn]

        def file(latents: set[str]) -> None:
            homes = [set(self.homes[name]) for name in latents]
            if not all(home <= max(homes, key=len) for home in homes):
                raise ModelError(
                    f"The latents {', '.join(sorted(latents))} lie in crossed plates, and not in nested ones."
                )
            if latents:
                buckets[min(map(turn.__getitem__, latents))] |= latents

        for piece in self.pieces:
            file(set(piece.latents))
        for name, bucket in zip(turn, buckets, strict=True):
            size = math.prod(
                [*(self.sizes[n] for n in bucket), *(self.plate_sizes[n] for n in self.homes[name])]
            )
            if size > LARGEST_TABLE:
                raise ModelError(
                    f"Summing out '{name}' takes a table of {size:,} cells, over the limit of "
                    f"{LARGEST_TABLE:,}. Let each site depend on fewer latents."
                )
            file(bucket - {name})

    @property
    def _order(self) -> list[str]:
        return sorted(self.homes, key=lambda name: len(self.homes[name]))[::-1]  # deepest and latest first

    def _leave_plates(self, table: Table) -> Table:
        """Multiply over the plates that none of the table's latents lives in."""
        homes = [self.homes[name] for name in table.latents]
        kept = max(homes, key=len, default=self.root)
        axes = [i - len(table.plates) for i, plate in enumerate(table.plates) if plate not in kept]
        return Table(table.logs.sum(axes), table.latents, kept) if axes else table

    def _add(self, tables: list[Table], last: str) -> Table:
        """The sum of the tables, with the latent `last` on the first axis after the batch."""
        latents = tuple(dict.fromkeys([last, *(name for table in tables for name in table.latents)]))
        plates = self.homes[last]
        aligned = []
        for logs, own, own_plates in tables:
            order = [1 + own.index(name) for name in latents if name in own]
            shape = [self.sizes[name] if name in own else 1 for name in latents]
            shape += [self.plate_sizes[name] if name in own_plates else 1 for name in plates]
            logs = logs.permute(0, *order, *range(1 + len(own), logs.dim()))
            aligned.append(logs.reshape(len(logs), *shape))
        return Table(sum(aligned[1:], aligned[0]), latents, plates)

    def _eliminate(self, logs: list[Tensor], potentials: Potentials, mode: Mode) -> Tensor:
        order = self._order
        turn = {name: i for i, name in enumerate(order)}
        buckets: list[list[Table]] = [[] for _ in range(len(order) + 1)]

        def file(table: Table) -> None:
            buckets[min((turn[n] for n in table.latents), default=-1)].append(self._leave_plates(table))

        for table in self._tables(logs, potentials):
            file(table)
        for name, bucket in zip(order, buckets, strict=False):
            joint = self._add(bucket, name)
            file(Table(_summed_out(joint.logs, mode), joint.latents[1:], joint.plates))
        first, *rest = [table.logs.reshape(-1, self.units) for table in buckets[-1]]
        return sum(rest, first)

    def _expanded(self, logs: list[Tensor], batch: int) -> list[Tensor]:
        states = {p.factor: math.prod(self.sizes[name] for name in p.latents) for p in self.pieces}
        return [x.expand(batch, states[i], self.factor_rows[i]) for i, x in enumerate(logs)]

    def infer(
        self, logs: list[Tensor], potentials: Potentials, weights: Tensor | None, mode: Mode
    ) -> Posterior:
        batch = max(map(len, [*logs, *potentials.values()]))
        leaves = [x.detach().requires_grad_() for x in self._expanded(logs, batch)]
        probes = {
            name: (logs[0].new_zeros(batch, size, rows) + potentials.get(name, 0)).requires_grad_()
            for name, (size, rows, _) in self.sites.items()
        }
        with torch.enable_grad():
            log_marginal = self._eliminate(leaves, probes, mode)
            total = (log_marginal if weights is None else log_marginal * weights).sum()
            gradients = torch.autograd.grad(total, leaves + list(probes.values()))
        marginals = dict(zip(probes, gradients[len(leaves) :], strict=True))
        return Posterior(log_marginal.detach(), list(gradients[: len(leaves)]), marginals)
