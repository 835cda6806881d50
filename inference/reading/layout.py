"""Sort a program's sites into independent parts, and find how the latents of each part hang together."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Latent, Latents
from ..families.support import n_categories, unwrap
from ..latents.graph import Graph, Piece
from ..latents.mixture import Mixture
from .chains import chain_latents, chain_terms, is_chain
from .statements import Statement, Trace
from .terms import Axes, Stack, Term

MOST_JOINT_STATES = 512
"""Up to here, several latents per row are treated as one; past it they are summed out in turn."""
SHORTEST_LOOP = 4
_LAST_NUMBER = re.compile(r"_?(\d+)(?=\D*$)")


class OutsideThePlate(ModelError):
    """A site depends on a latent of another plate. As `z[group]`, it can still be read state by state."""


@dataclass
class Outline:
    """An independent part of the program. Only the units of a "data" part count as observations."""

    role: Literal["data", "extra", "prior"]
    latents: Latents
    terms: dict[str, list[tuple[str, Axes]]]  # the sites behind each term; none for a chain


@dataclass
class Layout:
    """The independent parts of a program, the last of which holds the priors."""

    depth: int
    outlines: list[Outline]
    local: list[str]
    """Continuous sites with a value per row or a discrete parent, which no E-step can sum out."""

    @property
    def latents(self) -> dict[str, Latent]:
        return {name: x for outline in self.outlines for name, x in outline.latents.sites.items()}

    @property
    def with_priors(self) -> list[str]:
        """The parameters that have a prior."""
        return list(self.outlines[-1].terms)

    def check(self) -> None:
        """Refuse latents that cannot be summed out in turn."""
        for graph in (x.latents for x in self.outlines if isinstance(x.latents, Graph)):
            graph.check()

    def terms(self, trace: Trace, priors: bool) -> dict[str, Term]:
        """The terms of one run, by the name of their factor."""
        terms: dict[str, Term] = {}
        for outline in self.outlines:
            if outline.role == "prior" and not priors:
                continue
            if not any(outline.terms.values()) and outline.terms:
                terms |= chain_terms(trace.statements[next(iter(outline.latents.sites))])
                continue
            for name, sites in outline.terms.items():
                each = [_term(trace.statements[site], axes, outline.role == "prior") for site, axes in sites]
                terms[name] = Stack(each) if len(each) > 1 else each[0]
        return terms


def _term(statement: Statement, axes: Axes, is_prior: bool = False) -> Term:
    role = "latent" if statement.role == "parameter" and not is_prior else statement.role
    return Term(statement.distribution, statement.value, statement.mask, axes, role)


def _plates(statement: Statement) -> dict[str, int]:
    """Each plate's axis, counted from the left. Plates that share a name but not a size are distinct."""
    shape = statement.batch_shape
    return {f"{name}[{shape[axis]}]": len(shape) + axis for name, axis in statement.plates.items()}


def _latent_axes(statement: Statement) -> dict[str, int]:
    shape = statement.batch_shape
    axes = {name: len(shape) + axis for axis, name in statement.enumerated.items() if -len(shape) <= axis}
    return {name: axis for name, axis in axes.items() if shape[axis] > 1 or name == statement.name}


class _Sorter:
    def __init__(self, trace: Trace) -> None:
        self.sites = {n: s for n, s in trace.statements.items() if s.role == "latent" or not s.is_hidden}
        self.plates = {name: _plates(site) for name, site in self.sites.items()}
        self.depends = {name: _latent_axes(site) for name, site in self.sites.items()}
        self.sizes = {s.name: s.batch_shape[self.depends[s.name][s.name]] for s in trace.having("latent")}
        axes = [(name, *item) for name, plates in self.plates.items() for item in plates.items()]
        self.plate_sizes = {plate: self.sites[name].batch_shape[axis] for name, plate, axis in axes}
        self.parameters = [n for n, s in self.sites.items() if s.role == "parameter" and not self.depends[n]]
        for name in self.sites:
            if name not in self.parameters:
                self._check_axes(name)

    def _check_axes(self, name: str) -> None:
        site, plates, latents = self.sites[name], self.plates[name], self.depends[name]
        for latent in latents:
            turns = self.sites[latent].turns if self.sites[latent].shares_axis else ()
            if not set(self.plates[latent]) <= set(plates) or turns != site.turns[: len(turns)]:
                raise OutsideThePlate(
                    f"'{name}' depends on the latent '{latent}' but lies outside its plate. "
                    "Nest the site in that plate, padding and masking ragged groups; for a chain, loop with "
                    "pyro.markov.",
                    site=name,
                )
        declared = [*plates.values(), *latents.values()]
        loose = [size for axis, size in enumerate(site.batch_shape) if size > 1 and axis not in declared]
        if loose and (plates or site.role == "latent"):
            raise ModelError(
                f"'{name}' (value of shape {tuple(site.value.shape)}) has an axis of length {loose[0]} that "
                "no plate declares. Declare it with pyro.plate or .to_event(1), or pass one column as a "
                "1-D array. If it comes of indexing by a latent, write Vindex(table)[..., z].",
                site=name,
            )

    def by_root(self, names: list[str]) -> dict[str | None, list[str]]:
        """The sites, by the plate whose rows are independent for them; None where no plate is."""
        family = {latent: {latent} for latent in self.sizes}
        for name in names:
            joined: set[str] = max((family[n] for n in self.depends[name]), key=len, default=set())
            for latent in self.depends[name].keys() - joined:
                joined |= family[latent]
                family.update(dict.fromkeys(family[latent], joined))
        crowded = {plate for name in self.parameters for plate in self.plates[name]}
        roots: dict[int, str | None] = {}
        for latent, group in family.items():
            if id(group) not in roots:
                common = [p for p in self.plates[latent] if all(p in self.plates[n] for n in group)]
                roots[id(group)] = min(common, key=lambda plate: plate in crowded, default=None)
        parts = defaultdict(list)
        for name in names:
            if self.depends[name]:
                parts[roots[id(family[next(iter(self.depends[name]))])]].append(name)
                continue
            shape = self.sites[name].batch_shape
            if not self.plates[name] and shape.numel() > 1:
                axis = next(axis for axis, size in enumerate(shape) if size > 1)
                self.plates[name] = {f"[{shape[axis]}]": axis}
                self.plate_sizes[f"[{shape[axis]}]"] = shape[axis]
            rank = {plate: (plate in roots.values(), self.plate_sizes[plate]) for plate in self.plates[name]}
            parts[max(rank, key=rank.__getitem__, default=None)].append(name)
        return parts

    def axes(self, name: str, latents: tuple[str, ...], plates: tuple[str, ...]) -> Axes:
        site = self.sites[name]
        shape = (*site.batch_shape, *site.distribution.event_shape[: unwrap(site.distribution)[1]])
        axes = tuple(self.depends[name].get(latent) for latent in latents)
        sizes, rows = tuple(self.sizes[n] for n in latents), tuple(self.plates[name][p] for p in plates)
        return Axes(shape, axes, sizes, rows)

    def outline(self, root: tuple[str, ...], names: list[str]) -> Outline:
        latents = tuple(name for name in names if name in self.sizes)
        units = math.prod(self.plate_sizes[plate] for plate in root)
        is_flat = all(tuple(self.plates[n]) == root and not self.sites[n].is_markov for n in latents)
        if is_flat and (len(latents) == 1 or math.prod(self.sizes[n] for n in latents) <= MOST_JOINT_STATES):
            mixture = Mixture({name: Latent(self.sizes[name], units) for name in latents}, units)
            has_data = any(self.sites[name].value.numel() for name in names)
            terms = {name: [(name, self.axes(name, latents, root))] for name in names}
            return Outline("data" if root or has_data else "extra", mixture, terms)
        return self._graph(root, names, latents, units)

    def kind(self, name: str) -> tuple[Any, ...]:
        """What sites must have in common to be stacked into one factor."""
        base = unwrap(self.sites[name].distribution)[0]
        return type(base), base.event_shape, n_categories(base), self.sites[name].role

    def sequential(self, names: list[str]) -> list[Outline]:
        """A mixture for each sequential plate whose turns are alike and independent: they are its rows."""
        plates: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in names:
            for plate, turn in self.sites[name].turns[:1]:
                plates[plate][turn].append(name)
        turn_of = {name: self.sites[name].turns[:1] for name in self.sites}
        edges = [(turn_of[name], turn_of[latent]) for name in names for latent in self.depends[name]]
        open_turns = [(child, parent) for child, parent in edges if child != parent]
        tangled = {plate for pair in open_turns for turns in pair for plate, _ in turns}
        found = [self._rows(list(turns.values())) for plate, turns in plates.items() if plate not in tangled]
        return [outline for outline in found if outline is not None]

    def _rows(self, turns: list[list[str]]) -> Outline | None:
        latents = [tuple(name for name in turn if name in self.sizes) for turn in turns]
        forms = {(*map(self.kind, turn), *(self.sizes.get(name) for name in turn)) for turn in turns}
        if len(forms) > 1 or math.prod(self.sizes[name] for name in latents[0]) > MOST_JOINT_STATES:
            return None
        # A turn that holds a plate of latents, or no latent and a plate of rows, is a column and not a row.
        deciding = latents[0] or turns[0]
        if any(self.plates[n] or self.sites[n].is_markov or is_chain(self.sites[n]) for n in deciding):
            return None
        stems = [stem(name) for name in turns[0]]
        if len(set(stems) - self.sites.keys() - {""}) < len(stems):  # they must be new and distinct names
            stems = turns[0]
        terms = {
            key: [(turn[i], self.axes(turn[i], own, ())) for turn, own in zip(turns, latents, strict=True)]
            for i, key in enumerate(stems)
        }
        keys = dict(zip(turns[0], stems, strict=True))
        found = {keys[name]: Latent(self.sizes[name], len(turns)) for name in latents[0]}
        return Outline("data", Mixture(found, len(turns)), terms)

    def _graph(
        self, root: tuple[str, ...], names: list[str], latents: tuple[str, ...], units: int
    ) -> Outline:
        order = dict.fromkeys([*root, *(plate for latent in latents for plate in self.plates[latent])])
        plates = {name: tuple(plate for plate in order if plate in self.plates[name]) for name in names}
        own = {name: tuple(latent for latent in latents if latent in self.depends[name]) for name in names}
        axes = {name: self.axes(name, own[name], plates[name]) for name in names}
        terms = self._loops({name: (axes[name].counts[:2], self.kind(name)) for name in names})
        pieces, factor_rows = [], []
        for factor, group in enumerate(terms.values()):
            end = 0
            for name in group:
                start, end = end, end + axes[name].counts[2]
                pieces.append(Piece(name, factor, slice(start, end), own[name], plates[name]))
            factor_rows.append(end)
        found = {}
        for name, steps in self._loops({n: (self.sizes[n], plates[n]) for n in latents}).items():
            rows = len(steps) * axes[steps[0]].counts[2]
            found[name] = Latent(self.sizes[steps[0]], rows, tuple(steps) if len(steps) > 1 else ())
        sizes, homes = {p: self.plate_sizes[p] for p in order}, {name: plates[name] for name in latents}
        length = self._steps_seen(axes, units)
        graph = Graph(found, units, pieces, factor_rows, self.sizes, sizes, homes, root, length)
        return Outline("data", graph, {key: [(n, axes[n]) for n in sites] for key, sites in terms.items()})

    def _steps_seen(self, axes: dict[str, Axes], units: int) -> Tensor:
        """Per unit, at how many steps of a `pyro.markov` loop something is observed; 1 without a loop."""
        seen: dict[Any, Tensor] = defaultdict(lambda: torch.zeros(units, dtype=torch.bool))
        if not any(self.sites[name].is_markov for name in axes):
            return torch.ones(units, dtype=torch.long)
        for name, own in axes.items():
            site, step = self.sites[name], _LAST_NUMBER.search(name)
            if site.role == "observed" and step:
                rows = ~_term(site, own).raw().isnan().all(3).flatten(0, 1).all(0)
                seen[site.turns, step[1]] |= rows.expand(own.counts[2]).reshape(units, -1).any(1)
        return sum(seen.values(), torch.zeros(units, dtype=torch.long)).clamp(min=1)

    def _loops(self, kinds: dict[str, object]) -> dict[str, list[str]]:
        """Gather the names that differ only in their last number and are of one kind, under their stem."""
        alike = defaultdict(list)
        for name, kind in kinds.items():
            alike[stem(name), kind].append(name)
        loops: dict[str, list[str]] = {}
        for (start, _), names in alike.items():
            if len(names) < (2 if self.sites[names[-1]].is_markov else SHORTEST_LOOP):
                loops.update({name: [name] for name in names})
            else:
                is_available = start != "" and start not in loops and start not in kinds
                loops[start if is_available else names[0]] = names
        return loops

    def local(self, homes: list[set[str | None]]) -> list[str]:
        """The continuous sites that are no parameters. `homes` are the sets of plates that make a row."""
        observed = {(s.turns, tuple(self.plates[n])) for n, s in self.sites.items() if s.role == "observed"}
        return [
            name
            for name, site in self.sites.items()
            if site.role == "parameter"
            and (
                self.depends[name]
                or site.is_markov
                or (site.turns and (site.turns, tuple(self.plates[name])) in observed)
                or any(home <= set(self.plates[name]) for home in homes)
            )
        ]


def stem(name: str) -> str:
    return _LAST_NUMBER.sub("", name)


def lay_out(trace: Trace, depth: int) -> Layout:
    """The layout of an enumerated run, in which `depth` axes belong to plates. The priors come last."""
    sorter = _Sorter(trace)
    chains = [name for name, site in sorter.sites.items() if is_chain(site) and not sorter.depends[name]]
    taken = {*chains, *sorter.parameters}
    outlines = sorter.sequential([name for name in sorter.sites if name not in taken])
    taken |= {name for outline in outlines for sites in outline.terms.values() for name, _ in sites}
    parts = sorter.by_root([name for name in sorter.sites if name not in taken])
    outlines += [sorter.outline(() if root is None else (root,), names) for root, names in parts.items()]
    for name in chains:
        pieces: dict[str, Any] = {piece: [] for piece in chain_terms(sorter.sites[name])}
        outlines.append(Outline("data", chain_latents(sorter.sites[name]), pieces))
    priors = {name: [(name, sorter.axes(name, (), ()))] for name in sorter.parameters}
    homes: list[set[str | None]] = [{root} for root in parts]
    homes += [set(sorter.plates[name]) for name in [*sorter.sizes, *chains] if sorter.plates[name]]
    return Layout(depth, [*outlines, Outline("prior", Mixture({}, 1), priors)], sorter.local(homes))
