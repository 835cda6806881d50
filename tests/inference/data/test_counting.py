"""Units and steps with no value count for nothing, and sampling weights get the sandwich's errors."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import emzoo
from emzoo.inference.task import Task

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.repeat([2, 9], 40)).astype(float)
STEPS = RNG.poisson(np.tile(np.repeat([2, 9], 4), (6, 1))).astype(float)


def rates():
    return pyro.sample("rates", dist.Gamma(2.0, 0.5).expand([2]).to_event(1))


def rows(x):
    weights, each = pyro.sample("weights", dist.Dirichlet(torch.ones(2))), rates()
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Poisson(each[pyro.sample("z", dist.Categorical(weights))]), obs=x)


def words(x):
    """A latent in every cell of a padded table."""
    weights, each = pyro.sample("weights", dist.Dirichlet(torch.ones(2))), rates()
    with pyro.plate("documents", len(x), dim=-2), pyro.plate("words", x.shape[1], dim=-1):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Poisson(each[z]).mask(~x.isnan()), obs=x.nan_to_num())


def chains(x):
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    law = dist.DiscreteHMM(torch.zeros(2), moves.log(), dist.Poisson(rates()))
    with pyro.plate("sequences", len(x)):
        pyro.sample("x", law, obs=x)


def loops(x):
    moves, each, z = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1)), rates(), 0
    with pyro.plate("sequences", len(x)):
        for t in pyro.markov(range(x.shape[1])):
            z = pyro.sample(f"z_{t}", dist.Categorical(moves[z]))
            pyro.sample(f"x_{t}", dist.Poisson(each[z]), obs=x[:, t])


def padded(x, *extra):
    return np.pad(x, [(0, n) for n in extra], constant_values=np.nan)


@pytest.mark.parametrize("method", ["em", "hard-em", "vb"])
@pytest.mark.parametrize(
    ("program", "data", "extra"),
    [(rows, COUNTS, [30]), (words, STEPS.T, [0, 3]), (chains, STEPS, [2, 5]), (loops, STEPS[:, 2:6], [1, 2])],
)
@pytest.mark.slow
def test_padding_changes_no_result(program, data, extra, method):
    plain, fit = (emzoo.fit(program, x, method=method) for x in (data, padded(data, *extra)))
    assert fit.n_rows == plain.n_rows
    assert_allclose([fit.objective[1], fit.bic], [plain.objective[1], plain.bic], rtol=1e-6)
    assert fit.icl == pytest.approx(plain.icl)


def test_a_chain_counts_its_observed_steps_and_forecasts_from_its_end():
    x = STEPS.copy()
    x[:, 3] = x[0, -1] = np.nan
    fit = emzoo.fit(chains, x)
    assert fit.n_rows == np.isfinite(x).sum()
    last = fit.predict_proba(filtered=True).reshape(6, 8, 2)[:, -1]
    assert_allclose(fit.forecast(1)[:, 0], last @ fit.params["moves"])


def test_a_label_counts_even_in_a_blank_row():
    labels = np.r_[np.repeat([0, 1], 40), np.ones(20), -np.ones(10)]
    fit = emzoo.fit(rows, padded(COUNTS, 30), labels=labels)
    assert fit.n_rows == 100
    assert_allclose(fit.params["weights"], [0.4, 0.6])


def test_data_with_no_value_are_refused():
    with pytest.raises(emzoo.DataError, match="every cell is missing"):
        emzoo.fit(rows, np.full(5, np.nan))


def test_weights_are_scaled_over_the_rows_that_count():
    weights = torch.tensor([2.0, 4, 0, 100], dtype=torch.float64)
    assert Task(rows, [torch.tensor([1.0, 2, 3, np.nan])], weights=weights).weight_scale() == 1 / 3


@pytest.mark.parametrize("n", [80, 8000])
def test_the_sandwich_of_a_weighted_mean(n):
    """Equal counts are merged, and their squared weights must add up before they are."""

    def one_rate(x):
        rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Poisson(rate), obs=x)

    x, w = np.resize(COUNTS, n), np.random.default_rng(1).lognormal(size=n)
    mean = np.average(x, weights=w)
    errors = emzoo.fit(one_rate, x, sample_weight=w).standard_errors()
    assert_allclose(errors["rate"], np.linalg.norm(w * (x - mean)) / w.sum(), rtol=1e-5)
