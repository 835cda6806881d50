"""Which continuous sites are latents, and not parameters.

- those with a value for each row or step, or whose law depends on a latent;
- random effects: the data choose their cell, as in `b[group]`, and a parameter sets their spread.
"""

import itertools
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Values, count_rows, slice_rows
from ..core.tensors import FLOAT, derivative, generator, normal, uniform, weighted_gradient
from ..families.support import is_real, unwrap
from .conditional.incidence import cell_shape, signals
from .conditional.runs import Runs, find_choices, loops
from .layout import stem
from .parents import Parents
from .probes import FAILURES
from .statements import Statement, Trace
from .tracing import Program, run

MOST_SPREAD_CELLS = 16


class Integration(NamedTuple):
    """Which continuous sites to integrate out. By default, those that the rule finds."""

    sites: Collection[str] | None = None
    parameters: Collection[str] | None = None
    """Or all but these, as when a fit meets new rows."""
    are_sampled: bool = False
    """Whether a guide samples them instead."""


BY_THE_RULE = Integration()


class Rule:
    """The rule, on one run of a program."""

    def __init__(self, program: Program, args: Sequence[Any], plain: Trace, free: list[str]) -> None:
        self.program, self.args, self.plain, self.free = program, args, plain, free
        self.values = {site.name: site.value.to(FLOAT) for site in plain.having("parameter")}
        random = [plain.statements[name] for name in free if plain.statements[name].distribution is not None]
        self.candidates = {
            name: [x.name for x in steps] for name, steps in loops(random, lambda _: None).items()
        }
        self.latents: list[str] = []
        self.open: list[str] = []
        """The sites of which the program leaves it open."""

    @cached_property
    def parents(self) -> Parents:
        return Parents(self.program, self.args, self.values)

    def loadings(self, latents: Collection[str]) -> list[str]:
        """The free parameters that multiply any of these latents."""
        others = [name for name in self.free if name not in latents]
        return [name for name in self.parents.multipliers(latents) if name in others] if others else []

    def _size(self, names: list[str]) -> int:
        return sum(self.values[name].numel() for name in names)

    def _follows_the_rows(self, names: list[str]) -> bool:
        """Whether one of its axes is about as long as the data, and gets shorter with them."""
        rows, sites = count_rows(self.args), [self.plain.statements[name] for name in names]
        longest = max(
            (max(cell_shape(x) + x.value.shape, default=1) for x in self.plain.having("observed")), default=1
        )
        if rows < max(2, longest) or not {rows - 1, rows, rows + 1} & {len(names), *sites[0].value.shape}:
            return False
        try:
            other = run(self.program, slice_rows(self.args, slice(1, None), rows), {}, None).statements
        except Exception:  # the program was written for just these rows
            return rows > 20
        return any(
            site.name not in other or other[site.name].value.shape != site.value.shape for site in sites
        )

    def _moved(self, names: list[str], state: int) -> tuple[Tensor, Values, dict[str, Statement]]:
        """The signals of the sites that these feed, near the typical values, in one discrete state."""
        random, leaves = generator(0), {}
        for name, x in self.values.items():
            is_free = name in self.free and is_real(self.plain.statements[name].support)
            leaves[name] = (x + 1e-6 * is_free * normal(random, *x.shape)).requires_grad_()
        with torch.enable_grad():
            runs = Runs(self.program, self.args, {}, find_choices(self.plain))
            sites = runs(leaves, torch.zeros(0), state % runs.states, self.latents)
            sites = {
                n: x
                for n, x in sites.items()
                if self.parents.of.get(n.split(" (")[0], set(names)) & set(names)
            }
            return signals(sites) if sites else torch.zeros(0), leaves, sites

    def _chooser(self, names: list[str]) -> str | None:
        """What chooses its cell: "data", "latent" or nothing."""
        y, leaves, sites = self._moved(names, 0)
        if not sites:
            return None
        used = [self._scores(y, leaves, names, 0) != 0]
        if self.plain.having("latent"):
            used.append(self._scores(*self._moved(names, -1)[:2], names, 0) != 0)
        if not used[0].equal(used[-1]):
            return "latent"
        plates = self.plain.statements[names[0]].plates.keys()
        if len(names) > 1 or any(plates & site.plates.keys() for site in sites.values()):
            return "data"
        cells, along, served = used[0].nonzero()[:, 0].tolist(), derivative(y, leaves[names[0]]), []
        for cell in dict.fromkeys(cells[:2] + cells[len(cells) // 2 :][:1] + cells[-2:]):
            change = along(
                torch.zeros_like(used[0], dtype=FLOAT)
                .index_fill_(0, torch.tensor(cell), 1)
                .view_as(leaves[names[0]])
            )
            shapes = [torch.Size(cell_shape(site) or (1,)) for site in sites.values()]
            pieces = zip((change != 0).split([shape.numel() for shape in shapes]), shapes, strict=True)
            served.append(
                torch.cat(
                    [
                        x.view(shape).movedim(shape.index(max(shape)), 0).reshape(max(shape), -1).any(1)
                        for x, shape in pieces
                    ]
                )
            )
        return "data" if any(not (x & y).any() for x, y in itertools.combinations(served, 2)) else None

    @staticmethod
    def _scores(y: Tensor, leaves: Values, names: list[str], seed: int) -> Tensor:
        """The gradient of a randomly weighted sum of the signals."""
        inputs, weights = [leaves[name] for name in names], uniform(generator(seed), len(y))
        found = weighted_gradient(y, weights, *inputs, materialize_grads=True)
        return torch.cat([x.flatten() for x in found]).nan_to_num()

    def _is_scaled(self, names: list[str]) -> bool:
        """Whether a smaller site multiplies it, and either it is standard or that site can rescale it."""
        size, base = self._size(names), unwrap(self.plain.statements[names[0]].distribution)[0]
        others = [name for name in self.parents.multipliers(names) if 2 * self.values[name].numel() <= size]
        others = [
            name
            for name in others
            if name not in self.latents and not set(names) & self.parents.of.get(name, set())
        ]
        if not others or (type(base) is dist.Normal and not base.loc.any() and (base.scale == 1).all()):
            return bool(others)
        (y, leaves, _), seeds = self._moved(names, 0), range(min(size // 2, MOST_SPREAD_CELLS) + 2)
        if not y.requires_grad:
            return False
        own = torch.cat([leaves[name].detach().flatten() for name in names])
        rescaling = torch.stack([self._scores(y, leaves, names, seed) @ own for seed in seeds])[:, None]
        for other in (other for other in others if self.values[other].numel() <= len(seeds) - 2):
            gradients = torch.stack([self._scores(y, leaves, [other], seed) for seed in seeds])
            if (
                rescaling - gradients @ torch.linalg.pinv(gradients) @ rescaling
            ).norm() < 1e-8 * rescaling.norm():
                return True
        return False

    def _is_split(self, parent: str, names: list[str]) -> bool:
        """Whether some of its cells serve only these sites, and others the data, as in a vector of scales."""
        if self.plain.having("latent") or parent not in self.values:  # one run shows only one state's cells
            return False
        observed = [site.name for site in self.plain.having("observed") if not site.is_hidden]
        return not (self.parents.cells(parent, names) & self.parents.cells(parent, observed)).any()

    def _is_latent(self, names: list[str], local: Collection[str]) -> bool:
        of = self.parents.of
        above = frozenset().union(*(of.get(name, ()) for name in names))
        if above & {*self.latents, *names}:
            return True
        used = frozenset().union(*(x for name, x in of.items() if name not in self.values))
        spreads = (above - used) | {name for name in above & used if self._is_split(name, names)}
        if self._size(names) > 1 and (spreads or self._is_scaled(names)):
            if (chooser := self._chooser(names)) == "data":
                return True
            if chooser is None and spreads & set(self.free) and set(names) & used:
                self.open += names
        self.open += [name for name in names if name in local]
        return False

    def apply(self, local: Collection[str]) -> None:
        """`local` are the sites that lie in the plate of the rows, or depend on a discrete latent."""
        rows, statements = count_rows(self.args), self.plain.statements
        discrete = [site.plates.keys() for site in self.plain.having("latent") if site.plates]
        for names in self.candidates.values():
            site = statements[names[0]]
            is_by_row = rows in site.value.shape or not site.plates or len(names) > 1
            is_by_class = any(plates <= site.plates.keys() for plates in discrete)
            if (names[-1] in local and is_by_row) or is_by_class or self._follows_the_rows(names):
                self.latents += names
        before = -1
        while len(self.values) > 1 and len(self.latents) > before:
            before, self.open = len(self.latents), []
            for names in self.candidates.values():
                try:
                    if names[0] not in self.latents and self._is_latent(names, local):
                        self.latents += names
                except FAILURES:  # a program that cannot be probed there
                    pass


def continuous_latents(rule: Rule, how: Integration, local: Collection[str], priors: bool) -> list[str]:
    """The sites to integrate out, in the program's order."""
    names = [name for each in rule.candidates.values() for name in each]
    if how.parameters is not None:
        return [name for name in names if name not in how.parameters]
    if how.sites is not None:
        if unknown := set(how.sites) - {*names, *map(stem, names)}:
            raise ModelError.of(
                "{option:integrate} names '{site}', which is no free continuous pyro.sample site. Choose "
                "among: {names}.",
                site=min(unknown),
                names=", ".join(rule.candidates) or "none",
            )
        return [name for name in names if name in how.sites or stem(name) in how.sites]
    rule.apply(local)
    if rule.open and (not priors or set(rule.open) & set(local)):
        sites = list(dict.fromkeys(name for name, each in rule.candidates.items() if each[0] in rule.open))
        known = [name for name, each in rule.candidates.items() if each[0] in rule.latents]
        raise ModelError.of(
            "The program leaves it open whether '{site}' is a latent or a parameter. Pass "
            "{option:integrate=}{both} to integrate it out, or {option:integrate=}{known} to estimate it.",
            site="' or '".join(sites),
            both=known + sites,
            known=known,
        )
    return [name for name in names if name in rule.latents]
