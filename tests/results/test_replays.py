"""A repeated question is replayed, and its answer is the one that the program would give."""

import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from zoo_rows import ROWS

import emzoo
from emzoo.errors import DataError
from emzoo.inference.reading.traced import traced
from emzoo.inference.replay import record
from emzoo.models import GaussianMixture

MEANS = np.array([-1.0, 2.0])
SHIFT = torch.zeros(1)


def held(shift):
    """A fit of two unit normals whose means move by `shift(x)`."""

    def model(x):
        means = pyro.param("means", torch.zeros(2))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([0.25, 0.75])))
            pyro.sample("x", dist.Normal(means[z] + shift(x), 1.0), obs=x)

    return emzoo.fit(model, np.linspace(-2, 3, 9), fixed={"means": MEANS})


def posterior(x, shift=0.0):
    logs = np.log([0.25, 0.75]) + stats.norm.logpdf(np.reshape(x - shift, (-1, 1)), MEANS)
    return special.softmax(logs, 1)


@pytest.fixture
def runs(monkeypatch):
    """One item for each time that a program is read."""
    found = []
    monkeypatch.setattr("emzoo.inference.task.traced", lambda *args: found.append(1) or traced(*args))
    return found


@pytest.mark.parametrize(
    "shift",
    [
        lambda x: 0.0,
        lambda x: 1 / len(x),
        lambda x: x.mean(),
        lambda x: 1.0 if x[0] > 0 else -1.0,
        lambda x: float(x[1]),
        lambda x: 0.5 * len(x[x > 0]),
        lambda x: torch.tensor(np.sort(x.numpy())[0]),
        lambda x: torch.tensor([0.0, 1.0, 3.0])[x[:3].argmax()],
        lambda x: x[: x.argmax() + 1].sum(),
    ],
)
def test_a_program_that_looks_at_its_rows_gets_each_row_right(shift):
    fit = held(shift)
    for x in np.random.default_rng(0).normal(size=(12, 3)):
        assert np.allclose(fit.predict_proba(x), posterior(x, float(shift(torch.tensor(x)))))


def test_the_program_is_not_read_again(runs):
    fit = held(lambda x: 0.0)
    for x in np.random.default_rng(0).normal(size=(2, 1)):
        fit.predict_proba(x)
    runs.clear()
    for x in np.random.default_rng(1).normal(size=(5, 1)):
        assert np.allclose(fit.predict_proba(x), posterior(x))
    assert not runs


def test_a_global_that_changes_is_seen(monkeypatch):
    fit, x = held(lambda x: SHIFT), np.array([0.3])
    for value in 0.0, 1.0, -2.0:
        monkeypatch.setitem(globals(), "SHIFT", torch.tensor([value]))
        for _ in range(3):
            assert np.allclose(fit.predict_proba(x), posterior(x, value))
    SHIFT.numpy()[0] = 4.0
    assert np.allclose(fit.predict_proba(x), posterior(x, 4.0))


def test_changed_parameters_and_copies_are_seen():
    fit, x = held(lambda x: 0.0), np.array([0.3])
    for _ in range(3):
        fit.predict_proba(x)[:] = 0
    other = copy.deepcopy(fit)
    fit.params["means"] += 1
    assert np.allclose(fit.predict_proba(x), posterior(x, 1.0))
    assert np.allclose(other.predict_proba(x), posterior(x))


def test_odd_rows_are_still_checked():
    x = emzoo.datasets.load("faithful").to_numpy()
    fit = emzoo.fit(GaussianMixture(2), x, starts=1)
    for row in x[:3]:
        fit.log_prob(row[None])
    weights, means, covariances = (fit.params[name] for name in ("weights", "means", "covariances"))
    for fitted in fit, fit, fit, pickle.loads(pickle.dumps(fit)):
        expected = weights @ stats.norm.pdf(70, means[:, 1], np.sqrt(covariances[:, 1, 1]))
        assert np.allclose(fitted.log_prob(np.array([[np.nan, 70]])), np.log(expected))
    with pytest.raises(DataError, match="infinite"):
        fit.log_prob(np.array([[np.inf, 70]]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_every_model_gives_new_rows_their_own_densities(name):
    row = ROWS[name]
    data = row.data(60)
    fit = emzoo.fit(row.model, *data, fixed=row.truth)
    for first in range(0, 12, 2):
        some = row.take(data, np.arange(first, first + 2))
        assert np.allclose(fit.log_prob(*some), row.log_prob(row.truth, *some))


def _written_in_place(x):
    found = torch.zeros(2, 3)
    found[0], twin = x, x.abs()
    twin += 1
    return found.T * x.abs()[:, None] + twin[:, None]


@pytest.mark.parametrize("function", [_written_in_place, lambda x: torch.cat([x.sort().values, x[1:]])])
def test_a_replay_repeats_writes_and_nested_arguments(function):
    _, replay = record(lambda args: function(*args), [torch.tensor([1.0, -2, 3])])
    for x in torch.arange(12.0).sub(5).view(3, 4).T:
        assert replay([x]).equal(function(x))


def test_random_numbers_are_not_replayed():
    assert record(lambda args: torch.bernoulli(args[0]), [torch.ones(1)])[1] is None


@pytest.mark.slow
def test_a_loaded_fit_with_continuous_latents_answers_under_inference_mode(tmp_path):
    x = emzoo.datasets.load("iris").iloc[:, :4].to_numpy()
    emzoo.fit(emzoo.models.FactorAnalysis(1, "spherical"), x).save(tmp_path / "fit")
    fit = emzoo.load(tmp_path / "fit")
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    values[:3] = values[:3].mean()
    expected = stats.multivariate_normal(x.mean(0), vectors * values @ vectors.T).logpdf(x)
    with torch.inference_mode():
        for first in range(0, 8, 2):
            assert np.allclose(fit.log_prob(x[first : first + 2]), expected[first : first + 2], 1e-5)
