"""Linear response (Giordano, Broderick and Jordan, 2015): the spread that mean field leaves out.

Tilt the posterior a little. q's centre moves by its covariance V, which moves the responsibilities, which
move the centre again, and so on. With J the Jacobian of VB's own step, the covariance is (I - J)⁻¹ V. Draws
from q are stretched to have it, in logs and logits, so that they stay in the support.
"""

from functools import partial

import torch
from torch import Tensor

from ...errors import ModelError
from ..algorithms.vb import StepwiseBayes, VariationalBayes, points_of
from ..core import Coordinates
from ..core.tensors import FLOAT
from ..order.rotation import Rotations
from ..reading.tracing import isolated
from ..results import DRAWS
from ..search.iteration import advance
from ..search.runs import Limits, Runs
from ..updates.curvature import gradient_limit, local_basis
from .estimate import Estimate
from .posterior import equal_tails, spread

STEP = 1e-3
"""In standard deviations."""
DRAWS_PER_COORDINATE = 8
LEAST_SHARE = 1e-4
"""Of q's precision, that is left in any direction."""
SETTLING = Limits(max_iter=300, tol=1e-6)


def _drawn(vb: VariationalBayes, state: Tensor, coordinates: Coordinates) -> Tensor:
    """Coordinates from q. A site that is only a point gets the spread that complete data would leave."""
    problem, centre = vb.problem, coordinates.anchor
    count, points = max(DRAWS, DRAWS_PER_COORDINATE * coordinates.size), points_of(problem.structure)
    with isolated(0):
        vectors = vb.draw(state.expand(count, -1))
        if (own := Coordinates(problem.space, centre, [x for x in coordinates.charts if x in points])).size:
            basis = local_basis(problem, own, centre, problem.expect_at(centre))
            noise = basis(torch.randn(count, own.size, dtype=FLOAT))
            vectors = own.vector(own.locate(centre[None]) + noise, vectors)
    u = coordinates.locate(vectors)
    return u[u.isfinite().all(1)]  # a component with no rows may draw a covariance that rounds to singular


def _jacobian(vb: VariationalBayes, state: Tensor, coordinates: Coordinates, root: Tensor) -> Tensor:
    """Of the step, in the centre's coordinates over `root`, with the rest of the state following."""
    size, u = vb.problem.space.size, coordinates.locate(coordinates.anchor[None])

    def response(moves: Tensor, of_the_rest: Tensor) -> tuple[Tensor, Tensor]:
        both = [
            torch.cat([coordinates.vector(u + x * moves), state[:, size:] + x * of_the_rest], 1)
            for x in (STEP, -STEP)
        ]
        stepped = torch.cat([vb.step(x)[1] for x in torch.cat(both).split(gradient_limit(vb.problem))])
        above, below = torch.cat([coordinates.locate(stepped[:, :size]), stepped[:, size:]], 1).chunk(2)
        centre, rest = ((above - below) / (2 * STEP)).nan_to_num(0, 0, 0).tensor_split([len(root)], 1)
        return torch.linalg.solve_triangular(root, centre.T, upper=False), rest

    direct, rest = response(root.T, state.new_zeros(len(root), state.shape[1] - size))
    # The strengths and spreads move only as the centre moves them, so those directions are all that matter.
    return direct + response(torch.zeros_like(root), rest)[0]


def _stretched(estimate: Estimate) -> Tensor:
    """The corrected draws [draw, quantity]."""
    if estimate.method != "vb":
        raise ModelError.of(
            "Linear response corrects the step of 'vb', not '{method}'. Leave out {option:by}, or fit with "
            "{option:method='vb'}.",
            method=estimate.method,
        )
    estimate.check_size("Linear response")
    problem = estimate.problem
    problem.structure.allow_poles()
    vb = (StepwiseBayes if problem.structure.gradient else VariationalBayes)(problem)
    state = advance(Runs(vb, vb.state_at(estimate.vector[None]), SETTLING)).state
    coordinates = Coordinates(problem.space, state[0, : problem.space.size], problem.structure.active)
    u = _drawn(vb, state, coordinates)
    mean, size = u.mean(0), coordinates.size
    if size:
        root = torch.linalg.qr((u - mean) / len(u) ** 0.5, "r").R.T  # of the covariance, with all its digits
        _, shares, axes = torch.linalg.svd(
            torch.eye(size, dtype=FLOAT) - _jacobian(vb, state, coordinates, root)
        )
        shares[size - problem.planned(Rotations).dimension :] = 1  # a rotation changes nothing
        stretch = shares.clamp(LEAST_SHARE, 1).rsqrt()
        white = torch.linalg.solve_triangular(root, (u - mean).T, upper=False)
        u = mean + (root @ (axes.T * stretch) @ axes @ white).T
    return estimate.at(coordinates.vector(u)).where(~estimate.quantities.isnan(), torch.nan)


def errors(estimate: Estimate) -> Tensor:
    return spread(estimate.remember("linear-response", partial(_stretched, estimate)))


def intervals(estimate: Estimate, level: float) -> Tensor:
    return equal_tails(estimate.remember("linear-response", partial(_stretched, estimate)), level)
