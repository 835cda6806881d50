"""Effective draws a second of the worst mean, over a whole call: `gibbs` and `nuts` beside NumPyro's NUTS.

Usage: samplers.py [--cpu] [--once] [sampler ...] [design ...]

NumPyro has the same model and priors, with the labels summed out by hand. It starts at our estimate, and
learns a dense mass matrix. A call to it compiles its sampler, which counts, as our search does. "Compiled" is
the same call again, which reuses that work. Its chains are vectorised, so that it compiles only once.
Imports and a first call on other data count for neither side.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value
from timing import heading, on_threads, row

import emzoo
from emzoo.models import GaussianMixture

DESIGNS = {"small": (40, 5.0), "separated": (2000, 5.0), "overlapping": (2000, 2.0)}
SAMPLERS = ("numpyro", "gibbs", "nuts")
CHAINS, WARM_UP, DRAWS = 4, 500, 1000
SEEDS = 1 if "--once" in sys.argv else 7
clock = time.process_time if "--cpu" in sys.argv else time.perf_counter


def two_normals(rows: int, gap: float, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    return random.normal(size=rows) + gap * (random.random(rows) < 0.6)


def in_numpyro(x: np.ndarray) -> Callable[[int], np.ndarray]:
    fit = emzoo.fit(GaussianMixture(2), x, method="map-em")
    prior = fit.model
    mean, scale = (float(np.squeeze(each)) for each in (prior.prior_mean, prior.prior_scale))

    def model(x: Any) -> None:
        weights = numpyro.sample("weights", dist.Dirichlet(np.full(2, prior.concentration)))
        with numpyro.plate("components", 2):
            variances = numpyro.sample("variances", dist.InverseGamma(prior.prior_df / 2, scale / 2))
            means = numpyro.sample("means", dist.Normal(mean, (variances / prior.prior_strength) ** 0.5))
        logs = jax.numpy.log(weights) + dist.Normal(means, variances**0.5).log_prob(x[:, None])
        numpyro.factor("x", jax.nn.logsumexp(logs, 1).sum())

    start = {name: x.ravel() for name, x in fit.params.items()} | {
        "variances": fit.params["covariances"].ravel()
    }
    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_value(values=start))

    @jax.jit
    def means(key: Any, x: Any) -> Any:
        sizes = {"num_warmup": WARM_UP, "num_samples": DRAWS, "num_chains": CHAINS}
        sampler = MCMC(kernel, **sizes, chain_method="vectorized", progress_bar=False)
        sampler.run(key, x)
        return sampler.get_samples(group_by_chain=True)["means"]

    return lambda seed: np.asarray(means(jax.random.PRNGKey(seed), x))


def measured(draw: Callable[[], np.ndarray]) -> tuple[float, float]:
    """The seconds, and the least ESS of the means [chain, draw, component]. Each draw's are sorted."""
    began = clock()
    means = draw()
    return clock() - began, min(float(arviz.ess(x)) for x in np.moveaxis(np.sort(means), -1, 0))


def runs(name: str, x: np.ndarray, seed: int) -> dict[str, tuple[float, float]]:
    if name != "numpyro":
        fit = emzoo.fit
        return {
            name: measured(lambda: fit(GaussianMixture(2), x, method=name, seed=seed).draws["means"][..., 0])
        }
    sampler = in_numpyro(x)
    return {title: measured(lambda: sampler(seed)) for title in ("numpyro", "numpyro, compiled")}


def main(words: list[str]) -> None:
    samplers = [name for name in SAMPLERS if name in words] or SAMPLERS
    for name in samplers:
        runs(name, two_normals(1100, 6.0, SEEDS), 0)
    heading("data", "sampler", "seconds", "ESS", "ESS a second", "over NumPyro's", "over its compiled")
    for design in [name for name in DESIGNS if name in words] or DESIGNS:
        found: dict[str, list[tuple[float, float]]] = {}
        for seed in range(SEEDS):
            for name in samplers:
                for title, run in runs(name, two_normals(*DESIGNS[design], seed), seed).items():
                    found.setdefault(title, []).append(run)
        rates = {title: np.array([size / seconds for seconds, size in own]) for title, own in found.items()}
        for title, own in found.items():
            seconds, size = np.median(own, 0)
            peers = (rates.get(peer, np.nan) for peer in ("numpyro", "numpyro, compiled"))
            ratios = (f"{np.median(rates[title] / peer):.2f}" for peer in peers)
            row(design, title, f"{seconds:.2f}", f"{size:.0f}", f"{np.median(rates[title]):.0f}", *ratios)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    numpyro.enable_x64()
    with on_threads():
        main(sys.argv[1:])
