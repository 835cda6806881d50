"""The E-step over a part with no exact one: a few sweeps of coordinate ascent on q."""

from collections.abc import Iterator

from ..core import Mode, Point, Posterior, Rule, Swept, Variational
from .reference import ReferencePass, Sums

SWEEPS = 2
"""In each step of a fit. The beliefs carry over to the next."""


class VariationalPass(ReferencePass):
    """Its log likelihood is the bound."""

    def _ascend(self, point: Point, rule: Rule) -> tuple[Variational, Swept]:
        latents = self.part.latents
        assert isinstance(latents, Variational)
        beliefs, sweeps = point.beliefs, SWEEPS
        if beliefs is None:
            beliefs, sweeps = latents.anchor.beliefs, latents.anchor.sweeps
        beliefs = None if beliefs is None else beliefs.expand(len(point), -1)
        return latents, latents.ascend(self.part, point, rule, beliefs, sweeps)

    def __call__(self, point: Point, rule: Rule) -> Sums:
        _, found = self._ascend(point, rule)
        return Sums(self.part.total(found.bounds), found.entries(), found.beliefs)

    def answers(self, point: Point, mode: Mode) -> Iterator[Posterior]:
        latents, found = self._ascend(point, Rule(mode))
        yield Posterior(found.bounds, [], latents.marginals(found.beliefs))

    @property
    def work(self) -> float:
        return self.part.latents.work
