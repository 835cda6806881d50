"""Exercise 9.2: the free energy is the log likelihood, less the divergence of q from the posterior."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import emzoo
from emzoo import models

X = np.array([0, 1, 9, 4, 3])
RATES = np.array([1.0, 6.0])
MIXTURE = {"weights": np.array([0.3, 0.7]), "rates": RATES}
EMISSIONS = stats.poisson.pmf(X[:, None], RATES)
JOINT = MIXTURE["weights"] * EMISSIONS
GUESS = np.random.default_rng(0).dirichlet([1, 1], len(X))


def by_definition(joint, q):
    """log p(x) - KL(q, posterior) for each row of a joint table."""
    return np.log(joint.sum(-1)) - special.rel_entr(q, joint / joint.sum(-1, keepdims=True)).sum(-1)


def of_mixture(q, params=MIXTURE, **options):
    return emzoo.free_energy(models.PoissonMixture(2), X, q=q, params=params, **options)


def test_at_the_posterior_it_is_the_log_likelihood():
    assert of_mixture(JOINT / JOINT.sum(1, keepdims=True)) == pytest.approx(np.log(JOINT.sum(1)).sum())


def test_at_the_fit_of_exercise_9_3_it_is_the_books_log_likelihood():
    x = emzoo.datasets.load("exercise-9.3")
    found = emzoo.fit(models.GaussianMixture(2), x)
    energy = emzoo.free_energy(found.model, x, q=found.predict_proba(), params=found.params)
    assert energy == pytest.approx(-71.06336186, abs=1e-7)


@pytest.mark.parametrize("q", [GUESS, GUESS.round()], ids=["soft", "hard"])
def test_elsewhere_it_falls_short_by_the_divergence(q):
    assert of_mixture(q) == pytest.approx(by_definition(JOINT, q).sum())
    assert of_mixture(q) < np.log(JOINT.sum(1)).sum()


def test_weights_count_rows():
    weights = [2, 0, 0.5, 1, 3]
    energy = of_mixture(GUESS, sample_weight=weights, weight_type="frequency")
    assert energy == pytest.approx(by_definition(JOINT, GUESS) @ weights)


def test_mass_on_an_impossible_component_gives_minus_infinity():
    params = MIXTURE | {"weights": [1.0, 0.0]}
    assert of_mixture(GUESS, params) == -np.inf
    assert of_mixture([[1, 0]] * 5, params) == pytest.approx(np.log(EMISSIONS[:, 0]).sum())


CHAIN = {"start": np.array([0.6, 0.4]), "transitions": np.array([[0.8, 0.2], [0.3, 0.7]]), "rates": RATES}
PATHS, STEPS = np.array(list(itertools.product([0, 1], repeat=len(X)))), np.arange(len(X))


def over_paths(emissions):
    moves = CHAIN["transitions"][PATHS[:, :-1], PATHS[:, 1:]].prod(1)
    return CHAIN["start"][PATHS[:, 0]] * moves * emissions[STEPS, PATHS].prod(1)


def of_chain(q):
    return emzoo.free_energy(models.HiddenMarkov(2, "poisson"), X, q=q, params=CHAIN)


def test_a_chain_takes_independent_steps():
    assert of_chain(GUESS) == pytest.approx(by_definition(over_paths(EMISSIONS), GUESS[STEPS, PATHS].prod(1)))


@pytest.mark.parametrize("emissions", [EMISSIONS, GUESS], ids=["the posterior", "another chain"])
def test_a_chain_takes_pairs_of_steps(emissions):
    q, states = over_paths(emissions) / over_paths(emissions).sum(), np.eye(2)[PATHS]
    pairs = np.einsum("p,ptj,ptk->tjk", q, np.roll(states, 1, 1), states)
    assert of_chain(pairs) == pytest.approx(by_definition(over_paths(EMISSIONS), q))


def test_pairs_that_no_chain_has_are_refused():
    with pytest.raises(emzoo.DataError, match="disagree"):
        of_chain(GUESS[:, :, None] * GUESS[:, None, :])


def test_two_latents_take_a_joint_or_independent_q():
    def program(x):
        rates = pyro.sample("rates", dist.Gamma(torch.ones(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([0.3, 0.7])))
            boost = pyro.sample("boost", dist.Categorical(torch.tensor([0.5, 0.4, 0.1])))
            pyro.sample("x", dist.Poisson(rates[z] * (1 + boost)), obs=x)

    joint = np.outer([0.3, 0.7], [0.5, 0.4, 0.1]) * stats.poisson.pmf(
        X[:, None, None], np.outer(RATES, [1, 2, 3])
    )
    tangled = np.random.default_rng(1).dirichlet(np.ones(6), 5).reshape(5, 2, 3)
    margins = {"z": tangled.sum(2), "boost": tangled.sum(1)}
    for q, table in [(tangled, tangled), (margins, margins["z"][:, :, None] * margins["boost"][:, None])]:
        expected = by_definition(joint.reshape(5, 6), table.reshape(5, 6)).sum()
        assert emzoo.free_energy(program, X, q=q, params={"rates": RATES}) == pytest.approx(expected)


@pytest.mark.parametrize("q", [GUESS[:4], 2 * GUESS, [[1.5, -0.5]] * 5], ids=["short", "sum", "negative"])
def test_q_must_be_probabilities_for_each_row(q):
    with pytest.raises(emzoo.DataError, match=r"shape \(5, 2\)"):
        of_mixture(q)


def test_every_parameter_must_be_given():
    with pytest.raises(emzoo.ModelError, match="'weights'"):
        of_mixture(GUESS, {"rates": RATES})
