"""The search on models without closed forms: one order of components, and no parameter lost at infinity."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import emzoo
from emzoo.models import StudentMixture


def gated(x, y):
    gate = pyro.param("gate", torch.zeros(2))
    means = pyro.param("means", torch.zeros(2))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=gate[0] + gate[1] * x))
        pyro.sample("y", dist.Normal(means[z.long()], 1.0), obs=y)


@pytest.mark.parametrize("seed", range(4))
def test_components_against_a_reference_logit_are_sorted(seed):
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    y = random.normal(size=200) + 5 * (random.random(200) < 1 / (1 + np.exp(-2 * x)))
    fit = emzoo.fit(gated, x, y, starts=2, seed=seed)
    assert fit.params["means"] == pytest.approx([0, 5], abs=0.3) and fit.params["gate"][1] > 1


def test_degrees_of_freedom_come_back_from_infinity():
    x = np.random.default_rng(1).standard_t(4, 300)
    fit = emzoo.fit(StudentMixture(1), x, init={"degrees_of_freedom": 5e6})
    assert fit.log_likelihood == pytest.approx(stats.t.logpdf(x, *stats.t.fit(x)).sum(), abs=1e-4)
