"""`gibbs` from end to end: find the posterior's centre, warm up, and draw until the chains have mixed."""

import dataclasses
import time

import torch
from torch import Tensor

from ...errors import ModelError
from ..algorithms.vb import VariationalBayes, not_conjugate
from ..centre import ROUGH, check_priors, off_the_boundary, posterior_centre
from ..diagnostics.mixing import LEAST_ESS, sampler_result
from ..em import EM
from ..kernels.choice import is_compiled
from ..optimise import Optimiser
from ..passes.variational import SWEEPS
from ..problem import Problem
from ..reading.tracing import isolated
from ..results import MOST_DRAWN_CELLS
from ..task import Options, Result, Task
from ..variational import VariationalOptimiser
from .sweep import can_draw
from .warmup import warm_up, warm_up_with_beliefs

CHAINS = 4
FEWEST_DRAWS, MOST_DRAWS = 500, 4000
"""For each chain. By default their number is doubled from the one to the other, until they have mixed."""
WANTED_ESS, WANTED_R_HAT = 2 * LEAST_ESS, 1.03
COMPILED_ROWS = 1000
"""A sampler passes over the rows so often that the kernels pay far sooner than in a fit."""


def _check(problem: Problem) -> None:
    check_priors(problem.structure, "gibbs")
    if problem.variational and not all(map(can_draw, problem.parts)):
        raise ModelError.of(
            "These latents must be drawn for each row, so 'gibbs' cannot weigh the rows. Repeat them, or "
            "use {option:method='vb'}."
        )


def _optimiser(task: Task, problem: Problem, options: Options, has_mode: bool = True) -> Optimiser:
    if problem.variational:
        return VariationalOptimiser(task, problem, options)
    return Optimiser(
        task, problem, EM if has_mode or not_conjugate(problem.structure) else VariationalBayes, options
    )


def _centre(optimiser: Optimiser, has_mode: bool) -> Tensor:
    """From `init` or `map-em`. Where a prior leaves the posterior without a mode, from `vb`, or else `em`."""
    task, problem, search = optimiser.task, optimiser.problem, optimiser
    if not has_mode and not_conjugate(problem.structure):
        search = _optimiser(task, task.problem(priors=False, whole=True), optimiser.options.but(max_iter=50))
    found = search.given_start() if search.init else search.run().vector
    found = off_the_boundary(problem.space, problem.space.store(search.space.restore(found)))
    problem.refine(found)
    if latents := problem.variational:  # from its q here, a few sweeps serve any draw
        problem.anchor(latents.anchor.beliefs, SWEEPS)
        return found
    return posterior_centre(problem, found)


def fit_gibbs(task: Task, options: Options) -> Result:
    """`gibbs`: aligned draws, with R-hat and the effective sample sizes."""
    problem, chains = task.problem(True, options.seed, whole=True), options.chains or CHAINS
    _check(problem)
    has_mode = not problem.structure.poles.any()
    problem.structure.allow_poles()
    if is_compiled(sum(part.rows for part in problem.data) >= COMPILED_ROWS):
        problem = dataclasses.replace(problem, compiled=True)
    optimiser = _optimiser(task, problem, options.but(max_iter=None, tol=ROUGH), has_mode)
    centre = _centre(optimiser, has_mode)
    most = options.max_iter or max(
        FEWEST_DRAWS, min(MOST_DRAWS, MOST_DRAWN_CELLS // (chains * problem.space.size))
    )
    with isolated(options.seed):
        sampler = (warm_up_with_beliefs if problem.variational else warm_up)(optimiser, centre, chains)
        draws, log_posterior = centre.new_zeros(chains, 0, len(centre)), centre.new_zeros(chains, 0)
        times, count = list[float](), options.max_iter or FEWEST_DRAWS
        while True:
            began, new = time.perf_counter(), sampler.run(count).transpose(0, 1)
            times += torch.linspace(began, time.perf_counter(), chains * count, dtype=new.dtype).tolist()
            logs = optimiser.problem.objectives(new.flatten(0, 1)).view(chains, -1)
            draws, log_posterior = torch.cat([draws, new], 1), torch.cat([log_posterior, logs], 1)
            aligned, count = optimiser.aligned(draws.flatten(0, 1), centre).view(draws.shape), draws.shape[1]
            result = sampler_result(optimiser, aligned, times, {"lp": log_posterior})
            is_hopeless = result.diagnostics["ess"] * most / count < LEAST_ESS
            if 2 * count > most or is_hopeless or _has_mixed(result.diagnostics):
                return result


def _has_mixed(found: dict[str, float]) -> bool:
    return found["r_hat"] < WANTED_R_HAT and min(found["ess"], found["ess_tail"]) >= WANTED_ESS
