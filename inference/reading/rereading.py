"""One reading for many fits: to folds, which weigh the rows anew, and to a bootstrap's replicates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..core import Factor, Match, Point, Space, Values, Variational
from ..core.tensors import same
from . import building
from .adapting import Adapted
from .probes import Runner
from .reader import exposure_of, mismatches
from .structure import Structure
from .terms import Term
from .tracing import Program

Matches = dict[str, dict[str, Match]]


def rebuilt(
    runner: Runner,
    space: Space,
    matches: Matches,
    values: Values,
    terms: dict[str, Term],
    is_strict: bool = False,
) -> dict[str, Factor] | None:
    """Known tables beside the observations of a run at these values, if it shows that they still hold."""
    point, factors = Point(space.store(values)[None]), {}
    for name, own in matches.items():
        factor = building.build(name, terms[name], own, space.size, name in runner.diagonal)
        if factor is None or mismatches(runner, factor, exposure_of(own), terms[name], point, is_strict):
            return None
        factors[name] = factor
    return factors


def _observing(structure: Structure, program: Program) -> Structure | None:
    data = [factor for part in structure.parts if part.role == "data" for factor in part.factors]
    if not all(factor.name in structure.matches for factor in data):
        return None
    runner, values = replace(structure.runner, program=program), structure.probed
    if not (factors := rebuilt(runner, structure.space, structure.matches, values, runner.terms(values, 5))):
        return None
    parts = [replace(x, factors=[factors.get(f.name, f) for f in x.factors]) for x in structure.parts]
    tabled = [(factors[factor.name], exposure) for factor, exposure in structure.tabled]
    return replace(structure, runner=runner, parts=parts, tabled=tabled, held_at=None)


def _are_alike(x: Any, y: Any) -> bool:
    return x is y or (isinstance(x, Tensor) and isinstance(y, Tensor) and same(x, y))


@dataclass
class LastReading:
    """It is kept only within one call of the user's, in which the program cannot change."""

    is_kept: bool = False
    last: tuple[Sequence[Any], Program, Structure] | None = None

    def keep(self, inputs: Sequence[Any], program: Program, structure: Structure) -> None:
        """Integrals and mean field remember their last fit, so they are read anew."""
        has_memory = any(x.integral or isinstance(x.latents, Variational) for x in structure.parts)
        if self.is_kept and structure.matches and not has_memory:
            self.last = inputs, program, structure

    def recall(self, inputs: Sequence[Any], program: Program) -> Structure | None:
        """The structure of this program, if the last reading was of the same inputs."""
        if self.last is None:
            return None
        before, first, structure = self.last
        if len(inputs) != len(before) or not all(map(_are_alike, inputs, before)):
            return None
        if program is first:
            return replace(structure)
        return _observing(structure, program if structure.runner.program is first else Adapted(program))
