"""Data on which a search, a degeneracy rule or a standard error easily goes wrong."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import emzoo
from emzoo.models import GaussianMixture, PoissonMixture, RegressionMixture, StudentMixture


def two_groups(columns):
    return np.random.default_rng(2).normal(size=(200, columns)) + 8 * np.repeat([0, 1], 100)[:, None]


def codes(fit):
    return [finding.code for finding in fit.findings]


def laplace(y):
    centre, scale = pyro.param("centre", torch.tensor(0.0)), pyro.param("log_scale", torch.tensor(0.0)).exp()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Laplace(centre, scale), obs=y)


@pytest.mark.slow
def test_forty_clusters_on_a_grid():
    centres = 8.0 * np.array([divmod(k, 8) for k in range(40)])
    x = centres.repeat(50, 0) + np.random.default_rng(0).normal(size=(2000, 2))
    found = emzoo.fit(GaussianMixture(40, "spherical"), x).params["means"]
    assert np.linalg.norm(centres[:, None] - found, axis=2).min(1).max() < 0.6


def test_a_column_that_one_group_never_has():
    x = two_groups(2)
    x[:100, 1] = np.nan
    fit = emzoo.fit(GaussianMixture(2, "diag"), x)
    np.testing.assert_allclose(fit.params["covariances"][1], x[100:].var(0), rtol=1e-4)
    assert codes(fit) == ["not-identifiable"]


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (StudentMixture(1), np.r_[np.zeros(150), two_groups(1)[:100, 0]]),
        (StudentMixture(2), [3.0] * 20),
        (StudentMixture(2), two_groups(1) * [1, 10]),
        (laplace, [3.0] * 20),
    ],
    ids=["ties", "constant", "collinear", "laplace"],
)
@pytest.mark.slow
def test_a_collapse_that_every_component_shares_is_refused(model, data):
    with pytest.raises(emzoo.DataError):
        emzoo.fit(model, data)


def test_a_kink_has_no_standard_error():
    y = stats.laplace(5, 2).rvs(201, random_state=0)
    fit = emzoo.fit(laplace, y)
    errors = fit.standard_errors()
    assert fit.params["centre"] == pytest.approx(np.median(y), abs=1e-3) and not codes(fit)
    assert np.isnan(errors["centre"]) and errors["log_scale"] == pytest.approx(201**-0.5, rel=1e-3)


def test_a_gate_on_calendar_years_is_no_saddle():
    def experts(x, y):
        gate, means = pyro.param("gate", torch.zeros(2)), pyro.param("means", torch.zeros(2))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(logits=gate[0] + gate[1] * x))
            pyro.sample("y", dist.Normal(means[z.long()], 1.0), obs=y)

    random = np.random.default_rng(0)
    x = random.uniform(0, 30, 400)
    y = 2.0 * (random.logistic(size=400) < 0.2 * x - 3) + random.normal(size=400)
    centred, years = (emzoo.fit(experts, x + shift, y, starts=2) for shift in (0, 1990))
    assert not codes(years)
    assert years.standard_errors()["gate"][1] == pytest.approx(centred.standard_errors()["gate"][1], rel=0.01)


@pytest.mark.slow
def test_variational_regression_on_timestamps():
    x, noise = two_groups(2)[:100].T
    y = np.where(np.arange(100) % 2, 2 * x, -x) + 0.2 * noise
    plain, shifted = (
        emzoo.fit(RegressionMixture(2), x + s, y + s, method="vb", starts=8) for s in (0, 1.7e9)
    )
    assert shifted.elbo == pytest.approx(plain.elbo, abs=1e-2)


def test_a_stray_count_is_named():
    counts = np.r_[np.random.default_rng(0).poisson(np.repeat([2, 9], 100)), 9999]
    assert "row 200" in emzoo.fit(PoissonMixture(2), counts, missing=[]).findings[0].message


def test_weights_that_sum_to_one_make_no_group_thin():
    x = two_groups(1) * np.repeat([0.01, 1], 100)[:, None]
    assert not codes(emzoo.fit(GaussianMixture(2), x, sample_weight=np.full(200, 1 / 200)))
