"""The same few mixtures, written the many ways in which people write Pyro. Each gets its closed forms."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from pyro.nn import PyroModule, PyroParam, PyroSample
from pyro.ops.indexing import Vindex
from scipy import special, stats
from user_models import (
    POSITIVE,
    REAL,
    SIMPLEX,
    UNIT,
    Case,
    bernoulli,
    check_optimum,
    check_queries,
    mix,
    normal,
)

from emzoo.inference.reading.traced import traced

random = np.random.default_rng(0)
Z = random.random(120) < 0.4
X = random.normal(np.where(Z, 3, -2), np.where(Z, 0.7, 1.2))
TOSSES = (random.random((120, 4)) < np.where(Z, 0.85, 0.2)[:, None]).astype(int)
START = {"w": (SIMPLEX, [0.5, 0.5]), "mu": (REAL, [-1, 2]), "s": (POSITIVE, [1.5, 1.5])}
COINS = {"pi": (UNIT, 0.5), "p": (UNIT, 0.7), "q": (UNIT, 0.4)}


def gaussians(x, w, mu, s):
    return mix(w, normal(x[:, None], mu, s))


def coins(x, pi, p, q):
    return mix([1 - pi, pi], bernoulli(x[..., None], np.array([q, p])).sum(1))


def params(k=2):
    w = pyro.param("w", torch.ones(k) / k, constraint=SIMPLEX)
    return w, pyro.param("mu", lambda: torch.randn(k)), pyro.param("s", torch.ones(k), constraint=POSITIVE)


@config_enumerate
def tutorial(data, k=2):
    w = pyro.sample("w", dist.Dirichlet(0.5 * torch.ones(k)))
    with pyro.plate("components", k):
        mu, s = pyro.sample("mu", dist.Normal(0.0, 10.0)), pyro.sample("s", dist.LogNormal(0.0, 2.0))
    with pyro.plate("data", len(data)):
        z = pyro.sample("z", dist.Categorical(w))
        pyro.sample("x", dist.Normal(mu[z], s[z]), obs=data)


def with_params(data, k=2, *, sizes=True, mask=None):
    w, mu, s = params(k)
    with pyro.plate("data", len(data)) if sizes else pyro.plate("data"):
        z = pyro.sample("z", dist.Categorical(w), infer={"enumerate": "sequential"})
        mean = pyro.deterministic("mean", Vindex(mu)[..., z])
        scale = pyro.sample("scale", dist.Delta(s[z]))
        pyro.sample("x", dist.Normal(mean, scale), obs=data, obs_mask=mask and mask(data))


def linked(to_scale, support):
    def program(data):
        logits, mu = pyro.param("w", torch.zeros(2)), pyro.param("mu", torch.zeros(2))
        s = to_scale(pyro.param("s", torch.ones(2), constraint=support))
        with pyro.plate("data", len(data)) as rows:
            z = pyro.sample("z", dist.Categorical(logits=logits))
            pyro.sample("x", dist.Normal(mu[z], s[z]), obs=data[rows])

    def likelihood(x, w, mu, s):
        return gaussians(x, special.softmax(w), mu, to_scale(torch.tensor(s)).numpy())

    start = START | {"w": (REAL, [0, 0]), "s": (support, [0.8, 0.8])}
    return Case(program, (X,), start, likelihood, redundant=1)


def one_hot(data):
    w, mu, s = params()
    with pyro.plate("data", len(data)):
        z = pyro.sample("z", dist.OneHotCategorical(w))
        pyro.sample("x", dist.Normal((z * mu).sum(-1), z.float() @ s), obs=data.float())


def summed_out(data, plate=True):
    w, mu, s = params()
    mixture = dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(mu, s))
    if not plate:
        return pyro.sample("x", mixture, obs=data)
    with pyro.plate("data", len(data)):
        return pyro.sample("x", mixture, obs=data)


def by_factor(data):
    w, mu, s = params()
    with pyro.plate("data", len(data)):
        pyro.factor("x", (w.log() + dist.Normal(mu, s).log_prob(data[:, None])).logsumexp(-1))


def row_by_row(data):
    w, mu, s = params()
    for i in pyro.plate("data", len(data)):
        z = pyro.sample(f"z_{i}", dist.Categorical(w))
        pyro.sample(f"x_{i}", dist.Normal(mu[z], s[z]), obs=data[i])


class Instance:
    """Its constants are float32, made before any fit."""

    def __init__(self):
        self.prior, self.unit = dist.Dirichlet(torch.ones(2)), torch.eye(2)

    def __call__(self, data):
        w = pyro.sample("w", self.prior)
        mu = self.unit @ pyro.sample("mu", dist.MultivariateNormal(torch.zeros(2), 100 * self.unit))
        s = pyro.sample("s", dist.HalfCauchy(1.0).expand([2]).to_event(1))
        with pyro.plate("data", len(data)):
            z = pyro.sample("z", dist.Categorical(w))
            pyro.sample("x", dist.Normal(mu[z], s[z]), obs=data)


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.w = PyroSample(dist.Dirichlet(torch.ones(2)))
        self.mu = torch.nn.Parameter(torch.zeros(2))
        self.s = PyroParam(torch.ones(2), constraint=POSITIVE)

    def forward(self, data):
        w = self.w
        with pyro.plate("data", len(data)):
            z = pyro.sample("z", dist.Categorical(w))
            pyro.sample("x", dist.Normal(self.mu[z], self.s[z]), obs=data)


def three_coins(choose):
    def program(data):
        pi, p, q = (pyro.sample(name, dist.Beta(2.0, 2.0)) for name in ("pi", "p", "q"))
        with pyro.plate("trials", len(data), dim=-2):
            z = pyro.sample("z", dist.Bernoulli(pi))
            with pyro.plate("tosses", data.shape[1], dim=-1):
                pyro.sample("x", dist.Bernoulli(choose(z, p, q)), obs=data)

    return Case(program, (TOSSES,), COINS, coins)


def switched_by_masks(data):
    pi, p, q = (pyro.sample(name, dist.Uniform(0.0, 1.0)) for name in ("pi", "p", "q"))
    with pyro.plate("trials", len(data)):
        z = pyro.sample("z", dist.Bernoulli(pi)).bool()
        with pyro.poutine.mask(mask=z):
            pyro.sample("first", dist.Bernoulli(p).expand([4]).to_event(1), obs=data)
        pyro.sample("second", dist.Bernoulli(q).expand([4]).to_event(1).mask(~z), obs=data)


def column_by_column(data):
    pi, p, q = (pyro.param(name, torch.tensor(0.0)) for name in ("pi", "p", "q"))
    with pyro.plate("trials", len(data)):
        z = pyro.sample("z", dist.Bernoulli(logits=pi)).long()
        for j in pyro.plate("columns", data.shape[1]):
            pyro.sample(f"x_{j}", dist.Bernoulli(logits=torch.stack([q, p])[z]), obs=data[:, j])


def two_samples(first, second):
    w, mu, s = params()
    for name, data in (("first", first), ("second", second)):
        with pyro.plate(f"{name} rows", len(data)):
            z = pyro.sample(f"z {name}", dist.Categorical(w))
            pyro.sample(name, dist.Normal(mu[z], s[z]), obs=data)


INCOMPLETE = np.where(np.arange(120) % 7 == 0, np.nan, X)
SINGLE = torch.tensor(X, dtype=torch.float32)
LOGITS = {"pi": (REAL, 0), "p": (REAL, 1), "q": (REAL, -0.5)}
CASES = {
    "tutorial": Case(tutorial, (X,), START, gaussians),
    "float32": Case(tutorial, (SINGLE,), START, gaussians),
    "integers": Case(tutorial, (X.round().astype(int),), START, gaussians),
    "scalar-argument": Case(tutorial, (X, 2), START, lambda x, k, *p: gaussians(x, *p)),
    "one-component": Case(
        partial(tutorial, k=1), (X,), {n: (c, [1]) for n, (c, _) in START.items()}, gaussians
    ),
    "params": Case(with_params, (X,), START, gaussians),
    "unsized-plate": Case(partial(with_params, sizes=False), (X,), START, gaussians),
    "missing": Case(with_params, (INCOMPLETE,), START, gaussians),
    "obs-mask": Case(partial(with_params, mask=torch.isfinite), (INCOMPLETE,), START, gaussians),
    "weights": Case(tutorial, (X,), START, gaussians, options={"sample_weight": np.arange(120) % 3}),
    "variance": linked(torch.sqrt, POSITIVE),
    "precision": linked(torch.rsqrt, POSITIVE),
    "log-scale": linked(torch.exp, REAL),
    "log-variance": linked(lambda s: (0.5 * s).exp(), REAL),
    "one-hot": Case(one_hot, (SINGLE,), START, gaussians),
    "mixture-same-family": Case(summed_out, (INCOMPLETE,), START, gaussians),
    "mixture-without-plate": Case(partial(summed_out, plate=False), (X,), START, gaussians),
    "sequential-plate": Case(row_by_row, (X[:20],), START, gaussians),
    "instance": Case(Instance(), (X,), START, gaussians),
    "pyro-module": Case(Module(), (SINGLE,), START, gaussians),
    "arithmetic": three_coins(lambda z, p, q: z * p + (1 - z) * q),
    "where": three_coins(lambda z, p, q: torch.where(z == 1, p, q)),
    "cast": three_coins(lambda z, p, q: q + z.float() * (p - q)),
    "masks": Case(switched_by_masks, (TOSSES,), COINS, coins),
    "columns": Case(column_by_column, (TOSSES,), LOGITS, lambda x, *p: coins(x, *special.expit(p))),
}
BY_FACTOR = Case(by_factor, (X,), START, gaussians, set(START))


@pytest.mark.parametrize("name", CASES)
def test_style(name):
    check_optimum(CASES[name])
    check_queries(CASES[name])


def test_a_likelihood_written_as_a_factor_takes_gradient_steps():
    check_optimum(BY_FACTOR)
    check_queries(BY_FACTOR, site=False, covariates=False)


def test_two_data_plates_share_the_parameters():
    case = Case(two_samples, (X[:50], X[50:]), START, lambda a, b, *p: gaussians(np.r_[a, b], *p))
    check_optimum(case)
    assert case.fit.n_rows == 120
    assert case.fit.predict(site="z second").shape == (70,)


@pytest.mark.parametrize(
    "name", ["tutorial", "mixture-same-family", "sequential-plate", "pyro-module", "masks"]
)
def test_the_search_needs_no_start(name):
    assert CASES[name].fitted(starts=8).log_likelihood == pytest.approx(CASES[name].direct[0], abs=1e-4)


def test_the_search_parts_components_that_only_a_factor_holds():
    assert BY_FACTOR.fitted().log_likelihood == pytest.approx(BY_FACTOR.direct[0], abs=1e-4)


@pytest.mark.parametrize(
    "name", ["float32", "obs-mask", "mixture-same-family", "pyro-module", "unsized-plate"]
)
@pytest.mark.slow
def test_pyro_finds_the_same_maximum(name):
    found = CASES[name].fitted(method="mle", init=CASES[name].init)
    assert found.log_likelihood == pytest.approx(CASES[name].direct[0], abs=1e-4)


@pytest.mark.parametrize("name", ["tutorial", "mixture-same-family", "sequential-plate"])
def test_responsibilities_follow_bayes_rule(name):
    fit, x = CASES[name].fit, np.linspace(-1, 2, 12)
    joint = fit.params["w"] * stats.norm.pdf(x[:, None], fit.params["mu"], fit.params["s"])
    np.testing.assert_allclose(fit.predict_proba(x), joint / joint.sum(1, keepdims=True))
    np.testing.assert_allclose(fit.log_prob(x[:1]), np.log(joint[:1].sum(1)))
    assert fit.predict(x[:1]).tolist() == [joint[0].argmax()]


def test_a_prior_bounded_by_the_data_does_not_stop_prediction():
    def program(x):
        mu = pyro.sample("mu", dist.Uniform(x.min(), x.max()))
        pyro.sample("x", dist.Normal(mu, 1.0), obs=x)

    fit = Case(program, (X,), {"mu": (REAL, 1)}, None).fit
    np.testing.assert_allclose(fit.log_prob([8.0, 9.0]), normal(np.array([8, 9]), X.mean(), 1), atol=1e-4)


def test_one_run_of_the_program_serves_a_batch_of_starts():
    runs = []
    structure = traced(lambda x: runs.append(tutorial(x)), [torch.tensor(X)]).unread()
    runs.clear()
    logs = structure.compute(structure.typical.expand(5, -1), (("x", None),))["x", None]
    assert len(runs) == 1
    np.testing.assert_allclose(logs, np.broadcast_to(normal(X, 0, np.exp(2)), (5, 2, 120)))


def test_draws_have_the_moments_of_the_fit():
    fit = CASES["missing"].fit
    w, mu, s = (fit.params[name] for name in START)
    drawn = fit.sample(20_000)
    assert drawn.mean() == pytest.approx(w @ mu, abs=0.08)
    assert (drawn**2).mean() == pytest.approx(w @ (mu**2 + s**2), rel=0.03)
    assert CASES["columns"].fit.sample(7).shape == (7, 4)


def test_a_module_and_the_parameter_store_are_left_as_they_were():
    module, before = Module(), set(pyro.get_param_store().keys())
    Case(module, (X,), START, gaussians).fit.sample(3)
    assert set(pyro.get_param_store().keys()) == before
    assert module.mu.tolist() == [0, 0] and module.s.tolist() == [1, 1]
    assert module.mu.dtype == torch.get_default_dtype() == torch.float32
