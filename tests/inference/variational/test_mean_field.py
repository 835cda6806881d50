"""Mean field over discrete latents, against enumeration and against coordinate ascent written in NumPy."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.indexing import Vindex
from scipy import stats
from scipy.special import entr, logsumexp, softmax
from torch.distributions import constraints

import emzoo

pytestmark = pytest.mark.filterwarnings("ignore::emzoo.FitWarning", "ignore:The use of `x.T`")


def simplex(name, *shape):
    return pyro.param(name, torch.ones(shape) / shape[-1], constraint=constraints.simplex)


def unit(name, *shape):
    return pyro.param(name, torch.full(shape, 0.5), constraint=constraints.unit_interval)


def never_falls(found):
    return (np.diff(found.history) > -1e-8 * abs(found.elbo)).all()


def planted(n, table, seed=0):
    random = np.random.default_rng(seed)
    z = np.arange(n) % len(table)
    return z, (random.random((n, n)) < np.array(table)[z][:, z]).astype(float)


STYLES = {
    "outer": lambda table, z: table[z[:, None], z[None, :]],
    "vindex": lambda table, z: Vindex(table)[z.unsqueeze(-1), z],
    "twice": lambda table, z: table[z][:, z],
    "product": lambda table, z: (hot := torch.nn.functional.one_hot(z, 2).double()) @ table @ hot.T,
}


def network(style, loops=False):
    def model(adjacency):
        n, weights, table = len(adjacency), simplex("weights", 2), unit("table", 2, 2)
        with pyro.plate("nodes", n):
            z = pyro.sample("z", dist.Categorical(weights))
        counted = pyro.poutine.mask(mask=~torch.eye(n, dtype=torch.bool) | loops)
        with pyro.plate("from", n, dim=-2), pyro.plate("to", n, dim=-1), counted:
            pyro.sample("edges", dist.Bernoulli(STYLES[style](table, z)), obs=adjacency)

    return model


def pairs(i, j, y, n):
    weights, table = simplex("weights", 2), unit("table", 2, 2)
    with pyro.plate("nodes", n):
        z = pyro.sample("z", dist.Categorical(weights))
    with pyro.plate("pairs", len(y)):
        pyro.sample("edges", dist.Bernoulli(table[z[i], z[j]]), obs=y)


def network_logs(adjacency, params, loops):
    """Every assignment, and its log joint."""
    z = np.array(list(itertools.product([0, 1], repeat=len(adjacency))))
    logs = stats.bernoulli.logpmf(
        adjacency, params["table"][z[:, :, None], z[:, None]].clip(1e-300, 1 - 1e-16)
    )
    return z, (logs * (~np.eye(len(adjacency), dtype=bool) | loops)).sum((1, 2)) + np.log(params["weights"])[
        z
    ].sum(1)


@pytest.mark.parametrize("loops", [False, True])
def test_a_networks_bound_is_that_of_its_q(loops):
    _, adjacency = planted(8, [[0.7, 0.3], [0.2, 0.6]])
    fixed = {"table": [[0.7, 0.3], [0.2, 0.6]]}
    found = emzoo.fit(network("outer", loops), adjacency, method="vem", fixed=fixed)
    q, (z, joint) = found.predict_proba(), network_logs(adjacency, found.params, loops)
    product = q[np.arange(8), z].prod(1)
    assert found.elbo == pytest.approx(product @ joint + entr(q).sum(), abs=1e-6)
    assert found.elbo < logsumexp(joint) and never_falls(found)
    assert found.log_prob().sum() == pytest.approx(found.elbo, abs=1e-6)
    for i in range(8):  # and no cell alone can do better
        others = np.delete(q[np.arange(8), z], i, 1).prod(1)
        assert q[i] == pytest.approx(
            softmax([(others * joint)[z[:, i] == k].sum() for k in (0, 1)]), abs=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("style", [*STYLES, "pairs"])
def test_a_block_model_however_it_is_written(style):
    z, adjacency = planted(60, [[0.7, 0.1], [0.2, 0.5]])
    i, j = np.nonzero(~np.eye(60, dtype=bool))
    call = (pairs, i, j, adjacency[i, j], 60) if style == "pairs" else (network(style), adjacency)
    found = emzoo.fit(*call, method="vem")
    labels = found.predict()
    assert (labels == z).all() or (labels != z).all()
    means = [[adjacency[i, j][(labels[i] == a) & (labels[j] == b)].mean() for b in (0, 1)] for a in (0, 1)]
    assert found.params["table"] == pytest.approx(np.array(means), abs=1e-5)
    assert found.n_params == 5 and found.converged and never_falls(found)
    p = found.params["table"][0, 1]
    assert found.standard_errors()["table"][0, 1] == pytest.approx((p * (1 - p) / 900) ** 0.5, rel=1e-3)
    with pytest.raises(emzoo.ModelError, match="'z'.*vem"):
        emzoo.fit(*call)


def crossed(x):
    rows, columns = pyro.plate("rows", x.shape[0], dim=-2), pyro.plate("columns", x.shape[1], dim=-1)
    means, scale = (
        pyro.param("means", torch.zeros(2, 3)),
        pyro.param("scale", torch.tensor(1.0), constraints.positive),
    )
    with rows:
        a = pyro.sample("a", dist.Categorical(simplex("row_weights", 2)))
    with columns:
        b = pyro.sample("b", dist.Categorical(simplex("column_weights", 3)))
    with rows, columns:
        pyro.sample("x", dist.Normal(means[a, b], scale), obs=x)


@pytest.mark.slow
def test_co_clustering():
    a, b, random = np.arange(40) % 2, np.arange(30) % 3, np.random.default_rng(0)
    x = np.array([[0, 1, 3], [2, -1, 0.0]])[a][:, b] + random.normal(size=(40, 30))
    x[random.random(x.shape) < 0.1] = np.nan
    found = emzoo.fit(crossed, x, method="vem")
    qa, qb, params = found.predict_proba(site="a"), found.predict_proba(site="b"), found.params
    assert (
        len(set(zip(qa.argmax(1), a, strict=True))) == 2 and len(set(zip(qb.argmax(1), b, strict=True))) == 3
    )
    logs = np.nan_to_num(stats.norm.logpdf(x[..., None, None], params["means"], params["scale"]))
    bound = np.einsum("ijab,ia,jb", logs, qa, qb) + entr(qa).sum() + entr(qb).sum()
    bound += (qa @ np.log(params["row_weights"])).sum() + (qb @ np.log(params["column_weights"])).sum()
    assert found.elbo == pytest.approx(bound, abs=1e-5) and found.n_params == 10
    with pytest.raises(emzoo.ModelError, match="'a' and 'b'.*vem"):
        emzoo.fit(crossed, x)


def two_causes(x, y, mixing):
    p, effects = unit("p", 2), pyro.param("effects", torch.tensor([1.0, 2.0]))
    with pyro.plate("rows", len(x)):
        a, b = pyro.sample("a", dist.Bernoulli(p[0])), pyro.sample("b", dist.Bernoulli(p[1]))
        pyro.sample("x", dist.Normal(effects[0] * a + (effects[1] * b if mixing else 0), 1.0), obs=x)
        pyro.sample("y", dist.Normal(effects[1] * b, 1.0), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("mixing", [False, True])
def test_the_bound_is_the_likelihood_only_where_the_posterior_factorises(mixing):
    random = np.random.default_rng(1)
    a, b = random.random((2, 150)) < [[0.3], [0.6]]
    x, y = 3 * a + 2 * b * mixing + random.normal(size=150), 2 * b + random.normal(size=150)
    found = emzoo.fit(two_causes, x, y, mixing, method="vem")
    (p, q), (u, v) = found.params["p"], found.params["effects"]
    density = sum(
        stats.bernoulli.pmf(a, p)
        * stats.bernoulli.pmf(b, q)
        * stats.norm.pdf(x, u * a + v * b * mixing)
        * stats.norm.pdf(y, v * b)
        for a in (0, 1)
        for b in (0, 1)
    )
    assert found.log_likelihood == pytest.approx(np.log(density).sum()) and never_falls(found)
    assert (
        found.elbo < found.log_likelihood - 1 if mixing else found.elbo == pytest.approx(found.log_likelihood)
    )


def nested(x):
    weights, given, means = simplex("weights", 2), simplex("given", 2, 2), pyro.param("means", torch.zeros(2))
    with pyro.plate("groups", x.shape[0], dim=-2):
        c = pyro.sample("c", dist.Categorical(weights))
        with pyro.plate("members", x.shape[1], dim=-1):
            z = pyro.sample("z", dist.Categorical(given[c]))
            pyro.sample("x", dist.Normal(means[z], 1.0), obs=x)


@pytest.mark.slow
def test_nested_latents_with_weights_and_padding():
    random = np.random.default_rng(2)
    x = 3.0 * (random.random((20, 8)) < np.resize([0.1, 0.85], 20)[:, None]) + random.normal(size=(20, 8))
    counts = np.resize([1, 2, 3], 20)
    plain = emzoo.fit(nested, x.repeat(counts, 0), method="vem")
    padded = np.pad(x, ((0, 0), (0, 3)), constant_values=np.nan)
    found = emzoo.fit(nested, padded, sample_weight=counts, method="vem")
    assert found.elbo == pytest.approx(plain.elbo, abs=1e-5) and found.n_rows == counts.sum()
    assert found.elbo < found.log_likelihood


def factorial(x):
    moves, means = simplex("moves", 2, 2, 2), pyro.param("means", torch.zeros(2, 2))
    a = b = 0
    for t in pyro.markov(range(len(x))):
        a, b = (
            pyro.sample(f"a_{t}", dist.Categorical(moves[0, a])),
            pyro.sample(f"b_{t}", dist.Categorical(moves[1, b])),
        )
        pyro.sample(f"x_{t}", dist.Normal(means[a, b], 1.0), obs=x[t])


@pytest.mark.slow
def test_factorial_chains_stay_whole():
    x = np.array([0.3, 1.2, 2.1, 1.7, 0.2, 0.9])
    moves, means = (
        np.array([[[0.8, 0.2], [0.3, 0.7]], [[0.6, 0.4], [0.1, 0.9]]]),
        np.array([[0, 0.7], [1, 1.7]]),
    )
    found = emzoo.fit(factorial, x, method="vem", fixed={"moves": moves, "means": means})
    paths = np.array(list(itertools.product([0, 1], repeat=6)))
    priors = np.log(moves[:, np.pad(paths, ((0, 0), (1, 0)))[:, :-1], paths]).sum(2)
    joint = priors[0][:, None] + priors[1] + stats.norm.logpdf(x, means[paths[:, None], paths]).sum(2)
    qa = qb = np.full(64, 1 / 64)
    for _ in range(200):
        qb = softmax((qa := softmax(joint @ qb)) @ joint)
    assert found.elbo == pytest.approx(qa @ joint @ qb + entr(qa).sum() + entr(qb).sum(), abs=1e-7)
    assert found.log_likelihood == pytest.approx(logsumexp(joint))


@pytest.mark.slow
def test_factorial_chains_are_fitted():
    steps = np.arange(60)
    x = 6.0 * (steps // 15 % 2) + 3.0 * (steps // 4 % 2) + np.random.default_rng(0).normal(size=60) / 2
    found = emzoo.fit(factorial, x, method="vem")
    assert np.sort(found.params["means"].ravel()) == pytest.approx([0, 3, 6, 9], abs=0.4)
    assert never_falls(found) and found.elbo <= found.log_likelihood


@pytest.mark.slow
def test_a_network_observed_as_one_event():
    def model(adjacency):
        weights, table = simplex("weights", 2), unit("table", 2, 2)
        with pyro.plate("nodes", len(adjacency)):
            z = pyro.sample("z", dist.OneHotCategorical(weights))
        pyro.sample("edges", dist.Bernoulli(z @ table @ z.T).to_event(2), obs=adjacency)

    _, adjacency = planted(30, [[0.7, 0.1], [0.2, 0.5]])
    found, plated = (emzoo.fit(x, adjacency, method="vem") for x in (model, network("outer", loops=True)))
    assert found.elbo == pytest.approx(plated.elbo)
