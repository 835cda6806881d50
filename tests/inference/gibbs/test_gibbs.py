"""The Gibbs sampler against grids, against `exact`, and as a user meets it."""

import dataclasses

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from conjugate_cases import CASES
from gibbs_cases import DRAWN_IN_TURN, SUMMED_OUT, X

import emzoo
from emzoo.inference.gibbs import warmup
from emzoo.inference.gibbs.method import fit_gibbs
from emzoo.inference.methods import METHODS
from emzoo.models import GaussianMixture

pytestmark = pytest.mark.slow


def is_near(draws, expected, other_error=0.0):
    """Whether the mean of draws [chain, draw] is within four Monte Carlo errors of the expected one."""
    return abs(draws.mean() - expected) < 4 * np.hypot(arviz.mcse(draws), other_error)


def check_moments(case, **options):
    fit = emzoo.fit(case.program, *case.data, method="gibbs", **case.options, **options)
    assert fit.converged
    for name, (mean, variance) in case.moments().items():
        draws = np.asarray(fit.draws[name])
        assert is_near(draws, mean) and is_near((draws - mean) ** 2, variance), name


@pytest.mark.parametrize("name", SUMMED_OUT)
def test_the_draws_have_the_moments_of_a_grid(name):
    check_moments(SUMMED_OUT[name], max_iter=2000)


def test_so_they_do_with_fewer_sweeps(monkeypatch):
    monkeypatch.setattr(warmup, "DEAR", 0)
    check_moments(SUMMED_OUT["chain"], max_iter=4000)


@pytest.mark.parametrize("name", SUMMED_OUT | DRAWN_IN_TURN)
def test_so_they_do_without_jumps(name, monkeypatch):
    """Jumps are right whatever the other moves do, and would hide a fault in them."""
    monkeypatch.setattr(warmup, "MOST_JUMPING_COORDINATES", 0)
    check_moments((SUMMED_OUT | DRAWN_IN_TURN)[name], chains=4 if name in DRAWN_IN_TURN else 16, max_iter=800)


def test_chains_that_are_drawn_in_turn(monkeypatch):
    """As they are where they are too many to sum out together."""

    def in_turn(task, options):
        found = fit_gibbs(dataclasses.replace(task, mean_field=True), options)
        assert found.diagnostics["is_bound"]
        return found

    monkeypatch.setitem(METHODS, "gibbs", METHODS["gibbs"]._replace(fit=in_turn))
    check_moments(SUMMED_OUT["factorial"], chains=16, max_iter=400)


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_exact(name):
    case = CASES[name]
    exact, gibbs = (emzoo.fit(case.model, case.x[:-1], method=m, **case.options) for m in ("exact", "gibbs"))
    assert gibbs.converged
    for site in exact.draws:
        # A sum over the cells that no relabelling changes, even one that takes p to 1 - p.
        truth, found = (
            np.square(x.draws[site] - 0.5).reshape(*x.draws[site].shape[:2], -1).sum(2)
            for x in (exact, gibbs)
        )
        for share in (0.1, 0.5, 0.9) if truth.std() > 1e-12 else ():
            error = (share * (1 - share) / truth.size) ** 0.5
            assert is_near(1.0 * (found < np.quantile(truth, share)), share, error), site


@pytest.mark.parametrize("rows, gap", [(40, 2.0), (2000, 2.0)])
def test_overlapping_groups_mix_at_the_default_length(rows, gap):
    random = np.random.default_rng(5)
    fit = emzoo.fit(
        GaussianMixture(2), random.normal(size=rows) + gap * (random.random(rows) < 0.6), method="gibbs"
    )
    assert fit.converged and fit.draws["means"].shape == (4, 500, 2, 1)
    assert arviz.ess(fit.draws["means"][..., 0, 0]) > 400


def test_a_posterior_without_a_mode_beside_a_site_that_is_not_conjugate():
    def program(x, y):
        shares, scale = (
            pyro.sample("shares", dist.Dirichlet(torch.ones(3) / 2)),
            pyro.sample("s", dist.HalfNormal(2.0)),
        )
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Categorical(shares), obs=x)
            pyro.sample("y", dist.Normal(0.0, scale), obs=y)

    fit = emzoo.fit(program, np.array([0, 0, 0, 0, 0, 1, 1, 1]), X, method="gibbs")
    assert fit.converged and is_near(fit.draws["shares"][..., 2], 0.5 / 9.5)


def test_a_seed_settles_the_draws_and_the_callers_state_stays():
    before = torch.random.get_rng_state()
    first, again, other = (
        emzoo.fit(GaussianMixture(2), X, method="gibbs", seed=seed, max_iter=20, chains=1)
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first.draws["means"], again.draws["means"])
    assert not np.array_equal(first.draws["means"], other.draws["means"])
    assert torch.equal(before, torch.random.get_rng_state())
    assert not first.converged  # 20 draws are too few for any summary


def test_what_it_refuses():
    def no_prior(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0), obs=x)

    with pytest.raises(emzoo.ModelError, match="needs a prior for 'mean'"):
        emzoo.fit(no_prior, X, method="gibbs")
    with pytest.raises(emzoo.ModelError, match="nothing to sample"):
        emzoo.fit(no_prior, X, method="gibbs", fixed={"mean": 1.0})
    topics = DRAWN_IN_TURN["topics"]
    with pytest.raises(emzoo.ModelError, match="cannot weigh"):
        emzoo.fit(topics.program, *topics.data, method="gibbs", sample_weight=[1, 2, 1, 1])
