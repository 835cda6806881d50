"""A search on a sample of the rows still ends at the optimum of them all."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import expit, logsumexp

import emzoo
from emzoo.inference.data import sample
from emzoo.models import DawidSkene, GaussianMixture, RegressionMixture


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_few_labels_among_many_rows_name_the_components(seed, both_passes):
    rows = np.arange(30_000)
    x = np.random.default_rng(seed).normal(size=len(rows)) + 8.0 * (rows % 3)
    labels = np.where(rows < 3, np.roll([2, 0, 1], seed)[rows % 3], -1)
    fit = emzoo.fit(GaussianMixture(3), x, labels=labels, seed=seed)
    means, spreads = fit.params["means"][:, 0], fit.params["covariances"][:, 0, 0] ** 0.5
    np.testing.assert_allclose(means[labels[:3]], [0, 8, 16], atol=0.05)
    joint = np.log(fit.params["weights"]) + stats.norm.logpdf(x[:, None], means, spreads)
    expected = joint[rows[:3], labels[:3]].sum() + logsumexp(joint[3:], axis=1).sum()
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
def test_a_confusion_that_the_sample_lacks_does_not_stay_at_0():
    random, items, raters = np.random.default_rng(0), 20_000, 300
    item = np.arange(items).repeat(5)
    rating = np.where(random.random(len(item)) < 0.6, item % 4, random.integers(4, size=len(item)))
    table = pd.DataFrame({"item": item, "rater": random.integers(raters, size=len(item)), "rating": rating})
    truth = {"weights": 1 / 4, "confusion": np.tile(0.1 + 0.6 * np.eye(4), (raters, 1, 1))}
    best = emzoo.fit(DawidSkene(), table, init=truth).log_likelihood
    assert emzoo.fit(DawidSkene(), table).log_likelihood == pytest.approx(best, abs=0.01)


def with_rare_dummy(seed, rows=30_000, ones=12):
    random = np.random.default_rng(seed)
    x = np.column_stack([random.normal(size=rows), np.zeros(rows)])
    x[random.choice(rows, ones, replace=False), 1] = 1
    return x, random


@pytest.fixture(params=["by importance", "evenly"])
def any_sample(request, monkeypatch):
    """An even sample stands for one that misses some rare rows after all."""
    if request.param == "evenly":
        monkeypatch.setattr(sample, "_importance", lambda _, w, rows, *rest: torch.ones(rows) / rows)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_logistic_regression_with_a_rare_dummy(seed, any_sample):
    def logistic(x, y):
        slopes = pyro.param("slopes", torch.zeros(2))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=x @ slopes), obs=y)

    x, random = with_rare_dummy(seed, ones=40)
    y = 1.0 * (random.random(len(x)) < expit(x @ [1, 0.5]))
    fit = emzoo.fit(logistic, x, y)
    assert not fit.findings
    np.testing.assert_allclose((y - expit(x @ fit.params["slopes"])) @ x, 0, atol=1e-3)  # the score


@pytest.mark.slow
def test_only_what_all_the_rows_leave_open_is_called_unidentified(any_sample):
    x, random = with_rare_dummy(0, rows=700_000, ones=3)
    y = x @ [1, 2] + random.normal(size=len(x))
    assert not emzoo.fit(RegressionMixture(1), x, y).findings
    with pytest.warns(emzoo.FitWarning, match="do not identify 'slopes'"):
        emzoo.fit(RegressionMixture(1), x[:, [0, 0]], y)


def test_the_scale_of_the_weights_does_not_matter():
    x = np.random.default_rng(0).normal(size=12_000) + 9.0 * (np.arange(12_000) % 2)
    fit = emzoo.fit(GaussianMixture(2), x, sample_weight=np.full(len(x), 1e-50))
    np.testing.assert_allclose(fit.params["means"][:, 0], [x[::2].mean(), x[1::2].mean()], atol=1e-3)
