"""`nuts`: Pyro's No-U-Turn sampler, started at the posterior's centre and rescaled by its curvature."""

import math
import time
from typing import Any

import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin

from ...errors import ModelError
from ..findings import Finding
from ..results import posterior_result
from ..search.climb import Course
from ..task import Options, Result, Task
from ..tensors import FLOAT
from ..updates.curvature import batch_limit
from .start import early_start
from .wrapped import SITE, Wrapped, private_pyro

DRAWS_PER_CHAIN = 500
CHAINS = 2
HIGHEST_R_HAT = 1.05


def fit_nuts(task: Task, options: Options) -> Result:
    draws_each, chains = options.max_iter or DRAWS_PER_CHAIN, options.chains or CHAINS
    if draws_each < 4:
        raise ModelError("For 'nuts', max_iter is the number of draws per chain. Ask for at least 4.")
    start = early_start(task, options, priors=True, bayesian=True)
    optimiser = start.optimiser
    model = Wrapped(task, optimiser.rows, start.vector, bayesian=True)
    if model.points.size or not model.sampled.size:
        name = next(iter(model.points.charts), "a free parameter")
        raise ModelError(
            f"'nuts' needs a prior for {name!r}. Declare it with pyro.sample, fix it, or use 'svi'."
        )
    samples, times, divergences = [], [], 0

    def on_draw(kernel: Any, draw: Any, stage: str, number: int) -> None:
        times.extend([time.perf_counter()] * stage.startswith("Sample"))
        options.on_step()

    warmup = max(min(100, 2 * draws_each), draws_each // 4) * (3 if model.is_local else 1)
    with private_pyro(options.seed):
        for _ in range(chains):
            depth = optimiser.rows.structure.runner.layout.depth
            # The curvature is a better metric than a short warm-up could estimate.
            kernel = NUTS(
                model,
                step_size=0.5,
                adapt_mass_matrix=model.is_local,
                max_plate_nesting=depth,
                max_tree_depth=7,
            )
            origin = {SITE: 0.5 * torch.randn(model.sampled.size, dtype=FLOAT)}
            sampler = MCMC(kernel, draws_each, warmup, origin, hook_fn=on_draw, disable_progbar=True)
            sampler.run()
            samples.append(sampler.get_samples()[SITE].detach())
            divergences += len(sampler.diagnostics()["divergences"]["chain 0"])
    problem, vectors = optimiser.problem, model.unpack(torch.cat(samples))[0]
    history = torch.cat(
        [problem.expect(problem.space.point(x)).objective for x in vectors.split(batch_limit(problem))]
    )
    draws = optimiser.aligned(vectors, start.vector).unflatten(0, (chains, -1))
    moving = draws[..., draws.std((0, 1)) > 1e-14 * draws.abs().mean((0, 1))]
    moving = (moving - moving.mean((0, 1))) / moving.std((0, 1))
    r_hat = float(split_gelman_rubin(moving).max()) if moving.numel() else math.inf
    ess = float(effective_sample_size(moving).min()) if moving.numel() else 0.0
    converged = r_hat < HIGHEST_R_HAT and divergences <= 0.01 * len(vectors)
    result = posterior_result(optimiser, draws, Course(history.tolist(), times, converged))
    result.diagnostics = {"r_hat": r_hat, "ess": ess, "divergences": divergences}
    if not converged:
        message = f"The chains have not mixed: R-hat is {r_hat:.3f}, with {divergences} divergences."
        result.findings = [Finding("not-converged", f"{message} Raise max_iter, or use stronger priors.")]
    return result
