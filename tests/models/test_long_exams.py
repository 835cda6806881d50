"""Many answers to one latent, which share a grid. The right values are sums over 4,001 abilities."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import expit, log_expit, logsumexp, softmax
from scipy.stats import norm, poisson

import emzoo
from emzoo.models import ItemResponse

ABILITIES = np.linspace(-10, 10, 4001)
LOG_PRIOR = norm.logpdf(ABILITIES) + np.log(0.005)
ITEMS = 9


def exam(seed, people=120, items=ITEMS, steepness=1.0, missing=0.0):
    random = np.random.default_rng(seed)
    slopes = steepness * random.uniform(0.7, 2, items)
    intercepts = slopes * random.normal(0, 0.6, items)
    x = random.random((people, items)) < expit(slopes * random.normal(size=(people, 1)) + intercepts)
    return np.where(random.random(x.shape) < missing, np.nan, x), slopes, intercepts


def log_joint(x, slopes, intercepts, step=1):
    """[person, ability]"""
    logits = np.outer(ABILITIES[::step], slopes) + intercepts
    return (x == 1) @ log_expit(logits).T + (x == 0) @ log_expit(-logits).T + LOG_PRIOR[::step] + np.log(step)


def is_shared(*job):
    return "one grid" in str(emzoo.explain(*job))


@pytest.mark.parametrize("seed, items, steepness", [(0, 8, 0.1), (1, 12, 1), (2, 60, 1), (3, 150, 4)])
def test_each_persons_likelihood_and_ability(seed, items, steepness):
    x, slopes, intercepts = exam(seed, 60, items, steepness, missing=0.1)
    x[0], x[1], x[2] = np.nan, 0, 1
    fit = emzoo.fit(ItemResponse(), x, fixed={"discriminations": slopes, "intercepts": intercepts})
    logs = log_joint(x, slopes, intercepts)
    mean, square = (softmax(logs, 1) @ ABILITIES**power for power in (1, 2))
    assert is_shared(ItemResponse(), x)
    assert_allclose(fit.log_prob(x), logsumexp(logs, 1), atol=1e-5)
    assert_allclose(fit.predict(x), mean, atol=1e-5)
    assert_allclose(fit.predict_sd(x), np.sqrt(square - mean**2), atol=1e-5)


@pytest.mark.slow
def test_the_optimum_and_its_errors_with_weights_and_missing_answers():
    x, slopes, intercepts = exam(4, missing=0.1)
    weights = np.random.default_rng(0).integers(0, 4, len(x))

    def loss(u):
        return -weights @ logsumexp(log_joint(x, u[:ITEMS], u[ITEMS:], step=40), 1)

    best = optimize.minimize(loss, np.r_[slopes, intercepts])
    steps = 1e-3 * np.eye(2 * ITEMS)
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(i * j * loss(best.x + i * a + j * b) for i, j in corners) / 4e-6 for a in steps] for b in steps
    ]
    fit = emzoo.fit(ItemResponse(), x, sample_weight=weights)
    errors = np.concatenate([fit.standard_errors()[name] for name in ("discriminations", "intercepts")])
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-4)
    assert_allclose(errors, np.sqrt(np.linalg.inv(hessian).diagonal()), rtol=2e-3)


@pytest.mark.slow
def test_an_item_that_the_others_decide_is_a_separation_whose_error_is_stated():
    x = exam(5, 200)[0]
    x = np.c_[x, x.sum(1) > 4]
    fit = emzoo.fit(ItemResponse(), x)
    (finding,) = fit.findings
    assert finding.code == "separation" and "'discriminations[9]'" in finding.message
    true = logsumexp(log_joint(x, fit.params["discriminations"], fit.params["intercepts"]), 1).sum()
    assert abs(fit.log_likelihood - true) < float(re.search(r"about (\S+)\. ", finding.message)[1])


def rasch(x, shift):
    spread = pyro.param("spread", torch.tensor(1.0), constraint=dist.constraints.positive)
    easiness = pyro.param("easiness", torch.zeros(ITEMS, 1))
    with pyro.plate("people", len(x), dim=-1):
        ability = pyro.sample("ability", dist.Normal(100.0, spread))
        with pyro.plate("items", ITEMS, dim=-2):
            pyro.sample("x", dist.Bernoulli(logits=ability - 100 + easiness + shift), obs=x.T)


@pytest.mark.parametrize("spread", [0.001, 1.7])
@pytest.mark.parametrize("shifted", [[], [0], [119], slice(None, None, 2)])
def test_your_own_program_shares_the_grid_unless_a_row_has_a_covariate(shifted, spread):
    (x, _, easiness), shift = exam(6), np.zeros(120)
    shift[shifted] = 0.8
    fit = emzoo.fit(rasch, x, shift, fixed={"spread": spread, "easiness": easiness[:, None]})
    each = [log_joint(x, np.full(ITEMS, spread), easiness + own) for own in (0, 0.8)]
    assert is_shared(rasch, x, shift) == (not shift.any())
    assert_allclose(fit.log_prob(x, shift), logsumexp(np.where(shift[:, None], *each[::-1]), 1), atol=1e-5)


@pytest.mark.parametrize("level", [0.0, -25.0])
def test_counts_in_a_loop_whose_posterior_may_lie_beyond_every_grid(level):
    def program(x):
        own = pyro.param("level", torch.tensor(0.0))
        with pyro.plate("people", len(x)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            for j in range(ITEMS):
                pyro.sample(f"x_{j}", dist.Poisson((z + own).exp()), obs=x[:, j])

    x, z = np.random.default_rng(7).poisson(3, (40, ITEMS)), np.linspace(-10, 40, 10_001)
    logs = poisson.logpmf(x[..., None], np.exp(z + level)).sum(1) + norm.logpdf(z) + np.log(0.005)
    assert is_shared(program, x)
    assert_allclose(emzoo.fit(program, x, fixed={"level": level}).log_prob(x), logsumexp(logs, 1), atol=1e-5)


def test_a_program_that_insists_on_its_number_of_rows_takes_the_adaptive_nodes():
    def program(x):
        easiness = pyro.param("easiness", torch.zeros(ITEMS))
        with pyro.plate("people", 120):
            ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Bernoulli(logits=ability[:, None] + easiness).to_event(1), obs=x)

    x, _, easiness = exam(8)
    true = logsumexp(log_joint(x, np.ones(ITEMS), easiness), 1).sum()
    assert emzoo.fit(program, x, fixed={"easiness": easiness}).log_likelihood == pytest.approx(true, abs=1e-4)


def test_a_program_that_blanks_the_logit_of_a_missing_answer():
    def program(x, is_seen):
        easiness = pyro.param("easiness", torch.zeros(ITEMS))
        with pyro.plate("people", len(x)):
            logits = (pyro.sample("ability", dist.Normal(0.0, 1.0))[:, None] + easiness) * is_seen
            pyro.sample("x", dist.Bernoulli(logits=logits).mask(is_seen > 0).to_event(1), obs=x)

    x, _, easiness = exam(9)
    x[60:80:3, 4] = np.nan
    fit = emzoo.fit(program, np.nan_to_num(x), 1.0 * ~np.isnan(x), fixed={"easiness": easiness})
    true = logsumexp(log_joint(x, np.ones(ITEMS), easiness), 1).sum()
    assert fit.log_likelihood == pytest.approx(true, abs=1e-4)
