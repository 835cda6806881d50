"""Topic models as users write them, against Blei's algorithm in NumPy and against integration."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from scipy.special import digamma, gammaln
from torch.distributions import constraints

import emzoo
from emzoo.inference.latents import admixture

pytestmark = pytest.mark.filterwarnings("ignore::emzoo.FitWarning")
TOPICS = np.array([[0.4, 0.3, 0.2, 0.04, 0.03, 0.03], [0.03, 0.03, 0.04, 0.2, 0.3, 0.4]])


def corpus(documents=40, length=25, seed=0):
    random = np.random.default_rng(seed)
    words = np.array(
        [random.choice(6, length, p=p) for p in random.dirichlet([0.5, 0.5], documents) @ TOPICS]
    )
    return words, (words[..., None] == np.arange(6)).sum(1)


def topics():
    with pyro.plate("topic", 2):
        return pyro.sample("topics", dist.Dirichlet(torch.ones(6)))


def nested(words, is_free=False):
    table, alpha = topics(), torch.full((2,), 0.5)
    alpha = pyro.param("alpha", alpha, constraints.positive) if is_free else alpha
    with pyro.plate("documents", len(words), dim=-2):
        theta = pyro.sample("theta", dist.Dirichlet(alpha))
        with pyro.plate("places", words.shape[1], dim=-1):
            z = pyro.sample("z", dist.Categorical(theta))
            pyro.sample("words", dist.Categorical(table[z]), obs=words)


def flat(doc, words):
    table = topics()
    with pyro.plate("documents", int(doc.max()) + 1):
        theta = pyro.sample("theta", dist.Dirichlet(torch.full((2,), 0.5)))
    with pyro.plate("tokens", len(words)):
        z = pyro.sample("z", dist.Categorical(theta[doc]))
        pyro.sample("words", dist.Categorical(table[z]), obs=words)


def counted(counts):
    table = topics()
    with pyro.plate("documents", len(counts)):
        theta = pyro.sample("theta", dist.Dirichlet(torch.full((2,), 0.5)))
        pyro.sample("counts", dist.Multinomial(25, theta @ table), obs=counts)


def beta(words):
    table = topics()
    with pyro.plate("documents", len(words), dim=-2):
        theta = pyro.sample("theta", dist.Beta(0.5, 0.5))
        with pyro.plate("places", words.shape[1], dim=-1):
            z = pyro.sample("z", dist.Bernoulli(theta))
            pyro.sample("words", dist.Categorical(table[z.long()]), obs=words)


def blei(counts, table, alpha):
    """Each document's bound and γ, and the topics after an M-step."""
    gamma = np.ones((len(counts), len(table)))
    for _ in range(2000):
        logs = digamma(gamma) - digamma(gamma.sum(1, keepdims=True))
        ratio = counts / (np.exp(logs) @ table)
        gamma = alpha + np.exp(logs) * (ratio @ table.T)
    bounds = (counts * np.log(np.exp(logs) @ table)).sum(1) + ((alpha - gamma) * logs + gammaln(gamma)).sum(1)
    bounds += gammaln(alpha.sum()) - gammaln(alpha).sum() - gammaln(gamma.sum(1))
    sums = table * (np.exp(logs).T @ ratio)
    return bounds, gamma, sums / sums.sum(1, keepdims=True)


def call(style, words, counts):
    if style is flat:
        return np.arange(len(words)).repeat(words.shape[1]), words.ravel()
    return (counts if style is counted else words,)


@pytest.mark.slow
@pytest.mark.parametrize("style", [nested, flat, counted, beta])
def test_topics_however_they_are_written(style):
    words, counts = corpus()
    found = emzoo.fit(style, *call(style, words, counts), method="vem")
    table, alpha = found.params["topics"], np.full(2, 0.5)
    bounds, _, following = blei(counts, table, alpha)
    orders = (gammaln(26) - gammaln(counts + 1).sum(1)) * (style is counted)
    assert found.elbo == pytest.approx((bounds + orders).sum(), abs=1e-5) and found.n_params == 10
    assert following == pytest.approx(table, abs=1e-5)
    assert table[table[:, -1].argsort()] == pytest.approx(TOPICS, abs=0.08)
    assert (np.diff(found.history) > -1e-6).all() and set(found.params) == {"topics"}

    words, counts = corpus(5, seed=1)
    new, (bounds, gamma, _) = call(style, words, counts), blei(counts, table, alpha)
    orders = (gammaln(26) - gammaln(counts + 1).sum(1)) * (style is counted)
    assert found.log_prob(*new) == pytest.approx(bounds + orders)
    assert found.predict_proba(*new) == pytest.approx(gamma / gamma.sum(1, keepdims=True), abs=1e-6)
    second = stats.beta(gamma[:, 1], gamma[:, 0])
    assert found.predict(*new, site="theta").reshape(5, -1)[:, -1] == pytest.approx(second.mean(), abs=1e-6)
    assert found.predict_sd(*new).reshape(5, -1)[:, -1] == pytest.approx(second.std(), abs=1e-6)


@pytest.mark.slow
def test_the_bound_lies_below_the_integral_and_em_refuses():
    words, counts = corpus(6)
    found = emzoo.fit(nested, words, method="vem", fixed={"topics": TOPICS})
    for bound, own in zip(found.log_prob(), counts, strict=True):
        exact = integrate.quad(
            lambda t, own=own: np.prod(([t, 1 - t] @ TOPICS) ** own) / np.pi,
            0,
            1,
            weight="alg",
            wvar=(-0.5, -0.5),
            epsabs=0,
        )[0]
        assert np.log(exact) - 1.5 < bound < np.log(exact)
    assert found.predict_proba(site="z").shape == (6, 25, 2)
    with pytest.raises(emzoo.ModelError, match="'theta'.*vem"):
        emzoo.fit(nested, words)


@pytest.mark.slow
def test_a_free_concentration_and_its_standard_error():
    words, counts = corpus(80)
    found = emzoo.fit(nested, words, True, method="vem", fixed={"topics": TOPICS})
    alpha, steps = found.params["alpha"], 1e-3 * np.eye(2)

    def bound(step):
        return blei(counts, TOPICS, alpha + step)[0].sum()

    assert [bound(x) - bound(-x) for x in steps] == pytest.approx([0, 0], abs=1e-5)
    hessian = np.array(
        [[bound(x + y) - bound(x - y) - bound(y - x) + bound(-x - y) for x in steps] for y in steps]
    )
    assert found.standard_errors()["alpha"] == pytest.approx(
        np.diag(np.linalg.inv(-hessian / 4e-6)) ** 0.5, rel=0.01
    )


@pytest.mark.slow
def test_the_kernel_agrees_with_torch(monkeypatch):
    _, counts = corpus()
    options = {"sample_weight": np.resize([1, 3], 40), "init": {"topics": TOPICS}, "max_iter": 3}
    plain = emzoo.fit(counted, counts, method="vem", **options)
    monkeypatch.setattr(admixture, "FEWEST_COMPILED_TOKENS", 0)
    compiled = emzoo.fit(counted, counts, method="vem", **options)
    assert compiled.elbo == pytest.approx(plain.elbo, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vb", "svi"])
def test_posteriors_count_only_the_parameters(method):
    found = emzoo.fit(nested, corpus(20)[0], method=method, max_iter=300)
    assert found.n_params == 10 and found.params["topics"].shape == (2, 6)
    assert method == "svi" or found.params["topics"] == pytest.approx(TOPICS, abs=0.1)
