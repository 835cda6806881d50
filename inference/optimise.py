"""From a problem to its optimum, by the search or from the given start."""

import dataclasses
from functools import cached_property

import torch
from torch import Tensor

from ..errors import ModelError
from .algorithms.pooled import pooled
from .algorithms.spreads import revived
from .core import Algorithm, Coordinates
from .core.tensors import generator
from .data.sample import subsample
from .diagnostics.collapse import check_possible, collapse_error, duplicate_error
from .diagnostics.stacks import check_stacks
from .labelling import no_values
from .order.components import describe_components
from .order.ordering import Ordering
from .order.rotation import Rotations
from .problem import Problem
from .reading.approximate import no_exact_step
from .reading.sites import given_values
from .search.degeneracy import Grade, duplicates
from .search.infinity import outruns_the_nodes
from .search.iteration import advance
from .search.judging import SAME_OPTIMUM, Outcome
from .search.multistart import Search
from .search.racing import RACING_TOL
from .search.runs import Limits, Runs
from .task import Options, Task
from .updates.covariances import with_ridge

MOST_REFITTING_STEPS = 200
MOST_SETTLING_ROUNDS = 3


class Optimiser:
    """One fit of EM or variational Bayes. It holds the same problem in three forms.

    `rows` is as the user laid it out, and by it messages name rows. `problem` covers all the rows in
    the form that is quickest to pass over. `sample` is small enough to search on.
    """

    takes_bounds = False

    def __init__(
        self, task: Task, rows: Problem, algorithm: type[Algorithm[Problem]], options: Options
    ) -> None:
        if rows.variational and not self.takes_bounds:
            raise no_exact_step(rows.variational)
        if rows.data and not rows.n_observations:
            raise no_values()
        if options.ridge is not None:
            rows = with_ridge(rows, options.ridge)
        self.task, self.rows, self.options = task, rows, options
        self.problem, self.space = rows.compact(), rows.space
        self.algorithm = algorithm(self.problem)
        self.init = given_values(self.space.sites, options.init, "init")

    @cached_property
    def sample(self) -> Problem:
        held = self.problem.held.compact() if self.problem.is_streamed else self.problem
        return subsample(held, generator(self.options.seed))

    @cached_property
    def ordering(self) -> Ordering:
        return Ordering(self.problem, self.sample, self.rows.labels)

    @cached_property
    def n_params(self) -> int:
        """The degrees of freedom of the sites that the likelihood depends on."""
        structure = self.rows.structure
        used = [name for name in self.space.sites if name in structure.used]
        return (
            Coordinates(self.space, structure.typical, used).size - self.problem.planned(Rotations).dimension
        )

    def run(self, is_bare: bool = False) -> Outcome:
        """The optimum, or an error that says why there is none. A bare one may lack order, or have twins."""
        is_unbounded = not self.rows.has_priors and self.rows.ridge is None
        outcome = self._optimum()
        if not (is_bare or self.init or self.rows.has_priors or self.takes_bounds):
            outcome = self._refitted_in_order(outcome)
        if self.problem.integrals:
            outcome = self._settled(outcome)
        if is_unbounded and not is_bare:
            if outcome.grade == Grade.DUPLICATE and outcome.run.converged.all():
                raise duplicate_error(self.rows)
            if not self.init and self.algorithm.is_smooth:
                check_stacks(self.sample, outcome.vector, self.n_params, self.options.seed)
        return outcome

    def _optimum(self) -> Outcome:
        if self.init:
            return self._checked(self._run_from(self.given_start()))
        outcome = self._checked(self._search(self.options.limits).run(self.options.starts))
        return self._as_the_prior_prefers(outcome) if self.rows.has_priors else outcome

    def _settled(self, outcome: Outcome) -> Outcome:
        """Go on from the optimum while finer nodes change the likelihood, or a variance sits on a plateau."""
        first = outcome
        for _ in range(MOST_SETTLING_ROUNDS):
            vector, is_refined = outcome.vector, self.problem.refine(outcome.vector)
            if (
                outcome.run.converged
                and not self.algorithm.is_bayesian
                and self.options.accelerate
                and self.options.limits.tol
            ):
                vector = revived(self.problem, vector, self.sample.planned(pooled))
            if not (outcome.run.converged and (is_refined or not vector.equal(outcome.vector))):
                break
            found = self._checked(self._run_from(vector))
            outcome = dataclasses.replace(outcome, run=found.run, grade=found.grade)
        if outcome is first or not outruns_the_nodes(self.problem, first.vector, outcome.vector):
            return outcome
        first.run.now.objective = self.algorithm.step(first.run.state)[0].numpy()
        return first

    def with_init(self, vector: Tensor) -> Tensor:
        """The vector with the sites of `init` put in."""
        return self.space.pin(self.space.store(self.space.restore(vector) | self.init))

    def given_start(self) -> Tensor:
        """`init`, with the sites that it leaves out taken from the data."""
        self._check_given_variances()
        if set(self.rows.structure.active) <= set(self.init):
            return self.with_init(self.rows.structure.typical)
        start = self.with_init(pooled(self.sample))
        if not duplicates(self.sample, start[None]).any():
            return start
        # What was given does not tell the components apart, so the rest comes from a search.
        searched = self._search(Limits()).run(None).run.vectors
        return self.with_init(self.ordering.sorted(searched)[0])

    def aligned(self, draws: Tensor, start: Tensor | None) -> Tensor:
        """Posterior draws with one meaning for each label: that of `init`, or else the documented order."""
        draws = self.ordering.aligned(draws, draws[0] if start is None else start)
        return draws if self.init else self.ordering.sorted_like(draws.mean(0), draws)

    def _check_given_variances(self) -> None:
        for site in self.space.having("covariance"):
            is_given = site.name in self.init and site.side == 1
            if is_given and not (site.link.store(self.init[site.name]) > 0).all():
                raise ModelError(
                    f"init['{site.name}'] makes a variance 0. Give positive numbers.", site=site.name
                )

    def _search(self, limits: Limits) -> Search:
        return Search(self.algorithm, self.sample, limits, self.options.seed)

    def _run_from(self, vector: Tensor) -> Outcome:
        state = self.algorithm.state_at(vector[None])
        return Outcome.unopposed(advance(Runs(self.algorithm, state, self.options.limits)))

    def _checked(self, outcome: Outcome) -> Outcome:
        if outcome.grade == Grade.COLLAPSED:
            raise collapse_error(self.rows, outcome.vector, self.task.columns, bool(self.init))
        check_possible(self.rows, outcome.vector, outcome.objective)
        return outcome

    def _as_the_prior_prefers(self, outcome: Outcome) -> Outcome:
        """Where only the prior tells components apart, each order of them is a local optimum."""
        preferred = self.ordering.as_the_prior_prefers(outcome.vector)
        if torch.equal(preferred, outcome.vector):
            return outcome
        found = self._run_from(preferred)
        if not found.beats(outcome):
            return outcome
        return dataclasses.replace(outcome, run=found.run, grade=found.grade)

    def _refitted_in_order(self, outcome: Outcome) -> Outcome:
        """Components can be exchangeable though no swap of cells shows it, as with a reference logit."""
        is_tied_down = self.rows.labels or not self.space.free.all()
        if len(self.rows.latents) != 1 or is_tied_down or not outcome.run.converged:
            return outcome
        if self.ordering.symmetries(outcome.vector):
            return outcome
        (name,) = self.rows.latents
        order = describe_components(self.problem, outcome.vector)[name].means.argsort()
        if order.equal(torch.arange(len(order))):
            return outcome
        swapped = self.sample.answers_at(outcome.vector).marginals[name][:, order]
        starts = self._search(self.options.limits).starts
        state = starts.from_guesses({name: swapped}, starts.pooled)
        if self.sample is not self.problem:  # what fails on the sample need not meet all the rows
            both = torch.cat([state, outcome.run.state])
            on_sample = dataclasses.replace(self.algorithm, problem=self.sample)
            tried = advance(Runs(on_sample, both, Limits(tol=RACING_TOL)), MOST_REFITTING_STEPS // 5)
            means = describe_components(self.sample, tried.state[0])[name].means
            if (
                means.diff() < 0
            ).any() or not tried.objective.diff().abs() < 1e-3 * self.sample.n_observations:
                return outcome
            state = tried.state[:1]
        run = advance(Runs(self.algorithm, state, self.options.limits), MOST_REFITTING_STEPS)
        is_same = abs(float(run.objective) - outcome.objective) < SAME_OPTIMUM / 100
        return dataclasses.replace(outcome, run=run) if run.converged and is_same else outcome
