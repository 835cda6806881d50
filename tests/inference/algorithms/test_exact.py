"""Method `exact`, against the book's figures and brute force."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from conjugate_cases import BOOK_MODEL, CASES, COUNTS, POINTS
from numpy.testing import assert_allclose
from scipy import stats

import emzoo
from emzoo import models


@pytest.mark.slow
def test_the_evidence_of_the_three_coins():
    found = emzoo.fit(models.ThreeCoin(concentration=1.0), emzoo.datasets.load("three-coin"), method="exact")
    assert found.log_evidence == pytest.approx(-7.49920299, abs=1e-7)
    assert found.diagnostics["assignments"] == 2**10


@pytest.mark.slow
def test_the_evidence_of_exercise_9_3():
    found = emzoo.fit(BOOK_MODEL, emzoo.datasets.load("exercise-9.3"), method="exact")
    assert found.log_evidence == pytest.approx(-79.72198928, abs=1e-7)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_evidence_and_the_draws_agree_with_brute_force(name):
    case = CASES[name]
    found = emzoo.fit(case.model, case.x[:-1], method="exact", **case.options)
    (evidence, density), (estimate, error) = case.exact(), case.predictive(found)
    assert found.log_evidence == pytest.approx(evidence, abs=1e-8)
    assert estimate == pytest.approx(density, abs=4 * error)


def test_a_model_with_no_latent_has_its_textbook_posterior():
    def program(x):
        mean = pyro.sample("mean", dist.Normal(1.0, 3.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, 2.0), obs=x)

    found = emzoo.fit(program, COUNTS, method="exact")
    marginal = stats.multivariate_normal(np.ones(7), 4 * np.eye(7) + 9)
    precision = 1 / 9 + 7 / 4
    posterior = stats.norm((1 / 9 + float(COUNTS.sum()) / 4) / precision, precision**-0.5)
    assert found.log_evidence == pytest.approx(marginal.logpdf(COUNTS))
    assert stats.kstest(found.draws["mean"].ravel(), posterior.cdf).pvalue > 1e-3


SEPARATED = [0, 1, 0, 2, 40, 50, 45]


def test_exchangeable_components_are_aligned_across_draws():
    found = emzoo.fit(CASES["poisson"].model, SEPARATED, method="exact")
    rates = found.draws["rates"][0]
    assert (rates[:, 0] < rates[:, 1]).all()
    assert_allclose(found.params["rates"], [(2 + 3) / 4.5, (2 + 135) / 3.5], rtol=0.03)


def test_components_that_the_prior_tells_apart_are_not_aligned():
    def program(x):
        weights = pyro.sample("weights", dist.Dirichlet(torch.tensor([2.0, 1.0])))
        rates = pyro.sample("rates", dist.Gamma(torch.full((2,), 2.0), 0.5).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights))
            pyro.sample("x", dist.Poisson(rates[z]), obs=x)

    rates = emzoo.fit(program, SEPARATED, method="exact").draws["rates"][0]
    # The four small counts are in component 0 or 1 as B(6, 4) to B(5, 5), which is 5 to 4.
    assert (rates[:, 0] < rates[:, 1]).mean() == pytest.approx(5 / 9, abs=4 * 0.5 / len(rates) ** 0.5)


def test_labels_and_init_decide_which_component_is_which():
    model = CASES["poisson"].model
    for options in ({"labels": [1] + [-1] * 6}, {"init": {"rates": [45, 1], "weights": [0.5, 0.5]}}):
        rates = emzoo.fit(model, SEPARATED, method="exact", **options).draws["rates"][0]
        assert (rates[:, 0] > rates[:, 1]).all()


@pytest.mark.parametrize(
    ("x", "weights"), [(np.arange(21), None), (np.arange(100_000), None), ([1, 5], [10**9, 10**9])]
)
def test_too_many_assignments_are_refused_with_the_limit(x, weights):
    with pytest.raises(emzoo.DataError, match="1,048,576.*'nuts'"):
        emzoo.fit(models.PoissonMixture(2), x, sample_weight=weights, method="exact")


def test_fractional_weights_are_refused():
    with pytest.raises(emzoo.ModelError, match="whole-number weights"):
        emzoo.fit(models.PoissonMixture(2), [1, 5], sample_weight=[0.5, 2], method="exact")


def test_a_prior_that_is_conjugate_only_in_turn_is_refused():
    def program(x):
        mean = pyro.sample("mean", dist.Normal(0.0, 3.0))
        variance = pyro.sample("variance", dist.InverseGamma(2.0, 2.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, variance.sqrt()), obs=x)

    with pytest.raises(emzoo.ModelError, match="'mean'.*'svi'"):
        emzoo.fit(program, POINTS[:, 0], method="exact")


def test_a_prior_that_is_not_conjugate_is_refused():
    with pytest.raises(emzoo.ModelError, match="conjugate.*'svi'"):
        emzoo.fit(models.StudentMixture(2), POINTS, method="exact")
