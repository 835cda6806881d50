"""A program's form is kept between calls. Nothing that a user sees may depend on that."""

import gc
import weakref
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

import emzoo
from emzoo.errors import DataError
from emzoo.inference.reading import tracing
from emzoo.inference.reading.forms import forget
from emzoo.inference.reading.reader import Reader
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass, PoissonMixture
from emzoo.models.base import Model

FLOOR = torch.tensor(0.0)


def pairs(seed, rows):
    random = np.random.default_rng(seed)
    return (random.normal(size=(rows, 2)) + 5 * random.integers(2, size=(rows, 1))) * 10.0**seed


def counts(seed, rows):
    random = np.random.default_rng(seed)
    return random.poisson(random.choice([1, 9 + seed], rows))


def answers(seed, rows):
    random = np.random.default_rng(seed)
    return 1.0 * (random.random((rows, 5)) < random.choice([0.15, 0.85], (rows, 1)))


def with_holes(seed, rows):
    return np.where(np.random.default_rng(9).random((rows, 2)) < 0.1 * seed, np.nan, pairs(seed, rows))


def narrow(x):
    means = pyro.sample("means", dist.Normal(x.mean(), 10 * x.std()).expand([2]).to_event(1))
    scale, p = pyro.sample("scale", dist.HalfNormal(x.std())), pyro.sample("p", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(p)).long()
        pyro.sample("x", dist.Normal(means[z].float(), scale), obs=x)


@pytest.fixture
def readings(monkeypatch):
    """An item for each time that a program is probed."""
    found, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: found.append(1) or read(*args))
    forget()
    return found


CASES = {
    "full": (GaussianMixture(2), pairs),
    "missing cells": (GaussianMixture(2, "diag"), with_holes),
    "counts": (PoissonMixture(2), counts),
    "answers": (LatentClass(2), answers),
    "chain": (HiddenMarkov(2), pairs),
    "float32": (narrow, lambda seed, rows: pairs(seed, rows)[:, 0]),
}


@pytest.mark.parametrize("case", CASES)
def test_other_rows_are_not_probed_and_give_what_a_first_fit_does(readings, case):
    model, draw = CASES[case]
    first = emzoo.fit(model, draw(1, 90))
    expected = first.predict_proba(draw(1, 30))
    forget()
    emzoo.fit(model, draw(0, 60))
    first.predict_proba(draw(1, 12))
    readings.clear()
    again = emzoo.fit(model, draw(1, 90))
    assert_equal(again.params, first.params)
    assert_equal(again.predict_proba(draw(1, 30)), expected)
    assert not readings


def floor_in_a_global(x, _):
    scale = pyro.param("scale", torch.tensor(1.0), dist.constraints.positive)
    pyro.sample("x", dist.Normal(0.0, scale.maximum(FLOOR)).expand([len(x)]), obs=x)


def floor_in_the_data(x, floors):
    scale = pyro.param("scale", torch.tensor(1.0), dist.constraints.positive)
    pyro.sample("x", dist.Normal(0.0, scale.maximum(floors[0])).expand([len(x)]), obs=x)


@pytest.mark.filterwarnings("ignore::emzoo.FitWarning")
@pytest.mark.parametrize("program", [floor_in_a_global, floor_in_the_data])
def test_a_floor_that_appears_later_holds_up_rows_that_would_collapse(readings, program, monkeypatch):
    x = np.random.default_rng(0).normal(size=20)
    assert_allclose(emzoo.fit(program, x, 0 * x).params["scale"], np.sqrt(np.mean(x**2)))
    monkeypatch.setitem(globals(), "FLOOR", torch.tensor(0.25 * (program is floor_in_a_global)))
    found = emzoo.fit(program, 0 * x, 0 * x + 0.25)
    assert_allclose(found.log_likelihood, 20 * stats.norm.logpdf(0, 0, 0.25))


def shifted(x, shifts):
    mean = pyro.param("mean", torch.tensor(0.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mean + shifts[0], 1.0), obs=x)


def test_a_constant_that_comes_from_the_data_is_read_again(readings):
    x = np.array([1.0, 2, 6])
    for shift in 0, 2, 0:
        assert_allclose(emzoo.fit(shifted, x, 0 * x + shift).params["mean"], 3 - shift)


def per_row(x):
    total = pyro.param("total", torch.tensor(0.0))
    pyro.sample("x", dist.Normal(total / len(x), 1.0).expand([len(x)]), obs=x)


@dataclass(frozen=True, repr=False)
class InItsOwnUnit(Model):
    unit: float | None = None

    def learn(self, x, sample_weight):
        return {"unit": float(len(np.unique(x)))}

    def program(self, x):
        total = pyro.param("total", torch.tensor(0.0))
        pyro.sample("x", dist.Normal(total / self.unit, 1.0).expand([len(x)]), obs=x)


@pytest.mark.parametrize(("model", "last"), [(per_row, [1, 2, 3, 6]), (InItsOwnUnit(), [3, 3, 6])])
def test_a_factor_that_comes_from_the_rows_is_read_again(readings, model, last):
    """Under `mle`, since `em` would also notice at its answer."""
    for x in [1, 2, 6], [1, 2, 7], last:
        found = emzoo.fit(model, np.array(x, float), method="mle")
        assert_allclose(found.params["total"], np.mean(x) * len(set(x)), 1e-6)


def test_a_small_change_in_a_large_constant_is_noticed(readings):
    def jitter(times):
        scale = pyro.param("scale", torch.tensor(1.0), dist.constraints.positive)
        pyro.sample("times", dist.Normal(times.mean(), scale).expand([len(times)]), obs=times)

    times = 1.7e9 + 1e-3 * np.random.default_rng(0).normal(size=60)
    for x in times, times + 0.1:
        fit = emzoo.fit(jitter, x)
        assert_allclose(fit.params["scale"], x.std(), 1e-3)
        assert_allclose(fit.log_prob(x + 0.1), stats.norm.logpdf(x, x.mean(), x.std()), atol=0.01)


def test_a_ceiling_that_appears_later_is_found(readings):
    def capped(x, ceilings):
        scale = pyro.param("scale", torch.tensor(1.0), dist.constraints.positive)
        pyro.sample("x", dist.Normal(0.0, scale.minimum(ceilings[0])).expand([len(x)]), obs=x)

    x = np.array([1.0, -2, 3])
    updates = [emzoo.explain(capped, x, 0 * x + top, show=False).updates["scale"] for top in (1e30, 9)]
    assert updates == ["closed-form", "gradient"]


def test_fits_that_differ_only_in_a_tiny_probability_keep_their_own_answers(readings):
    def coin(x):
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Bernoulli(p), obs=x)

    for p in 1e-18, 1e-24:
        assert_allclose(emzoo.fit(coin, [0, 0], fixed={"p": p}).log_prob([1, 0])[0], np.log(p))


def test_a_program_that_only_observes_its_data_runs_once_to_be_confirmed(readings):
    runs = []

    def plain(x):
        pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0).expand([len(x)]), obs=x)

    for _ in range(2):
        prepare(plain, [np.arange(5.0)])[1].problem(priors=False)
    with patch.object(tracing, "_run", lambda *args, run=tracing._run: runs.append(1) or run(*args)):
        prepare(plain, [np.arange(5.0) + 9])[1].problem(priors=False)
    assert len(runs) == len(readings) == 1


def test_bad_rows_are_refused_in_the_same_words(readings):
    bad, messages = np.r_[counts(1, 40), 2.5], []
    for _ in range(2):
        with pytest.raises(DataError, match="Row 40") as error:
            emzoo.fit(PoissonMixture(2), bad)
        messages.append(str(error.value))
        emzoo.fit(PoissonMixture(2), counts(0, 40))
    assert messages[0] == messages[1]


def test_no_rows_are_kept(readings):
    task = prepare(GaussianMixture(2), [x := pairs(0, 50)])[1]
    task.problem(priors=False)
    task.problem(priors=False)
    rows = weakref.ref(x)
    del task, x
    gc.collect()
    assert len(readings) == 1
    assert rows() is None
