"""Forecasts, long-run shares and pseudo-residuals, against sums over all paths and the Kalman filter."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import emzoo
from emzoo import models
from emzoo.distributions import GaussianChain
from emzoo.errors import ModelError

QUICK = {"starts": 1, "max_iter": 10}
STATES = np.repeat([0, 1, 0, 1, 0, 1], [9, 5, 12, 4, 10, 6])
pytestmark = pytest.mark.filterwarnings("ignore")


def state_shares(start, moves, densities):
    """[step, state], from densities [step, state] that are NaN where nothing is seen."""
    paths = np.array([*itertools.product(range(len(start)), repeat=len(densities))])
    weights = start[paths[:, 0]] * moves[paths[:, :-1], paths[:, 1:]].prod(1)
    weights *= np.nanprod(densities[np.arange(len(densities)), paths], 1)
    return np.einsum("p,ptk->tk", weights / weights.sum(), np.eye(len(start))[paths])


@pytest.fixture(scope="module")
def counts():
    x = np.random.default_rng(0).poisson(3 + 5 * STATES)
    return emzoo.fit(models.HiddenMarkov(2, "poisson"), x, fixed={"start": [0.4, 0.6]}, **QUICK)


def test_counts_have_the_quantiles_of_their_mixture(counts):
    start, moves, rates = (counts.params[n] for n in ("start", "transitions", "rates"))
    sequences = [np.array([2.0, 9, 7]), np.array([8.0, 1])]
    found = counts.forecast_values(sequences, steps=3, level=0.8)
    for i, x in enumerate(sequences):
        x = np.r_[x, [np.nan] * 3]
        shares = state_shares(start, moves, stats.poisson.pmf(x[:, None], rates))[-3:]
        cdf = shares @ stats.poisson.cdf(np.arange(60), rates[:, None])
        expected = np.c_[shares @ rates, (cdf >= 0.1).argmax(1), (cdf >= 0.9).argmax(1)]
        np.testing.assert_allclose(found.loc[i], expected)
        np.testing.assert_allclose(counts.forecast_values(x, level=0.8), expected)


def test_pseudo_residuals_leave_out_their_own_step(counts):
    start, moves, rates = (counts.params[n] for n in ("start", "transitions", "rates"))
    sequences, expected = [np.array([0, 9, np.nan, 7, 60]), np.array([8.0, 1])], []
    for x in sequences:
        for t, value in enumerate(x):
            others = np.where(np.arange(len(x)) == t, np.nan, x)
            shares = state_shares(start, moves, stats.poisson.pmf(others[:, None], rates))[t]
            above = (stats.poisson.sf(value, rates) + stats.poisson.sf(value - 1, rates)) / 2
            expected.append(stats.norm.isf(shares @ above))
    np.testing.assert_allclose(counts.pseudo_residuals(sequences), expected)


def test_long_run(counts, tmp_path):
    moves = counts.params["transitions"]
    counts.save(tmp_path / "fit.emzoo")
    for fit in counts, emzoo.load(tmp_path / "fit.emzoo"):
        np.testing.assert_allclose(fit.stationary_shares(), np.linalg.matrix_power(moves, 4096)[0])
        stays = np.arange(1, 5000)[:, None]
        np.testing.assert_allclose(
            fit.dwell_times(), (stays * stats.geom.pmf(stays, 1 - moves.diagonal())).sum(0)
        )


def test_normal_vectors():
    x = np.random.default_rng(0).normal(size=(len(STATES), 2)) @ [[1, 0.5], [0, 1]] + 3 * STATES[:, None]
    fit = emzoo.fit(models.HiddenMarkov(2), pd.DataFrame(x, columns=["a", "b"]), **QUICK)
    p, found = fit.params, fit.forecast_values(steps=2)
    spreads = np.sqrt(p["covariances"].diagonal(0, 1, 2))
    for step, shares in enumerate(fit.forecast(2), 1):
        own = found.loc[step].loc[["a", "b"]]
        np.testing.assert_allclose(own["mean"], shares @ p["means"])
        np.testing.assert_allclose(shares @ stats.norm.cdf(own.high.to_numpy(), p["means"], spreads), 0.975)
    assert fit.pseudo_residuals().shape == x.shape


def test_symbols_have_probabilities():
    x = np.where(STATES ^ (np.random.default_rng(0).random(len(STATES)) < 0.1), "wet", "dry")
    fit = emzoo.fit(models.HiddenMarkov(2, "categorical"), x, **QUICK)
    found = fit.forecast_values(steps=2)
    assert list(found) == ["probability_dry", "probability_wet"]
    np.testing.assert_allclose(found, fit.forecast(2) @ fit.params["probs"])
    with pytest.raises(ModelError, match="no order"):
        fit.pseudo_residuals()


def test_pyros_chain_begins_a_step_early():
    start, moves, means = np.array([0.9, 0.1]), np.array([[0.7, 0.3], [0.2, 0.8]]), np.array([0.0, 2])

    def program(x):
        emission = dist.Normal(torch.tensor(means), pyro.param("scale", torch.tensor(1.0)))
        pyro.sample(
            "x", dist.DiscreteHMM(torch.tensor(start).log(), torch.tensor(moves).log(), emission), obs=x
        )

    x = np.array([0.3, np.nan, 2.5, 1.0, -1])
    fit = emzoo.fit(program, x, **QUICK)
    scale = fit.params["scale"]
    shares = state_shares(start @ moves, moves, stats.norm.pdf(np.r_[x, np.nan][:, None], means, scale))
    assert fit.impute(x)[1] == pytest.approx(shares[1] @ means)
    assert fit.forecast_values(steps=1)["mean"].item() == pytest.approx(shares[-1] @ means)
    shares = state_shares(start @ moves, moves, stats.norm.pdf(np.r_[np.nan, x[1:]][:, None], means, scale))
    assert fit.pseudo_residuals()[0] == pytest.approx(
        stats.norm.ppf(shares[0] @ stats.norm.cdf(0.3, means, scale))
    )


def walk(x):
    noise = pyro.param("noise_variance", torch.tensor(1.0), constraint=dist.constraints.positive)
    first, step = (dist.Normal(torch.zeros(1), scale).to_event(1) for scale in (3.0, 0.5))
    level = pyro.sample("level", GaussianChain(first, torch.eye(1), step, len(x)))
    pyro.sample("x", dist.Normal(level[..., 0], noise.sqrt()).to_event(1), obs=x)


def looped_walk(x):
    noise = pyro.param("noise_variance", torch.tensor(1.0), constraint=dist.constraints.positive)
    level = torch.tensor(0.0)
    for t in pyro.markov(range(len(x))):
        level = pyro.sample(f"level_{t}", dist.Normal(level, 0.5 if t else 3.0))
        pyro.sample(f"x_{t}", dist.Normal(level, noise.sqrt()), obs=x[t])


@pytest.mark.slow
@pytest.mark.parametrize("model", [models.LocalLevel(0, 9), walk, looped_walk])
def test_a_random_walk_is_a_normal_vector(model):
    x = np.random.default_rng(0).normal(size=12).cumsum()
    x[4] = np.nan
    fit = emzoo.fit(model, x, **QUICK)
    steps, seen = np.arange(15), np.flatnonzero(~np.isnan(x))
    joint = 9 + fit.params.get("level_variance", 0.25) * np.minimum.outer(steps, steps)
    joint = joint + fit.params["noise_variance"] * np.eye(15)
    slopes = np.linalg.solve(joint[np.ix_(seen, seen)], joint[seen]).T
    mean, spread = slopes @ x[seen], np.sqrt((joint - slopes @ joint[seen]).diagonal()[12:])
    expected = np.column_stack([mean[12:], *stats.norm.interval(0.9, mean[12:], spread)])
    np.testing.assert_allclose(fit.forecast_values(steps=3, level=0.9), expected, atol=1e-7)
    np.testing.assert_allclose(fit.forecast_values(np.r_[x, [np.nan] * 3], level=0.9), expected, atol=1e-7)
    np.testing.assert_allclose(fit.impute(x), mean[:12], atol=1e-7)


@pytest.mark.slow
def test_a_state_space_agrees_with_the_kalman_filter():
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 2)).cumsum(0) @ random.normal(size=(2, 3)) + random.normal(size=(40, 3))
    model = models.StateSpace(2)
    fit = emzoo.fit(model, x, **QUICK)
    a, c, noise = fit.params["transition"], fit.params["loadings"], np.diag(fit.params["noise_variances"])
    sequences = [x[:20], x[20:27]]
    found = fit.forecast_values(sequences, steps=1)
    for i, sequence in enumerate(sequences):
        state, covariance = np.zeros(2), model.initial_variance * np.eye(2)
        for row in sequence - fit.params["mean"]:
            gain = covariance @ c.T @ np.linalg.inv(c @ covariance @ c.T + noise)
            state = a @ (state + gain @ (row - c @ state))
            covariance = a @ (covariance - gain @ c @ covariance) @ a.T + np.eye(2)
        mean, spread = fit.params["mean"] + c @ state, np.sqrt((c @ covariance @ c.T + noise).diagonal())
        expected = np.column_stack([mean, *stats.norm.interval(0.95, mean, spread)])
        np.testing.assert_allclose(found.loc[i], expected, atol=1e-6)


def test_refusals(counts):
    mixture = emzoo.fit(models.PoissonMixture(1), STATES, **QUICK)
    for question in mixture.stationary_shares, mixture.dwell_times, mixture.pseudo_residuals:
        with pytest.raises(ModelError, match="needs a hidden Markov chain"):
            question()
    with pytest.raises(ModelError, match="need a chain"):
        mixture.forecast_values(steps=2)
    with pytest.raises(ModelError, match="between 0 and 1"):
        counts.forecast_values(steps=2, level=95)
    with pytest.raises(ModelError, match="steps=3"):
        counts.forecast_values(3)


def test_lags_give_a_normal_for_each_path(monkeypatch):
    x = np.random.default_rng(0).normal(size=len(STATES)) + 3 * STATES
    fit = emzoo.fit(models.HiddenMarkov(2, lags=2), x, **QUICK)
    p, found = fit.params, fit.forecast_values(steps=4)
    last, ar, spreads = fit.predict_proba()[-1], p["ar"][..., 0], np.sqrt(p["covariances"].ravel())
    for steps in range(1, 5):
        mean = below = 0
        for path in itertools.product([0, 1], repeat=steps):
            weight = last @ p["transitions"][:, path[0]] * p["transitions"][path[:-1], path[1:]].prod()
            values = np.c_[x[-2:], np.zeros((2, steps))]  # a constant, and the share of each shock
            for t, z in enumerate(path):
                own = p["intercepts"][z, 0] * np.eye(steps + 1)[0] + spreads[z] * np.eye(steps + 1)[t + 1]
                values = np.vstack([values[1], own + ar[z] @ values[::-1]])
            mean += weight * values[1, 0]
            below += weight * stats.norm.cdf(found.low[steps], values[1, 0], np.linalg.norm(values[1, 1:]))
        assert (found["mean"][steps], below) == pytest.approx((mean, 0.025))
    np.testing.assert_allclose(fit.forecast_values(np.r_[x, [np.nan] * 4]), found)
    monkeypatch.setattr("emzoo.inference.autoregression.MOST_PATHS", 4)
    np.testing.assert_allclose(fit.forecast_values(steps=4)["mean"], found["mean"])


@pytest.mark.slow
def test_covariates_of_a_long_table_drive_the_steps_to_come():
    random = np.random.default_rng(0)
    steps = np.arange(len(STATES))
    table = pd.DataFrame(
        {"id": np.where(steps < 23, "a", "b"), "t": steps, "w": random.normal(size=len(steps))}
    )
    table["n"] = np.where(steps > 43, np.nan, random.poisson(3 + 5 * STATES))
    model = models.HiddenMarkov(2, "poisson", covariates="~ w", sequence="id", time="t")
    fit = emzoo.fit(model, table, **QUICK)
    shares, expected = fit.predict_proba()[43], []
    for w in table.w[43:45]:
        to_second = 1 / (1 + np.exp(-fit.params["transition_coefficients"][:, 0] @ [1, w]))
        shares = shares @ np.c_[1 - to_second, to_second]
        expected.append(shares @ fit.params["rates"])
    shuffled = table.sample(frac=1, random_state=0)
    np.testing.assert_allclose(fit.forecast_values(shuffled).loc["b"]["mean"], expected)
    np.testing.assert_allclose(fit.impute(shuffled).n[[44, 45]], expected)
    np.testing.assert_allclose(fit.pseudo_residuals(shuffled), fit.pseudo_residuals()[shuffled.index])
    for question in fit.stationary_shares, fit.dwell_times, lambda: fit.forecast_values(steps=1):
        with pytest.raises(ModelError, match="from step to step"):
            question()
