"""Questions to a model at known parameters: densities, responsibilities, errors, the free energy."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce

import torch
from torch import Tensor

from ..distributions import IMPOSSIBLE
from ..errors import DataError, ModelError
from .core import Part, Point, Rule, Values
from .core.latents import Wanted
from .core.tensors import generator, own_autograd
from .data.sample import subsample
from .labelling import choose_latent, make_problem
from .latents.admixture import Admixture
from .order.ordering import Ordering
from .order.rotation import continuous_moments
from .passes import is_worth_compiling
from .problem import Problem
from .task import Task

ZERO_DENSITY = 0.99 * IMPOSSIBLE
"""A row's log density below this is log 0, and not merely that of a far outlier."""
DRAWS_WORTH_A_FIT = 500
"""So many passes over the rows repay loading the kernels, as those of a fit do."""


def _compiled(problem: Problem, point: Point, wanted: Wanted) -> tuple[Tensor, Tensor] | None:
    """The answer of a kernel, if one serves. Overflow and impossible rows are left to the reference pass."""
    if len(problem.data) != 1 or not problem.compiles(problem.data[0]):
        return None
    (its_pass,) = problem.planned(_data_alone).passes
    found = its_pass.by_row(problem.computed_at(point), wanted)
    return found if found and found[0].min() > ZERO_DENSITY else None


def _data_alone(problem: Problem) -> Problem:
    return problem.with_parts(problem.data)


def log_marginals(problem: Problem, point: Point) -> Tensor:
    """[batch, unit]."""
    return found[0] if (found := _compiled(problem, point, "logs")) else problem.answers(point).log_marginal


class AtPoint:
    """A problem at one value of its parameters."""

    def __init__(self, problem: Problem, vector: Tensor) -> None:
        self.problem, self.point = problem, Point(vector[None])

    @property
    def _shares(self) -> Admixture | None:
        latents = self.problem.variational
        return latents if isinstance(latents, Admixture) else None

    def part_of(self, site: str | None) -> tuple[Part, str]:
        """The part and the name of the latent that `site` means."""
        name = choose_latent(self.problem.latents, site)
        return self.problem.part_with(name), name

    def _by_row(self, part: Part, name: str, marginal: Tensor) -> Tensor:
        rows, steps = marginal[0].T, len(part.latents.sites[name].steps)
        if steps:
            return rows.unflatten(0, (steps, -1)).transpose(0, 1).squeeze(0)
        return rows[part.latents.shown(name)]

    def _compiled(self, site: str | None, wanted: Wanted) -> Tensor | None:
        if self.problem.variational:
            return None
        part, name = self.part_of(site)
        found = not part.latents.sites[name].steps and _compiled(self.problem, self.point, wanted)
        return found[1][part.latents.shown(name)] if found else None

    def log_prob(self) -> Tensor:
        """Each unit's log density, with the latents summed out."""
        logs = log_marginals(self.problem, self.point)[0]
        return logs.masked_fill(logs < ZERO_DENSITY, -torch.inf)

    def probabilities(self, site: str | None, hard: bool = False) -> Tensor:
        """[row, value]; for the steps of a loop, [row, step, value]."""
        if (shares := self._shares) and site in [source.latent or "" for source in shares.sources]:
            point = self.problem.expect(self.point).point
            assert site and point.beliefs is not None
            return shares.memberships(self.problem.parts[0], point, point.beliefs, site)
        if not hard and (found := self._compiled(site, "probabilities")) is not None:
            return found
        part, name = self.part_of(site)
        # One latent of several gets its own most probable value; a chain gets its most probable path.
        hard = hard and (part.latents.is_sequence or bool(part.latents.sites[name].steps))
        answers = self.problem.answers(self.point, "max" if hard else "mean")
        impossible = (answers.log_marginal[0] < ZERO_DENSITY).nonzero()
        if len(impossible):
            raise DataError.of(
                "Row {row} has probability 0 under every component. Correct it if it is a stray value; "
                "otherwise check each component's support, and any zeros in init and fixed.",
                row=int(impossible[0]),
            )
        steps = part.latents.sites[name].steps
        if site in steps and site != name:
            return answers.marginals[name][0].T.chunk(len(steps))[steps.index(site)]
        return self._by_row(part, name, answers.marginals[name])

    def is_continuous(self, site: str | None) -> bool:
        """Whether `site` means a continuous latent. By default it is the discrete one, if there is any."""
        if self._shares:
            return site == self._shares.name
        variables = self.problem.structure.variables
        return bool(variables) and (site in variables or not self.problem.latents)

    def moments(self, site: str | None) -> tuple[Tensor, Tensor]:
        """The posterior mean and standard deviation of a continuous latent, in its own shape."""
        if (shares := self._shares) and site in (None, shares.name):
            assert shares.anchor.beliefs is not None
            return shares.moments(shares.anchor.beliefs)
        variables = self.problem.structure.variables
        if site not in variables and (site is not None or len(variables) != 1):
            names = ", ".join(variables) or "it has none"
            raise ModelError.of(
                "Use {option:site=} to name a continuous latent of the model: {names}.", names=names
            )
        variable = variables[site or next(iter(variables))]
        mean, variance = (variable.view(x[0]) for x in continuous_moments(self.problem, self.point))
        shown = slice(int(variable.lead_in), None)
        return (
            (mean[..., shown, :], variance[..., shown, :].sqrt())
            if variable.lead_in
            else (mean, variance.sqrt())
        )

    def predictions(self, site: str | None) -> Tensor:
        return self.moments(site)[0] if self.is_continuous(site) else self.components(site)

    def spreads(self, site: str | None) -> Tensor:
        return self.moments(site)[1]

    def components(self, site: str | None) -> Tensor:
        """Each row's most probable value; along a chain, the most probable path."""
        found = self._compiled(site, "values")
        return self.probabilities(site, hard=True).max(-1).indices if found is None else found

    def filtered(self, site: str | None) -> Tensor:
        """A chain's state probabilities [step, state], given only the steps so far."""
        part, name = self.part_of(site)
        chain = dataclasses.replace(part.latents, compiled=self.problem.compiles(part))
        return self._by_row(part, name, chain.filtered(part.logs(self.point)))

    def forecast(self, steps: int, site: str | None) -> Tensor:
        """[sequence, step ahead, state]."""
        filtered, (part, name) = self.filtered(site), self.part_of(site)
        moves = part.factors[1].log_density(self.point)[0]
        if moves.shape[1] > 1:
            raise ModelError("The transitions change from step to step, so those to come are unknown.")
        units = part.latents.per_row(torch.arange(part.latents.units))[part.latents.shown(name)]
        ahead = [filtered[units.bincount().cumsum(0) - 1]]
        for _ in range(steps):
            ahead.append(ahead[-1] @ moves.exp().view(part.states, -1))
        return torch.stack(ahead[1:], 1)


class Fixed(AtPoint):
    """A task with every parameter held at a value."""

    @own_autograd()
    def __init__(self, task: Task, params: Mapping[str, object]) -> None:
        found = dataclasses.replace(task.given(params), fixed=params).traced(priors=False)
        structure = found.read()
        missing = [name for name in found.values if name not in found.fixed or name in structure.active]
        if missing:  # one that a fit left unestimated is NaN, and no density depends on it
            raise ModelError(
                f"No value was given for '{missing[0]}'. Give every parameter: {', '.join(found.values)}.",
                site=missing[0],
            )
        self.traced = found
        problem = make_problem(structure, task.weights, task.labels, task.device)
        super().__init__(problem, problem.structure.typical)
        problem.refine(self.point.value[0])


def read_at(read: Callable[..., Problem], values: Values) -> tuple[Problem, Tensor]:
    """The problem, read so that its tables hold at the first of the values; and their vectors."""
    problem = read(checkpoints=())
    values = problem.structure.completed(values)
    vectors = problem.space.store(values)
    first = problem.space.restore(vectors.flatten(0, -2)[0] if vectors.dim() > 1 else vectors)
    if not problem.structure.holds_at(first):
        problem = read(checkpoints=[first])
    problem.refine(problem.space.store(first))
    return problem, problem.space.store(values)


def _at_each_draw(task: Task, draws: Values) -> Iterator[Tensor]:
    """[draw, unit] with the latents summed out, a batch of draws at a time."""
    found = dataclasses.replace(task.given(draws), fixed=None).traced(priors=False)
    problem, vectors = read_at(partial(task.problem_from, found, any_sites=True), draws)
    vectors, part = vectors.flatten(0, 1), problem.data[0]
    if is_worth_compiling(part, part.rows * len(vectors) // DRAWS_WORTH_A_FIT):
        problem = dataclasses.replace(problem, compiled=True)
    return (log_marginals(problem, point) for point in problem.in_batches(vectors))


@own_autograd()
def pointwise_log_likelihood(task: Task, draws: Values) -> Tensor:
    """[chain, draw, unit]."""
    shape, first, found = next(iter(draws.values())).shape[:2], 0, torch.empty(0)
    for logs in _at_each_draw(task, draws):
        found = found if first else logs.new_empty(shape.numel(), logs.shape[1])
        found[first : first + len(logs)], first = logs, first + len(logs)
    return found.unflatten(0, shape)


@own_autograd()
def predictive_log_prob(task: Task, draws: Values) -> Tensor:
    """The log of each unit's density, averaged over the draws."""
    total = reduce(torch.logaddexp, (logs.logsumexp(0) for logs in _at_each_draw(task, draws)))
    return total - math.log(next(iter(draws.values())).shape[:2].numel())


@own_autograd()
def classification_log_likelihood(task: Task, params: Values) -> float:
    """log p(x, z) at the most probable z."""
    problem, vector = read_at(partial(task.given(params).problem, False, any_program=True), params)
    return float(problem.compact().expect_at(vector, Rule("max")).log_likelihood)


@own_autograd()
def relabelled(task: Task, values: Values, reference: Values) -> Values:
    """A batch of estimates, relabelled alike so that the first matches the reference."""
    problem, vectors = read_at(partial(task.given(values).problem, False, any_program=True), values)
    ordering = Ordering(problem, subsample(problem.held.compact(), generator(0)), problem.labels)
    moved = ordering.matched(
        vectors, problem.space.store(reference).where(~problem.space.store(reference).isnan(), vectors[0])
    )
    found = values if moved.equal(vectors) else problem.space.restore(moved)
    return {name: x.where(~values[name].isnan(), torch.nan) for name, x in found.items()}
