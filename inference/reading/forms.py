"""What a reading finds that holds for any rows. It is kept, so that a program is probed only once.

On other rows the program runs at its typical values, where the data are checked as ever. If their values or
their number could reach an argument, as a factor or a floor, it also runs at both ends of each domain. Unless
the tables hold everywhere, it is read afresh.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from ...errors import InputError
from ..core import Link, Match, Site, Space, Values
from ..core.tensors import tensors_in
from ..replay import looks_at_values
from . import checks
from .adapting import Adapted
from .laid_out import Traced, parts_of
from .layout import lay_out
from .probes import FAILURES, Runner, wide_points
from .rereading import Matches, rebuilt
from .sites import find_sites
from .structure import Structure
from .traced import checked
from .tracing import Program, run

MOST_FORMS, MOST_CELLS = 64, 2**12
"""With more parameters than this, the reading is the least of a fit."""


def _is_for_any_rows(match: Match) -> bool:
    varies = any(x.shape[2] > 1 for x in tensors_in(match.argument))
    return not (varies or match.by_row or match.factor or match.argument.request)


def _outline(sites: dict[str, Site]) -> list[Any]:
    return [(x.name, x.shape, x.domain, x.has_prior, checks.bounds(x)) for x in sites.values()]


def _shapes(args: Sequence[Any]) -> list[Any]:
    return [x.shape for x in args if isinstance(x, Tensor)]


@dataclass
class Form:
    """It holds no rows."""

    key: Any
    is_adapted: bool
    depth: int
    diagonal: set[str]
    space: Space
    fixed: Values
    used: set[str]
    matches: Matches
    probed: Values
    shapes: list[Any]
    """Of the arguments that it was read on."""
    computes_with_data: bool | None = None

    def on(self, program: Program, args: Sequence[Any]) -> "Recalled | None":
        program, space = Adapted(program) if self.is_adapted else program, self.space
        checks.check_arguments(args)
        checks.check_statements(trace := run(program, args, self.fixed, self.depth))
        layout = lay_out(trace, self.depth)
        layout.check()
        runner = Runner(program, args, layout, checks.signature(trace), False, set(self.diagonal))
        found = checked(Traced(runner, trace, layout.terms(trace, False), self.fixed))
        is_alike = _outline(find_sites(trace)) == _outline(space.sites)
        if not is_alike or found.terms.keys() != self.matches.keys() or (layout.local and not self.fixed):
            return None
        if not (factors := rebuilt(runner, space, self.matches, found.values, found.terms, is_strict=True)):
            return None
        typical, parts = space.pin(space.store(found.values)), parts_of(layout, factors, found.terms)
        tabled = [(factor, 1.0) for factor in factors.values()]
        structure = Structure(
            runner,
            space,
            typical,
            parts,
            {},
            self.used,
            None,
            tabled,
            matches=self.matches,
            probed=self.probed,
        )
        return Recalled(**vars(found), structure=structure) if self.fixed or self._holds(structure) else None

    def _holds(self, structure: Structure) -> bool:
        """As in the reading, a point is passed over if the program does not run so far out."""
        runner = structure.runner
        if _shapes(runner.args) == self.shapes:
            if self.computes_with_data is None:
                self.computes_with_data = looks_at_values(partial(runner.trace, self.probed), runner.args)
            if not self.computes_with_data:
                return True
        tested = 0
        for values in self.far_points:
            with suppress(*FAILURES):
                if not structure.holds_at(values):
                    return False
                tested += 1
        return bool(tested) or structure.holds_at(self.probed)

    @cached_property
    def far_points(self) -> list[Values]:
        return [*map(self.space.restore, wide_points(self.space, self.space.store(self.probed)))]


_FORMS: deque[Form] = deque(maxlen=MOST_FORMS)


@dataclass(kw_only=True)
class Recalled(Traced):
    """A program whose known form holds on these rows."""

    structure: Structure

    def read(
        self, checkpoints: Sequence[Values] = (), links: dict[str, list[Link]] | None = None
    ) -> Structure:
        return super().read(checkpoints, links) if checkpoints or links else replace(self.structure)


@dataclass(kw_only=True)
class Remembered(Traced):
    """A program whose form will be kept under this key, if every argument is a table that all rows share."""

    key: Any

    def read(
        self, checkpoints: Sequence[Values] = (), links: dict[str, list[Link]] | None = None
    ) -> Structure:
        found, runner = super().read(checkpoints, links), self.runner
        space, matches = found.space, [x for each in found.matches.values() for x in each.values()]
        is_tabled = found.matches.keys() == self.terms.keys() and all(map(_is_for_any_rows, matches))
        # A single row does not show which arguments vary by row.
        has_rows = all(part.rows > 1 for part in found.parts) and not runner.layout.local
        is_whole = not space.free.any() if self.fixed else not found.gradient
        if is_tabled and has_rows and is_whole and space.size <= MOST_CELLS and not (checkpoints or links):
            form = Form(
                key=self.key,
                is_adapted=isinstance(runner.program, Adapted),
                depth=runner.layout.depth,
                diagonal=set(runner.diagonal),
                space=space,
                fixed=self.fixed,
                used=found.used,
                matches=found.matches,
                probed=found.probed,
                shapes=_shapes(runner.args),
            )
            _FORMS.appendleft(form)
        return found


def recall(key: Any, program: Program, args: Sequence[Any]) -> Recalled | None:
    """None unless the latest form under this key holds. A full reading then says what is wrong."""
    if form := next((form for form in tuple(_FORMS) if form.key == key), None):
        with suppress(InputError, *FAILURES, IndexError, TypeError):
            return form.on(program, args)
    return None


def forget() -> None:
    """From here on, every program is new."""
    _FORMS.clear()
