"""A user's program gets its keywords and settings untouched, and reports its deterministic sites."""

import argparse
import dataclasses

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import emzoo
from emzoo import DataError, ModelError
from emzoo.models import PoissonMixture

RNG = np.random.default_rng(3)
YEARS = RNG.uniform(1, 3, 40)
CLAIMS = RNG.poisson(4 * YEARS)
RATE = CLAIMS.sum() / YEARS.sum()


def claims(count, *, years, unit=1):
    rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
    pyro.deterministic("wait", 1 / rate)
    with pyro.plate("rows", len(count)):
        pyro.sample("count", dist.Poisson(pyro.deterministic("mean", rate * years / unit)), obs=count)


@dataclasses.dataclass
class Config:
    unit: int


SETTINGS = {
    "size": (12, lambda x: x),
    "text": ("twelve-month", len),
    "namespace": (argparse.Namespace(unit=12), lambda x: x.unit),
    "dataclass": (Config(12), lambda x: x.unit),
    "dict": ({"unit": (12,)}, lambda x: x["unit"][0]),
    "integers": ([5, 7], sum),
    "ragged": ([[1, 2], [9]], lambda x: sum(map(sum, x))),
    "callable": (lambda: 12, lambda x: x()),
}


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.slow
def test_a_setting_reaches_the_program_and_is_not_asked_for_again(kind, by_keyword, tmp_path):
    (value, read), seen = SETTINGS[kind], []

    def model(count, years, setting):
        seen.append(setting)
        claims(count, years=years, unit=read(setting))

    fit = (
        emzoo.fit(model, CLAIMS, YEARS, setting=value)
        if by_keyword
        else emzoo.fit(model, CLAIMS, YEARS, value)
    )
    assert seen[0] is value and all(x == value for x in seen)
    assert_allclose(fit.params["rate"], 12 * RATE, 1e-6)
    fit.save(tmp_path / "fit")
    unsaved = {"setting": value} if kind in ("dataclass", "callable") else {}
    for each in fit, emzoo.load(tmp_path / "fit", model, **unsaved):
        assert_allclose(each.log_prob([3, 9], [1, 2]), stats.poisson.logpmf([3, 9], [RATE, 2 * RATE]), 1e-5)
        assert abs(each.sample(2000, np.ones(2000)).mean() - RATE) < 0.2
    if unsaved:
        with pytest.raises(DataError, match="Pass: count, years, setting"):
            emzoo.load(tmp_path / "fit", model).log_prob([3], [1])


def test_a_later_change_to_a_setting_does_not_reach_the_fit():
    config = argparse.Namespace(unit=1)
    fit = emzoo.fit(lambda x, years, config: claims(x, years=years, unit=config.unit), CLAIMS, YEARS, config)
    config.unit = 100
    assert_allclose(fit.log_prob(), stats.poisson.logpmf(CLAIMS, RATE * YEARS), 1e-5)
    assert_allclose(fit.log_prob(CLAIMS, YEARS), fit.log_prob())


def test_ragged_tensors_stay_a_list():
    def model(groups):
        mean = pyro.param("mean", torch.tensor(0.0))
        for i, x in enumerate(groups):
            with pyro.plate(f"rows {i}", len(x)):
                pyro.sample(f"x {i}", dist.Normal(mean, 1.0), obs=x)

    groups = list(torch.tensor(YEARS).split([10, 30]))
    fit = emzoo.fit(model, groups)
    groups[0].zero_()
    assert_allclose(fit.log_prob(), stats.norm.logpdf(YEARS, YEARS.mean()), 1e-6)
    assert "mean" in fit.to_html()


def test_every_entry_point_passes_keywords_on():
    expected = stats.poisson.logpmf(CLAIMS, RATE * YEARS)
    both = emzoo.compare(claims, CLAIMS, unit=2, years=YEARS, methods=["em", "mle"], test=(CLAIMS, YEARS))
    assert_allclose(both.table["held_out"], expected.mean(), 1e-6)
    fit = both.fits["em"]
    assert_allclose(fit.log_prob(CLAIMS, years=YEARS / 2, unit=1), expected, 1e-5)
    assert fit.sample(3, years=[1.0, 2.0, 3.0]).shape == (3,) and fit.plot().axes
    assert emzoo.explain(claims, CLAIMS, years=YEARS, show=False).updates.keys() == {"rate"}


def test_a_keyword_that_nothing_takes_is_refused_with_the_nearest():
    with pytest.raises(ModelError, match="Did you mean 'max_iter'"):
        emzoo.fit(claims, CLAIMS, years=YEARS, maxiter=3)
    with pytest.raises(ModelError, match=r"PoissonMixture\(k=\.\.\.\)"):
        emzoo.fit(PoissonMixture(2), CLAIMS, k=3)


def test_a_deterministic_of_the_parameters_is_reported(tmp_path):
    fit = emzoo.fit(claims, CLAIMS, years=YEARS)
    assert fit.params.keys() == {"rate", "wait"} and fit.n_params == 1
    assert_allclose(fit.standard_errors()["wait"], np.sqrt(CLAIMS.sum()) / YEARS.sum() / RATE**2, 1e-4)
    assert_allclose(emzoo.fit(claims, CLAIMS, years=YEARS, init=fit.params).params["wait"], 1 / RATE, 1e-6)
    with pytest.raises((DataError, ModelError), match="wait"):
        emzoo.fit(claims, CLAIMS, years=YEARS, fixed={"wait": 1.0})
    posterior = emzoo.fit(claims, CLAIMS, years=YEARS, method="vb")
    assert_allclose(posterior.draws["wait"], 1 / posterior.draws["rate"])
    assert_allclose(posterior.params["wait"], (0.5 + YEARS.sum()) / (1 + CLAIMS.sum()), 5e-3)
    posterior.save(tmp_path / "fit")
    assert "wait" in emzoo.load(tmp_path / "fit", claims).summary()


def test_a_program_without_rows_has_a_plot():
    def blood_groups(counts):
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        pyro.sample(
            "counts", dist.Multinomial(100, torch.stack([p * p, 2 * p * (1 - p), (1 - p) ** 2])), obs=counts
        )

    assert emzoo.fit(blood_groups, [9.0, 42.0, 49.0]).plot().axes
