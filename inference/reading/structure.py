"""What a program turns out to be, once read: its parameters, and its parts as factors over latents."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..core import Factor, Match, Part, Point, Site, Space, Values
from ..core.tensors import padded
from ..families.linked import Linked
from .conditional.runs import Variable
from .evaluator import Evaluator
from .probes import Runner
from .reader import mismatches


@dataclass
class Structure:
    """A program as it was read on one set of arguments."""

    runner: Runner
    space: Space
    typical: Tensor
    """A valid parameter vector: the priors' means and the initial values of `pyro.param`."""
    parts: list[Part]
    gradient: dict[str, str]
    """The sites that take the numerical M-step, each with the reason."""
    used: set[str]
    """The sites that the likelihood depends on."""
    pseudo_statistics: Tensor | None = None
    """Those of the conjugate priors, as `Expected.sums` lays them out."""
    tabled: Sequence[tuple[Factor, Tensor | float]] = ()
    """Each factor that has a closed form to test, with what multiplies its argument in the program."""
    checkpoints: Sequence[Values] = ()
    """The further points at which the closed forms were tested."""
    variables: dict[str, Variable] = field(default_factory=dict)
    """The continuous latents."""
    loadings: Sequence[str] = ()
    """The free sites that multiply one."""
    matches: dict[str, dict[str, Match]] = field(default_factory=dict)
    """What the tabled factors were built from, at the generic values `probed`."""
    probed: Values = field(default_factory=dict)
    held_at: Tensor | None = None
    """The last vector at which they were found to hold."""

    @cached_property
    def active(self) -> list[str]:
        """The free sites that the objective depends on."""
        sites = [site for name, site in self.space.sites.items() if not self.space.is_fixed(name)]
        return [s.name for s in sites if s.name in self.used or (self.runner.priors and s.has_prior)]

    @cached_property
    def newton(self) -> list[str]:
        """Those of them that are coefficients of logits or log rates."""
        linked = [
            x.affine.cells
            for part in self.parts
            for each in part.factors
            for x in each.factors
            if isinstance(x, Linked)
        ]
        sites = [self.space.sites[name] for name in self.active]
        return [
            x.name
            for x in sites
            if any(((cells >= x.offset) & (cells < x.cells.stop)).any() for cells in linked)
        ]

    @property
    def closed_form(self) -> list[Site]:
        """Those that have a closed-form update."""
        return [
            self.space.sites[name]
            for name in self.active
            if name not in self.gradient and name not in self.newton
        ]

    @cached_property
    def poles(self) -> Tensor:
        """[2, cell + 1]: where a prior gives a probability or a rate a negative count."""
        sums = self.pseudo_statistics
        return torch.tensor(False) if sums is None else (sums < 0) & ~padded(self.space.is_a["covariance"])

    def allow_poles(self) -> None:
        """For a method that seeks the posterior, which needs no mode."""
        self.poles = torch.tensor(False)

    @cached_property
    def compute(self) -> Evaluator:
        return Evaluator(self.runner, self.space, self.typical)

    def completed(self, values: Values) -> Values:
        """With the typical value in each cell that is NaN, as a fit leaves those that it did not estimate."""
        typical = self.space.restore(self.typical)
        return {name: x.where(~x.isnan(), typical[name]) for name, x in values.items() if name in typical}

    def holds_at(self, values: Values) -> bool:
        """Whether the tables agree with the program itself at these values."""
        vector = self.space.store(values)
        if self.held_at is None or not self.held_at.equal(vector):
            terms, point = self.runner.terms(values, seed=5), Point(vector[None])
            if any(mismatches(self.runner, x, exposure, terms[x.name], point) for x, exposure in self.tabled):
                return False
        self.held_at = vector
        return True
