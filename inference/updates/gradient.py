"""The objective's gradient. By Fisher's identity it is that of E_q log p(x, z), with q the posterior."""

from functools import partial

import torch
from torch import Tensor

from ..core import Coordinates, Expected, Point, Rule
from ..core.tensors import map_tensors
from ..problem import Problem


def log_joint(problem: Problem, vectors: Tensor, expected: Expected | None = None) -> Tensor:
    """The expected log joint; without `expected`, the objective itself. Autograd gives either's gradient."""
    point = problem.computed_at(Point(vectors))
    with torch.no_grad():
        anchor = expected or problem.expect(map_tensors(Tensor.detach, point))
    total = 0 * vectors.sum(1)  # in the graph even if constant
    for factor, statistics, _, weights in anchor.entries.values():
        if weights is not None:
            total = total + (factor.log_density(point).where(weights != 0, 0) * weights).sum((1, 2))
        elif statistics is not None:
            total = total + factor.expected_log_density(point, statistics)
    return total if expected else anchor.objective + (total - total.detach())


def value_and_gradient(
    problem: Problem,
    coordinates: Coordinates,
    expected: Expected | None,
    rest: Tensor,
    u: Tensor,
    is_density: bool = False,
) -> tuple[Tensor, Tensor]:
    """`log_joint` at the coordinates `u`, with the other sites as in `rest`.

    With `is_density` the log Jacobian is added, which makes it a density of the coordinates.
    """
    if problem.lacks_responsibilities:
        anchor = None if expected is None else (expected.point.value, expected.rule)
        share = partial(_share_of_a_partition, coordinates, anchor, rest.expand(len(u), -1), u)
        total = sum(problem.each(share), share(problem.without_data, is_density))
        return total[:, 0], total[:, 1:]
    with torch.enable_grad():
        vectors, log_jacobian = coordinates.unpack(u := u.detach().requires_grad_(), rest)
        value = log_joint(problem, vectors, expected) + 0 * u.sum(1)
        value = value + log_jacobian if is_density else value
        return value.detach(), torch.autograd.grad(value.sum(), u)[0]


def _share_of_a_partition(
    coordinates: Coordinates,
    anchor: tuple[Tensor, Rule] | None,
    rest: Tensor,
    u: Tensor,
    problem: Problem,
    is_density: bool = False,
) -> Tensor:
    """The value [batch, 1], followed by the gradient. No responsibilities were kept, so they are redone."""
    found = []
    for starts in torch.arange(len(u)).split(problem.batch_limit()):
        expected = anchor and problem.expect(Point(anchor[0][starts % len(anchor[0])]), anchor[1])
        pair = value_and_gradient(problem, coordinates, expected, rest[starts], u[starts], is_density)
        found.append(torch.column_stack(pair))
    return torch.cat(found)
