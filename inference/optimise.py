"""From a posed problem to its optimum: the search or the given start, and the order of components."""

import dataclasses
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..errors import ModelError
from .bayes.vb import VariationalBayes
from .census import Census, take_census
from .collapse import check_possible, collapse_error, duplicate_error
from .coordinates import Coordinates
from .problem import Problem
from .reading.sites import given_values
from .search.climb import Climb, Limits, Method
from .search.guesses import pooled
from .search.soundness import Grade, twins
from .search.subsample import subsample
from .search.tournament import SAME_OPTIMUM, Outcome, Search, grade
from .symmetry import Symmetry, align, favoured_order, find_symmetries, prefers_an_order
from .task import Options, Task
from .tensors import generator
from .updates.closed import with_ridge

MOST_EARLY_ITERATIONS = 300


class Optimiser:
    def __init__(
        self, task: Task, rows: Problem, method: Callable[[Problem], Method], options: Options
    ) -> None:
        """`rows` is the problem as the user laid it out, by which messages name rows."""
        rows = rows if options.ridge is None else with_ridge(rows, options.ridge)
        self.task, self.rows, self.options = task, rows, options
        self.problem, self.space = task.whole(rows), rows.space
        self.method = method(self.problem)
        self.init = given_values(self.space.sites, options.init, "init")

    @cached_property
    def sample(self) -> Problem:
        in_memory = self.problem if self.task.partitions is None else self.rows.compact()
        return subsample(in_memory, generator(self.options.seed))

    @cached_property
    def n_params(self) -> int:
        structure = self.rows.structure
        return Coordinates(
            self.space, structure.typical, [n for n in self.space.sites if n in structure.used]
        ).size

    def _search(self, limits: Limits) -> Search:
        return Search(self.method, self.sample, limits, self.options.seed)

    def state_at(self, vector: Tensor) -> Tensor:
        """EM starts at the parameters themselves; variational Bayes from the responsibilities they give."""
        return (
            self.method.state_at(vector[None]) if isinstance(self.method, VariationalBayes) else vector[None]
        )

    def given_start(self) -> Tensor:
        """`init`, with the sites that it leaves out taken from the data."""

        for site in self.space.having("covariance"):
            if (
                site.name in self.init
                and site.side == 1
                and not (site.link.store(self.init[site.name]) > 0).all()
            ):
                raise ModelError(f"init['{site.name}'] makes a variance 0. Give positive numbers.")

        def overlaid(vector: Tensor) -> Tensor:
            return self.space.pin(self.space.store(self.space.restore(vector) | self.init))

        if set(self.rows.structure.active) <= set(self.init):
            return overlaid(self.rows.structure.typical)
        start = overlaid(pooled(self.sample))
        is_complete = not twins(self.sample, start[None]).any()
        tried = self._search(Limits())
        if is_complete or not tried.sample.latents:
            return start
        return overlaid(self.ordered(tried.run(None).climb.vectors)[0])

    def run(self) -> Outcome:
        limits = self.options.limits
        if self.init:
            climb = Climb(self.method, self.state_at(self.given_start()), limits).advance()
            outcome = Outcome(climb, Grade(int(grade(climb))))
        else:
            outcome = self._search(limits).run(self.options.starts, isinstance(self.method, VariationalBayes))
        vector = outcome.climb.vectors[0]
        if outcome.grade == Grade.COLLAPSED:
            raise collapse_error(self.rows, vector, self.task.columns, bool(self.init))
        check_possible(self.rows, vector, float(outcome.climb.objective))
        if outcome.grade == Grade.DUPLICATE and outcome.climb.converged.all() and self.rows.ridge is None:
            raise duplicate_error(self.rows)
        return outcome if self.init else self._refitted_in_order(self._as_the_prior_prefers(outcome))

    def symmetries(self, vector: Tensor) -> list[Symmetry]:
        if "symmetries" not in self.problem.cache:
            self.problem.cache["symmetries"] = find_symmetries(self.sample, vector, self.rows.labels)
        return self.problem.cache["symmetries"]

    def _as_the_prior_prefers(self, outcome: Outcome) -> Outcome:
        """Where only the prior tells components apart, each order of them is a local optimum."""
        vector = start = outcome.climb.vectors[0]
        for symmetry in self.symmetries(vector) if self.rows.structure.runner.priors else ():
            if prefers_an_order(self.sample, symmetry, vector):
                identity = list(range(self.rows.latents[symmetry.latent].size))
                vector = symmetry.permute(vector, favoured_order(self.sample, symmetry, vector, identity))
        if torch.equal(vector, start):
            return outcome
        climb = Climb(self.method, self.state_at(vector), self.options.limits).advance()
        found = dataclasses.replace(outcome, climb=climb, grade=Grade(int(grade(climb))))
        return found if found.beats(outcome) else outcome

    def _refitted_in_order(self, outcome: Outcome) -> Outcome:
        """Components can be exchangeable though no swap of cells shows it, as with a reference logit."""
        vector, (name, *others) = outcome.climb.vectors[0], self.rows.latents or [""]
        is_tied_down = self.rows.labels or not self.space.free.all() or self.rows.structure.runner.priors
        if not name or others or is_tied_down or not outcome.climb.converged or self.symmetries(vector):
            return outcome
        order = take_census(self.problem, vector)[name].levels.argsort()
        if order.equal(order.sort().values):
            return outcome
        swapped = self.sample.answers(self.space.point(vector[None])).marginals[name][:, order]
        search = self._search(self.options.limits)
        climb = Climb(
            self.method, search.from_guesses({name: swapped}, search.base), self.options.limits
        ).advance(200)
        is_same = climb.converged and (climb.objective - outcome.climb.objective).abs() < SAME_OPTIMUM / 100
        return dataclasses.replace(outcome, climb=climb) if is_same else outcome

    def ordered(self, vectors: Tensor, census: dict[str, Census] | None = None) -> Tensor:
        """Relabel all the vectors alike, so that the first has its components in the documented order."""
        for symmetry in self.symmetries(vectors[0]):
            census = census or take_census(self.problem, vectors[0])
            order = symmetry.sorting(census[symmetry.latent].levels)
            if prefers_an_order(self.sample, symmetry, vectors[0]):
                if self.rows.structure.runner.priors:
                    continue
                order = favoured_order(self.sample, symmetry, vectors[0], order)
            vectors = symmetry.permute(vectors, order)
            census[symmetry.latent] = Census(*(x[order] for x in census[symmetry.latent]))
        return vectors

    def aligned(self, draws: Tensor, start: Tensor | None) -> Tensor:
        """Posterior draws with one meaning for each label: that of `init`, or else the documented order."""
        anchor = draws[0] if start is None else start
        for symmetry in self.symmetries(anchor):
            if not prefers_an_order(self.sample, symmetry, anchor):
                draws = align(self.sample, symmetry, draws, anchor)
        return draws if self.init else self.ordered(torch.cat([draws.mean(0, True), draws]))[1:]

    def early_point(self, outcome: Outcome) -> tuple[Tensor, int]:
        """The winning start after the few plain iterations that take it clear of lesser optima."""
        best, plain = float(outcome.climb.objective), Limits(tol=0, accelerate=False)
        climb, clear = (
            Climb(self.method, outcome.climb.origin, plain),
            min(0.25, (best - outcome.runner_up) / 2),
        )
        vectors, iterations = climb.vectors, 1
        while best - float(climb.objective) > clear and iterations < MOST_EARLY_ITERATIONS:
            if best - float(climb.advance(1).objective) < SAME_OPTIMUM:
                break
            vectors, iterations = climb.vectors, iterations + 1
        return self.ordered(torch.cat([outcome.climb.vectors, vectors]))[1], iterations
