"""The models and data of the files in fixtures/ that emzoo 0.1.0 saved; answers-v1.json has its answers."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

from emzoo import models


def visits(count, years, k):
    weights = pyro.sample("weights", dist.Dirichlet(torch.full((k,), 2.0)))
    rates = pyro.sample("rates", dist.Gamma(2.0, 0.1).expand([k]).to_event(1))
    with pyro.plate("rows", len(count)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("count", dist.Poisson(rates[z] * years), obs=count)


ROW = np.arange(60)
GROUP, NOISE = ROW % 2, np.sin(ROW**2)
# Labels whose natural order is not the alphabetical one that these files record.
LEVELS = np.array(["low", "medium", "high"])[GROUP + (NOISE > 0.3)]
SIZES = np.array(["2", "10", "10+"])[GROUP + (np.cos(ROW**2) > 0)]

CASES = {
    "regression": (
        models.RegressionMixture(2),
        (pd.DataFrame({"dose": ROW / 10, "effect": (1 + 2 * GROUP) * ROW / 10 + NOISE / 3}),),
    ),
    "dawid-skene": (
        models.DawidSkene(),
        (
            pd.DataFrame(
                {
                    "item": [f"item{i // 6 * 2 + i % 2 + 1}" for i in ROW],
                    "rater": [f"r{i % 3 + 9}" for i in ROW],
                    "rating": LEVELS,
                }
            ),
        ),
    ),
    "latent-class": (
        models.LatentClass(2),
        (pd.DataFrame({"level": LEVELS, "size": SIZES, "code": np.where(ROW == 3, 99, 1 + GROUP)}),),
    ),
    "chain": (
        models.HiddenMarkov(2, "categorical"),
        (np.split(LEVELS[np.argsort(GROUP, kind="stable")], 3),),
    ),
    "function": (visits, (pd.Series(ROW % 4 + 15 * GROUP, name="count"), 1.0 + ROW % 3, 2)),
}


def levels(group, y):
    """Its `svi` fit, levels-v1.emzoo, holds the random effects `b` among its parameters."""
    centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
    between = pyro.sample("between", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", 6):
        b = pyro.sample("b", dist.Normal(centre, between))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(b[group], 1.0), obs=y)


def noisy(y):
    """Its `svi` fit, noisy-v1.emzoo, holds a latent `t` for each row among its parameters."""
    centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(y)):
        t = pyro.sample("t", dist.Normal(centre, 2.0))
        pyro.sample("y", dist.Normal(t, 1.0), obs=y)


WITH_LATENTS = {"levels": (levels, (ROW % 6, ROW % 6 + NOISE)), "noisy": (noisy, ((3 * NOISE)[:8],))}
