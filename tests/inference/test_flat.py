"""The flat step is the textbook's."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

from emzoo.distributions import InverseWishart
from emzoo.inference.algorithms.vb import VariationalBayes
from emzoo.inference.core import Point, Rule
from emzoo.inference.em import EM
from emzoo.inference.flat import FlatStep
from emzoo.inference.search.starts import Starts
from emzoo.inputs import prepare
from emzoo.models import (
    DirichletProcessMixture,
    GaussianMixture,
    LatentClass,
    PoissonMixture,
    ZeroInflatedPoisson,
)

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


def normal_gamma(x, pairs, counts):
    """Means of two lengths, on precisions; and a parameter that only its prior speaks of."""
    p, _ = pyro.sample("p", dist.Beta(2.0, 3.0)), pyro.sample("unused", dist.Beta(3.0, 2.0))
    with pyro.plate("components", 2):
        precisions = pyro.sample("precisions", dist.Gamma(2.0, 2.0))
        means = pyro.sample("means", dist.Normal(1.0, (0.1 * precisions).rsqrt()))
        spreads = pyro.sample("spreads", InverseWishart(5.0, torch.tensor([[900.0, 0.1], [0.1, 1e-3]])))
        centres = pyro.sample("centres", dist.MultivariateNormal(torch.tensor([0.0, 7]), 30 * spreads))
        rates = pyro.sample("rates", dist.Gamma(2.0, 1.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(p)).long()
        pyro.sample("x", dist.Normal(means[z], 2 * precisions[z].rsqrt()), obs=x)
        pyro.sample("pairs", dist.MultivariateNormal(centres[z], spreads[z]), obs=pairs)
        pyro.sample("counts", dist.Poisson(3 * rates[z]), obs=counts)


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


PRIORS = {
    **{name: CASES[name] for name in CASES.keys() - {"far", "several"}},
    "sticks": (DirichletProcessMixture(4), [X], {}),
    "known": (GaussianMixture(2, "diag"), [X], {"fixed": {"covariances": [[1, np.nan, 1e-4]] * 2}}),
    "strong": (GaussianMixture(2, prior_mean=[[9, 0, 7], [0, -400, 8]], prior_strength=5.0), [X], {}),
    "precisions": (normal_gamma, [X[:, 0], X[:, 1:], COUNTS], {}),
}
ALGORITHMS = {"em": (EM, CASES), "map-em": (EM, PRIORS), "vb": (VariationalBayes, PRIORS)}


@pytest.mark.parametrize(("method", "case"), [(x, y) for x in ALGORITHMS for y in sorted(ALGORITHMS[x][1])])
def test_it_takes_the_textbook_step(method, case, monkeypatch):
    monkeypatch.setenv("EMZOO_COMPILED", "never")
    kind, cases = ALGORITHMS[method]
    model, data, options = cases[case]
    problem = prepare(model, data, **options)[1].problem(priors=method != "em").compact()
    assert problem.planned(FlatStep.of)
    algorithm = kind(problem)
    state = (starts := Starts(algorithm, seed=0)).fresh(4)
    for _ in range(3):
        (objective, following), (expected, state) = algorithm.step(state), algorithm.textbook_step(state)
        assert_allclose(objective, expected, rtol=1e-11)
        assert_allclose(following, state, rtol=1e-7, atol=1e-13)

    guesses = {"z": torch.tensor(RANDOM.normal(size=(4, *problem.latents["z"][:2])))}
    reached, alike = Point(state[:, : problem.space.size]), Point(starts.pooled.repeat(4, 1))
    for point, rule in (reached, Rule()), (alike, Rule(blind=True)), (alike, Rule("mean", guesses, True)):
        expected = algorithm.m_step(problem.expect(point, rule))
        assert_allclose(algorithm.state_after(point, rule), expected, rtol=1e-7, atol=1e-13)
