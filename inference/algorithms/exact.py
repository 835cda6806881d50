"""The true posterior of a tiny conjugate model, by summing over every assignment of the latents.

Given an assignment, one variational update is the exact posterior, and its bound the exact evidence.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ...errors import DataError, ModelError
from ..core import Latent, Part, Point, Potentials, Rule
from ..core.tensors import FLOAT
from ..problem import Problem
from ..reading.tracing import isolated
from .pooled import pooled
from .vb import VariationalBayes

MOST_ASSIGNMENTS = 2**20
LARGEST_BATCH = 8192


def check_size(latents: dict[str, Latent], copies: float = 1.0) -> None:
    """Refuse latents with too many assignments, when each row counts as so many `copies`."""
    bits = copies * sum(latent.rows * math.log2(latent.size) for latent in latents.values())
    if bits > math.log2(MOST_ASSIGNMENTS) + 1e-9:
        raise DataError.of(
            "Method 'exact' would sum over about 10^{digits:.0f} assignments; its limit is {limit:,} "
            "(20 rows of two components). Use fewer rows, or {option:method='nuts'} or 'vb'.",
            digits=bits * math.log10(2),
            limit=MOST_ASSIGNMENTS,
        )


def _repeated(part: Part) -> Part:
    """Each copy of a row has a latent of its own, so frequencies are spelt out."""
    if part.weights is None:
        return part
    if not part.splits or (part.weights != part.weights.round()).any():
        raise ModelError(
            "Method 'exact' takes only whole-number weights on independent rows. Use 'nuts' or 'vb'."
        )
    check_size(part.latents.sites, float(part.weights.mean()))
    rows = torch.arange(part.rows).repeat_interleave(part.weights.long())
    return part.take(rows, torch.ones(len(rows), dtype=FLOAT))


def _check_separable(vb: VariationalBayes) -> None:
    """Refuse a model whose posterior, even given the latents, is not of the variational form."""
    plan, space = vb.normal.plan, vb.problem.space
    for factor, active, groups in zip(plan.factors, plan.active, plan.groups, strict=True):
        missing = factor.value.isnan()
        if (missing.any(-1) & ~missing.all(-1)).any() or not factor.is_normal:
            raise ModelError(
                f"With '{factor.name}' heavy-tailed or partly missing, the posterior has no closed form. "
                f"Use 'nuts'.",
                site=factor.name,
            )
        loose = active.any(-1) & (factor.closed_form("covariance").cells[..., 0, 0] < space.size)
        if loose.any() and not vb.normal.is_coupled[groups[loose]].all():
            cell = int(factor.closed_form("mean").cells[loose].min())
            name = next(name for name, site in space.sites.items() if site.offset <= cell < site.cells.stop)
            raise ModelError.of(
                "The prior of '{site}' is conjugate only given the variance, so there is no exact "
                "evidence. Scale its variance by the component's own, or use {option:method='vb'}, 'svi' "
                "or 'nuts'.",
                site=name,
            )


def _assignments(latents: dict[str, Latent], numbers: Tensor) -> Potentials:
    """The numbered assignments, with one digit for each row of each latent."""
    potentials = {}
    for name, (size, rows, _) in latents.items():
        digits = numbers[:, None] // size ** torch.arange(rows) % size
        potentials[name] = (digits[:, None] != torch.arange(size)[:, None]).to(FLOAT) * IMPOSSIBLE
        numbers = numbers // size**rows
    return potentials


def sum_over_assignments(
    problem: Problem, draws: int, seed: int, on_step: Callable[[], None]
) -> tuple[float, Tensor, int]:
    """The log evidence, exact posterior draws, and how many assignments there were."""
    problem = problem.with_parts([_repeated(part) for part in problem.parts])
    check_size(problem.latents)
    vb, anchor = VariationalBayes(problem), pooled(problem)
    _check_separable(vb)

    def given(numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint of each of these assignments with the data, and the posterior under it."""
        guesses = _assignments(problem.latents, numbers)
        anywhere = Point(anchor.expand(len(numbers), -1))
        state = vb.m_step(problem.expect(anywhere, Rule(guesses=guesses, blind=True)))
        on_step()
        return vb.bound(state, problem.expect(vb.point(state), Rule(guesses=guesses))), state

    total = math.prod(latent.size**latent.rows for latent in problem.latents.values())
    size = min(LARGEST_BATCH, problem.batch_limit())
    log_joint = torch.cat([given(numbers)[0] for numbers in torch.arange(total).split(size)])
    with isolated(seed):
        chosen = torch.multinomial(log_joint.softmax(0), draws, replacement=True)
        vectors = torch.cat([vb.draw(given(numbers)[1]) for numbers in chosen.split(size)])
    return float(log_joint.logsumexp(0)), vectors, total
