"""What a user should know about an optimum before trusting it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..families.gaussian import Gaussian
from ..order.census import Census
from ..problem import Problem
from ..search.judging import Outcome
from ..search.soundness import Grade, flaws
from .information import Information
from .naming import named

INFORMATION_WORK = 1e7
"""Past this many parameters times numbers per pass, a fit does not examine its information unasked."""
MOST_EXAMINED_PARAMS = 400
FEWEST_TELLING_STARTS = 8
"""With fewer starts, it says little that only one reached the optimum."""
MOST_CELLS_SEARCHED = 2**22
FEWEST_AROUND_A_STRAY = 20


@dataclass(frozen=True)
class Finding:
    """A doubt about a fit: a short `code` to test for, and a `message` with the cause and a remedy."""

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
    """Whether the information is cheap enough to compute unasked."""
    work = n_params * problem.cost * (3 if problem.structure.gradient else 1)
    return 0 < n_params <= MOST_EXAMINED_PARAMS and work <= allowance * INFORMATION_WORK


def from_information(problem: Problem, vector: Tensor) -> list[Finding]:
    """A saddle point, or the sites that the data do not identify."""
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
    """An optimum that only one of many starts reached."""
    if outcome.starts < FEWEST_TELLING_STARTS or outcome.support > 1:
        return []
    message = (
        f"Only one of {outcome.starts} starts reached this optimum, so a better one may exist. Raise starts."
    )
    return [Finding("rare-optimum", message)]


def thin_components(
    problem: Problem, vector: Tensor, grade: Grade, census: dict[str, Census]
) -> list[Finding]:
    """Components that are thin, or that exist only to hold a row or three."""
    name, (counts, _) = next(iter(census.items()))
    suspects = torch.zeros(len(counts), dtype=torch.bool)
    held = counts / problem.unit_weight
    if len(census) == 1 and held.sum() >= 10 * len(counts):
        suspects = (held > 0.9) & (held < (held.sum() / 100).clamp(1.5, 3.5))
    if grade == Grade.THIN:
        expected = problem.expect_at(vector)
        for thin, _ in flaws(problem, expected, expected.objective.isfinite()).values():
            if thin.shape[1] == len(counts):
                suspects |= thin[0]
            elif thin.any():  # the factor's states are not this latent's values
                suspects |= counts == counts.min()
    found = []
    for k in suspects.nonzero()[:, 0].tolist():
        own = problem.answers_at(vector).marginals[name][0, k]
        if own.max() < 0.9 and grade != Grade.THIN:
            continue
        rows = named(problem, (own >= min(0.5, float(own.max()))).nonzero()[:, 0], len(own))
        advice = "It may be an accident of the data: check them, or use fewer components."
        message = f"Component {k} has a count of only {counts[k]:.1f}, from {rows}. {advice}"
        found.append(Finding("thin-component", message))
    return found


def empty_components(census: dict[str, Census]) -> list[Finding]:
    """Not a weight that fades toward 0, but a component that no row reaches at all."""
    advice = "so the data say nothing of its parameters. Use fewer components, or another start."
    return [
        Finding("not-identifiable", f"No row falls in component {k} of '{name}', {advice}")
        for name, each in census.items()
        for k in (each.counts == 0).nonzero()[:, 0].tolist()
    ]


def stray_rows(problem: Problem, vector: Tensor) -> list[Finding]:
    """A row that alone makes a component wide, as a code like -9999 does. Only a column's extremes can."""
    found, point = [], problem.space.point(vector[None])
    for part in problem.data:
        for factor in part.factors:
            is_plain = isinstance(factor, Gaussian) and not factor.is_live and factor.contexts is None
            if not is_plain or len(factor.value) > 1 or factor.value.numel() > MOST_CELLS_SEARCHED:
                continue
            assert isinstance(factor, Gaussian)
            x = factor.value[0]
            rows = (x - x.nanmean(1, keepdim=True)).abs_().nan_to_num_().argmax(1).unique()
            extremes = factor.take(rows)
            state = extremes.log_density(point, {})[0].argmax(0)
            squares = extremes.residuals(point, {})[0, state, :, torch.arange(len(rows))].square()
            ratios = (
                (squares / factor.covariances(point, {})[0, state].diagonal(0, -2, -1)).flatten(1).amax(1)
            )
            if ratios.max() < 0.9 * FEWEST_AROUND_A_STRAY:
                continue
            counts = problem.expect_at(vector).entries[factor.name].counts[0, state]
            weights = torch.ones(x.shape[1]) if part.weights is None or not part.splits else part.weights
            is_stray = (ratios * weights[rows] > 0.9 * counts) & (counts >= FEWEST_AROUND_A_STRAY)
            found += named(problem, rows[is_stray], x.shape[1]).numbers.tolist()
    advice = "Check it: if it is a code for a missing value, write NaN."
    return [
        Finding("thin-component", f"A component owes its spread almost wholly to row {row}. {advice}")
        for row in found
    ]
