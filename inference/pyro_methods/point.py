"""`mle` and `map`: Pyro's `AutoDelta` and `TraceEnum_ELBO`, raised by L-BFGS."""

import math

import torch
from pyro.infer.autoguide import AutoDelta, init_to_value
from torch import Tensor

from ..core.tensors import FLOAT
from ..diagnostics.collapse import check_possible, collapse_error
from ..em import EM
from ..reading.probes import FAILURES
from ..results import point_result
from ..search.boundary import lift, pull_back, trapped
from ..search.degeneracy import Grade, grades
from ..search.infinity import outruns_the_nodes
from ..search.runs import History
from ..task import Options, Result, Task
from ..updates.lbfgs import LBFGS
from .log import Log
from .start import early_start
from .wrapped import SITE, Wrapped, private_pyro

FIRST_ROUND = 12
"""Steps before the variables are standardised anew. Each round is twice as long as the last."""
LONGEST_ROUND = 200
MOST_LIFTS = 3
"""How often a run that has reached a top is moved off a boundary, to set out again."""


def _ascend(model: Wrapped, options: Options, steps: int, log: Log) -> tuple[Tensor, bool]:
    """Go uphill, noting the best objective so far. Returns the end point, and whether it is a top."""
    origin, limits = torch.zeros(1, model.sampled.size, dtype=FLOAT), options.limits
    with private_pyro(options.seed):
        guide = AutoDelta(model.visible, init_loc_fn=init_to_value(values={SITE: origin[0].clone()}))
        guide()
        (leaf,) = guide.parameters()

        def value_and_gradient(v: Tensor) -> tuple[Tensor, Tensor]:
            leaf.data = v[0].clone()
            try:
                loss = model.elbo.differentiable_loss(model, guide)
                return -loss.detach()[None], -torch.autograd.grad(loss, leaf)[0][None]
            except FAILURES:  # a step too far, such as a covariance that is no longer positive definite
                return torch.full((1,), math.nan, dtype=FLOAT), v

        search = LBFGS(value_and_gradient, origin, 100 * limits.tol**2)
        for _ in range(min(steps, limits.max_iter - log.steps)):
            search.step()
            log.note(max([float(search.value), *log.history[-1:]]))
            if options.keep_path:
                log.path.append(model.unpack(search.u)[0][0])
            if search.done and limits.tol:
                break
    return model.unpack(search.u)[0][0], bool(search.done) and limits.tol > 0


def fit_point(task: Task, options: Options, priors: bool) -> Result:
    """`mle`, or with `priors`, `map`. Between rounds, an EM step shows what is caught on a boundary."""
    start = early_start(task, options, priors)
    optimiser, log, max_iter = start.optimiser, Log(options.on_step), options.limits.max_iter
    em = EM(optimiser.problem)
    best = origin = start.vector
    objective, _ = em.step(best[None])
    check_possible(optimiser.rows, best, float(objective))
    steps, tops, coarse = FIRST_ROUND, 0, []
    while optimiser.n_params and log.steps < max_iter:
        vector, is_top = _ascend(Wrapped(optimiser.rows, origin, bayesian=False), options, steps, log)
        steps = min(2 * steps, LONGEST_ROUND)
        reached, following = em.step(vector[None])
        if reached >= objective:
            best, objective = vector, reached
        # In log coordinates the gradient dies at a boundary, even one that the optimum is not on.
        cells = trapped(optimiser.space, vector.numpy(), following[0].numpy())
        origin = lift(optimiser.space, vector, torch.from_numpy(cells))
        if not is_top:
            continue
        if em.problem.refine(vector):
            best, objective = vector, em.e_step(vector[None]).objective
            coarse.append(vector)
            continue
        if em.problem.structure.gradient:
            origin = pull_back(em.problem, origin)
        tops += 1
        if torch.allclose(origin, vector, rtol=1e-9, atol=0) or tops > MOST_LIFTS:
            break
    if coarse and outruns_the_nodes(em.problem, coarse[0], best):
        best = coarse[0]
    converged = log.steps < max_iter
    if grades(em.problem, em.e_step(best[None]), torch.tensor([converged])) == Grade.COLLAPSED:
        raise collapse_error(optimiser.rows, best, task.columns, bool(optimiser.init))
    if not log.steps:  # there was nothing to move
        log.note(float(objective))
    history = History(log.history, log.times, converged, path=[*log.path[:-1], best] * options.keep_path)
    return point_result(optimiser, best, start.outcome, history)
