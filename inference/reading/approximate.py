"""Reading a program for mean field, where it has no exact E-step or where that is asked for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist

from ...errors import ModelError
from ..core import Values, Variational
from ..latents.mean_field import MeanField
from .laid_out import Traced
from .latent_sites import Integration, Rule
from .probes import FAILURES
from .statements import Trace
from .tracing import Program
from .uses.discrete import lay_out_discrete
from .uses.shares import could_be_shares, lay_out_shares

_FAILURES = (*FAILURES, IndexError, TypeError)


def no_exact_step(latents: Variational) -> ModelError:
    """For a method that needs the likelihood itself."""
    return ModelError.of(
        "The latent '{site}' cannot be summed or integrated out exactly, as this method needs. Use "
        "{option:method='vem'}, which maximises a bound on the likelihood; or 'vb', with conjugate "
        "priors.{cause}",
        cause=latents.obstacle and f" The obstacle: {latents.obstacle}",
        site="' and '".join(list(latents.sites)[:3]),
    )


@dataclass
class Bounded(Traced):
    """A program whose likelihood is known only by a bound."""

    shares: str | None = None
    """Its continuous latent, which a Pyro method can sample instead."""

    def in_place_of(self, failure: ModelError | None) -> "Bounded":
        """Keep why the exact reading failed, since the cause may be a slip in the program."""
        latents = self.runner.layout.outlines[0].latents
        assert isinstance(latents, Variational)
        latents.obstacle = str(failure) if failure and "vem" not in str(failure) else ""
        return self


@dataclass
class Approximation:
    """The ways to read one program for mean field. Each gives None if it does not serve."""

    program: Program
    args: Sequence[Any]
    plain: Trace
    values: Values
    fixed: Values
    priors: bool
    failure: Exception | None = None
    """Why the last did not."""

    def of_discrete(self, is_indexed: bool) -> Bounded | None:
        """All its latents must be discrete."""
        try:
            runner, trace = lay_out_discrete(
                self.program, self.args, self.plain, self.values, self.priors, is_indexed
            )
        except _FAILURES as error:
            self.failure = error
            return None
        return Bounded(runner, trace, runner.layout.terms(trace, self.priors), self.fixed)

    def of_network(self) -> Bounded | None:
        """Only if the latents fall into no independent units, so that no exact reading need be tried."""
        found = self.of_discrete(is_indexed=True) if self.plain.having("latent") else None
        latents = found and found.runner.layout.outlines[0].latents
        return found if isinstance(latents, MeanField) and not latents.are_independent else None

    def of_shares(self, name: str, rule: Rule | None = None) -> Bounded | None:
        """With a `rule`, only if the site's plate holds the rows, or its spread is free."""
        try:
            found = lay_out_shares(self.program, self.args, self.plain, self.values, self.priors, name)
        except _FAILURES as error:
            self.failure = error
            return None
        runner, trace, is_nested = found
        if name in self.fixed or (rule and not is_nested and not rule.parents.of[name]):
            return None
        return Bounded(runner, trace, runner.layout.terms(trace, self.priors), self.fixed, shares=name)

    def before_the_rule(self, rule: Rule, how: Integration, is_asked: bool) -> Bounded | None:
        """No integral serves a Dirichlet latent, so it is looked for first, and at little cost."""
        sites = [x for x in map(self.plain.statements.__getitem__, rule.free) if could_be_shares(x)]
        has_tokens = is_asked and bool(self.plain.having("latent"))
        names: Collection[str] = [
            x.name for x in sites if has_tokens or type(x.distribution) is dist.Dirichlet
        ]
        if how.parameters is not None:
            names = [name for name in names if name not in how.parameters]
        elif how.sites is not None:
            names = [name for name in names if set(how.sites) == {name} and not how.are_sampled]
        is_chosen = is_asked or how.parameters is not None or how.sites is not None
        return next(filter(None, (self.of_shares(name, None if is_chosen else rule) for name in names)), None)

    def after(self, latents: list[str], is_indexed: bool) -> Bounded | None:
        """Given its continuous latents."""
        self.failure = None
        if not latents:
            return self.of_discrete(is_indexed) if self.plain.having("latent") else None
        is_possible = len(latents) == 1 and could_be_shares(self.plain.statements[latents[0]])
        return self.of_shares(latents[0]) if is_possible else None
