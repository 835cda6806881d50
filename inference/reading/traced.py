"""A program after its first runs: its sites and their layout. `read` then probes it for closed forms."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import DataError, ModelError
from ..core import LINKS, PLAIN, Factor, Link, Part, Site, Values
from ..core.tensors import FLOAT, has_nan
from . import building, checks
from .adapting import Adapted
from .conditioning import conditioned_parameters
from .layout import Layout, Outline, lay_out
from .missing import check_casts, check_missing_cells
from .probes import FAILURES, Probe, Runner
from .reader import Reader, exposure_of
from .sites import find_sites, given_values, pin, without_prior_bounds
from .statements import Trace
from .structure import Structure
from .terms import Term
from .tracing import Program, run

_CHANGING_PARAMETERS = (
    "The program's parameters change with the rows that it is given. Give them fixed shapes."
)
_GROUPS_HINT = (
    " An enumerated latent has no rows to index: in place of z[group], nest each group's rows in its plate, "
    "padded and masked."
)
_SIGNS_OF_BRANCHING = ("Boolean value", "one element", "single element", "to Scalar")
"""What torch says when Python asks an enumerated latent for one value."""


def _first_run(program: Program, args: Sequence[Any]) -> tuple[Program, Trace]:
    """The program, adapted only if it needs to be, and a run of it with each latent at one value."""
    adapted = program if isinstance(program, Adapted) else Adapted(program)
    checks.check_call(adapted.program, args)
    try:
        plain = run(adapted, args, {}, None)
        checks.check_statements(plain)
    except (ModelError, DataError):
        raise
    except (*FAILURES, IndexError) as error:
        check_casts(adapted, args)
        shapes = ", ".join(str(tuple(x.shape)) if isinstance(x, Tensor) else repr(x) for x in args)
        hint = _GROUPS_HINT if isinstance(error, IndexError) else ""
        raise ModelError(
            f"The program fails on these arguments ({shapes}) with {type(error).__name__}: {error}\n"
            f"Check that the data have the shapes and types that it expects.{hint}"
        ) from error
    return (adapted if adapted.is_needed else adapted.program), plain


def _enumerated_run(program: Program, args: Sequence[Any], values: Values, plain: Trace, depth: int) -> Trace:
    try:
        trace = run(program, args, values, depth)
        checks.signature(trace)  # fails if a site's value does not fit its distribution
        return trace
    except ModelError:
        raise
    except (*FAILURES, IndexError, TypeError) as error:
        names = ", ".join(f"'{site.name}'" for site in plain.having("latent")[:5])
        if any(sign in str(error) for sign in _SIGNS_OF_BRANCHING):
            raise checks.changing_structure(f"it branches on the value of a latent ({names})") from error
        raise ModelError(
            f"The program fails when its latents ({names}) are enumerated: {error}\nIndex with "
            "pyro.ops.indexing.Vindex, count axes from the right, and wrap a loop over latents in "
            "pyro.plate or pyro.markov."
        ) from error


def _part(outline: Outline, factors: Mapping[str, Factor], terms: Mapping[str, Term]) -> Part:
    part = Part(outline.role, outline.latents, [factors[name] for name in outline.terms if name in factors])
    if outline.role != "data":
        return part
    observed = {i: terms[name] for i, name in enumerate(outline.terms) if terms[name].role == "observed"}
    has_value = {i: term.has_value() for i, term in observed.items()}
    if not all(rows.all() for rows in has_value.values()):
        part.has_value = {i: rows.expand(observed[i].counts[2]) for i, rows in has_value.items()}
    return part


def _parts(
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
        if self.runner.layout.local:
            raise ModelError.of(
                "'{site}' is a continuous latent (it has a value per row, or depends on a discrete "
                "latent), which no exact E-step can sum out. Use {option:method='svi'} or 'nuts'.",
                site=self.runner.layout.local[0],
            )
        reader = Reader(self.runner, find_sites(self.trace), self.fixed, Probe(self.values, self.terms))
        reader.read(checkpoints, links)
        space, parts = reader.space, _parts(self.runner.layout, reader.factors, self.terms, reader.priors)
        exposures = {name: exposure_of(matches) for name, matches in reader.matches.items()}
        sums = reader.priors.sums if reader.priors else None
        typical = space.pin(space.store(self.values))
        found = reader.gradient, reader.used, sums, exposures
        return Structure(self.runner, space, typical, parts, *found, checkpoints=[*checkpoints])

    def unread(self) -> Structure:
        """Every density left to the program: slower, but it asks nothing of the continuous sites."""
        space = pin(find_sites(self.trace), self.fixed)
        factors = {name: building.generic(name, term) for name, term in self.terms.items()}
        free = [name for name in space.sites if not space.is_fixed(name)]
        typical, parts = space.pin(space.store(self.values)), _parts(self.runner.layout, factors, self.terms)
        return Structure(self.runner, space, typical, parts, dict.fromkeys(free, "unread"), set(free))


def traced(
    program: Program, args: Sequence[Any], fixed: Mapping[str, Any] | None = None, priors: bool = False
) -> Traced:
    """Run the program, lay out its sites and check its data."""
    checks.check_arguments(args)
    program, plain = _first_run(program, args)
    if held := conditioned_parameters(program, args, plain):
        plain, fixed = run(program, args, held, None), held | dict(fixed or {})
    sites = find_sites(plain)
    if not priors and sites.keys() <= (fixed or {}).keys():
        sites = {name: without_prior_bounds(site) for name, site in sites.items()}
    given = given_values(sites, fixed, "fixed")
    values = {site.name: site.value.to(FLOAT).contiguous() for site in plain.having("parameter")}
    values |= {name: value for name, value in given.items() if not value.isnan().any()}
    depth = plain.depth
    trace = _enumerated_run(program, args, values, plain, depth)
    runner = Runner(program, args, lay_out(trace, depth), checks.signature(trace), priors)
    terms = runner.layout.terms(trace, priors)
    has_missing = trace.has_missing or any(isinstance(x, Tensor) and has_nan(x) for x in args)
    if has_missing:
        check_missing_cells(runner, trace)
    for name, term in terms.items():
        for each in getattr(term, "terms", [term]):
            checks.check_term(name, each, has_missing)
    return Traced(runner, trace, terms, given)


@dataclass
class Reading:
    """How a program was read, without its data, so that other rows can be read into the same space."""

    program: Program
    priors: bool
    fixed: Values
    sites: dict[str, tuple[torch.Size, tuple[Any, ...]]]  # each one's shape, and its link's kind and name
    gradient: dict[str, str]
    used: set[str]
    checkpoints: Sequence[Values]

    @classmethod
    def of(cls, structure: Structure) -> "Reading":
        space, runner = structure.space, structure.runner
        values = space.restore(space.pinned)
        free = {name: site.view(space.free) for name, site in space.sites.items()}
        fixed = {name: x.where(~free[name], torch.nan) for name, x in values.items() if not free[name].all()}
        links = {name: (site.shape, (site.link.kind, site.link.name)) for name, site in space.sites.items()}
        found = structure.gradient, structure.used, structure.checkpoints
        return cls(runner.program, runner.priors, fixed, links, *found)

    def on(self, args: Sequence[Any]) -> Structure:
        """The program's structure on these arguments, with every site stored as it was before."""
        found = traced(self.program, args, self.fixed, self.priors)
        sites = find_sites(found.trace)
        if [(n, s.shape) for n, s in sites.items()] != [(n, shape) for n, (shape, _) in self.sites.items()]:
            raise ModelError(_CHANGING_PARAMETERS)
        sites = {name: dataclasses.replace(site, link=self._link_of(site)) for name, site in sites.items()}
        structure = found.read(self.checkpoints, {n: self._allowed_links(x) for n, x in sites.items()})
        if not (set(structure.gradient) <= set(self.gradient) and structure.used <= self.used):
            raise ModelError(_CHANGING_PARAMETERS)
        space = pin(sites, found.fixed)
        return dataclasses.replace(structure, space=space, gradient=self.gradient, used=self.used)

    def _link_of(self, site: Site) -> Link:
        _, known = self.sites[site.name]
        return next((link for link in LINKS[site.domain] if (link.kind, link.name) == known), PLAIN)

    def _allowed_links(self, site: Site) -> list[Link]:
        is_fixed = site.name in self.fixed and not self.fixed[site.name].isnan().any()
        return [] if is_fixed or site.link is PLAIN else [site.link]
