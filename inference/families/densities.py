"""The log density of any Pyro distribution, with missing cells integrated out and exact zeros kept."""

import math
from functools import reduce
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE, Columns, HiddenChain, log_marginal_of_chain, safe_log
from ...errors import DataError
from ..core.tensors import FLOAT, LOG_2PI, broadcast, has_nan, unbroadcast
from . import family_of, support
from .gaussian.missing import Marginal
from .student import LARGEST_SHAPE, log_density_at
from .support import is_discrete, unwrap

_SHAPES = {
    dist.StudentT: "df",
    dist.MultivariateStudentT: "df",
    dist.NegativeBinomial: "total_count",
    dist.GammaPoisson: "concentration",
    dist.Gamma: "concentration",
    dist.Beta: "concentration0",
    dist.BetaBinomial: "concentration0",
}


def has_moving_support(base: Any) -> bool:
    """Whether a continuous distribution's support depends on its arguments, as a uniform's does."""
    moving = dist.Uniform | dist.Pareto | dist.MaskedMixture | dist.MixtureSameFamily | dist.Delta
    return isinstance(base, moving) or type(base) is dist.TransformedDistribution


def hide(value: Tensor, mask: Any, event_dim: int) -> Tensor:
    """A masked cell is a missing cell."""
    return value if mask is None else value.to(FLOAT).where(mask[(..., *[None] * event_dim)], math.nan)


def log_density(distribution: Any, value: Tensor, mask: Any = None, complete: bool = False) -> Tensor:
    """Like `distribution.log_prob(value)`. `complete` promises that the value holds no NaN."""
    base, extra, mask = unwrap(distribution, mask)
    is_missing = not complete and has_nan(value)
    if mask is not None and value.numel() and not complete:
        value, is_missing = hide(value, mask, len(base.event_shape)), True
    logs = (_log_prob_with_missing if is_missing else _log_prob)(base, value)
    logs = logs.clamp(min=IMPOSSIBLE).where(logs != math.inf, math.nan)
    if type(base) in _SHAPES:
        logs = logs.where(unbroadcast(getattr(base, _SHAPES[type(base)])) < LARGEST_SHAPE, math.nan)
    logs = logs if mask is None else logs.where(mask, 0)
    if extra:
        events = distribution.event_shape[:extra]
        logs = logs.expand(broadcast(logs.shape, events)).flatten(-extra).sum(-1)
    return logs


def _log_prob(base: Any, value: Tensor) -> Tensor:
    """0 outside the support, and where an argument is out of its range, whatever the formula gives there."""
    if isinstance(base, HiddenChain | dist.DiscreteHMM):
        return _chain(base, value)
    if isinstance(base, Columns):
        return reduce(torch.add, (log_density(*piece) for piece in base.pieces(value)))
    if isinstance(base, dist.MaskedMixture):
        return _masked_mixture(base, value)
    if type(base) is dist.MixtureSameFamily:
        logs = log_density(base.component_distribution, value.unsqueeze(-1 - base.event_dim), complete=True)
        return (logs + safe_log(base.mixture_distribution.probs)).logsumexp(-1)
    if type(base) in (dist.TransformedDistribution, torch.distributions.TransformedDistribution):
        return _transformed(base, value)
    outside = None if support.support_of(base).event_dim else support.is_outside(base, value)
    if outside is not None:
        cells = outside[(..., *[None] * len(base.event_shape))]
        value = support.stand_in(base).to(value.dtype).where(cells, value)
    logs = _formula(base, value)
    for impossible in outside, support.has_invalid_arguments(base):
        logs = logs if impossible is None else logs.where(~impossible, IMPOSSIBLE)
    return logs


def _masked_mixture(mixture: Any, value: Tensor) -> Tensor:
    """Each component on its own support. Beside a point mass, a density gives that point no probability."""
    pair = mixture.component0, mixture.component1
    logs = [log_density(each, value, complete=True) for each in pair]
    is_atom = [type(unwrap(each)[0]) is dist.Delta for each in pair]
    for own in (0, 1):
        if is_atom[1 - own] and not is_atom[own] and not is_discrete(pair[own]):
            logs[own] = logs[own].where(logs[1 - own] <= IMPOSSIBLE, IMPOSSIBLE)
    return logs[1].where(unbroadcast(mixture.mask), logs[0])


def _transformed(distribution: Any, value: Tensor) -> Tensor:
    """Torch declares only the last transform's range, so a shifted exponential would take any number."""
    logs: Any = 0.0
    axes = len(distribution.event_shape)

    def total(x: Tensor, own_axes: int) -> Tensor:
        return x.flatten(own_axes - axes).sum(-1) if axes > own_axes else x

    for transform in reversed(distribution.transforms):
        inside, own = transform.codomain.check(value), transform.codomain.event_dim
        if not own and not support.is_real(transform.codomain):
            value = value.where(inside, transform(torch.full((), 0.5, dtype=FLOAT)).detach())
        before = transform.inv(value)
        logs = logs + total(IMPOSSIBLE * ~inside - transform.log_abs_det_jacobian(before, value), own)
        axes, value = axes + transform.domain.event_dim - own, before
    base = distribution.base_dist
    return logs + total(log_density(base, value, complete=True), len(base.event_shape))


def _formula(base: Any, value: Tensor) -> Tensor:
    if type(base) is dist.MultivariateStudentT:
        return _student(base, value)
    if type(base) is dist.Bernoulli and "probs" not in vars(base):  # quicker, and it never underflows
        return torch.nn.functional.logsigmoid(unbroadcast(base.logits) * (2 * value.to(FLOAT) - 1))
    family = family_of(base)
    if family is None or family.log_prob is None:
        return base.log_prob(value.to(FLOAT) if family or not is_discrete(base) else value)
    cells, log_base = family.observe(base, value.to(FLOAT))
    logs = family.log_prob(family.arguments(base), cells)
    return logs if log_base is None else logs + log_base


def _chain(chain: Any, value: Tensor) -> Tensor:
    emission = chain.emission if isinstance(chain, HiddenChain) else chain.observation_dist
    log_emissions = log_density(emission, value.unsqueeze(-1 - emission.event_dim))
    if isinstance(chain, HiddenChain):
        return chain.log_marginal(log_emissions)
    steps = chain.transition_logits.clamp(min=IMPOSSIBLE) + log_emissions[..., None, :]
    return log_marginal_of_chain(chain.initial_logits.clamp(min=IMPOSSIBLE), steps)


def _log_prob_with_missing(base: Any, value: Tensor) -> Tensor:
    if isinstance(base, HiddenChain | dist.DiscreteHMM | Columns):
        return _log_prob(base, value)
    if type(base) in (dist.MultivariateNormal, dist.MultivariateStudentT):
        return _elliptical(base, value)
    seen = ~value.isnan()
    if not base.event_shape:
        filler = 0.0 if is_discrete(base) else value.nanmedian().nan_to_num(0.5)
        return _log_prob(base, value.where(seen, filler)).where(seen, 0)
    axes = tuple(range(-len(base.event_shape), 0))
    whole = seen.all(axes)
    if (seen.any(axes) & ~whole).any() or not whole.any():
        raise DataError(
            f"A {type(base).__name__} observation has missing cells, which it cannot integrate out. "
            "Drop those rows, or make each of them missing altogether."
        )
    return _log_prob(base, value.where(seen, value[whole][0])).where(whole, 0)


def _elliptical(base: Any, value: Tensor) -> Tensor:
    """The marginal of a normal or Student vector keeps the rows and columns that were seen."""
    seen = ~value.isnan()
    root = unbroadcast(base.scale_tril, 2)
    whiten, log_det = Marginal.of(root @ root.mT, seen)
    residual = (value.nan_to_num() - base.loc) * seen
    distance, d = (whiten * residual[..., None, :]).sum(-1).square().sum(-1), seen.sum(-1, dtype=FLOAT)
    if type(base) is dist.MultivariateNormal:
        return -0.5 * (distance + log_det + d * LOG_2PI)
    return log_density_at(unbroadcast(base.df), d, log_det, distance)


def _student(base: Any, value: Tensor) -> Tensor:
    """Pyro would solve a system, and take the log gammas, once for every row."""
    factor = unbroadcast(base.scale_tril, 2)
    whiten = torch.linalg.solve_triangular(factor, torch.eye(factor.shape[-1], dtype=FLOAT), upper=False)
    whitened = torch.einsum("...ij,...j->...i", whiten, value - unbroadcast(base.loc, 1))
    log_det = 2 * factor.diagonal(0, -2, -1).log().sum(-1)
    return log_density_at(unbroadcast(base.df), factor.shape[-1], log_det, (whitened * whitened).sum(-1))
