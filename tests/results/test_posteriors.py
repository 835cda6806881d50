"""`Fit.posterior` and `Fit.path`, and what a file keeps of them and of the intervals."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

import emzoo
from emzoo.models import GaussianMixture, PoissonMixture, TopicModel

pytestmark = pytest.mark.filterwarnings("ignore::emzoo.FitWarning")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=40) + 3 * (np.arange(40) < 15)
COUNTS = np.array([0, 1, 2, 1, 60, 70, 65])
START = {"weights": [0.5, 0.5], "means": [[0.0], [1.0]], "covariances": [[[1.0]], [[1.0]]]}


def counts(x):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    rates = pyro.sample("rates", dist.Gamma(2.0, 0.1).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Poisson(rates[pyro.sample("z", dist.Categorical(weights))]), obs=x)


def test_the_marginals_are_conjugate_through_relabelling_and_saving(tmp_path):
    fit = emzoo.fit(counts, COUNTS, method="vb")
    for order in [0, 1], [1, 0]:
        fit.relabel(emzoo.fit(counts, COUNTS, init={"rates": np.array([1.0, 65])[order]}))
        fit.save(tmp_path / "fit")
        for q in fit.posterior, emzoo.load(tmp_path / "fit", counts).posterior:
            assert_allclose(q["weights"].concentration[order], [5, 4])
            assert_allclose(q["rates"].concentration[order], [6, 197])
            assert_allclose(q["rates"].rate[order], [4.1, 3.1])


def test_a_mean_beside_its_variance_is_students():
    model = GaussianMixture(1, prior_mean=0.0, prior_strength=1.0, prior_df=3.0, prior_scale=2.0)
    q = emzoo.fit(model, X, method="vb").posterior
    scatter = 2 + X @ X - X.sum() ** 2 / 41
    mean = stats.t(43, X.sum() / 41, (scatter / 43 / 41) ** 0.5)
    assert q["means"].log_prob(torch.tensor(1.0)).item() == pytest.approx(mean.logpdf(1))
    found = q["covariances"].log_prob(torch.tensor([[[2.0]]], dtype=torch.float64)).item()
    assert found == pytest.approx(stats.invgamma(21.5, scale=scatter / 2).logpdf(2))


@pytest.mark.slow
def test_a_guide_is_near_the_conjugate_posterior():
    q = emzoo.fit(counts, COUNTS, method="svi").posterior["rates"]
    assert q.sample((4000,))[:, 1].std() == pytest.approx(197**0.5 / 3.1, rel=0.15)
    assert q.log_prob(q.mean)[1] == pytest.approx(stats.gamma(197, scale=1 / 3.1).logpdf(197 / 3.1), abs=0.15)


def test_vem_gives_the_latents():
    fit = emzoo.fit(PoissonMixture(2), COUNTS // 10, method="vem")
    joint = fit.params["weights"] * stats.poisson.pmf(COUNTS[:, None] // 10, fit.params["rates"])
    assert_allclose(fit.posterior["z"].probs, joint / joint.sum(1, keepdims=True), atol=1e-9)
    with pytest.raises(emzoo.ModelError, match="no posterior"):
        _ = emzoo.fit(PoissonMixture(1), COUNTS).posterior


@pytest.mark.slow
def test_a_documents_shares_are_dirichlet():
    words = np.array([[9, 4, 0, 0], [0, 0, 5, 8], [6, 5, 3, 1]] * 4)
    (shares,) = (
        q for q in emzoo.fit(TopicModel(2), words).posterior.values() if isinstance(q, dist.Dirichlet)
    )
    assert np.ptp(shares.concentration.sum(1).numpy() - words.sum(1)) < 1e-6  # the prior's own is left


def test_the_path_is_the_textbooks(tmp_path):
    options = {"init": START, "accelerate": False, "tol": 0, "max_iter": 4}
    fit = emzoo.fit(GaussianMixture(2), X, keep_path=True, **options)
    weights, means, variances = (np.ravel(x) for x in START.values())
    for step in range(4):
        shares = weights * stats.norm.pdf(X[:, None], means, np.sqrt(variances))
        shares /= shares.sum(1, keepdims=True)
        weights, means = shares.mean(0), X @ shares / shares.sum(0)
        variances = ((X[:, None] - means) ** 2 * shares).sum(0) / shares.sum(0)
        assert_allclose(fit.path["means"][step, :, 0], means)
    fit.save(tmp_path / "fit")
    assert_equal(emzoo.load(tmp_path / "fit").path, fit.path)
    assert emzoo.fit(GaussianMixture(2), X, **options).path is None


@pytest.mark.slow
@pytest.mark.parametrize("method", ["em", "vb", "mle", "gibbs"])
def test_a_path_ends_at_the_answer_under_its_labels(method):
    options = {"max_iter": 20} if method == "gibbs" else {}
    fit = emzoo.fit(
        GaussianMixture(2), 4 * (np.arange(40) < 15) + X, method=method, keep_path=True, **options
    )
    assert len(fit.path["means"]) == len(fit.history)
    assert_allclose(fit.path["means"][-1], fit.params["means"], atol=1 if method == "gibbs" else 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["em", "vb"])
def test_a_file_keeps_the_usual_levels_and_what_was_asked_for(method, tmp_path):
    fit = emzoo.fit(GaussianMixture(2), X, method=method)
    asked = fit.intervals(0.5), fit.intervals(0.8, "profile"), fit.standard_errors("sandwich")
    fit.save(tmp_path / "fit")
    loaded = emzoo.load(tmp_path / "fit")
    assert_equal(
        (loaded.intervals(0.5), loaded.intervals(0.8, "profile"), loaded.standard_errors("sandwich")), asked
    )
    assert_equal(loaded.intervals(0.9), fit.intervals(0.9))
    assert_equal(loaded.intervals(0.7, "wald"), fit.intervals(0.7, "wald"))
    for options, cause in ({"level": 0.7}, "0.5, 0.9, 0.95, 0.99"), ({"by": "bootstrap"}, "before saving"):
        with pytest.raises(emzoo.ModelError, match=cause):
            loaded.intervals(**options)
