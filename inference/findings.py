"""What a user should know about an optimum before trusting it."""

from dataclasses import dataclass

from torch import Tensor

from .collapse import is_continuous, list_rows
from .information import Information
from .latents.mixture import Posterior
from .problem import Problem
from .search.soundness import Grade, flaws
from .search.tournament import Outcome

INFORMATION_WORK = 5e7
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


def can_examine(problem: Problem, n_params: int) -> bool:
    return 0 < n_params <= 400 and n_params * problem.cost <= INFORMATION_WORK / (
        10 if problem.structure.gradient else 1
    )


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


def thin_components(problem: Problem, vector: Tensor, grade: Grade, answers: Posterior) -> list[Finding]:
    """Components that are thin, or that exist only to hold one row."""
    if len(problem.latents) != 1 and grade != Grade.THIN:
        return []
    name = next(iter(problem.latents))
    part = next(part for part in problem.data if name in part.latents.latents)
    responsibilities = answers.marginals[name][0]
    counts = (
        responsibilities * (1 if part.weights is None else part.latents.per_row(part.weights, name))
    ).sum(1)
    suspects = (counts < 1.5) & (responsibilities.amax(1) > 0.9) & (counts.sum() >= 10 * len(counts))
    suspects &= any(map(is_continuous, part.factors))
    if grade == Grade.THIN:
        expected = problem.expect(problem.space.point(vector[None]))
        for thin, _ in flaws(problem, expected, expected.objective.isfinite()).values():
            suspects |= thin[0] if thin.shape[1] == len(counts) else counts == counts.min()
    return [
        Finding(
            "thin-component",
            f"Component {k} rests on about {counts[k]:.1f} rows' weight, mostly "
            f"{list_rows(responsibilities[k].topk(max(1, int((responsibilities[k] > 0.5).sum()))).indices.sort().values)}. "
            "It may be an accident of those rows: check them, or use fewer components.",
        )
        for k in suspects.nonzero()[:, 0].tolist()
    ]
