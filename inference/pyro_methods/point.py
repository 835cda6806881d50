"""`mle` and `map`: Pyro's `AutoDelta` and `TraceEnum_ELBO`, climbed by L-BFGS."""

import math
import time

import torch
from pyro.infer.autoguide import AutoDelta, init_to_value
from torch import Tensor

from ..collapse import check_possible, collapse_error
from ..em import EM
from ..reading.probes import FAILURES
from ..results import point_result
from ..search.boundary import lift, trapped
from ..search.climb import Course
from ..search.soundness import Grade, grades
from ..task import Options, Result, Task
from ..tensors import FLOAT
from ..updates.curvature import Basis
from ..updates.quasi_newton import QuasiNewton
from .start import early_start
from .wrapped import SITE, Wrapped, private_pyro

MOST_ROUNDS = 4


def _ascend(model: Wrapped, options: Options, history: list[float], times: list[float]) -> Tensor:
    """Climb from the model's start, adding to the history whatever is a new best."""
    origin, limits = torch.zeros(1, model.sampled.size, dtype=FLOAT), options.limits
    with private_pyro(options.seed):
        guide = AutoDelta(model.visible, init_loc_fn=init_to_value(values={SITE: origin[0].clone()}))
        guide()
        (leaf,) = guide.parameters()

        def slope(v: Tensor) -> tuple[Tensor, Tensor]:
            leaf.data = v[0].clone()
            try:
                loss = model.elbo.differentiable_loss(model, guide)
                return -loss.detach()[None], -torch.autograd.grad(loss, leaf)[0][None]
            except FAILURES:  # a step too far, such as a covariance that is no longer positive definite
                return torch.full((1,), math.nan, dtype=FLOAT), v

        anywhere = torch.ones(model.sampled.size, dtype=torch.bool)
        search = QuasiNewton(slope, origin, Basis(anywhere.to(FLOAT)), anywhere, 100 * limits.tol**2)
        while (not search.done or not limits.tol or not history) and len(history) < limits.max_iter:
            search.step()
            history.append(max([float(search.value), *history[-1:]]))
            times.append(time.perf_counter())
            options.on_step()
    return model.unpack(search.u)[0][0]


def fit_point(task: Task, options: Options, priors: bool) -> Result:
    start = early_start(task, options, priors)
    optimiser, best, em = start.optimiser, start.vector, EM(start.optimiser.problem)
    history: list[float] = []
    times: list[float] = []
    origin, (objective, _) = best, em.step(best[None])
    check_possible(optimiser.rows, best, float(objective))
    for _ in range(MOST_ROUNDS if optimiser.n_params else 0):
        vector = _ascend(Wrapped(task, optimiser.rows, origin, bayesian=False), options, history, times)
        reached, ahead = em.step(vector[None])
        best, objective = (vector, reached) if reached >= objective else (best, objective)
        # In log coordinates the gradient dies at a boundary, even one that the optimum is not on.
        cells = trapped(optimiser.space, vector, ahead[0])
        if not cells.any() or len(history) >= options.limits.max_iter:
            break
        origin = lift(optimiser.space, vector, cells)
    converged = len(history) < options.limits.max_iter
    if grades(em.problem, em.e_step(best[None]), torch.tensor([converged])) == Grade.COLLAPSED:
        raise collapse_error(optimiser.rows, best, task.columns, bool(optimiser.init))
    course = Course(history or [float(objective)], times or [time.perf_counter()], converged)
    return point_result(optimiser, best, start.outcome, course)
