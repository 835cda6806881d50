"""`nuts`: Pyro's No-U-Turn sampler, started at the posterior's centre and rescaled by its curvature."""

import time
from typing import Any, NamedTuple

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from ...errors import ModelError
from ..core.tensors import FLOAT
from ..diagnostics.mixing import sampler_result
from ..task import Options, Result, Task
from .start import early_start
from .wrapped import SITE, Wrapped, private_pyro

DRAWS_PER_CHAIN = 500
CHAINS = 2


class Run(NamedTuple):
    """All the chains, one after another."""

    samples: Tensor  # [draw, standardised coordinate]
    times: list[float]
    diverging: Tensor


def _sample(model: Wrapped, chains: int, draws_each: int, options: Options) -> Run:
    samples, times, diverging = [], [], torch.zeros(chains, draws_each, dtype=torch.bool)

    def on_draw(kernel: Any, draw: Any, stage: str, number: int) -> None:
        if stage.startswith("Sample"):
            times.append(time.perf_counter())
        options.on_step()

    warmup = max(min(100, 2 * draws_each), draws_each // 4)
    if model.is_local:  # it has a metric to learn as well
        warmup *= 3
    with private_pyro(options.seed):
        for chain in range(chains):
            # The curvature is a better metric than a short warm-up could estimate.
            depth, adapts = model.problem.structure.runner.layout.depth, model.is_local
            kernel = NUTS(
                model, step_size=0.5, adapt_mass_matrix=adapts, max_plate_nesting=depth, max_tree_depth=7
            )
            origin = {SITE: 0.5 * torch.randn(model.sampled.size, dtype=FLOAT)}
            sampler = MCMC(kernel, draws_each, warmup, origin, hook_fn=on_draw, disable_progbar=True)
            sampler.run()
            samples.append(sampler.get_samples()[SITE].detach())
            diverging[chain, sampler.diagnostics()["divergences"]["chain 0"]] = True
    return Run(torch.cat(samples), times, diverging)


def fit_nuts(task: Task, options: Options) -> Result:
    """`nuts`: aligned draws, with R-hat, the effective sample size and the divergences."""
    draws_each, chains = options.max_iter or DRAWS_PER_CHAIN, options.chains or CHAINS
    if draws_each < 4:
        raise ModelError.of(
            "For 'nuts', {option:max_iter} is the number of draws per chain. Ask for at least 4."
        )
    start = early_start(task, options, priors=True, bayesian=True)
    optimiser = start.optimiser
    model = Wrapped(optimiser.rows, start.vector, bayesian=True)
    if not model.points.size + model.sampled.size:
        raise ModelError.of(
            "Every parameter is fixed, so there is nothing to sample. Free one, or use {option:method='em'}."
        )
    if model.points.size:
        name = next(iter(model.points.charts))
        raise ModelError(
            f"'nuts' needs a prior for {name!r}. Declare it with pyro.sample, fix it, or use 'svi'."
        )
    samples, times, diverging = _sample(model, chains, draws_each, options)
    vectors, _ = model.unpack(samples)
    draws = optimiser.aligned(vectors, start.vector).unflatten(0, (chains, -1))
    stats = {"lp": optimiser.problem.objectives(vectors).view(chains, -1), "diverging": diverging}
    return sampler_result(optimiser, draws, times, stats)
