"""Mean field over discrete latents: q is a product over their cells, but a chain stays whole.

A sweep gives each latent in turn its best q under the others'. Cells of one latent that meet in a row, as
the nodes of a network do, all move at once, and then only as far as the bound rises.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor
from torch.special import entr

from ..core import Entry, Latent, Mode, Part, Point, Potentials, Rule, Swept, Variational, sum_by
from ..core.tensors import FLOAT, generator, gumbel, normal, take_rows
from ..core.variational import MOST_SWEEPS, SETTLED
from .chain import Chain
from .couplings import Coupling, Key, Product, Tables, features_of
from .spectral import leading_axes

LEAST_LOG = -700.0
"""In place of log 0, which would swamp the bound however unlikely q made it."""
MOST_HALVINGS = 12
STARTS, FIRST_SWEEPS = 12, 15


@dataclass(kw_only=True)
class MeanField(Variational):
    """The beliefs are the tables of `couplings.Key`, end to end.

    Where the cells fall into independent sets, those are the units. Otherwise the units are the cells of
    one latent, and a row weighs the product of the weights of those that it meets.
    """

    couplings: list[Coupling]
    shapes: list[tuple[int, int]]  # each factor's states and rows
    chains: list[str]
    cell_units: dict[str, Tensor]  # a latent that is not here belongs to all the units
    is_padding: dict[str, Tensor]  # the cells that lead to no observation
    are_independent: bool
    plans: list[tuple[Tensor | None, list[Coupling]]] = field(default_factory=list)

    algorithm = "by mean field, which is not exact: it needs vem or vb, and gives a lower bound"

    def per_row(self, per_unit: Tensor, latent: str | None = None) -> Tensor:
        assert latent is not None
        units = self.cell_units.get(latent)
        return per_unit.new_ones(self.sites[latent].rows) if units is None else per_unit[units]

    @cached_property
    def _keys(self) -> dict[Key, tuple[int, int]]:
        keys = [(name, 1) for name in self.sites] + [(name, 2) for name in self.chains]
        return {(name, n): (self.sites[name].size ** n, self.sites[name].rows) for name, n in keys}

    def _tables(self, beliefs: Tensor) -> Tables:
        pieces = beliefs.split([math.prod(shape) for shape in self._keys.values()], 1)
        return {
            key: x.unflatten(1, shape) for (key, shape), x in zip(self._keys.items(), pieces, strict=True)
        }

    def _joined(self, q: Tables) -> Tensor:
        return torch.cat([q[key].flatten(1) for key in self._keys], 1)

    def _from_logs(self, logs: Potentials, batch: int) -> Tables:
        """Independent cells, with these log odds."""
        q = {}
        for name, (size, rows, _) in self.sites.items():
            q[name, 1] = x = (torch.zeros(batch, size, rows, dtype=FLOAT) + logs.get(name, 0)).softmax(1)
            if name in self.chains:
                width = rows // len(self.sites[name].steps)
                q[name, 2] = (x.roll(width, 2)[:, :, None] * x[:, None]).flatten(1, 2)
                q[name, 2][..., :width] = 0
        return q

    def marginals(self, beliefs: Tensor) -> dict[str, Tensor]:
        return {name: x for (name, n), x in self._tables(beliefs).items() if n == 1}

    def relabelled(self, beliefs: Tensor, latent: str, order: Tensor) -> Tensor:
        orders = {(latent, 1): order, (latent, 2): (order[:, None] * len(order) + order).flatten()}
        return self._joined(
            {key: x[:, orders.get(key, slice(None))] for key, x in self._tables(beliefs).items()}
        )

    def planned(self, part: Part) -> list[Coupling]:
        """The couplings under the part's weights, as products where they can be."""
        if not self.plans or self.plans[0][0] is not part.weights:
            features = [features_of(factor) for factor in part.factors]
            for each in self.couplings:
                features[each.factor] = features[each.factor] if len(each.slots) <= 2 else None
            found = []
            for each in self.couplings:
                each = dataclasses.replace(each, weights=self._row_weights(each, part.weights))
                if (x := features[each.factor]) is not None:
                    each = Product(**vars(each), features=x, log_base=part.factors[each.factor].log_base)
                found.append(each)
            self.plans[:] = [(part.weights, found)]
        return self.plans[0][1]

    def _row_weights(self, coupling: Coupling, weights: Tensor | None) -> Tensor | None:
        if weights is None:
            return None
        each = [self.per_row(weights.clamp(min=1e-30), name)[cells] for (name, _), cells, _ in coupling.slots]
        return each[0] if self.are_independent else torch.stack(each).prod(0)

    def ascend(self, part: Part, point: Point, rule: Rule, beliefs: Tensor | None, sweeps: int) -> Swept:
        bound = Bound(self, part, point, rule)
        if beliefs is None or rule.blind:
            q = self._from_logs(bound.potentials, len(point) if beliefs is None else len(beliefs))
        else:  # a jump may have left the simplex
            q = {key: x.clamp(min=0) for key, x in self._tables(beliefs).items()}
            q = {key: x / x.sum(1, keepdim=True).clamp(min=1e-300) for key, x in q.items()}
        if rule.mode == "draw":  # one sweep, from one assignment to the next
            q = self._from_logs({name: _certain(q[name, 1]) for name in self.sites}, len(point))
            for name in self.sites:
                q |= bound.drawn(name, q)
        for sweep in range(0 if rule.blind or rule.mode == "draw" else sweeps):
            before = dict(q)
            for name in self.sites:
                q |= bound.best(name, q)
            if sweep and not any(((q[key] - x).abs() > SETTLED).any() for key, x in before.items()):
                break
        if rule.mode == "max":
            q = self._from_logs({name: _certain(q[name, 1]) for name in self.sites}, len(point))
        return Swept(bound.by_unit(q), self._joined(q), partial(bound.entries, q))

    def search(self, part: Part, point: Point) -> Tensor:
        """From several starts. Clusters may yet have each other's labels, so swaps are tried."""
        random, logs = generator(0), {}
        for name, (size, rows, _) in self.sites.items():
            logs[name] = 2 * normal(random, STARTS, size, rows)
            if (x := self.embedding(part, name)) is not None:
                logs[name] = _certain(_clustered(x, size, random)).clamp(min=-5)
            logs[name][0] = 0
        starts = [self._joined(self._from_logs(logs, STARTS))]
        starts += [] if self.anchor.beliefs is None else [self.anchor.beliefs]
        ascend = partial(self.ascend, part, point, Rule())
        found = ascend(torch.cat(starts), FIRST_SWEEPS)
        if self.are_independent:
            found = ascend(found.beliefs, 10 * FIRST_SWEEPS)
            units = self._joined(
                {key: self.cell_units[key[0]].expand(1, *x) for key, x in self._keys.items()}
            )
            return ascend(found.beliefs.gather(0, found.bounds.argmax(0)[units]), MOST_SWEEPS).beliefs
        best = found.beliefs[part.total(found.bounds).argmax()][None]
        swaps = [(name, order) for name, x in self.sites.items() for order in _swaps(x.size)]
        for _ in swaps:
            found = ascend(torch.cat([best, *(self.relabelled(best, *swap) for swap in swaps)]), 2)
            totals = part.total(found.bounds)
            if not totals.max() > totals[0] + 1e-6:
                break
            best = found.beliefs[totals.argmax()][None]
        return ascend(best, MOST_SWEEPS).beliefs

    def embedding(self, part: Part, latent: str) -> Tensor | None:
        """A cell is described by what is observed between it and each other cell."""
        tables = []
        for each in self.couplings if not self.are_independent else ():
            factor = part.factors[each.factor]
            if factor.is_observed and len(each.slots) > 1 and factor.value.numel():
                x = (
                    take_rows(factor.value[0].nanmean((0, 2)), each.rows, 0)
                    .nan_to_num()
                    .expand(len(each.rows))
                )
                values = ((x - x.mean()) / x.std().nan_to_num().clamp(min=1e-300)).clamp(-10, 10).numpy()
                ways = [
                    csr_array((values, (own.cells, other.cells)), (own.size, other.size))
                    for own, other in itertools.permutations(each.slots, 2)
                    if own.key[0] == latent
                ]
                is_undirected = len(ways) == len(each.slots) == 2 and not ways[0].multiply(ways[1]).nnz
                tables += [ways[0] + ways[1]] if is_undirected else ways
        return leading_axes(hstack(tables).tocsr(), max(1, self.sites[latent].size - 1)) if tables else None

    @property
    def work(self) -> float:
        rows = [
            len(x.rows) * (30 * len(x.states) if type(x) is Coupling else 3 * self.states) for x in self._used
        ]
        return 3 * sum(rows) + sum(300 * self.sites[name].rows * self.states**3 for name in self.chains)

    @property
    def _used(self) -> list[Coupling]:
        return self.plans[0][1] if self.plans else self.couplings


def _certain(x: Tensor) -> Tensor:
    """Log odds that put all the mass on each cell's largest entry."""
    return torch.full_like(x, -math.inf).scatter_(1, x.argmax(1, keepdim=True), 0.0)


def _swaps(size: int) -> list[Tensor]:
    pairs = torch.combinations(torch.arange(size))
    return [torch.arange(size).scatter(0, pair, pair.flip(0)) for pair in pairs]


def _clustered(x: Tensor, size: int, random: torch.Generator) -> Tensor:
    """[start, value, cell]: minus the distances to the centres of a few steps of k-means."""
    centres = x[torch.randint(len(x), (STARTS, size), generator=random)]
    for _ in range(5):
        members = _certain(-torch.cdist(centres, x)).exp() + 1e-9
        centres = members @ x / members.sum(2, keepdim=True)
    return -torch.cdist(centres, x)


class Bound:
    """E_q log p(x, z) + H(q), at one batch of parameters."""

    def __init__(self, latents: MeanField, part: Part, point: Point, rule: Rule) -> None:
        self.latents, self.part, self.point, self.couplings = latents, part, point, latents.planned(part)
        self.linear = {x.factor for x in self.couplings if isinstance(x, Product)}
        logs = [
            factor.natural(point)[:, :, 0] if i in self.linear else factor.log_density(point)  # type: ignore[attr-defined]
            for i, factor in enumerate(part.factors)
        ]
        logs = [
            x if part.factors[i].is_continuous else x.where(~(x < 1e10 * LEAST_LOG), LEAST_LOG)
            for i, x in enumerate(logs)
        ]
        self.logs = [each.own(logs[each.factor]) for each in self.couplings]
        self.potentials = dict(part.labels)
        for name, guess in (rule.guesses or {}).items():
            self.potentials[name] = guess + self.potentials.get(name, 0)
        self.weights = {
            name: latents.per_row(part.unit_weights.clamp(min=1e-30), name) for name in latents.sites
        }

    def _fields(self, key: Key, q: Tables) -> tuple[Tensor, Tensor]:
        """For each value of each cell: the slope of E_q log p, and its share of E_q log p itself."""
        slope = share = torch.zeros_like(q[key]) + (self.potentials.get(key[0], 0) if key[1] == 1 else 0)
        for each, logs in zip(self.couplings, self.logs, strict=True):
            slots = [i for i, slot in enumerate(each.slots) if slot.key == key]
            for slot in slots:
                own = each.field(logs, q, slot) / self.weights[key[0]]
                slope, share = slope + own, share + own / len(slots)
        return slope, share

    def best(self, name: str, q: Tables) -> Tables:
        """The latent's tables after its turn."""
        key, slope, share = (name, 1), *self._fields((name, 1), q)
        if name in self.latents.chains:
            return self._along_chain(name, slope, self._fields((name, 2), q)[0], "mean")
        old, new = q[key], slope.softmax(1)
        if not self._meets_itself(key):
            return {key: new}

        def value(x: Tensor, logs: Tensor) -> Tensor:
            return ((x * logs + entr(x)) @ self.weights[name]).sum(1)

        start, promised = value(old, share), value(new, slope) - value(old, slope)
        length, rounding = torch.ones_like(start), 1e-13 * start.abs()
        for _ in range(MOST_HALVINGS):
            trial = old.lerp(new, length[:, None, None])
            gain = value(trial, self._fields(key, q | {key: trial})[1]) - start
            if not (is_short := gain < 0.1 * length * promised - rounding).any():
                return {key: trial}
            length = length.where(~is_short, length / 2)
        return {key: old.where(is_short[:, None, None], trial)}

    def drawn(self, name: str, q: Tables) -> Tables:
        """The latent's cells, each drawn in turn given all the others.

        They are drawn at once, and the draws kept up to the first that changes what the others depend on.
        """
        key, slope = (name, 1), self._fields((name, 1), q)[0]
        if name in self.latents.chains:
            return self._along_chain(name, slope, self._fields((name, 2), q)[0], "draw")
        now, noise, is_done = q[key], gumbel(slope), torch.zeros_like(slope[:, :1], dtype=torch.bool)
        while self._meets_itself(key):
            new = _certain(slope + noise).exp()
            changes = (new != now).any(1, keepdim=True) & ~is_done
            is_kept = changes.cumsum(2) == changes
            now, is_done = new.where(is_kept & ~is_done, now), is_kept
            if is_done.all():
                return {key: now}
            slope = self._fields(key, q | {key: now})[0]
        return {key: _certain(slope + noise).exp()}

    def _meets_itself(self, key: Key) -> bool:
        return any(sum(slot.key == key for slot in each.slots) > 1 for each in self.couplings)

    def _along_chain(self, name: str, singles: Tensor, pairs: Tensor, mode: Mode) -> Tables:
        size, rows, steps = self.latents.sites[name]
        count = rows // len(steps)
        chain = Chain({name: Latent(size, rows)}, count, torch.full((count,), len(steps)))
        logs = [x.unflatten(2, (-1, count)).mT.flatten(2) for x in (pairs, singles)]  # end to end
        _, pairs, singles = chain.infer([singles.new_zeros(1, size, 1), *logs], {}, None, mode).weights
        return {(name, n): x.unflatten(2, (count, -1)).mT.flatten(2) for n, x in ((1, singles), (2, pairs))}

    def _entropy(self, name: str, q: Tables) -> Tensor:
        """[batch, cell]; along a chain, given the step before."""
        entropy = entr(q[name, 1]).sum(1)
        if name in self.latents.chains:
            size, rows, steps = self.latents.sites[name]
            given = entr(q[name, 2]).sum(1) - entr(q[name, 2].unflatten(1, (size, size)).sum(2)).sum(1)
            entropy = entropy.where(torch.arange(rows) < rows // len(steps), given)
        return entropy * ~self.latents.is_padding[name]

    def by_unit(self, q: Tables) -> Tensor:
        """A row goes to the first of its cells that has a unit. What has none is shared equally."""
        latents = self.latents
        cells = {name: self._entropy(name, q) for name in latents.sites}
        for name, potential in self.potentials.items():
            cells[name] = cells[name] + (potential * q[name, 1]).sum(1)
        for each, logs in zip(self.couplings, self.logs, strict=True):
            slot = next((i for i, x in enumerate(each.slots) if x.key[0] in latents.cell_units), 0)
            name, _ = key = each.slots[slot].key
            cells[name] = cells[name] + (each.field(logs, q, slot) * q[key]).sum(1) / self.weights[name]
        shared = [x.sum(1, keepdim=True) for name, x in cells.items() if name not in latents.cell_units]
        own = [sum_by(units, cells[name], latents.units) for name, units in latents.cell_units.items()]
        return sum(own[1:], own[0]) + sum(shared) / self.part.unit_weights.sum()

    def entries(self, q: Tables) -> list[Entry]:
        found, batch = [], len(next(iter(q.values())))
        for i, (factor, (states, rows)) in enumerate(
            zip(self.part.factors, self.latents.shapes, strict=True)
        ):
            own = [(x, logs) for x, logs in zip(self.couplings, self.logs, strict=True) if x.factor == i]
            total = torch.zeros(batch, states, own[0][1].shape[2] if i in self.linear else rows, dtype=FLOAT)
            for each, _ in own:
                each.add(q, total)
            if i in self.linear:
                found.append(Entry(factor, total[:, :, None, :-2], total[..., -1], None))
            else:
                statistics = factor.statistics(self.point, total)
                found.append(Entry(factor, statistics, total.sum(2), total if factor.needs_rows else None))
        return found
