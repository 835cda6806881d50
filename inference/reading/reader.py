"""Decide, for every site of a program, whether its closed form is proven.

Each argument is matched to parameter cells, and the match is tried at further points. What fails is
left to the program itself, and every parameter that feeds it takes the numerical M-step.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ..families.catalogue import Arguments
from ..families.factor import Factor
from ..families.priors import Conjugate, log_kernel, pseudo_statistics
from ..space import LINKS, Link, Point, Site, only_link
from ..tensors import FLOAT, same
from . import building
from .matching import Match, Matcher, Values
from .probes import FAILURES, Dependence, Probe, Runner, mild_probes, wide_points
from .regression import STEP, affine_fields
from .sites import pin
from .terms import Term

MOST_REGRESSION_CELLS = 2000


class Reader:
    """Reads one program. `read` leaves its findings in `factors`, `gradient`, `used` and `conjugate`."""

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
        self.conjugate = Conjugate(torch.zeros(2 * self.space.size + 1, dtype=FLOAT))

    def read(self, doubts: Sequence[Values] = (), links: dict[str, list[Link]] | None = None) -> None:
        """`doubts` are further points to try. `links` narrows the links that each site may have."""
        allowed = links or {name: self._allowed_links(site) for name, site in self.space.sites.items()}
        self._match(allowed)
        for values in self._trial_points(doubts):
            self._verify(values)
        self._settle()
        # Softmax forgets a constant, which is safe only if nothing else reads the logits.
        shared = [name for name in self.gradient if self.space.sites[name].link.name == "softmax"]
        if shared:
            self.read(doubts, allowed | {name: [] for name in shared})

    def _allowed_links(self, site: Site) -> list[Link]:
        if site.name not in self.free:
            return []
        if site.name in self.fixed and site.side > 1:
            return LINKS[site.domain][:1] if site.domain == "definite" else []
        keeps_constant = site.name in self.fixed or not site.shape or (site.has_prior and self.runner.priors)
        return [link for link in LINKS[site.domain] if link.name != "softmax" or not keeps_constant]

    def _match(self, allowed: dict[str, list[Link]]) -> None:
        matcher = Matcher(self.space, [probe.values for probe in self.probes[:2]], allowed)
        links: dict[str, Link] = {}
        self.matches, self.factors = {}, {}
        for name, term in self.terms.items():
            if not self._is_readable(name, term):
                continue
            runs = [probe.terms[name].arguments() for probe in self.probes[:2]]
            if all(map(building.is_diagonal, runs)):
                self.runner.diagonal.add(name)
                runs = [building.split_diagonal(arguments, term.counts[1]) for arguments in runs]
            found = {}
            for kind in runs[0]:
                match = self._match_argument(matcher, name, kind, runs, allowed)
                if match and all(links.get(site, link) == link for site, link in match.links.items()):
                    found[kind] = match
                    links |= match.links
            self._build(name, found)
        sites = {
            n: dataclasses.replace(s, link=links.get(n, only_link(s.domain)))
            for n, s in self.space.sites.items()
        }
        self.space = pin(sites, self.fixed)

    def _is_readable(self, name: str, term: Term) -> bool:
        if term.family is None:
            return False
        if term.role == "parameter":
            plain = term.family.form == "gaussian" and term.base.support.check(-term.value.abs() - 1).all()
            return bool(plain) and not term.seen().isnan().any()
        # A value computed from the parameters is no observation.
        other = self.probes[1].terms[name]
        if hasattr(term.base, "total_count"):  # the trials are data too
            return not self.free or all(map(same, term.cells(), other.cells()))
        return not self.free or same(term.raw(), other.raw())

    def _match_argument(
        self, matcher: Matcher, name: str, kind: str, runs: list[Arguments], allowed: dict[str, list[Link]]
    ) -> Match | None:
        if not self.free and runs[0][kind].shape[2] > 1:
            return None
        match = matcher.match("mean" if kind == "value" else kind, runs[0][kind], runs[1][kind])
        is_constant = match and not match.links and kind in ("probs", "rate") and self.free
        if is_constant and not runs[0][kind].all() and self.dependence.connected(name, kind):
            return None  # it underflowed to 0 in both runs
        if match and kind == "rate":
            match = building.with_exposure(match)
        if match and not (kind == "mean" and building.varies_too_much(match)):
            return match
        return self._regression(name, allowed) if kind == "mean" else None

    def _regression(self, name: str, allowed: dict[str, list[Link]]) -> Match | None:
        location = LINKS["real"][0]
        sites = [self.space.sites[site] for site in self.dependence.connected(name, "mean")]
        too_many = sum(site.shape.numel() for site in sites) > MOST_REGRESSION_CELLS
        if too_many or any(location not in allowed[site.name] for site in sites):
            return None
        origin = self.probes[0].values | {site.name: torch.zeros(site.shape, dtype=FLOAT) for site in sites}

        def mean(values: Values) -> Tensor:
            return self.runner.needs(name, self.runner.terms(origin | values)[name], "mean")

        def slopes(offset: Tensor) -> Iterator[tuple[int, Tensor]]:
            for site in sites:
                for cell in range(site.shape.numel()):
                    step = (torch.arange(site.shape.numel()) == cell).to(FLOAT).view(site.shape) * STEP
                    yield site.offset + cell, (mean({site.name: step}) - offset) / STEP

        try:
            offset = mean({})
            found = affine_fields(offset, slopes(offset), self.space.size)
        except FAILURES:
            return None
        if found is None:
            return None
        fields, design = found
        links = {site.name: location for site in sites}
        return Match(fields, links, {} if design is None else {"design": design})

    def _build(self, name: str, matches: dict[str, Match]) -> None:
        term = self.terms[name]
        self.matches.pop(name, None)
        self.factors.pop(name, None)
        if term.role == "parameter" and not {"mean", "value"} <= set(matches):
            return
        if "mean" in matches and "covariance" not in matches and term.arguments()["covariance"].shape[2] > 1:
            return
        if not matches:
            return
        factor = building.build(name, term, matches, self.space.size, name in self.runner.diagonal)
        if factor is not None:
            self.factors[name], self.matches[name] = factor, matches

    def _trial_points(self, doubts: Sequence[Values]) -> Iterator[Values | Probe]:
        if self.free:
            yield from self.probes[1:]
            wide = wide_points(self.space, self.space.store(self.probes[0].values))
            yield from map(self.space.restore, wide)
            yield from doubts

    def _verify(self, trial: Values | Probe) -> None:
        """Drop the matches that are wrong at a point."""
        values = trial.values if isinstance(trial, Probe) else trial
        terms = trial.terms if isinstance(trial, Probe) else self.runner.attempt(values, 4)
        point = self.space.point(self.space.store(values)[None])
        if terms is None:
            return
        for name in list(self.factors):
            wrong = mismatches(self.runner, self.factors[name], self.matches[name], terms[name], point)
            if wrong:
                right = {kind: match for kind, match in self.matches[name].items() if kind not in wrong}
                self._build(name, right)

    def _settle(self) -> None:
        """Leave the unproven terms to the program, and mark the sites that feed them."""
        self.gradient, self.used = {}, set()
        self.conjugate = Conjugate(torch.zeros_like(self.conjugate.tally))
        pair = self.typical, self.probes[0]
        points = self.space.point(torch.stack([self.space.store(probe.values) for probe in pair]))
        for name, term in self.terms.items():
            matches, is_prior = self.matches.get(name, {}), term.role == "parameter"
            if is_prior and name not in self.factors and self._add_conjugate(name, pair, points):
                continue
            feeding = {site for match in matches.values() for site in match.links}
            unproven = [kind for kind in term.arguments() if kind not in matches] if matches else [None]
            for kind in unproven:
                sites = self.dependence.of(name, kind)
                feeding |= set(sites)
                self.gradient = dict.fromkeys(sites, _reason(name, term, kind)) | self.gradient
            if is_prior and not feeding:
                self.factors.pop(name, None)
            elif name not in self.factors or (not feeding and unproven):
                self.factors[name] = building.opaque(name, term, None if feeding else term.logs())
            if not is_prior:
                self.used |= feeding
        for name in set(self.fixed) & set(self.free):
            if self.space.sites[name].side > 1:
                self.gradient.setdefault(name, "only some cells of its matrix are fixed")

    def _add_conjugate(self, name: str, probes: Sequence[Probe], points: Point) -> bool:
        """Take a prior into the tally, if its pseudo-statistics are constants and give its own density."""
        site, tally = self.space.sites[name], torch.zeros_like(self.conjugate.tally)
        if name not in self.free or pseudo_statistics(self.terms[name].base, site) is None:
            return False
        with torch.enable_grad():
            pair = pseudo_statistics(self.dependence.traced[name].base, site) or ()
        for half, statistic in zip((tally, tally[self.space.size :]), pair, strict=True):
            if getattr(statistic, "requires_grad", False):
                return False
            site.view(half).copy_(torch.as_tensor(statistic, dtype=FLOAT))
        kernels = log_kernel(dataclasses.replace(self.space, sites={name: site}), tally, points)
        constants = torch.stack([probe.terms[name].logs().sum() for probe in probes]) - kernels
        constant = float(constants[kernels.abs().argmin()])
        agrees = (constants - constant).abs() <= 1e-6 * (1 + kernels.abs())
        if not (agrees | (kernels < IMPOSSIBLE / 2)).all():  # log densities stop at IMPOSSIBLE
            return False
        # A fixed probability is no longer uncertain, and may well be 0.
        counted = self.space.free | self.space.is_a["covariance"]
        self.conjugate.tally[:-1] += tally[:-1] * counted.repeat(2)
        self.conjugate.constant += constant
        return True


def mismatches(
    runner: Runner, factor: Factor, matches: dict[str, Match], term: Term, point: Point
) -> list[str]:
    """The arguments of a term that its factor's tables get wrong at a point."""
    if factor.name in runner.diagonal and not building.is_diagonal(term.arguments()):
        return list(matches)
    return building.mismatches(factor, matches, point, runner.arguments(factor.name, term))


def _reason(name: str, term: Term, kind: str | None) -> str:
    family = type(term.base).__name__
    if term.role == "parameter":
        return f"the {family} prior of '{name}' is not conjugate to its use"
    if term.family is None:
        return f"it feeds '{name}', and the {family} distribution has no closed-form update"
    what = f"the {kind} of '{name}'" if kind else f"'{name}'"
    return f"it reaches {what} through a formula, or feeds it and something else in different ways"
