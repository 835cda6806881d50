"""The Gibbs sampler, as in the textbook. It is EM with a draw in place of each expectation and maximum.

E-step   z ~ p(z | x, θ), kept only as sufficient statistics
M-step   θ ~ p(θ | x, z), from the conjugate posteriors that variational Bayes uses
"""

from torch import Tensor

from ..core import Expected, Part, Point, Rule
from ..problem import Problem
from ..updates import plan_conjugates
from ..updates.means import Means

DRAW = Rule("draw")


def draw_latents(problem: Problem, point: Point) -> Expected:
    return problem.expect(point, DRAW)


def draw_parameters(problem: Problem, expected: Expected) -> Tensor:
    """The means, then the covariances about them, the probabilities and the rates. Other sites stay."""
    parameters = expected.point.value.clone()
    plan, moments = problem.planned(Means).met_by(expected)
    if plan.n_groups:
        parameters += plan.least_squares(moments, is_drawn=True)
    for update in problem.planned(plan_conjugates):
        sums = expected.sums(update.argument, parameters).index_select(2, update.cells)
        parameters[:, update.cells] = update.draw(*update.posterior(*sums.unbind(1)))
    return parameters


def can_draw(part: Part) -> bool:
    """Each copy of a weighted row needs latents of its own, which only a plain mixture can count."""
    if part.weights is not None:
        is_plain = part.latents.has_independent_rows and not any(x.completes_rows for x in part.factors)
        return is_plain and part.weights.equal(part.weights.round())
    return all(factor.can_draw for factor in part.factors)
