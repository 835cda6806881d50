"""The flat step is the textbook's."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

from emzoo.inference.em import EM
from emzoo.inference.flat import FlatStep
from emzoo.inference.search.starts import Starts
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture, LatentClass, PoissonMixture, ZeroInflatedPoisson

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 3)) * [1, 50, 0.01] + RANDOM.choice([[0, 0, 7], [3, 90, 7]], 90)
COUNTS = RANDOM.poisson(RANDOM.choice([0.3, 6], 90))
ANSWERS = np.where(RANDOM.random((90, 4)) < 0.1, np.nan, RANDOM.integers(3, size=(90, 4)))


def several_families(x, counts, waits):
    p = pyro.sample("p", dist.Beta(1.0, 1.0))
    means, scale = pyro.param("means", torch.zeros(2)), pyro.sample("scale", dist.HalfNormal(1.0))
    rates = pyro.sample("rates", dist.Gamma(1.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(p)).long()
        pyro.sample("x", dist.Normal(means[z], scale * (1 + z)), obs=x)
        pyro.sample("counts", dist.Poisson(3 * rates[z]), obs=counts)
        pyro.sample("waits", dist.Exponential(rates[z]), obs=waits)


CASES = {
    **{x: (GaussianMixture(3, x), [X], {}) for x in ("full", "tied", "diag", "tied-spherical")},
    "weights": (GaussianMixture(2), [X], {"sample_weight": RANDOM.integers(4, size=90)}),
    "fixed": (GaussianMixture(3), [X], {"fixed": {"weights": [0.2, np.nan, np.nan]}}),
    "far": (GaussianMixture(2, "diag"), [X + 1e9 * (np.arange(90) < 30)[:, None]], {}),
    "poisson": (PoissonMixture(2), [COUNTS], {}),
    "zeros": (ZeroInflatedPoisson(), [COUNTS], {}),
    "classes": (LatentClass(3), [ANSWERS], {}),
    "several": (several_families, [X[:, 0], COUNTS, RANDOM.exponential(size=90)], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_textbook_step(case, monkeypatch):
    monkeypatch.setenv("EMZOO_COMPILED", "never")
    model, data, options = CASES[case]
    em = EM(prepare(model, data, **options)[1].problem(priors=False).compact())
    assert em.problem.planned(FlatStep.of)
    state = Starts(em, seed=0).fresh(4)
    for _ in range(3):
        (objective, following), (expected, state) = em.step(state), em.textbook_step(state)
        assert_allclose(objective, expected, rtol=1e-11)
        assert_allclose(following, state, rtol=1e-7, atol=1e-13)
