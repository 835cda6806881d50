"""The first runs of a program: find its parameters and latents, lay out its sites and check its data."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import DataError, ModelError
from ..core import LINKS, PLAIN, Link, Site, Values
from ..core.tensors import FLOAT, has_nan
from . import checks
from .adapting import Adapted
from .approximate import Approximation
from .conditional.integrated import integrated
from .conditional.runs import Runs, find_choices, find_variables
from .conditioning import conditioned_parameters
from .laid_out import Traced
from .latent_sites import BY_THE_RULE, Integration, Rule, continuous_latents
from .layout import OutsideThePlate, lay_out
from .missing import check_casts, check_missing_cells
from .probes import FAILURES, Runner
from .sites import find_sites, given_values, pin, without_prior_bounds
from .statements import Trace
from .structure import Structure
from .tracing import Program, run

_CHANGING_PARAMETERS = (
    "The program's parameters change with the rows that it is given. Give them fixed shapes."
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
        raise ModelError(
            f"The program fails on these arguments ({shapes}) with {type(error).__name__}: "
            f"{str(error).rstrip('.')}.\nCheck its indices (z.long()) and axes (.to_event(1) for a row's "
            "columns), and that the data have the shapes and types that it expects."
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


def _parameters(plain: Trace, fixed: Mapping[str, Any], priors: bool) -> tuple[Values, Values, list[str]]:
    """The values that are given, with NaN in free cells; every site's typical value; and the free sites."""
    sites = find_sites(plain)
    if not priors and sites.keys() <= fixed.keys():
        sites = {name: without_prior_bounds(site) for name, site in sites.items()}
    given = given_values(sites, fixed, "fixed")
    whole = {name: value for name, value in given.items() if not value.isnan().any()}
    values = {site.name: site.value.to(FLOAT).contiguous() for site in plain.having("parameter")}
    return given, values | whole, [name for name in sites if name not in whole]


def traced(
    program: Program,
    args: Sequence[Any],
    fixed: Mapping[str, Any] | None = None,
    priors: bool = False,
    how: Integration = BY_THE_RULE,
    mean_field: bool = False,
) -> Traced:
    """Run the program, lay out its sites and check its data.

    Latents with no exact E-step are read for mean field. With `mean_field`, so are several discrete ones.
    """
    checks.check_arguments(args)
    program, plain = _first_run(program, args)
    if held := conditioned_parameters(program, args, plain):
        plain, fixed = run(program, args, held, None), held | dict(fixed or {})
    given, values, free = _parameters(plain, fixed or {}, priors)
    rule = Rule(program, args, plain, free)
    approximation = Approximation(program, args, plain, values, given, priors)
    if bounded := approximation.before_the_rule(rule, how, mean_field):
        return checked(bounded)

    # The usual way: with the discrete latents enumerated.
    laid_out, failure, is_indexed = None, None, True
    try:
        if not plain.is_by_row:
            trace = _enumerated_run(program, args, values, plain, plain.depth)
            runner = Runner(program, args, lay_out(trace, plain.depth), checks.signature(trace), priors)
            is_indexed = False
            runner.layout.check()
            laid_out = Traced(runner, trace, runner.layout.terms(trace, priors), given)
    except ModelError as error:
        failure = error
    latents = continuous_latents(rule, how, runner.layout.local if laid_out else (), priors)
    if is_indexed and not latents and (bounded := approximation.of_network()):
        return checked(bounded.in_place_of(failure))
    if laid_out:
        runner.layout.local = latents

    # With continuous latents, or a discrete one that rows index: one state at a time.
    variables, is_by_group = find_variables(plain, latents), isinstance(failure, OutsideThePlate)
    if (variables or plain.is_by_row or is_by_group) and not (how.are_sampled and laid_out):
        if partly := given.keys() & set(latents):
            raise ModelError.of(
                "'{site}' is a latent, so {option:fixed} can hold only all of it.", site=min(partly)
            )
        runs = Runs(program, args, variables, find_choices(plain))
        own = {name: x for name, x in values.items() if name not in latents}
        try:
            return integrated(runs, plain, own, given, rule.loadings({*latents, *variables}), priors)
        except ModelError as error:
            failure = failure if is_by_group and not variables else error
            if laid_out and latents:
                laid_out.refusal = error

    # Where no E-step is exact: mean field.
    are_several = laid_out and any(len(x.latents.sites) > 1 for x in laid_out.runner.layout.outlines)
    if (failure or (mean_field and are_several)) and not how.are_sampled:
        bounded = approximation.after(latents, is_indexed)
        if failure and not bounded and mean_field:  # its advice may be to use this very method
            raise approximation.failure if isinstance(approximation.failure, ModelError) else failure
        laid_out = bounded.in_place_of(failure) if bounded else laid_out
    if laid_out is None:
        assert failure is not None
        raise failure
    return checked(laid_out)


def checked(found: Traced) -> Traced:
    """The same, unless its data are such as the program cannot have produced."""
    runner, trace = found.runner, found.trace
    has_missing = trace.has_missing or any(isinstance(x, Tensor) and has_nan(x) for x in runner.args)
    if has_missing:
        check_missing_cells(runner, trace)
    for name, term in found.terms.items():
        for each in getattr(term, "terms", [term]):
            checks.check_term(name, each, has_missing)
    return found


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
        found = traced(self.program, args, self.fixed, self.priors, Integration(parameters=self.sites))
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
