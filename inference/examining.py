"""Put a point estimate in order, and find what a user should know about it."""

from torch import Tensor

from .diagnostics import findings
from .diagnostics.attraction import attracts
from .diagnostics.findings import Finding
from .em import EM
from .optimise import Optimiser
from .order.components import Components, describe_components
from .problem import Problem
from .search.degeneracy import Grade, duplicates
from .search.iteration import advance
from .search.judging import SAME_OPTIMUM, Outcome, grade
from .search.multistart import Search
from .search.runs import Limits, Runs

SAMPLE_ALLOWANCE = 5
INTEGRAL_ALLOWANCE = 0.5
"""Such a fit takes a few dozen passes in all, so a larger check would double its time."""
CONFIRMING_ALLOWANCE = 100
"""How many times the usual work may go into checking a suspicion."""


def settle(
    optimiser: Optimiser, vector: Tensor, outcome: Outcome | None, converged: bool
) -> tuple[Tensor, list[Finding]]:
    """The vector in the documented order, unless `init` set one, and its findings."""
    if optimiser.init and not converged:
        return vector, []
    components, unsorted = describe_components(optimiser.problem, vector), vector
    if not optimiser.init:
        vector = optimiser.ordering.sorted(vector[None], components)[0]
    found = from_rows(optimiser, vector, components, outcome.grade if outcome else Grade.SOUND)
    if converged:
        found += (
            findings.separation(optimiser.problem, vector)
            or _from_curvature(optimiser, vector, unsorted)
            or findings.empty_components(components)
        )
    if converged and outcome:
        found += findings.rare_optimum(outcome)
    return vector, found


def from_rows(
    optimiser: Optimiser, vector: Tensor, components: dict[str, Components], its_grade: Grade
) -> list[Finding]:
    """The findings that name rows. A sample of partitions holds their outlying rows, so it will do."""
    if not components:
        return []
    rows = optimiser.rows.held
    return findings.thin_components(rows, vector, its_grade, components) or findings.stray_rows(rows, vector)


def _from_curvature(optimiser: Optimiser, vector: Tensor, unsorted: Tensor) -> list[Finding]:
    """The E-step is at hand for the `unsorted` vector, which will do where no component is named."""
    problem, n_params = optimiser.problem, optimiser.n_params
    if not optimiser.algorithm.is_smooth or problem.ridge is not None:
        return []  # neither ends where the gradient is 0
    has_twins = optimiser.init and duplicates(optimiser.rows, vector[None]).any()
    if has_twins and _gains_by_parting(optimiser, vector):
        return [findings.SADDLE]
    is_whole = optimiser.sample is problem
    allowance = SAMPLE_ALLOWANCE if is_whole and not optimiser.init else 1.0
    if is_whole and problem.integrals and not problem.structure.gradient:
        allowance = INTEGRAL_ALLOWANCE
    if not problem.is_streamed and findings.can_examine(problem, n_params, allowance):
        return [] if attracts(problem, unsorted) else findings.from_information(problem, vector)
    if not (is_whole or optimiser.init) and findings.can_examine(
        optimiser.sample, n_params, SAMPLE_ALLOWANCE
    ):
        return _confirmed(optimiser, vector, _from_sample(optimiser.sample, vector))
    return []


def _confirmed(optimiser: Optimiser, vector: Tensor, suspected: list[Finding]) -> list[Finding]:
    """A sample may lack the very rows that identify a parameter, so all the rows decide if they can."""
    sample = optimiser.sample
    if not suspected:
        return []
    share = min(1, sum(part.rows for part in sample.data) / optimiser.problem.n_observations)
    if findings.can_examine(sample, optimiser.n_params, allowance=CONFIRMING_ALLOWANCE * share):
        return findings.from_information(optimiser.problem, vector)
    return [Finding(each.code, f"Judged by a sample of the rows: {each.message}") for each in suspected]


def _gains_by_parting(optimiser: Optimiser, vector: Tensor) -> bool:
    """Between identical components the curvature can vanish, so only a short search shows a saddle."""
    em = EM(optimiser.problem)
    parted = Search(em, optimiser.sample, Limits(max_iter=200), seed=0).run(starts=8)
    return parted.objective > float(em.e_step(vector[None]).objective) + SAME_OPTIMUM


def _from_sample(sample: Problem, vector: Tensor) -> list[Finding]:
    """What the data cannot identify, a sample of them cannot either, at its own nearby optimum."""
    run = advance(Runs(EM(sample), vector[None], Limits(max_iter=100)))
    if not run.converged.all() or grade(run) != Grade.SOUND or attracts(sample, run.state[0]):
        return []
    return [each for each in findings.from_information(sample, run.state[0]) if each != findings.SADDLE]
