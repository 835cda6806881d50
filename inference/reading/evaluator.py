"""The formulas and densities that only the program can give, for a batch of parameter vectors."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..core import Request, Space
from .probes import FAILURES, Runner
from .tape import record
from .tracing import precise

Computed = dict[Request, Tensor]
RUNS_BEFORE_TAPING = 2


@dataclass
class Evaluator:
    """It runs the program at first. Asked again and again, it replays a tape of the torch calls that matter,
    so that a formula that is the same for every row never touches the rows.
    """

    runner: Runner
    space: Space
    typical: Tensor
    _calls: Counter = field(default_factory=Counter, init=False)
    _tapes: dict[tuple[Request, ...], Callable[[Tensor], Computed]] = field(default_factory=dict, init=False)
    _vectorises: bool = field(default=True, init=False)

    def __call__(self, vectors: Tensor, requests: tuple[Request, ...]) -> Computed:
        """A start at which the program fails gets NaN."""
        is_valid = self.space.is_valid(vectors.detach())
        if not is_valid.all():
            vectors = vectors.where(is_valid[:, None], self.typical)
        function, found = self._function(requests, vectors[0].detach()), None
        with precise():
            if self._vectorises and len(vectors) > 1:
                try:
                    found = torch.func.vmap(function)(vectors)
                except FAILURES:  # if every start runs on its own, the fault lay with vmap
                    self._vectorises = not self._one_by_one(function, vectors.detach())[1].all()
            if found is None:
                found, succeeded = self._one_by_one(function, vectors)
                is_valid = is_valid & succeeded
        if is_valid.all():
            return found
        return {key: x.where(is_valid.view(-1, *[1] * (x.dim() - 1)), torch.nan) for key, x in found.items()}

    def _run(self, requests: tuple[Request, ...], vector: Tensor) -> Computed:
        terms = self.runner.terms(self.space.restore(vector))
        return {(name, key): self.runner.needs(name, terms[name], key) for name, key in requests}

    def _function(self, requests: tuple[Request, ...], vector: Tensor) -> Callable[[Tensor], Computed]:
        """A tape is recorded at one point, and trusted only if it gives what the program does at another."""
        run = partial(self._run, requests)
        self._calls[requests] += 1
        is_due = requests not in self._tapes and self._calls[requests] > RUNS_BEFORE_TAPING
        if is_due and (vector != self.typical).any():
            self._tapes[requests] = run
            try:
                tape = record(run, self.typical.clone())
                with precise(), torch.no_grad():
                    pairs = zip(tape(vector).values(), run(vector).values(), strict=True) if tape else ()
                    if tape and all(x.shape == y.shape and x.allclose(y, 1e-12, 0, True) for x, y in pairs):
                        self._tapes[requests] = tape
            except (*FAILURES, TypeError, IndexError):
                pass
        return self._tapes.get(requests, run)

    def _one_by_one(self, function: Callable[[Tensor], Computed], vectors: Tensor) -> tuple[Computed, Tensor]:
        each, succeeded = [], torch.ones(len(vectors), dtype=torch.bool)
        for start, vector in enumerate(vectors):
            try:
                each.append(function(vector))
            except FAILURES:
                each.append(function(self.typical))
                succeeded[start] = False
        return {key: torch.stack([found[key] for found in each]) for key in each[0]}, succeeded
