"""`nuts`: Pyro's No-U-Turn sampler, with our marginal as its potential and the curvature as its metric."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from pyro.infer import NUTS
from torch import Tensor

from ...errors import ModelError
from ..centre import check_priors
from ..diagnostics.mixing import MOST_DIVERGENT, sampler_result
from ..task import Options, Result, Task
from .lockstep import Potential, in_lockstep
from .potential import potential
from .start import Start, early_start
from .wrapped import SITE, Wrapped, private_pyro

CHAINS = 4
DRAWS_PER_CHAIN = 500
MOST_RUNS = 5
"""Without `max_iter`, chains that have not converged go on for another run."""
TUNING_STEPS = 30
TRIALS, TRIALS_WITHOUT_CURVATURE = (1,), (1, 1, 2, 4)
"""The runs from which the metric is learnt, in multiples of `TUNING_STEPS`."""
DEEPEST_TREE = 7
ACCEPTANCES = (0.65, 0.8, 0.92)
"""What the step size is tuned for. A run after one that diverged too often takes the next."""
HALF_TURN_STEP, NEARLY = math.pi / 3, 0.76
"""On a unit normal, three such steps make the U-turn. Slightly shorter ones take seven, and gain nothing."""


class Run(NamedTuple):
    """The draws of a chain after its warm-up; or with a leading axis of chains, of them all."""

    draws: Tensor  # [draw, standardised coordinate]
    times: Tensor
    diverging: Tensor
    n_steps: Tensor
    step_size: Tensor

    @property
    def is_biased(self) -> bool:
        """Whether it diverged so often that it must have missed some of the posterior."""
        return bool(self.diverging.double().mean() > MOST_DIVERGENT)


def _chain(
    start: Tensor, warm_up: int, length: int, on_step: Callable[[], None], potential: Potential, **tuning: Any
) -> Run:
    def counted(position: dict[str, Tensor]) -> Tensor:
        leapfrogs[-1] += 1
        return potential(position[SITE])

    kernel = NUTS(potential_fn=counted, adapt_mass_matrix=False, max_tree_depth=DEEPEST_TREE, **tuning)
    kernel.initial_params = position = {SITE: start.clone()}
    draws, times, leapfrogs = [], [], [0]
    kernel.setup(warm_up)
    for _ in range(warm_up + length):
        leapfrogs.append(0)
        position = kernel.sample(position)
        draws.append(position[SITE].detach())
        times.append(time.perf_counter())
        on_step()
    diverging = torch.zeros(length, dtype=torch.bool)
    diverging[kernel.diagnostics()["divergences"]] = True
    n_steps, step_size = torch.tensor(leapfrogs[-length:]), torch.full((length,), kernel.step_size)
    return Run(torch.stack(draws[-length:]), torch.tensor(times[-length:]), diverging, n_steps, step_size)


def _runs(model: Wrapped, length: int, options: Options) -> Iterator[Run]:
    """Run after run, with whole parameter vectors as the draws. Each begins where the last one ended.

    The curvature whitens the posterior at its centre, and each run mends that from its draws. The chains
    share the step size that they tuned, since in lockstep the one with the least would hold up the rest.
    """
    steps, wariness = max(min(TUNING_STEPS, length), length // 20), 0

    def together(warm_up: int, length: int, **tuning: Any) -> Run:
        jobs = [partial(_chain, start, warm_up, length, options.on_step, **tuning) for start in starts]
        with model.compact.busy():
            return Run(*map(torch.stack, zip(*in_lockstep(jobs, partial(potential, model)), strict=True)))

    starts = 0.5 * torch.randn(options.chains or CHAINS, model.sampled.size)
    for multiple in TRIALS_WITHOUT_CURVATURE if model.is_local else TRIALS:
        run = together(2 * steps // 3, multiple * steps, target_accept_prob=ACCEPTANCES[0])
        starts = model.restandardise(run.draws)[:, -1]
    while True:
        wariness = min(wariness + run.is_biased, len(ACCEPTANCES) - 1)
        tuned = together(steps, 1, target_accept_prob=ACCEPTANCES[wariness])
        starts, step_size = tuned.draws[:, -1], float(tuned.step_size.log().mean().exp())
        if not wariness and step_size > NEARLY * HALF_TURN_STEP:
            step_size = max(step_size, HALF_TURN_STEP)
        run = together(0, length, step_size=step_size, adapt_step_size=False)
        yield run._replace(draws=model.unpack(run.draws.flatten(0, 1))[0].unflatten(0, run.times.shape))
        starts = model.restandardise(run.draws)[:, -1]


def _result(start: Start, runs: list[Run]) -> Result:
    optimiser, run = start.optimiser, Run(*(torch.cat(each, 1) for each in zip(*runs, strict=True)))
    vectors, shape = run.draws.flatten(0, 1), run.times.shape
    stats = {"diverging": run.diverging, "n_steps": run.n_steps, "step_size": run.step_size}
    stats["lp"] = optimiser.problem.objectives(vectors).view(shape)
    draws = optimiser.aligned(vectors, start.vector).unflatten(0, shape)
    return sampler_result(optimiser, draws, sorted(run.times.flatten().tolist()), stats)


def fit_nuts(task: Task, options: Options) -> Result:
    """`nuts`: aligned draws, with R-hat, the effective sample size and the divergences."""
    if options.max_iter and options.max_iter < 4:
        raise ModelError.of(
            "For 'nuts', {option:max_iter} is the number of draws per chain. Ask for at least 4."
        )
    start = early_start(task, options, priors=True, bayesian=True)
    check_priors(start.optimiser.rows.structure, "nuts")
    model = Wrapped(start.optimiser.rows, start.vector, bayesian=True)
    kept: list[Run] = []
    runs = _runs(model, options.max_iter or DRAWS_PER_CHAIN, options)
    with private_pyro(options.seed):
        for run in islice(runs, len(ACCEPTANCES) if options.max_iter else MOST_RUNS):
            kept = [*(each for each in kept if not each.is_biased), run]
            result = _result(start, kept)
            if result.history.converged or (options.max_iter and not run.is_biased):
                break
    return result
