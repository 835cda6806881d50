"""What a user should know about an optimum before trusting it."""

from dataclasses import dataclass

from torch import Tensor

from .census import Census
from .collapse import list_rows
from .information import Information
from .problem import Problem
from .search.soundness import Grade, flaws
from .search.tournament import Outcome

INFORMATION_WORK = 1e7
"""Past this many parameters times numbers per pass, a fit does not examine its information unasked."""


@dataclass(frozen=True)
class Finding:
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def not_converged(steps: int) -> Finding:
    return Finding("not-converged", f"The fit stopped at its cap of {steps} iterations. Raise max_iter.")


SADDLE = Finding(
    "saddle",
    "The fit ended at a saddle point, not a maximum: components that start alike stay alike. "
    "Start them apart, or leave out init.",
)


def can_examine(problem: Problem, n_params: int, allowance: float = 1.0) -> bool:
    work = n_params * problem.cost * (3 if problem.structure.gradient else 1)
    return 0 < n_params <= 400 and work <= allowance * INFORMATION_WORK


def from_information(problem: Problem, vector: Tensor) -> list[Finding]:
    found = Information(problem, vector)
    if found.is_saddle:
        return [SADDLE]
    names = ", ".join(f"'{name}'" for name in found.unidentified())
    message = (
        f"The data do not identify {names}: other values fit just as well. "
        "Use fewer components, fix some parameters, or collect more per row."
    )
    return [Finding("not-identifiable", message)] if names else []


def rare_optimum(outcome: Outcome) -> list[Finding]:
    if outcome.starts < 8 or outcome.support > 1:
        return []
    message = (
        f"Only one of {outcome.starts} starts reached this optimum, so a better one may exist. Raise starts."
    )
    return [Finding("rare-optimum", message)]


def thin_components(
    problem: Problem, vector: Tensor, grade: Grade, census: dict[str, Census]
) -> list[Finding]:
    """Components that are thin, or that exist only to hold one row."""
    name, (counts, _) = next(iter(census.items()))
    suspects = (counts > 0.9) & (counts < 1.5) & (counts.sum() >= 10 * len(counts))
    suspects &= len(census) == 1 and any(factor.is_continuous for factor in problem.structure.factors)
    point = problem.space.point(vector[None])
    if grade == Grade.THIN:
        expected = problem.expect(point)
        for thin, _ in flaws(problem, expected, expected.objective.isfinite()).values():
            suspects |= thin[0] if thin.shape[1] == len(counts) else (counts == counts.min()) & thin.any()
    found = []
    for k in suspects.nonzero()[:, 0].tolist():
        own = problem.answers(point).marginals[name][0, k]
        if own.max() < 0.9 and grade != Grade.THIN:
            continue
        rows = list_rows((own >= min(0.5, float(own.max()))).nonzero()[:, 0])
        advice = "It may be an accident of the data: check them, or use fewer components."
        found.append(
            Finding(
                "thin-component", f"Component {k} has a count of only {counts[k]:.1f}, from {rows}. {advice}"
            )
        )
    return found


def empty_components(census: dict[str, Census]) -> list[Finding]:
    """Not a weight that fades toward 0, but a component that no row reaches at all."""
    advice = "so the data say nothing of its parameters. Use fewer components, or another start."
    return [
        Finding("not-identifiable", f"No row falls in component {k} of '{name}', {advice}")
        for name, each in census.items()
        for k in (each.counts == 0).nonzero()[:, 0].tolist()
    ]
