"""A program with continuous latents, as discrete latents over its units and one `Integral`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to

from ....errors import ModelError
from ...core import Factor, Latent, Link, Part, Space, Values, sum_by
from ...core.tensors import FLOAT, generator, has_nan, normal, same
from ...families.support import is_real
from ...latents.mixture import Mixture
from .. import checks
from ..laid_out import Traced, parts_of
from ..layout import lay_out
from ..probes import FAILURES, Probe, Runner
from ..reader import Reader, exposure_of
from ..sites import find_sites
from ..statements import Trace
from ..structure import Structure
from ..terms import Term
from ..tracing import run
from . import integrals
from .incidence import Incidence, Met, find_incidence
from .linear import MOST_READ_SLOTS, Linear, as_terms, by_state, pieces_of, regression
from .runs import Runs, Sites

MOST_STATES = 64


class ByState(Term):
    """One term in the runs for all the states."""

    def __init__(self, terms: list[Term]) -> None:
        super().__init__(terms[0].distribution, terms[0].value, terms[0].mask, terms[0].axes, terms[0].role)
        self.each = terms

    @property
    def counts(self) -> tuple[int, int, int]:
        return len(self.each), *self.each[0].counts[1:]

    def arguments(self) -> dict[str, Tensor]:
        return {key: by_state([x.arguments()[key] for x in self.each]) for key in self.each[0].arguments()}

    def raw(self) -> Tensor:
        return _unless_same([x.raw() for x in self.each])

    def cells(self) -> tuple[Tensor, Tensor]:
        cells, log_bases = zip(*(x.cells() for x in self.each), strict=True)
        return _unless_same(cells), _unless_same(log_bases)

    def has_value(self) -> Tensor:
        return self.each[0].has_value()

    def logs(self, complete: bool = False) -> Tensor:
        return by_state([x.logs(complete) for x in self.each])


def _unless_same(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if all(same(pieces[0], x) for x in pieces[1:]) else by_state(list(pieces))


@dataclass(kw_only=True)
class ConditionalRunner(Runner):
    """Its terms: the priors, the sites that meet no continuous latent, and those named in `read`."""

    linear: Linear
    plain: dict[str, Met]
    read: list[str] = field(default_factory=list)

    def trace(self, values: Values, seed: int = 0) -> Trace:
        return run(self.program, self.args, values, None, seed)

    def terms(self, values: Values, seed: int | None = None) -> dict[str, Term]:
        origin = self.linear.at_zero(values)
        if any(sites.keys() != self.signature.keys() for sites in origin):
            raise checks.changing_structure("its sites depend on the values of its parameters or latents")
        terms = self.layout.terms(self.trace(values), True) if self.priors else {}
        for name, met in self.plain.items():
            terms[name] = ByState(
                [met.term(sites) for sites in (origin if met.units is not None else origin[:1])]
            )
        for name, normals in self.linear.normals(values, self.read, origin).items():
            terms |= as_terms(name, normals, len(origin), self.linear.terms[name].index.shape[1])
        return terms


@dataclass(kw_only=True)
class Integrated(Traced):
    """`trace` holds the parameters alone."""

    runner: ConditionalRunner
    runs: Runs
    incidence: Incidence
    sites: Sites  # at the typical values
    home: Tensor
    generic: Values
    is_linear: bool
    loadings: list[str]
    """The free parameters that multiply a latent."""

    def read(
        self, checkpoints: Sequence[Values] = (), links: dict[str, list[Link]] | None = None
    ) -> Structure:
        meeting = {name: met for name, met in self.incidence.terms.items() if len(met.index)}
        is_free = any(x.isnan().any() for x in self.fixed.values()) or self.fixed.keys() != self.values.keys()
        names = [
            name
            for name, met in meeting.items()
            if self.is_linear and is_free and len(met.index) <= MOST_READ_SLOTS
        ]
        names = [
            name
            for name in names
            if not _is_partly_missing(meeting[name].term(self.sites), name in self.runner.linear.diagonal)
        ]
        while True:  # a site is a regression on the latents only if all its pieces are
            runner = dataclasses.replace(self.runner, read=names, diagonal=set())
            numerical = {name: met for name, met in meeting.items() if name not in names}
            feeding = integrals.feeding(self.runs, numerical, self.values, self.fixed, self.home)
            reader = Reader(
                runner, find_sites(self.trace), self.fixed, Probe(self.values, runner.terms(self.values))
            )
            reader.read(checkpoints, links, feeding)
            pieces: dict[str, list[Any]] = {
                n: [reader.factors[x] for x in pieces_of(n, len(meeting[n].index))] for n in names
            }
            if names == (
                names := [name for name in names if all(x.closed_form("mean") for x in pieces[name])]
            ):
                break
        space = reader.space
        typical = space.pin(space.store(self.values))
        linear, rows = runner.linear, {name: met.index.shape[1] for name, met in meeting.items()}
        regressions = {name: regression(pieces[name], rows[name], name in linear.data) for name in names}
        parts = self._parts(reader, regressions, space, typical) + parts_of(
            runner.layout, reader.factors, {}, reader.priors
        )
        tabled = [
            (x, exposure_of(reader.matches[n])) for n, x in reader.factors.items() if n in reader.matches
        ]
        sums = reader.priors.sums if reader.priors else None
        found = reader.gradient, reader.used, sums, tabled, [*checkpoints]
        return Structure(runner, space, typical, parts, *found, self.runs.variables, self.loadings)

    def unread(self) -> Structure:
        return dataclasses.replace(self, fixed=self.values).read()

    def _parts(
        self, reader: Reader, regressions: dict[str, Any], space: Space, typical: Tensor
    ) -> list[Part]:
        units, own, grouped, parts = self.incidence.units, [], [], []
        for name, met in self.runner.plain.items():
            factor, rows = reader.factors[name], len(met.chosen_by)
            if met.units is None:
                parts.append(Part("data" if factor.is_observed else "extra", Mixture({}, rows), [factor]))
            elif met.units.equal(torch.arange(units)):
                own.append(factor)
            else:
                grouped.append((factor, met.units))
        latents = {name for x in self.runs.variables.values() if not x.lead_in for name in x.shapes}
        data: list[tuple[Any, Term]] = [
            (met, met.term(self.sites))
            for name, met in self.incidence.terms.items()
            if met.units is not None and self.sites[first := next(iter(met.axes))].role == "observed"
            if (
                name in self.runner.linear.data
                if self.is_linear and len(met.index)
                else first.split(" (")[0] not in latents
            )
        ]
        seen: Tensor = sum(
            sum_by(met.units, term.has_value().to(FLOAT), units) for met, term in data
        ) + torch.zeros(units)
        if not data:
            raise ModelError("No observation depends on the latents. Let one, or remove them.")
        factor = Factor(
            f"the units of {[*self.runs.variables, *self.runs.choices][0]}",
            _described(data, units, self.runs),
            None,
            1,
            True,
            {},
            torch.zeros(1, 1, dtype=FLOAT),
        )
        integral = integrals.build(self, factor, grouped, regressions, space, typical)
        is_chain = any(met.order is not None for met in self.incidence.terms.values())
        sites = {name: Latent(len(choice.values), units) for name, choice in self.runs.choices.items()}
        mixture = Mixture(sites, units, sizes=seen if is_chain or seen.max() > seen.sum() / 2 else None)
        has_value = {} if seen.all() else {len(own): seen > 0}
        return [Part("data", mixture, [*own, integral], has_value=has_value), *parts]


def _is_partly_missing(term: Term, is_diagonal: bool) -> bool:
    raw = term.raw()
    return not is_diagonal and has_nan(raw) and bool((raw.isnan().any(-1) != raw.isnan().all(-1)).any())


def _described(data: list[tuple[Met, Term]], units: int, runs: Runs) -> Tensor:
    """[1, number, unit, 1]: each unit's observations; where it has many rows, their means and trends."""
    found = []
    for met, term in data:
        x = term.raw()[0].mT.flatten(0, 1)
        assert met.units is not None
        if len(met.units) != units or not met.units.equal(torch.arange(units)):
            mean = partial(_mean_by, met.units, units)
            given = [
                a.reshape(len(a), -1).T.to(FLOAT)
                for a in runs.args
                if isinstance(a, Tensor) and a.shape[:1] == met.units.shape
            ]
            others = torch.cat(given)[:8] if given and runs.choices else x[:0]
            x = torch.cat([mean(x), mean((others - mean(others)[:, met.units]) * x[:1])])
        found += [x.expand(-1, units)] if len(x) else []
    table = (
        found[0]
        if len(found) == 1
        else torch.cat([torch.zeros(0 if found else 1, units, dtype=FLOAT), *found])
    )
    return table[None, :, :, None]


def _mean_by(units: Tensor, count: int, x: Tensor) -> Tensor:
    return sum_by(units, x.nan_to_num(), count) / sum_by(units, (~x.isnan()).to(FLOAT), count)


def _shaken(trace: Trace, values: Values, free: list[str], logs: float, reals: float) -> Values:
    """Values near these, at which no two cells are equal by accident."""
    random, found = generator(0), dict(values)
    for name in free:
        support = trace.statements[name].support
        try:
            transform = torch.distributions.transform_to(support)
            u = transform.inv(values[name])
            found[name] = transform(u + (reals if is_real(support) else logs) * normal(random, *u.shape))
        except (NotImplementedError, *FAILURES):
            pass
    return found


def integrated(
    runs: Runs, plain: Trace, values: Values, fixed: Values, loadings: list[str], priors: bool
) -> Integrated:
    """Find how the latents hang together, and refuse a program that no kind of integral serves."""
    for name, variable in runs.variables.items():
        if variable.support.event_dim or biject_to(variable.support)(torch.zeros((), dtype=FLOAT)).dim():
            raise integrals.refusal(
                name, f"its cells are bound together or by bounds of their own ({variable.support})"
            )
    if runs.states > MOST_STATES:
        raise ModelError(
            f"Read one state at a time, the discrete latents may have {MOST_STATES} joint states, not "
            f"{runs.states}. Use fewer."
        )
    free, random = [name for name in values if name not in fixed or fixed[name].isnan().any()], generator(1)
    for name in loadings:  # at 0, or all alike, loadings are a saddle point
        if is_real(plain.statements[name].support):
            x = values[name]
            size = x.abs().mean() if x.any() else 0.5
            values = values | {name: x + size * (not x.any()) + 0.2 * size * normal(random, *x.shape)}
    points = (
        [_shaken(plain, values, free, *sizes) for sizes in ((1e-4, 1e-9), (0.3, 0.3))] if free else [values]
    )
    home = runs.home(plain)
    incidence = find_incidence(runs, points, home + 1e-4 * normal(random, runs.size))
    sites = runs(values, home)
    has_missing = plain.has_missing or any(isinstance(x, Tensor) and has_nan(x) for x in runs.args)
    terms = {name: met.term(sites) for name, met in incidence.terms.items()}
    for name in terms:
        for each in getattr(terms[name], "terms", [terms[name]]):
            checks.check_term(name, each, has_missing)

    meeting = {name: met for name, met in incidence.terms.items() if len(met.index)}
    linear = Linear.recognise(runs, meeting, sites, points)
    own = {n: dataclasses.replace(plain.statements[n], value=x) for n, x in values.items()}
    trace = Trace(own, plain.subsampled, plain.has_missing)
    runner = ConditionalRunner(
        runs.program,
        runs.args,
        lay_out(trace, plain.depth),
        dict.fromkeys(sites),
        priors,
        linear=linear or Linear(runs, {}, set()),
        plain={name: met for name, met in incidence.terms.items() if name not in meeting},
    )
    found: dict[str, Any] = {
        "runs": runs,
        "incidence": incidence,
        "sites": sites,
        "home": home,
        "loadings": loadings,
        "generic": points[-1],
    }
    result = Integrated(
        trace=trace, terms=terms, fixed=fixed, runner=runner, is_linear=linear is not None, **found
    )
    integrals.check_size(result)
    return result
