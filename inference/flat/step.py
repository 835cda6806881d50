"""The E-step, the means, and the sums from which every other parameter follows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from ..core import Factor, Point, Rule
from ..core.part import only_impossible
from ..families.gaussian.features import GaussianFeatures
from ..families.multinomial import Multinomial
from ..families.priors import ConjugatePriors
from ..passes.linear import LinearPass
from ..problem import TEXTBOOK, Problem
from ..updates import plan_conjugates
from .counts import Counts
from .normals import Normals, PseudoRows, is_plain

Step = Callable[[Tensor], tuple[Tensor, Tensor]]

MOST_COUNTS = 600
"""Past so many expected counts, a dense matrix is too slow a way to credit them."""


class Found(NamedTuple):
    """What a flat step finds. The last axis is the start."""

    objective: np.ndarray
    parameters: np.ndarray  # with the means moved
    sums: np.ndarray  # as `Expected.sums`
    weights: list[np.ndarray]  # of the rows behind each Gaussian factor's means
    inexact: Tensor | None  # the starts whose digits the raw moments lose

    def step(self, state: Tensor, following: Tensor, reference: Step) -> tuple[Tensor, Tensor]:
        """The objective and the `following` state, in which the `reference` takes over the inexact starts."""
        objective = from_numpy(self.objective)
        if self.inexact is not None:
            objective[self.inexact], following[self.inexact] = reference(state[self.inexact])
        return objective, following


def _uses(factors: list[Factor], argument: str, size: int) -> np.ndarray:
    """How often each cell stands in the tables of this argument."""
    cells = [x.closed_form(argument).cells.numpy().ravel() for x in factors]
    return np.bincount(np.concatenate([np.zeros(0, int), *cells]), minlength=size + 1)


class FlatStep:
    """For independent rows under closed forms, and conjugate priors or none.

    The features are 1 and then the pass's own.
    """

    def __init__(self, problem: Problem, its_pass: LinearPass, prior: np.ndarray) -> None:
        assert its_pass.dense
        self.rows, self.has_priors = its_pass.dense, problem.has_priors
        self.states, self.size = its_pass.part.states, problem.space.size
        self.has_one_latent, priors = len(problem.latents) == 1, problem.without_data.factors
        self.log_base = float(its_pass.log_base) + sum(float(x.log_base.sum()) for x in priors)
        ends = np.cumsum([1, *its_pass.sizes]).tolist()
        columns = list(map(slice, ends, ends[1:]))
        self.counts = Counts(problem, its_pass, columns, prior)
        pairs = zip(its_pass.features, columns, strict=True)
        self.normals = [Normals(x, own, self.size) for x, own in pairs if isinstance(x, GaussianFeatures)]
        self.updates = [x.in_numpy() for x in problem.planned(plan_conjugates)]

    @classmethod
    def of(cls, problem: Problem) -> "FlatStep | None":
        """None unless it serves the problem."""
        structure, space, roles = problem.structure, problem.space, [part.role for part in problem.parts]
        if problem.is_streamed or structure.gradient or roles not in (["data"], ["data", "prior"]):
            return None
        its_pass, part = problem.passes[0], problem.parts[0]
        if (
            type(its_pass) is not LinearPass
            or structure.newton
            or problem.compiles(part)
            or not its_pass.dense
        ):
            return None
        counted = sum(len(x.kind) for x in its_pass.features if not x.factor.is_continuous)
        if part.states * (1 + counted) > MOST_COUNTS or any(x.requests for x in part.factors):
            return None
        normals = [x for x in part.factors if not isinstance(x, Multinomial)]
        priors = [x for x in problem.without_data.factors if not isinstance(x, ConjugatePriors)]
        if not all(map(is_plain, normals + priors)) or not all(x.row_tensors() for x in normals):
            return None
        means, rows = _uses(normals, "mean", space.size), PseudoRows.of(priors, space.size)
        if (means > np.append(space.free, 0)).any() or (_uses(priors, "mean", space.size) > means).any():
            return None
        pseudo, uses = structure.pseudo_statistics, _uses(normals, "covariance", space.size)
        prior = np.zeros((2, space.size + 1)) if pseudo is None else pseudo.numpy()
        is_unused = space.is_a["covariance"].numpy() & (uses[:-1] == 0)
        if prior[:, :-1][:, is_unused].any() or not all(map(rows.are_conjugate, normals if priors else ())):
            return None
        flat = cls(problem, its_pass, prior)
        for each in flat.normals if problem.has_priors else ():
            each.add_priors(rows, prior / np.maximum(uses, 1))
        return flat

    def exactly(self, point: Point, rule: Rule) -> Found | None:
        """What it finds under any rule that it can follow, unless that loses digits."""
        found = self(point, rule) if self.has_one_latent or not rule.guesses else None
        return found if found and found.inexact is None else None

    def __call__(self, point: Point, rule: Rule = TEXTBOOK) -> Found:
        with np.errstate(all="ignore"):  # a start that has failed holds NaNs
            return self._sums(point, rule)

    def _sums(self, point: Point, rule: Rule) -> Found:
        parameters, spread, losses = point.value.numpy().T.copy(), point.uncertainty, list[np.ndarray]()
        starts = parameters.shape[1]
        natural = np.zeros((len(self.rows.features), self.states, starts))
        objective = self.log_base + self.counts.set_natural(parameters, spread, natural)
        if rule.blind:
            natural = only_impossible(from_numpy(natural)).numpy()
        for each in () if rule.blind else self.normals:
            log_prior, is_far = each.add_natural(parameters, spread, natural)
            objective, losses = objective + log_prior, [*losses, is_far[..., None]]
        guesses = [x.expand(starts, -1, -1).numpy() for x in (rule.guesses or {}).values()]
        log_likelihood, totals = self.rows(natural, *guesses)

        sums = np.zeros((2 * self.size + 2, starts))
        self.counts.credit(totals, sums)
        updated = [each.update(totals.reshape(-1, starts), parameters, sums) for each in self.normals]
        lost = [x.any((0, 1, 3)) for x in (*losses, *(x for _, x in updated)) if np.count_nonzero(x)]
        inexact = from_numpy(np.any(lost, 0).nonzero()[0]) if lost else None
        weights, pairs = [x for x, _ in updated], sums.reshape(2, -1, starts)
        return Found(objective + log_likelihood, parameters, pairs, weights, inexact)

    def maximise(self, found: Found) -> Tensor:
        """The rest of EM's M-step."""
        parameters, (firsts, seconds) = found.parameters, found.sums
        with np.errstate(all="ignore"):
            for update in self.updates:
                first, second = firsts[update.span], seconds[update.span]
                estimate = update.estimate(first.T, second.T).T
                estimate = np.where(np.isfinite(estimate), estimate, parameters[update.span])
                if self.has_priors:
                    estimate[update.has_no_mode(first, second)] = np.nan
                parameters[update.span] = estimate
        return from_numpy(parameters.T.copy())

    def roots(self, found: Found, directions: int) -> Tensor:
        """As `Uncertainty.roots`, for the means at the covariances that `found` now holds."""
        roots = np.zeros((len(found.objective), self.size + 1, directions))
        for each, weight in zip(self.normals, found.weights, strict=True):
            each.set_roots(found.parameters, weight, roots)
        return from_numpy(roots)
