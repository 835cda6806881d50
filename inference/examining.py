"""Put a point estimate in order, and find what a user should know about it."""

from torch import Tensor

from . import findings
from .census import take_census
from .em import EM
from .findings import Finding
from .optimise import Optimiser
from .search.climb import Climb, Limits
from .search.soundness import Grade, twins
from .search.tournament import SAME_OPTIMUM, Outcome, Search, grade


def settle(
    optimiser: Optimiser, vector: Tensor, outcome: Outcome | None, converged: bool
) -> tuple[Tensor, list[Finding]]:
    found, problem = [], optimiser.problem
    census = take_census(problem, vector) if converged or not optimiser.init else {}
    if not optimiser.init:
        vector = optimiser.ordered(vector[None], census)[0]
    if census and optimiser.task.partitions is None:
        found += findings.thin_components(
            optimiser.rows, vector, outcome.grade if outcome else Grade.SOUND, census
        )
    if converged:
        is_stationary = not optimiser.method.hard and problem.ridge is None
        found += (_from_curvature(optimiser, vector) if is_stationary else []) or findings.empty_components(
            census
        )
        found += findings.rare_optimum(outcome) if outcome else []
    return vector, found


def _from_curvature(optimiser: Optimiser, vector: Tensor) -> list[Finding]:
    problem, n_params = optimiser.problem, optimiser.n_params
    if optimiser.init and twins(optimiser.rows, vector[None]).any():
        # Between identical components the curvature can vanish, so see whether parting them gains.
        parted = Search(EM(problem), optimiser.sample, Limits(max_iter=200), 0).run(8)
        if parted.climb.objective > EM(problem).e_step(vector[None]).objective + SAME_OPTIMUM:
            return [findings.SADDLE]
    if optimiser.task.partitions is None and findings.can_examine(problem, n_params):
        return findings.from_information(problem, vector)
    if optimiser.init or not findings.can_examine(optimiser.sample, n_params, allowance=5):
        return []
    # What the data cannot identify, a sample of them cannot either, at its own nearby optimum.
    climb = Climb(EM(optimiser.sample), vector[None], Limits(max_iter=100)).advance()
    is_sound = climb.converged.all() and grade(climb) == Grade.SOUND
    found = findings.from_information(optimiser.sample, climb.state[0]) if is_sound else []
    return [finding for finding in found if finding != findings.SADDLE]
