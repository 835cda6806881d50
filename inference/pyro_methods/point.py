"""`mle` and `map`: Pyro's `AutoDelta` and `TraceEnum_ELBO`, climbed by L-BFGS."""

import math
import time

import torch
from pyro.infer.autoguide import AutoDelta, init_to_value
from torch import Tensor

from ..collapse import collapse_error
from ..reading.probes import FAILURES
from ..results import point_result
from ..search.climb import Course
from ..search.soundness import Grade, grades
from ..task import Options, Result, Task
from ..tensors import FLOAT
from ..updates.curvature import Basis
from ..updates.quasi_newton import QuasiNewton
from .start import early_start
from .wrapped import SITE, Wrapped, private_pyro


def fit_point(task: Task, options: Options, priors: bool) -> Result:
    start, limits = early_start(task, options, priors), options.limits
    optimiser = start.optimiser
    model = Wrapped(task, optimiser.rows, start.vector, bayesian=False)
    origin, history, times = torch.zeros(1, model.sampled.size, dtype=FLOAT), [], []
    with private_pyro(options.seed):
        guide = AutoDelta(model.visible, init_loc_fn=init_to_value(values={SITE: origin[0].clone()}))
        guide()
        leaves = [x for x in guide.parameters() if x.numel()]

        def slope(v: Tensor) -> tuple[Tensor, Tensor]:
            leaves[0].data = v[0].clone()
            try:
                loss = model.elbo.differentiable_loss(model, guide)
                return -loss.detach()[None], -torch.autograd.grad(loss, leaves)[0][None]
            except FAILURES:  # a step too far, such as a covariance that is no longer positive definite
                return torch.full((1,), math.nan, dtype=FLOAT), v

        anywhere = torch.ones(model.sampled.size, dtype=torch.bool)
        search = (
            QuasiNewton(slope, origin, Basis(anywhere.to(FLOAT)), anywhere, 100 * limits.tol**2)
            if leaves
            else None
        )
        while search and not search.done and len(history) < limits.max_iter:
            search.step()
            history.append(float(search.value))
            times.append(time.perf_counter())
            options.on_step()
    vector = model.unpack(search.u if search else origin)[0]
    converged = len(history) < limits.max_iter
    expected = optimiser.problem.expect(optimiser.space.point(vector))
    if grades(optimiser.problem, expected, torch.tensor([converged])) == Grade.COLLAPSED:
        raise collapse_error(optimiser.rows, vector[0], task.columns, bool(optimiser.init))
    history, times = history or [float(expected.objective)], times or [time.perf_counter()]
    return point_result(optimiser, vector[0], start.outcome, Course(history, times, converged))
