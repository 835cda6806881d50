"""Simulation-based calibration of `gibbs` (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018).

Draw parameters from the prior and rows from them. If the sampler is right, the truth's rank among the
posterior draws is uniform. Usage: calibration.py [replicates]
"""

import sys
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats
from timing import heading, row

import emzoo
from emzoo.distributions import HiddenChain

ROWS, GROUPS = 40, 8
RANKS, BINS = 50, 10


def components():
    with pyro.plate("components", 2):
        means = pyro.sample("means", dist.Normal(0.0, 2.0))
        return means, pyro.sample("variances", dist.InverseGamma(4.0, 3.0)).sqrt()


def mixture(x=None):
    weights, (means, scales) = pyro.sample("weights", dist.Dirichlet(2 * torch.ones(2))), components()
    with pyro.plate("rows", ROWS):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Normal(means[z], scales[z]), obs=x)


def chain(x=None):
    moves = pyro.sample("moves", dist.Dirichlet(1 + 3 * torch.eye(2)).to_event(1))
    pyro.sample("x", HiddenChain(torch.ones(2) / 2, moves, dist.Normal(*components()), [ROWS]), obs=x)


def mixed(x=None):
    line = pyro.sample("line", dist.Normal(torch.zeros(2), 2.0).to_event(1))
    between, within = (pyro.sample(name, dist.InverseGamma(3.0, 2.0)) for name in ("between", "within"))
    with pyro.plate("groups", GROUPS):
        effects = pyro.sample("effects", dist.Normal(0.0, between.sqrt()))
    with pyro.plate("rows", ROWS):
        mean = line[0] + line[1] * torch.linspace(-1, 1, ROWS) + effects[torch.arange(ROWS) % GROUPS]
        pyro.sample("x", dist.Normal(mean, within.sqrt()), obs=x)


def quantities(values: dict[str, np.ndarray]) -> np.ndarray:
    """[draw, quantity], with any components in the order of their means."""
    if "means" in values:
        order = values["means"].argsort(1)
        values = {n: x.diagonal(0, 1, 2) if n == "moves" else x for n, x in values.items()}
        values = {name: np.take_along_axis(x, order, 1) for name, x in values.items()}
    return np.column_stack([values[name] for name in sorted(values)])


def ranks(program, seed: int) -> tuple[np.ndarray, bool]:
    torch.manual_seed(seed)
    truth = pyro.poutine.trace(program).get_trace().nodes
    fit = emzoo.fit(program, truth["x"]["value"], method="gibbs", seed=seed)
    draws = quantities({name: np.concatenate(x) for name, x in fit.draws.items()})
    thinned = draws[:: len(draws) // (RANKS - 1)][: RANKS - 1]
    return (thinned < quantities({n: truth[n]["value"].numpy()[None] for n in fit.draws})).sum(
        0
    ), fit.converged


def main(replicates: int = 200) -> None:
    heading("model", "replicates", "converged", "quantities", "least p of uniform ranks, times their number")
    for program in (mixture, chain, mixed):
        found, converged = map(
            np.array, zip(*(ranks(program, seed) for seed in range(replicates)), strict=True)
        )
        tests = [stats.chisquare(np.bincount(x * BINS // RANKS, minlength=BINS)).pvalue for x in found.T]
        row(
            program.__name__,
            replicates,
            converged.sum(),
            len(tests),
            f"{min(1, min(tests) * len(tests)):.2f}",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    main(*map(int, sys.argv[1:]))
