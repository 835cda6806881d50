"""A program after its first runs: its sites and their layout. `read` then probes it for closed forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import ModelError
from ..core import Factor, Link, Part, Values
from . import building
from .layout import Layout, Outline
from .probes import Probe, Runner
from .reader import Reader, exposure_of
from .sites import find_sites, pin
from .statements import Trace
from .structure import Structure
from .terms import Term


def _part(outline: Outline, factors: Mapping[str, Factor], terms: Mapping[str, Term]) -> Part:
    part = Part(outline.role, outline.latents, [factors[name] for name in outline.terms if name in factors])
    if outline.role != "data":
        return part
    observed = {i: terms[name] for i, name in enumerate(outline.terms) if terms[name].role == "observed"}
    has_value = {i: term.has_value() for i, term in observed.items()}
    if not all(rows.all() for rows in has_value.values()):
        part.has_value = {i: rows.expand(observed[i].counts[2]) for i, rows in has_value.items()}
    return part


def parts_of(
    layout: Layout, factors: Mapping[str, Factor], terms: Mapping[str, Term], priors: Factor | None = None
) -> list[Part]:
    parts = [_part(each, factors, terms) for each in layout.outlines]
    parts[-1].factors += [priors] if priors else []
    return [part for part in parts if part.factors]


@dataclass
class Traced:
    """A program's sites and layout, before any probing."""

    runner: Runner
    trace: Trace
    terms: dict[str, Term]
    fixed: Values
    refusal: ModelError | None = None
    """Why its continuous latents cannot be integrated out. They are then among the parameters, and `local`.
    """

    @property
    def values(self) -> Values:
        return {site.name: site.value for site in self.trace.having("parameter")}

    def check_whole(self) -> None:
        """Refuse a program that subsamples a plate."""
        if self.trace.subsampled:
            raise ModelError.of(
                "The plate '{plate}' is subsampled, but this method needs every row in every step. Remove "
                "subsample_size, or use {option:method='svi'}.",
                plate=self.trace.subsampled[0],
            )

    def read(
        self, checkpoints: Sequence[Values] = (), links: dict[str, list[Link]] | None = None
    ) -> Structure:
        """Probe the program for its closed forms. `checkpoints` and `links` are as in `Reader.read`."""
        if self.refusal:
            raise self.refusal
        reader = Reader(self.runner, find_sites(self.trace), self.fixed, Probe(self.values, self.terms))
        reader.read(checkpoints, links)
        space, parts = reader.space, parts_of(self.runner.layout, reader.factors, self.terms, reader.priors)
        tabled = [(reader.factors[name], exposure_of(matches)) for name, matches in reader.matches.items()]
        sums = reader.priors.sums if reader.priors else None
        typical = space.pin(space.store(self.values))
        found = reader.gradient, reader.used, sums, tabled
        how: Any = {"matches": reader.matches, "probed": reader.probes[0].values}
        return Structure(self.runner, space, typical, parts, *found, checkpoints=[*checkpoints], **how)

    def unread(self) -> Structure:
        """Every density left to the program: slower, but it asks nothing of the continuous sites."""
        space = pin(find_sites(self.trace), self.fixed)
        factors = {name: building.generic(name, term) for name, term in self.terms.items()}
        free = [name for name in space.sites if not space.is_fixed(name)]
        typical, parts = (
            space.pin(space.store(self.values)),
            parts_of(self.runner.layout, factors, self.terms),
        )
        return Structure(self.runner, space, typical, parts, dict.fromkeys(free, "unread"), set(free))
