"""Decide, for every site of a program, whether its closed form is proven.

Each argument goes to the recognisers in turn, and what they find is tested at further points. What fails is
left to the program itself, and every parameter that feeds it takes the numerical M-step.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ..core import LINKS, Factor, Link, Match, Point, Question, Recogniser, Site, Values, only_link
from ..core.tensors import FLOAT, padded, same
from ..families.family import is_normal
from ..families.priors import ConjugatePriors, pseudo_statistics
from . import building
from .probes import Dependence, Probe, Runner, mild_probes, wide_points
from .recognisers import RECOGNISERS
from .sites import pin
from .terms import Term


class Reader:
    """Reads one program. `read` leaves its findings in `factors`, `gradient`, `used` and `priors`."""

    def __init__(self, runner: Runner, sites: dict[str, Site], fixed: Values, typical: Probe) -> None:
        self.runner, self.fixed, self.typical = runner, fixed, typical
        self.space = pin(sites, fixed)
        self.free = [name for name in sites if not self.space.is_fixed(name)]
        self.probes = mild_probes(runner, self.space, typical.values) if self.free else [typical] * 2
        self.terms = self.probes[0].terms
        self.dependence = Dependence(runner, self.space, self.probes)
        self.matches: dict[str, dict[str, Match]] = {}
        self.factors: dict[str, Factor] = {}
        self.gradient: dict[str, str] = {}  # site to the reason
        self.used: set[str] = set()  # the sites that the likelihood depends on
        self.priors: ConjugatePriors | None = None

    def read(
        self,
        checkpoints: Sequence[Values] = (),
        links: dict[str, list[Link]] | None = None,
        numerical: Mapping[str, str] = {},
    ) -> None:
        """`checkpoints` are further points to test at. `links` narrows the links that each site may have.
        `numerical` are sites that feed terms which are not read here, each with the reason.
        """
        allowed = links or {name: self._allowed_links(site) for name, site in self.space.sites.items()}
        points = [probe.values for probe in self.probes[:2]]
        recognisers = [each(self.space, points, allowed) for each in RECOGNISERS]
        guesses = {
            name: {each.argument: self._guesses(each, recognisers) for each in self._questions(name, term)}
            for name, term in self.terms.items()
            if self._is_readable(name, term)
        }
        self.matches, self.factors = {name: {} for name in guesses}, {}
        refuted = {name: list(each) for name, each in guesses.items()}
        while refuted:
            self._guess_again(refuted, guesses)
            refuted = self._test(list(refuted), checkpoints)
        while True:
            self._settle()
            self.gradient, self.used = {**numerical, **self.gradient}, self.used | set(numerical)
            # A link keeps only derivatives, which serve Newton's step but not the numerical one.
            linked = {name: x.links for name, each in self.matches.items() for x in each.values() if x.factor}
            if not (
                spoilt := [name for name, links in linked.items() if links.keys() & self.gradient.keys()]
            ):
                break
            self.matches = {name: each for name, each in self.matches.items() if name not in spoilt}
        # Softmax forgets a constant, which is safe only if nothing else reads the logits.
        if shared := [name for name in self.gradient if self.space.sites[name].link.name == "softmax"]:
            self.read(checkpoints, allowed | {name: [] for name in shared}, numerical)

    def _allowed_links(self, site: Site) -> list[Link]:
        if site.name not in self.free:
            return []
        if site.name in self.fixed and site.side > 1:
            return LINKS[site.domain][:1] if site.domain == "definite" else []
        keeps_constant = site.name in self.fixed or not site.shape or (site.has_prior and self.runner.priors)
        return [link for link in LINKS[site.domain] if link.name != "softmax" or not keeps_constant]

    def _is_readable(self, name: str, term: Term) -> bool:
        if term.family is None:
            return False
        if term.role == "parameter":
            is_real = is_normal(term.arguments()) and term.base.support.check(-term.value.abs() - 1).all()
            return bool(is_real) and not term.seen().isnan().any()
        # A value computed from the parameters is no observation.
        other = self.probes[1].terms[name]
        if hasattr(term.base, "total_count"):  # the trials are data too
            return not self.free or all(map(same, term.cells(), other.cells()))
        return not self.free or same(term.raw(), other.raw())

    def _questions(self, name: str, term: Term) -> Iterator[Question]:
        if all(building.is_diagonal(probe.terms[name].arguments()) for probe in self.probes[:2]):
            self.runner.diagonal.add(name)
        first, second = (self.runner.arguments(name, probe.terms[name]) for probe in self.probes[:2])
        codes = None
        if term.family and term.family.takes_codes:
            codes = (
                term.raw().nan_to_num().amax((1, 2), keepdim=True)
                if term.role == "latent"
                else torch.zeros(1)
            )
        for key in first:
            at, parents = partial(self._argument_at, name, key), partial(self.dependence.connected, name, key)
            yield Question(name, key, first[key], second[key], at, parents, codes)

    def _argument_at(self, name: str, key: str, moved: Values) -> Tensor:
        return self.runner.needs(name, self.runner.terms(self.probes[0].values | moved)[name], key)

    def _guesses(self, question: Question, recognisers: list[Recogniser]) -> Iterator[Match]:
        """Each that agrees with how the other arguments store their parameters."""
        for recogniser in recognisers if self.free or question.first.shape[2] == 1 else ():
            match, links = recogniser(question), self._links
            if match and all(links.get(site, link) == link for site, link in match.links.items()):
                yield match

    @property
    def _links(self) -> dict[str, Link]:
        matches = [match for each in self.matches.values() for match in each.values()]
        return {site: link for match in matches for site, link in match.links.items()}

    def _guess_again(
        self, refuted: dict[str, list[str]], guesses: dict[str, dict[str, Iterator[Match]]]
    ) -> None:
        for name, keys in refuted.items():
            matches, term = self.matches[name], self.terms[name]
            for key in keys:
                matches.pop(key, None)
                if match := next(guesses[name][key], None):
                    matches[key] = match
            self.factors.pop(name, None)
            if len(matches) == len(guesses[name]) and _is_worth_a_factor(term, matches):
                factor = building.build(name, term, matches, self.space.size, name in self.runner.diagonal)
                self.factors |= {name: factor} if factor else {}
        links = self._links
        links = {name: links.get(name, only_link(site.domain)) for name, site in self.space.sites.items()}
        sites = {name: dataclasses.replace(site, link=links[name]) for name, site in self.space.sites.items()}
        self.space = pin(sites, self.fixed)

    def _test(self, names: list[str], checkpoints: Sequence[Values]) -> dict[str, list[str]]:
        """The arguments of these factors that are wrong at some point."""
        names, refuted = [name for name in names if name in self.factors], {}
        if not self.free or not names:
            return {}
        wide = map(self.space.restore, wide_points(self.space, self.space.store(self.probes[0].values)))
        trials = (Probe(values, self.runner.attempt(values, 4) or {}) for values in chain(wide, checkpoints))
        for values, terms in chain(self.probes[1:], trials):
            point = Point(self.space.store(values)[None])
            for name in (name for name in names if terms and name not in refuted):
                exposure = exposure_of(self.matches[name])
                if wrong := mismatches(self.runner, self.factors[name], exposure, terms[name], point):
                    refuted[name] = wrong
        return refuted

    def _settle(self) -> None:
        """Leave the unproven terms to the program, and mark the sites that feed them."""
        self.gradient, self.used = {}, set()
        self.matches = {name: found for name, found in self.matches.items() if name in self.factors}
        sums, constant = torch.zeros(2, self.space.size + 1, dtype=FLOAT), 0.0
        for name, term in self.terms.items():
            matches, is_prior = self.matches.get(name, {}), term.role == "parameter"
            if is_prior and not matches and (conjugate := self._conjugate(name)):
                sums, constant = sums + conjugate[0], constant + conjugate[1]
                continue
            feeding = {site for match in matches.values() for site in match.links}
            unproven = [key for key, x in matches.items() if x.argument.request] if matches else [None]
            for key in unproven:
                sites = self.dependence.of(name, key)
                feeding |= set(sites)
                self.gradient = dict.fromkeys(sites, _reason(name, term, key)) | self.gradient
            if not matches or (unproven and not feeding):
                self.matches.pop(name, None)
                self.factors[name] = building.generic(name, term, None if feeding else term.logs())
            if not is_prior:
                self.used |= feeding
            elif not feeding:
                del self.factors[name]
                self.matches.pop(name, None)
        for name in set(self.fixed) & set(self.free):
            if self.space.sites[name].side > 1:
                self.gradient.setdefault(name, "only some cells of its matrix are fixed")
        self.priors = ConjugatePriors.of(self.space, sums, constant) if self.runner.priors else None

    def _conjugate(self, name: str) -> tuple[Tensor, float] | None:
        """A prior's pseudo-statistics and log normaliser, if they are constants and give its own density."""
        site, sums = self.space.sites[name], torch.zeros(2, self.space.size + 1, dtype=FLOAT)
        if name not in self.free or pseudo_statistics(self.terms[name].base, site) is None:
            return None
        with torch.enable_grad():
            pair = pseudo_statistics(self.dependence.traced[name].base, site) or ()
        for row, statistic in zip(sums, pair, strict=True):
            if getattr(statistic, "requires_grad", False):
                return None
            site.view(row).copy_(torch.as_tensor(statistic, dtype=FLOAT))
        probes = self.typical, self.probes[0]
        points = Point(torch.stack([self.space.store(probe.values) for probe in probes]))
        kernels = ConjugatePriors.of(self.space, sums).log_density(points).flatten()
        constants = torch.stack([probe.terms[name].logs().sum() for probe in probes]) - kernels
        constant = float(constants[kernels.abs().argmin()])
        agrees = (constants - constant).abs() <= 1e-6 * (1 + kernels.abs())
        if not (agrees | (kernels < IMPOSSIBLE / 2)).all():  # log densities stop at IMPOSSIBLE
            return None
        # A fixed probability is no longer uncertain, and may well be 0.
        return sums * padded(self.space.free | self.space.is_a["covariance"]), constant


def _is_worth_a_factor(term: Term, matches: dict[str, Match]) -> bool:
    """A mean by row serves only a closed-form covariance; and a normal prior needs an affine mean."""
    formulas = [key for key, match in matches.items() if match.argument.request]
    if term.role == "parameter":
        return "mean" not in formulas
    return not (len(formulas) > 1 and any(match.argument.needs_rows for match in matches.values()))


def exposure_of(matches: dict[str, Match]) -> Tensor | float:
    return next((match.by_row["exposure"] for match in matches.values() if "exposure" in match.by_row), 1.0)


def mismatches(
    runner: Runner,
    factor: Factor,
    exposure: Tensor | float,
    term: Term,
    point: Point,
    is_strict: bool = False,
) -> list[str]:
    """The arguments of a term that its factor's tables get wrong at a point."""
    if factor.name in runner.diagonal and not building.is_diagonal(term.arguments()):
        return ["covariance"]
    return building.mismatches(factor, exposure, point, runner.arguments(factor.name, term), is_strict)


def _reason(name: str, term: Term, argument: str | None) -> str:
    family = type(term.base).__name__
    if term.role == "parameter":
        return f"the {family} prior of '{name}' is not conjugate to its use"
    if term.family is None:
        return f"it feeds '{name}', and the {family} distribution has no closed-form update"
    what = f"the {argument} of '{name}'" if argument else f"'{name}'"
    return f"it reaches {what} through a formula, or feeds it and something else in different ways"
