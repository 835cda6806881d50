"""The formulas and densities that only the program can give, for a batch of parameter vectors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import Request, Space
from .probes import FAILURES, Runner
from .tape import record
from .tracing import precise

Computed = dict[Any, Tensor]
RUNS_BEFORE_TAPING = 2


@dataclass
class Batched:
    """A function of one vector that runs the program, for a batch of vectors.

    Asked again and again, it replays a tape of the torch calls that matter, so that a formula that is the
    same for every row never touches the rows.
    """

    run: Callable[[Tensor], Computed]
    typical: Tensor
    is_valid: Callable[[Tensor], Tensor]
    _calls: int = field(default=0, init=False)
    _tape: Callable[[Tensor], Computed] | None = field(default=None, init=False)
    _vectorises: bool = field(default=True, init=False)

    def __call__(self, vectors: Tensor) -> Computed:
        """A vector at which the program fails gets NaN."""
        is_valid = self.is_valid(vectors.detach())
        if not is_valid.all():
            vectors = vectors.where(is_valid[:, None], self.typical)
        function, found = self._function(vectors[0].detach()), None
        with precise():
            if self._vectorises and len(vectors) > 1:
                try:
                    found = torch.func.vmap(function)(vectors)
                except FAILURES:  # if every vector runs on its own, the fault lay with vmap
                    self._vectorises = not self._one_by_one(function, vectors.detach())[1].all()
            if found is None:
                found, succeeded = self._one_by_one(function, vectors)
                is_valid = is_valid & succeeded
        if is_valid.all():
            return found
        return {key: x.where(is_valid.view(-1, *[1] * (x.dim() - 1)), torch.nan) for key, x in found.items()}

    def _function(self, vector: Tensor) -> Callable[[Tensor], Computed]:
        """A tape is recorded at one point, and trusted only if it gives what the program does at another."""
        self._calls += 1
        if self._tape is None and self._calls > RUNS_BEFORE_TAPING and (vector != self.typical).any():
            self._tape = self.run
            try:
                tape = record(self.run, self.typical.clone())
                with precise(), torch.no_grad():
                    pairs = zip(tape(vector).values(), self.run(vector).values(), strict=True) if tape else ()
                    if tape and all(x.shape == y.shape and x.allclose(y, 1e-12, 0, True) for x, y in pairs):
                        self._tape = tape
            except (*FAILURES, TypeError, IndexError):
                pass
        return self._tape or self.run

    def _one_by_one(self, function: Callable[[Tensor], Computed], vectors: Tensor) -> tuple[Computed, Tensor]:
        each, succeeded = [], torch.ones(len(vectors), dtype=torch.bool)
        for start, vector in enumerate(vectors):
            try:
                each.append(function(vector))
            except FAILURES:
                each.append(function(self.typical))
                succeeded[start] = False
        return {key: torch.stack([found[key] for found in each]) for key in each[0]}, succeeded


@dataclass
class Evaluator:
    """Answers requests at a batch of parameter vectors."""

    runner: Runner
    space: Space
    typical: Tensor
    _functions: dict[tuple[Request, ...], Batched] = field(default_factory=dict, init=False)

    def __call__(self, vectors: Tensor, requests: tuple[Request, ...]) -> Computed:
        if requests not in self._functions:
            self._functions[requests] = Batched(
                partial(self._run, requests), self.typical, self.space.is_valid
            )
        return self._functions[requests](vectors)

    def _run(self, requests: tuple[Request, ...], vector: Tensor) -> Computed:
        terms = self.runner.terms(self.space.restore(vector))
        return {(name, key): self.runner.needs(name, terms[name], key) for name, key in requests}
