"""Our two distributions, and the log density of any distribution with missing cells."""

import itertools

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import biject_to

from emzoo import DataError
from emzoo.distributions import IMPOSSIBLE, HiddenChain, InverseWishart
from emzoo.inference.families.densities import log_density


def tensor(x):
    return torch.tensor(x, dtype=torch.float64)


SCALE = tensor([[2.0, 0.3, -0.4], [0.3, 1.0, 0.2], [-0.4, 0.2, 1.5]])
START, MOVES, MEANS = tensor([0.8, 0.2]), tensor([[0.7, 0.3], [0.1, 0.9]]), tensor([0.0, 2.0])


@pytest.fixture
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_the_inverse_wishart_density_is_scipys():
    matrices = stats.invwishart.rvs(6, np.eye(3), size=4, random_state=0)
    expected = [stats.invwishart.logpdf(x, 5.5, SCALE.numpy()) for x in matrices]
    np.testing.assert_allclose(InverseWishart(5.5, SCALE).expand([4]).log_prob(tensor(matrices)), expected)


def test_inverse_wishart_draws_have_the_textbook_mean(seeded):
    prior = InverseWishart(12.0, SCALE)
    np.testing.assert_allclose(prior.mean, SCALE / 8)
    np.testing.assert_allclose(prior.sample([20_000]).mean(0), SCALE / 8, atol=0.005)


@pytest.mark.parametrize("d", [1, 2, 4])
def test_the_covariance_transform_inverts_and_has_autograds_jacobian(d):
    transform, u = biject_to(InverseWishart.support), torch.linspace(-0.7, 0.9, d * (d + 1) // 2).double()
    rows, columns = torch.tril_indices(d, d)
    jacobian = torch.autograd.functional.jacobian(lambda u: transform(u)[rows, columns], u)
    np.testing.assert_allclose(transform.log_abs_det_jacobian(u, transform(u)), jacobian.slogdet()[1])
    np.testing.assert_allclose(transform.inv(transform(u)), u, atol=1e-12)


def over_all_paths(x):
    total = 0
    for path in map(np.array, itertools.product([0, 1], repeat=len(x))):
        emitted = np.nanprod(stats.norm.pdf(x, MEANS.numpy()[path]))
        total += START[path[0]].item() * MOVES.numpy()[path[:-1], path[1:]].prod() * emitted
    return np.log(total)


def test_a_hidden_chain_sums_over_all_paths_of_each_sequence():
    x = np.array([0.1, 1.9, 2.2, -0.5, 1.0, 0.3, 2.5])
    chain = HiddenChain(START, MOVES, dist.Normal(MEANS, 1.0), [4, 1, 2])
    assert chain.log_prob(tensor(x)).item() == pytest.approx(sum(map(over_all_paths, np.split(x, [4, 5]))))
    x[1] = np.nan
    assert log_density(chain, tensor(x)).item() == pytest.approx(
        sum(map(over_all_paths, np.split(x, [4, 5])))
    )


def test_a_hidden_chain_draws_from_its_start_and_transitions(seeded):
    chain = HiddenChain(START, MOVES, dist.Normal(MEANS, 1e-3), [2] * 10_000)
    first, second = (chain.sample().view(-1, 2) > 1).long().T
    pairs = torch.bincount(2 * first + second).view(2, 2) / 10_000
    np.testing.assert_allclose(pairs, START[:, None] * MOVES, atol=0.015)


@pytest.mark.parametrize("df", [None, 4.0])
def test_a_missing_cell_of_a_vector_is_integrated_out(df):
    mean, factor, seen = tensor([1.0, 2.0, 3.0]), torch.linalg.cholesky(SCALE), [0, 2]
    whole = dist.MultivariateStudentT(df, mean, factor) if df else dist.MultivariateNormal(mean, SCALE)
    rest = mean[seen].numpy(), SCALE[seen][:, seen].numpy()
    marginal = stats.multivariate_t(*rest, df) if df else stats.multivariate_normal(*rest)
    logs = log_density(whole, tensor([[0.5, np.nan, 2.0], [np.nan] * 3]))
    np.testing.assert_allclose(logs, [marginal.logpdf([0.5, 2.0]), 0], atol=1e-12)


def test_a_dirichlet_row_may_be_missing_whole_but_not_in_part():
    dirichlet = dist.Dirichlet(tensor([2.0, 3.0]))
    logs = log_density(dirichlet, tensor([[0.3, 0.7], [np.nan, np.nan]]))
    np.testing.assert_allclose(logs, [stats.beta.logpdf(0.3, 2, 3), 0])
    with pytest.raises(DataError, match="Dirichlet observation has missing cells"):
        log_density(dirichlet, tensor([[0.3, 0.7], [0.3, np.nan]]))


@pytest.mark.parametrize(
    ("distribution", "value"),
    [
        (dist.Bernoulli(tensor(0.0)), 1.0),
        (dist.Poisson(tensor(0.0)), 2.0),
        (dist.Pareto(tensor(2.0), tensor(1.0), validate_args=False), 1.0),
    ],
)
def test_an_impossible_value_stays_impossible(distribution, value):
    assert log_density(distribution, tensor(value)) == IMPOSSIBLE
