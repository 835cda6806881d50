"""Runs of a program at chosen parameter values, to see what its sites depend on."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Coordinates, Space, Values
from ..core.tensors import FLOAT, generator, normal, same, uniform
from ..families.family import Arguments
from .building import split_diagonal
from .checks import changing_structure, check_same_structure
from .layout import Layout
from .statements import Trace
from .terms import Term
from .tracing import Program, run

FAILURES = (RuntimeError, ValueError, AssertionError, ArithmeticError)
"""What a program may raise at values that its author never meant it for."""


@dataclass
class Runner:
    """A program with its arguments and layout, to be run at any values."""

    program: Program
    args: Sequence[Any]
    layout: Layout
    signature: dict[str, Any]
    priors: bool
    diagonal: set[str] = dataclasses.field(default_factory=set)

    def trace(self, values: Values, seed: int = 0) -> Trace:
        """One run at these values, with the latents enumerated."""
        return run(self.program, self.args, values, self.layout.depth, seed)

    def terms(self, values: Values, seed: int | None = None) -> dict[str, Term]:
        """The terms at these values. With a seed, the run is also checked for a change of structure."""
        trace = self.trace(values, seed or 0)
        if seed is not None:
            check_same_structure(self.signature, trace)
        return self.layout.terms(trace, self.priors)

    def attempt(self, values: Values, seed: int) -> dict[str, Term] | None:
        """As `terms`, but None if the program fails at these values."""
        try:
            return self.terms(values, seed)
        except ModelError:
            raise
        except FAILURES:
            return None

    def arguments(self, name: str, term: Term) -> Arguments:
        """The term's arguments, with a diagonal normal taken cell by cell."""
        return split_diagonal(term.arguments(), term.counts[1]) if name in self.diagonal else term.arguments()

    def needs(self, name: str, term: Term, argument: str | None) -> Tensor:
        """One argument of a term, or with no `argument` its whole log density."""
        if argument is None:
            return term.logs(complete=not term.has_data)
        return self.arguments(name, term)[argument]


class Probe(NamedTuple):
    """One run of the program."""

    values: Values
    terms: dict[str, Term]


def mild_probes(runner: Runner, space: Space, typical: Values) -> list[Probe]:
    """Two unrelated generic points, and the mirror image of the first, which undoes any order it had."""
    whole = space.mask([site for name, site in space.sites.items() if space.is_fixed(name)])
    space = dataclasses.replace(space, pinned=space.pinned.where(whole, torch.nan))
    coordinates = Coordinates(space, space.flatten(typical))
    noise = normal(generator(0), 2, coordinates.size)
    noise = torch.cat([noise, -noise[:1]])
    home = coordinates.locate(coordinates.anchor[None])
    for points in (0.7 * noise, home + 0.1 * noise, home + 1e-3 * noise):
        values = [space.restore(vector) for vector in coordinates.vector(points)]
        terms = [runner.attempt(each, seed) for seed, each in enumerate(values, 1)]
        if all(terms):
            break
    return [Probe(each, found or runner.terms(each)) for each, found in zip(values, terms, strict=True)]


def wide_points(space: Space, mild: Tensor) -> Iterator[Tensor]:
    """Parameter vectors from the far ends of each domain, where a clamp or a floor would show."""
    random = generator(1)
    signs = normal(random, space.size).sign()
    for sign, power in ((1, 12.0), (-1, -14.0)):
        vector, shares = mild.clone(), 0.5 + uniform(random, space.size) / 2
        sizes = 10 ** (torch.where(space.is_a["location"], 12.0, power) * shares)
        logits = sign * signs * (12 + 8 * uniform(random, space.size))
        for site in space.sites.values():
            if space.is_fixed(site.name):
                continue
            size, logit = site.view(sizes), site.view(logits)
            if site.link.kind == "covariance":
                site.matrices(vector).mul_(site.matrices(sizes)[:, :1, :1] ** 2)
            elif site.link.kind == "simplex":
                site.view(vector).copy_((logit / 2).softmax(-1))
            elif site.link.kind != "other":
                by_kind = {"location": size * logit.sign(), "rate": size, "probability": logit.sigmoid()}
                site.view(vector).copy_(by_kind[site.link.kind])
        yield vector


class Dependence:
    """Which free sites a tensor of the program depends on, by autograd, checked by perturbation."""

    def __init__(self, runner: Runner, space: Space, probes: list[Probe]) -> None:
        self.runner, self.probes = runner, probes
        self.names = [name for name in space.sites if not space.is_fixed(name)]
        self.leaves = {n: x.clone().requires_grad_(n in self.names) for n, x in probes[0].values.items()}
        self.runs: dict[frozenset[str] | None, dict[str, Term]] = {}

    def _run(self, moved: frozenset[str] | None, values: Values) -> dict[str, Term]:
        if moved not in self.runs:
            self.runs[moved] = self.runner.attempt(values, seed=9) or self.probes[0].terms
        return self.runs[moved]

    @property
    def traced(self) -> dict[str, Term]:
        """The terms of a run that autograd has followed."""
        with torch.enable_grad():
            return self._run(None, self.leaves)

    def connected(self, name: str, argument: str | None) -> list[str]:
        """The sites from which autograd reaches this argument of a term."""
        with torch.enable_grad():
            x = self.runner.needs(name, self.traced[name], argument)
            if not x.requires_grad:
                return []
            leaves = [self.leaves[site] for site in self.names]
            gradients = torch.autograd.grad(x.sum(), leaves, retain_graph=True, allow_unused=True)
        return [site for site, gradient in zip(self.names, gradients, strict=True) if gradient is not None]

    def _moves(self, name: str, argument: str | None, moved: Sequence[str]) -> bool:
        """Whether the argument changes when these sites take their values from the second probe."""
        first, second = self.probes[:2]
        terms = self._run(frozenset(moved), first.values | {site: second.values[site] for site in moved})
        before = self.runner.needs(name, first.terms[name], argument)
        after = self.runner.needs(name, terms[name], argument)
        return not same(before.to(FLOAT), after.to(FLOAT))

    def of(self, name: str, argument: str | None) -> list[str]:
        """As `connected`, after refusing any dependence that autograd cannot see."""
        if not self.names:
            return []
        connected = self.connected(name, argument)
        others = [site for site in self.names if site not in connected]
        if self._moves(name, argument, others):
            if self._moves(name, argument, []):
                raise changing_structure(f"the density of '{name}' is random")
            site = next((site for site in others if self._moves(name, argument, [site])), others[0])
            raise ModelError(
                f"'{name}' depends on '{site}' in a way that has no gradient, such as .item(), NumPy or a "
                "comparison, so no method can fit it. Use differentiable torch operations, or fix the site.",
                site=name,
            )
        return connected
