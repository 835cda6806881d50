"""Assemble a `Result` from a point estimate or from posterior draws."""

from torch import Tensor

from . import findings
from .optimise import Optimiser
from .search.tournament import Outcome
from .task import Result

DRAWS = 4000


def _result(
    optimiser: Optimiser,
    vector: Tensor,
    history: list[float],
    times: list[float],
    converged: bool,
    known: float | None,
) -> Result:
    problem, space = optimiser.problem, optimiser.space
    log_likelihood = (
        float(problem.expect(space.point(vector[None])).log_likelihood) if known is None else known
    )
    return Result(
        space.restore(vector),
        log_likelihood,
        optimiser.n_params,
        problem.n_observations,
        history,
        times,
        converged,
        [],
    )


def point_result(
    optimiser: Optimiser,
    vector: Tensor,
    outcome: Outcome | None,
    history: list[float],
    times: list[float],
    converged: bool,
    log_likelihood: float | None = None,
) -> Result:
    vector, found = optimiser.settle(vector, outcome, converged)
    result = _result(optimiser, vector, history, times, converged, log_likelihood)
    result.findings = ([] if converged else [findings.not_converged(len(history))]) + found
    return result


def posterior_result(
    optimiser: Optimiser,
    draws: Tensor,
    history: list[float],
    times: list[float],
    converged: bool,
    mean: Tensor | None = None,
) -> Result:
    """`draws` are [chain, draw, cell], already aligned."""
    space = optimiser.space
    values = space.restore(draws)
    if mean is None:
        mean = space.pin(space.store({name: x.mean((0, 1)) for name, x in values.items()}))
    result = _result(optimiser, mean, history, times, converged, None)
    result.draws = values
    return result
