"""What lies under a distribution's wrappers, and where its density is positive."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import constraints

from ..core.tensors import FLOAT, unbroadcast

ROUNDING = 1e-12

_EDGES = {
    torch.distributions.Gamma: {0: "concentration"},
    torch.distributions.Beta: {0: "concentration1", 1: "concentration0"},
    torch.distributions.Kumaraswamy: {0: "concentration1", 1: "concentration0"},
}
"""The ends of a support at which the density is 0 or infinite, unless the named shape is 1."""


def of_cells(constraint: constraints.Constraint) -> constraints.Constraint:
    """The constraint without its `independent` wrappers."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def is_real(constraint: constraints.Constraint) -> bool:
    """By type, since a copied or unpickled constraint is another object."""
    return isinstance(of_cells(constraint), type(constraints.real))


def edges(base: Any) -> dict[int, str]:
    return next((found for family, found in _EDGES.items() if isinstance(base, family)), {})


def support_of(base: Any) -> constraints.Constraint:
    """What each cell of a value must satisfy. A distribution that declares nothing takes any number."""
    if isinstance(base, torch.distributions.Multinomial):
        return constraints.nonnegative_integer  # the total is read from the data
    try:
        support = of_cells(base.support)
    except NotImplementedError:
        return constraints.real
    return constraints.real if support is None or constraints.is_dependent(support) else support


def is_outside(base: Any, value: Tensor) -> Tensor | None:
    """For each observation, whether the distribution cannot produce it. None if it can produce any."""
    support = support_of(base)
    if is_real(support):
        return None
    missing = value.isnan().flatten(-support.event_dim).any(-1) if support.event_dim else value.isnan()
    outside = ~_unbroadcast_bounds(support).check(value) & ~missing
    for edge, shape in edges(base).items():
        outside = outside | ((value == edge) & (unbroadcast(getattr(base, shape)) != 1))
    inner = len(base.event_shape) - support.event_dim
    return outside.flatten(-inner).any(-1) if inner > 0 else outside


def _unbroadcast_bounds(support: constraints.Constraint) -> constraints.Constraint:
    """Expanded bounds would make the check as large as rows times states."""
    bounds = {key: x for key, x in vars(support).items() if isinstance(x, Tensor) and key.endswith("bound")}
    if not bounds:
        return support
    copy = object.__new__(type(support))
    vars(copy).update(vars(support), **{side: unbroadcast(x) for side, x in bounds.items()})
    return copy


def stand_in(base: Any) -> Tensor:
    """A number inside the support, to evaluate in place of one outside, whose gradient would be NaN."""
    support = support_of(base)
    if support.is_discrete:
        return torch.as_tensor(getattr(support, "lower_bound", 0))
    lower, upper = (getattr(support, side, None) for side in ("lower_bound", "upper_bound"))
    if lower is None:
        inside = 0.5 if upper is None else upper - 1
    else:
        inside = lower + 1 if upper is None else (lower + upper) / 2
    return unbroadcast(torch.as_tensor(inside, dtype=FLOAT)).detach()


def has_invalid_arguments(base: Any) -> Tensor | None:
    """Where a formula has left an argument's range, as a negative rate has. None if none has a range."""
    invalid = None
    for name, constraint in getattr(base, "arg_constraints", {}).items():
        x = vars(base).get(name)
        if not isinstance(x, Tensor) or not x.is_floating_point() or constraints.is_dependent(constraint):
            continue
        axes, bounds = constraint.event_dim, vars(of_cells(constraint))
        if isinstance(constraint, type(constraints.simplex)):
            bounds = {"lower_bound": 0.0}
        if bounds.keys() & {"lower_bound", "upper_bound"}:
            x = unbroadcast(x, axes)
            lower, upper = bounds.get("lower_bound", -math.inf), bounds.get("upper_bound", math.inf)
            wrong = (x < lower) | (x > upper + ROUNDING)
            wrong = wrong.flatten(-axes).any(-1) if axes else wrong
            invalid = wrong if invalid is None else invalid | wrong
    return invalid


def unwrap(distribution: Any, mask: Any = None) -> tuple[Any, int, Any]:
    """The distribution under `.to_event`, `.mask` and `.expand`; the axes made events; the joint mask."""
    extra = 0
    mask = None if mask is True else mask
    while True:
        if isinstance(distribution, torch.distributions.Independent):
            extra += distribution.reinterpreted_batch_ndims
            if isinstance(mask, Tensor):
                mask = mask[(..., *[None] * distribution.reinterpreted_batch_ndims)]
        elif isinstance(distribution, dist.MaskedDistribution):
            if distribution._mask is False or mask is False:
                mask = False
            elif distribution._mask is not True:
                mask = distribution._mask if mask is None else mask & distribution._mask
        elif not isinstance(distribution, ExpandedDistribution):
            return distribution, extra, mask
        distribution = distribution.base_dist


def is_discrete(distribution: Any) -> bool:
    """False, too, for a distribution that declares no support."""
    try:
        return bool(distribution.has_enumerate_support or unwrap(distribution)[0].support.is_discrete)
    except NotImplementedError:
        return False


def n_categories(distribution: Any) -> int:
    """How many unordered values an observation can take; 0 for a number."""
    return distribution.param_shape[-1] if isinstance(distribution, dist.Categorical) else 0
