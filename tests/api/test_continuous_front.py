"""Scores, summaries, selection and saving, for programs of a user's own with continuous latents."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from old_fits import WITH_LATENTS
from scipy.stats import norm

import emzoo
from emzoo.models import FactorAnalysis
from emzoo.plots import kinds_for

RANDOM = np.random.default_rng(0)
ESTIMATES = pd.Series(RANDOM.normal(3, 2, 40), pd.Index(range(100, 140), name="study"))


def shrinkage(y):
    centre, between = (
        pyro.sample("centre", dist.Normal(0.0, 10.0)),
        pyro.sample("between", dist.HalfNormal(5.0)),
    )
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(centre, between)), 1.0), obs=y)


def crossed(row, column, y):
    scales = pyro.param("scales", torch.ones(2), constraint=dist.constraints.positive)
    a = pyro.sample("a", dist.Normal(0.0, scales[0]).expand([8]).to_event(1))
    b = pyro.sample("b", dist.Normal(0.0, scales[1]).expand([5]).to_event(1))
    with pyro.plate("cells", len(y)):
        pyro.sample("y", dist.Normal(a[row] + b[column], 1.0), obs=y)


@pytest.fixture(scope="module")
def fit():
    return emzoo.fit(shrinkage, ESTIMATES)


def test_scores_are_shrunk_and_keep_the_index(fit):
    share = 1 - 1 / ESTIMATES.var(ddof=0)
    for data in ESTIMATES, ESTIMATES[:1]:
        table = fit.augment(data)
        assert list(table) == ["effect", "effect_sd"] and table.index.equals(data.index)
        assert_allclose(table["effect"], share * data + (1 - share) * ESTIMATES.mean(), atol=1e-5)
        assert_allclose(table["effect_sd"], np.sqrt(share), atol=1e-5)


def test_the_plot_shows_the_sorted_scores(fit):
    assert kinds_for(fit) == ["density", "scores", "convergence", "posterior"]
    assert_allclose(fit.plot(kind="scores").axes[0].lines[0].get_ydata(), np.sort(fit.predict()))
    assert fit.to_html().count("<img") == 2


@pytest.mark.slow
def test_latents_with_different_rows_need_a_site():
    row, column = np.divmod(np.arange(40), 5)
    fit = emzoo.fit(crossed, row, column, row - 2.0 * column + ESTIMATES.to_numpy())
    assert fit.augment(site="b").shape == (5, 2)
    with pytest.raises(emzoo.ModelError, match="site=.*a, b"):
        fit.augment()


def test_a_saved_program_scores_new_rows(fit, tmp_path):
    fit.save(tmp_path / "fit")
    assert_allclose(emzoo.load(tmp_path / "fit", shrinkage).augment([0.0, 9.0]), fit.augment([0.0, 9.0]))


def test_a_bound_or_no_likelihood_is_said(fit, tmp_path):
    dataclasses.replace(fit, diagnostics={"is_bound": 1.0}).save(tmp_path / "fit")
    bound = emzoo.load(tmp_path / "fit", shrinkage)
    assert "lower bound" in bound.summary() and "at least" in repr(bound)
    assert "bound" not in fit.summary()
    assert "no log likelihood" in dataclasses.replace(fit, log_likelihood=np.nan).summary()


@pytest.mark.parametrize("name", WITH_LATENTS)
@pytest.mark.slow
def test_an_old_svi_fit_keeps_the_latent_among_its_parameters(name):
    model, data = WITH_LATENTS[name]
    old = emzoo.load(Path(__file__).parents[1] / "fixtures" / f"{name}-v1.emzoo", model)
    means = old.params["b"][data[0]] if name == "levels" else old.params["t"]
    assert_allclose(old.log_prob(*data), norm.logpdf(data[-1], means))
    assert old.log_likelihood == pytest.approx(old.log_prob(*data).sum())
    site = "b" if name == "levels" else "t"
    assert_allclose(old.predict(site=site), old.params[site])
    assert_allclose(old.predict_sd(site=site), old.draws[site].std((0, 1), ddof=1))
    assert "centre" in old.summary() and "<img" in old.to_html()


@pytest.mark.parametrize("options", [{"by": "bic"}, {"by": "cv", "folds": 3}, {"by": "loo", "method": "vb"}])
@pytest.mark.slow
def test_the_three_known_factors_are_chosen(options):
    scores = emzoo.datasets.load("holzinger-swineford")
    assert emzoo.select([FactorAnalysis(k) for k in (2, 3, 9)], scores, **options).best.model.k == 3


@pytest.mark.slow
def test_the_bootstrap_integrates_what_it_is_told_to():
    def common(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0), obs=y)

    y = ESTIMATES.to_numpy()
    test = emzoo.likelihood_ratio_test(common, shrinkage, y, replicates=19, starts=1)
    assert test.statistic == pytest.approx(len(y) * (y.var() - 1 - np.log(y.var())), abs=1e-4)
    assert test.p_value == 0.05
    named = emzoo.likelihood_ratio_test(common, shrinkage, y, replicates=19, starts=1, integrate="effect")
    assert_allclose(named.simulated, test.simulated)


@pytest.mark.slow
def test_mean_field_is_compared_where_two_latents_meet():
    def two_groups(y):
        centres = pyro.param("centres", torch.tensor([0.0, 1.0]))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(pyro.sample("t", dist.Normal(centres[z], 1.0)), 1.0), obs=y)

    table = emzoo.compare(two_groups, ESTIMATES + 5 * (np.arange(40) % 2)).table
    assert list(table.index) == ["em", "mle", "vem"] and table["agreement"]["mle"] == 1
    assert table["value"]["vem"] < table["log_likelihood"]["vem"] < table["value"]["em"]


@pytest.mark.slow
def test_methods_are_compared_where_there_is_only_a_bound():
    def topics(words):
        probs = pyro.sample("probs", dist.Dirichlet(torch.full((8,), 1.1)).expand([2]).to_event(1))
        with pyro.plate("documents", words.shape[0], dim=-2):
            shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2) / 2))
            with pyro.plate("words", words.shape[1], dim=-1):
                pyro.sample(
                    "word", dist.Categorical(probs[pyro.sample("z", dist.Categorical(shares))]), obs=words
                )

    words = np.random.default_rng(0).integers(4, size=(20, 30)) + 4 * (np.arange(20) % 2)[:, None]
    both = emzoo.compare(topics, words, methods=["vem", "vb"])
    assert both.table["agreement"]["vb"] == 1 and "lower bound" in both.summary()
    assert_allclose(both.fits["vb"].params["probs"], both.fits["vem"].params["probs"], atol=0.02)
    assert both.fits["vem"].augment(site="shares").shape == (20, 4)
