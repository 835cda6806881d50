"""Assemble a `Result` from a point estimate or from posterior draws."""

import math

import torch
from torch import Tensor

from ..errors import ModelError
from .algorithms.marginals import as_vectors, from_vectors
from .algorithms.vb import VariationalBayes, points_of
from .core import Coordinates
from .diagnostics import findings
from .examining import from_rows, settle
from .optimise import Optimiser
from .order.components import describe_components
from .reading.tracing import isolated
from .search.boundary import with_even_zeros
from .search.degeneracy import Grade
from .search.judging import Outcome
from .search.runs import History
from .task import Result

DRAWS = 4000
MOST_DRAWN_CELLS = 2**22


def affordable_draws(cells: int, fewest: int) -> int:
    """How many posterior draws to keep, when each takes so many numbers."""
    return max(fewest, min(DRAWS, MOST_DRAWN_CELLS // cells))


def _result(optimiser: Optimiser, vector: Tensor, history: History, log_likelihood: float | None) -> Result:
    problem, params = optimiser.problem, optimiser.space.restore(vector)
    if log_likelihood is None:
        log_likelihood = float(problem.expect_at(vector).log_likelihood)
    found = findings.unfinished(history)
    result = Result(params, log_likelihood, optimiser.n_params, problem.n_observations, history, found)
    result.diagnostics = {"is_bound": 1.0} if problem.variational else {}
    if history.path:  # under the labels of the answer
        path = optimiser.ordering.matched(torch.stack([*history.path]).flip(0), vector).flip(0)
        result.path = optimiser.space.restore(path)
    return result


def point_result(
    optimiser: Optimiser,
    vector: Tensor,
    outcome: Outcome | None,
    history: History,
    log_likelihood: float | None = None,
) -> Result:
    """The estimate in order, with its findings. A known `log_likelihood` saves a pass."""
    vector, found = settle(optimiser, vector, outcome, history.converged)
    if history.converged and optimiser.problem.data:
        vector = with_even_zeros(optimiser.problem, vector, keeps_exact=bool(optimiser.init))
    result = _result(optimiser, vector, history, log_likelihood)
    result.findings += found
    space, active = optimiser.space, optimiser.rows.structure.active
    for name, chart in Coordinates(space, vector, space.sites.keys() - active).charts.items():
        if chart.size:  # nothing that this method uses depends on it
            result.params[name] = result.params[name].masked_fill(
                space.sites[name].view(space.free), math.nan
            )
    return result


def posterior_result(
    optimiser: Optimiser, draws: Tensor, history: History, mean: Tensor | None = None
) -> Result:
    """`draws` are [chain, draw, cell], already aligned."""
    space = optimiser.space
    values = space.restore(draws)
    if mean is None:
        mean = space.pin(space.store({name: x.mean((0, 1)) for name, x in values.items()}))
    result = _result(optimiser, mean, history, None)
    result.draws, structure = values, optimiser.rows.structure
    if (
        optimiser.options.keep_path
        and len(history.objectives) == draws.shape[:2].numel()
        and not history.path
    ):
        result.path = space.restore(draws.flatten(0, 1))  # a Markov chain's steps are its draws
    if latents := structure.runner.layout.local:
        # At their posterior means the likelihood is a conditional one, which compares with no other.
        others = [name for name in space.sites if name not in latents]
        result.log_likelihood, result.n_params = math.nan, Coordinates(space, structure.typical, others).size
    result.findings += from_rows(optimiser, mean, describe_components(optimiser.problem, mean), Grade.SOUND)
    return result


def vb_result(optimiser: Optimiser, vb: VariationalBayes, state: Tensor, history: History) -> Result:
    """The mean, the draws and the marginals of the posterior that `state` describes."""
    problem, count = optimiser.rows, affordable_draws(state.shape[1], fewest=100)
    with isolated(optimiser.options.seed):
        vectors = torch.cat([vb.mean(state), vb.draw(state.expand(count, -1)), as_vectors(vb, state)])
    if not problem.structure.holds_at(problem.space.restore(vectors[0])):
        raise ModelError.of(
            "The program is not conjugate near its answer (a clamp, perhaps). Use {option:method='svi'}."
        )
    if not optimiser.init:
        vectors = optimiser.ordering.sorted(vectors)
    result = posterior_result(optimiser, vectors[None, 1 : 1 + count], history, vectors[0])
    result.marginals = from_vectors(problem.space, vectors[1 + count :], points_of(problem.structure))
    return result
