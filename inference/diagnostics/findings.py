"""What a user should know about an optimum before trusting it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import Message
from ..core import Point
from ..families.gaussian.factor import gaussians
from ..order.components import Components
from ..problem import Problem
from ..search.degeneracy import Grade, degeneracies
from ..search.infinity import runaways
from ..search.judging import Outcome
from ..search.runs import History
from .information import Information, is_plainly_identified
from .naming import named
from .separation import find_separation

INFORMATION_WORK = 1e7
"""Past this many parameters times numbers per pass, a fit does not examine its information unasked."""
MOST_EXAMINED_PARAMS = 400
FEWEST_TELLING_STARTS = 8
"""With fewer starts, it says little that only one reached the optimum."""
MOST_CELLS_SEARCHED = 2**22
FEWEST_AROUND_A_STRAY = 20


@dataclass(frozen=True)
class Finding:
    """A warning about a fit: a short `code` to test for, and a `message` with the cause and a remedy."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def unfinished(history: History) -> list[Finding]:
    """Why a fit has not converged, if it has not."""
    steps = len(history.objectives)
    if history.decreased:
        message = (
            f"The objective fell at step {steps}, which no right M-step allows, so the fit stopped there. If "
            "you have added a family or an update, check its statistics; otherwise please report this."
        )
        return [Finding("decreased", message)]
    message = Message(
        "The fit stopped at its cap of {steps} iterations. Raise {option:max_iter}.", steps=steps
    )
    return [] if history.converged else [Finding("not-converged", message)]


SADDLE = Finding(
    "saddle",
    Message(
        "The fit ended at a saddle point, not a maximum: components that start alike stay alike. "
        "Start them apart, or leave out {option:init}."
    ),
)


def can_examine(problem: Problem, n_params: int, allowance: float = 1.0) -> bool:
    """Whether the information is cheap enough to compute unasked."""
    work = n_params * problem.cost * (3 if problem.structure.gradient else 1)
    return 0 < n_params <= MOST_EXAMINED_PARAMS and work <= allowance * INFORMATION_WORK


def from_information(problem: Problem, vector: Tensor) -> list[Finding]:
    """A saddle point, the sites that the data do not identify, or the variances that are 0."""
    if problem.integrals and problem.structure.gradient and is_plainly_identified(problem, vector):
        return []
    found = Information(problem, vector)
    if found.is_saddle:
        return [SADDLE]
    edge = (
        f"The likelihood is highest where {' and '.join(found.at_zero)} is 0 or singular, so that has no "
        "standard error, and the others hold it there. A model with fewer latents may fit as well."
    )
    boundary = [Finding("boundary", edge)] if found.at_zero else []
    names = ", ".join(f"'{name}'" for name in found.unidentified())
    message = (
        f"The data do not identify {names}: other values fit just as well. "
        "Use fewer components, fix some parameters, or collect more per row."
    )
    return [Finding("not-identifiable", message)] if names else boundary


def rare_optimum(outcome: Outcome) -> list[Finding]:
    """An optimum that only one of many starts reached."""
    if outcome.starts < FEWEST_TELLING_STARTS or outcome.support > 1:
        return []
    message = f"Only one of {outcome.starts} starts reached this optimum, so a better one may exist."
    return [Finding("rare-optimum", Message("{message} Raise {option:starts}.", message=message))]


def thin_components(
    problem: Problem, vector: Tensor, grade: Grade, components: dict[str, Components]
) -> list[Finding]:
    """Components that are thin, or that exist only to hold a row or three."""
    name, (counts, _) = next(iter(components.items()))
    suspects = torch.zeros(len(counts), dtype=torch.bool)
    held = counts / problem.unit_weight
    if len(components) == 1 and held.sum() >= 10 * len(counts):
        suspects = (held > 0.9) & (held < (held.sum() / 100).clamp(1.5, 3.5))
    if grade == Grade.THIN:
        expected = problem.expect_at(vector)
        for thin, _ in degeneracies(problem, expected, expected.objective.isfinite()):
            if thin.shape[1] == len(counts):
                suspects |= thin[0]
            elif thin.any():  # the factor's states are not this latent's values
                suspects |= counts == counts.min()
    found = []
    for k in suspects.nonzero()[:, 0].tolist():
        own = problem.answers_at(vector).marginals[name][0, k]
        if own.max() < 0.9 and grade != Grade.THIN:
            continue
        rows = named(problem, (own >= min(0.5, float(own.max()))).nonzero()[:, 0], len(own)).words
        advice = "It may be an accident of the data: check them, or use fewer components."
        message = Message(
            "Component {k} has a count of only {count:.1f}, from {rows}. {remedy}",
            k=k,
            count=float(counts[k]),
            rows=rows,
            remedy=advice,
        )
        found.append(Finding("thin-component", message))
    return found


def empty_components(components: dict[str, Components]) -> list[Finding]:
    """Not a weight that fades toward 0, but a component that no row reaches at all."""
    advice = "so the data say nothing of its parameters. Use fewer components, or another start."
    return [
        Finding(
            "not-identifiable",
            Message("No row falls in component {k} of '{site}', {remedy}", k=k, site=name, remedy=advice),
        )
        for name, each in components.items()
        for k in (each.counts == 0).nonzero()[:, 0].tolist()
    ]


def stray_rows(problem: Problem, vector: Tensor) -> list[Finding]:
    """A row that alone makes a component wide, as a code like -9999 does. Only a column's extremes can."""
    found, point = [], Point(vector[None])
    for part in problem.data:
        for factor in gaussians(part.factors, "mean"):
            is_plain = (
                factor.is_observed and factor.is_normal and not factor.requests and factor.contexts is None
            )
            if not is_plain or len(factor.value) > 1 or factor.value.numel() > MOST_CELLS_SEARCHED:
                continue
            x = factor.value[0]
            rows = (x - x.nanmean(1, keepdim=True)).abs_().nan_to_num_().argmax(1).unique()
            extremes = factor.take(rows)
            state = extremes.log_density(point)[0].argmax(0)
            squares = extremes.residuals(point)[0, state, :, torch.arange(len(rows))].square()
            ratios = (squares / factor.covariance(point)[0, state].diagonal(0, -2, -1)).flatten(1).amax(1)
            if ratios.max() < 0.9 * FEWEST_AROUND_A_STRAY:
                continue
            counts = problem.expect_at(vector).entries[factor.name].counts[0, state]
            weights = torch.ones(x.shape[1]) if part.weights is None or not part.splits else part.weights
            is_stray = (ratios * weights[rows] > 0.9 * counts) & (counts >= FEWEST_AROUND_A_STRAY)
            found += named(problem, rows[is_stray], x.shape[1]).numbers.tolist()
    advice = "Check it: if it is a code for a missing value, write NaN."
    message = "A component owes its spread almost wholly to row {row}. " + advice
    return [Finding("thin-component", Message(message, row=row)) for row in found]


def separation(problem: Problem, vector: Tensor) -> list[Finding]:
    """Coefficients along which the likelihood rises for ever, as probabilities or rates go to 0."""
    if running := runaways(problem, vector):
        message = Message(
            "There is separation: the likelihood does not fall as {names} grows without bound, since a "
            "latent or a covariate all but decides an outcome. The log likelihood is good to about "
            "{error:.1g}. Drop that outcome or covariate, or use {option:method='map-em'}.",
            error=max(1e-4, problem.error),
            names=" and ".join(running),
        )
        return [Finding("separation", message)]
    moving = find_separation(problem, vector).moving
    names = [name for name, site in problem.space.sites.items() if moving[site.cells].any()]
    message = Message(
        "There is separation: the likelihood keeps rising as {names} grows, since some covariate values all "
        "but decide the outcome. The fit stopped where nothing more was to gain. Merge or drop that "
        "covariate, or use {option:method='map-em'}.",
        names=" and ".join(map(repr, names)),
    )
    return [Finding("separation", message)] if names else []
