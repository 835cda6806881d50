"""Families, regressions and formulas: a closed form where it is proven, and a gradient step elsewhere."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from user_models import (
    CHOLESKY,
    CORRELATION,
    POSITIVE,
    REAL,
    SIMPLEX,
    UNIT,
    Case,
    case,
    check_optimum,
    check_queries,
    mix,
    normal,
    poisson,
)

import emzoo

random = np.random.default_rng(2)
Z = (random.random(150) < 0.4).astype(int)
X = random.normal(np.where(Z, 9, 3), np.where(Z, 1.5, 0.6))
T = random.uniform(0.5, 3, 150)
LINES = random.normal(np.where(Z, 4 + 2 * T, -T), 0.6)
PAIRS = random.normal(size=(150, 2)) @ [[1, 0.6], [0, 0.8]] + 4 * Z[:, None]
INCOMPLETE = np.where(random.random((150, 2)) < 0.15, np.nan, PAIRS)
COUNTS = random.negative_binomial(6, 6 / (6 + np.where(Z, 30, 4)))
W, MU, S = {"w": (SIMPLEX, [0.5, 0.5])}, {"mu": (REAL, [2, 8])}, {"s": (POSITIVE, [1, 1])}
RATE, MEANS = {"rate": (POSITIVE, [3, 12])}, {"mu": (REAL, [[0.5, 0.5], [3, 3]])}
LINE = {"a": (REAL, [0.5, 3]), "b": (REAL, [-0.5, 2]), "s": (POSITIVE, 1)}


def mixture(data, start, component, logs, gradient=()):
    """Two components. `component` is the Pyro distribution given z; `logs` is it in NumPy, for both z."""

    def body(*args):
        *covariates, x, w = args[: len(data) + 1]
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(w))
            pyro.sample("x", component(z, *covariates, *args[len(data) + 1 :]), obs=x)

    def likelihood(*args):
        return mix(args[len(data)], logs(*(x[:, None] for x in args[: len(data)]), *args[len(data) + 1 :]))

    return case(body, data, W | start, likelihood, set(gradient))


def formula(data, start, moments, gradient=()):
    """A normal mixture whose mean and scale are one formula in torch and in NumPy."""

    def logs(*args):
        tensors = [torch.tensor(x) for x in (*args[: len(data) - 1], *args[len(data) :])]
        return normal(args[len(data) - 1], *map(np.asarray, moments(torch.arange(2), *tensors)))

    return mixture(data, start, lambda *args: dist.Normal(*moments(*args)), logs, gradient)


def bivariate(x, mu, covariance):
    """p(first) p(second | first), which holds with either missing."""
    (a, b), c = np.moveaxis(covariance[..., 0, :], -1, 0), covariance[..., 1, 1]
    gap, seen = np.nan_to_num(x[..., 0] - mu[:, 0]), ~np.isnan(x[..., 0])
    given = normal(x[..., 1], mu[:, 1] + b / a * gap, np.sqrt(c - seen * b * b / a))
    return normal(x[..., 0], mu[:, 0], np.sqrt(a)) + given


def square(factor):
    return factor @ factor.swapaxes(-1, -2)


def gated(t, y, gate, mu, s):
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=gate[0] + gate[1] * t)).long()
        pyro.sample("y", dist.Normal(mu[z], s[z]), obs=y)


def gated_sum(t, y, gate, mu, s):
    return mix(special.expit(np.outer(gate[0] + gate[1] * t, [-1, 1])), normal(y[:, None], mu, s))


def hardy_weinberg(x, p, mu):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(torch.stack([p**2, 2 * p * (1 - p), (1 - p) ** 2])))
        pyro.sample("x", dist.Normal(mu[z], 1.0), obs=x)


def linkage(x, t):
    cells = torch.stack([0.5 + t / 4, (1 - t) / 4, (1 - t) / 4, t / 4])
    pyro.sample("x", dist.Multinomial(197, cells), obs=x)


EXPERTS = torch.nn.Linear(1, 2)


def experts(t, y):
    w, s = pyro.sample("w", dist.Dirichlet(torch.ones(2))), pyro.sample("s", dist.HalfNormal(1.0))
    means = pyro.module("experts", EXPERTS)(t[:, None])
    with pyro.plate("rows", len(y)) as rows:
        z = pyro.sample("z", dist.Categorical(w))
        pyro.sample("y", dist.Normal(means[rows, z], s), obs=y)


CASES = {
    "exposure": mixture(
        (T, random.poisson(T * (2 + 9 * Z))),
        RATE,
        lambda z, t, r: dist.Poisson(r[z] * t),
        lambda t, x, r: poisson(x, r * t),
    ),
    "log-exposure": mixture(
        (T, random.poisson(T * (2 + 9 * Z))),
        {"a": (REAL, [1, 2])},
        lambda z, t, a: dist.Poisson((a[z] + t.log()).exp()),
        lambda t, x, a: poisson(x, np.exp(a) * t),
    ),
    "poisson-regression": mixture(
        (T, COUNTS),
        {"a": (REAL, [1, 3]), "b": (REAL, 0)},
        lambda z, t, a, b: dist.Poisson((a[z] + b * t).exp()),
        lambda t, x, a, b: poisson(x, np.exp(a + b * t)),
        "ab",
    ),
    "exponential": mixture(
        (random.exponential(1 + 19 * Z),),
        {"mean": (POSITIVE, [2, 10])},
        lambda z, mean: dist.Exponential(1 / mean[z]),
        lambda x, mean: stats.expon.logpdf(x, scale=mean),
    ),
    "log-normal": mixture(
        (np.exp(X),),
        MU | S,
        lambda z, mu, s: dist.LogNormal(mu[z], s[z]),
        lambda x, mu, s: normal(np.log(x), mu, s) - np.log(x),
    ),
    "gamma": mixture(
        (X,),
        {"a": (POSITIVE, [15, 25]), "b": (POSITIVE, [5, 3])},
        lambda z, a, b: dist.Gamma(a[z], b[z]),
        lambda x, a, b: stats.gamma.logpdf(x, a, scale=1 / b),
        "ab",
    ),
    "negative-binomial": mixture(
        (np.where(np.arange(150) % 9, COUNTS, np.nan),),
        {"n": (POSITIVE, 5), "p": (UNIT, [0.4, 0.8])},
        lambda z, n, p: dist.NegativeBinomial(n, p[z]),
        lambda x, n, p: np.nan_to_num(stats.nbinom.logpmf(x, n, 1 - p)),
        "np",
    ),
    "lines": formula((T, LINES), LINE, lambda z, t, a, b, s: (a[z] + b[z] * t, s)),
    "float32-covariate": formula(
        (torch.tensor(T).float(), X + T),
        LINE | {"a": MU["mu"], "b": (REAL, 0.5)},
        lambda z, t, a, b, s: (a[z] + b * t, s),
    ),
    "known-precisions": formula((T, X), MU | S, lambda z, t, mu, s: (mu[z], s[z] / t.sqrt())),
    "curve": formula((T, LINES), LINE, lambda z, t, a, b, s: (a[z] + b[z] * t.pow(b[1] / 2), s), "ab"),
    "product": formula((X,), {"a": (REAL, 2), "b": (REAL, 4)} | S, lambda z, a, b, s: (a * b**z, s[z]), "ab"),
    "gap": formula(
        (X,), {"a": (REAL, 2), "b": (POSITIVE, 5)} | S, lambda z, a, b, s: (a + b * z, s[z]), "ab"
    ),
    "mean-feeds-scale": formula(
        (X,), MU | {"s": (POSITIVE, 0.3)}, lambda z, mu, s: (mu[z], s * mu[z].abs()), ["mu", "s"]
    ),
    "scale-is-mean": formula(
        (X,), {"mu": (POSITIVE, [2, 8])}, lambda z, mu: (mu[z], mu[z].sqrt() / 3), ["mu"]
    ),
    "sort": formula((X,), {"mu": (REAL, [8, 2])} | S, lambda z, mu, s: (mu.sort().values[z], s[z]), ["mu"]),
    "abs": formula((X,), {"mu": (REAL, [-2, 8])} | S, lambda z, mu, s: (mu.abs()[z], s[z]), ["mu"]),
    "clamped-mean": formula((X,), MU | S, lambda z, mu, s: (mu.clamp(max=8.5)[z], s[z]), ["mu"]),
    "clamped-scale": formula((X,), MU | S, lambda z, mu, s: (mu[z], s.clamp(min=0.8)[z]), "s"),
    "floor": formula((X,), MU | S, lambda z, mu, s: (mu[z], s[z] + 1e-6), "s"),
    "scale-and-variance": formula(
        (X,), MU | {"s": (POSITIVE, 1)}, lambda z, mu, s: (mu[z], torch.stack([s, s.sqrt()])[z]), "s"
    ),
    "bounded-mean": formula(
        (X,),
        {"mu": (dist.constraints.interval(0.0, 20.0), [2, 8])} | S,
        lambda z, mu, s: (mu[z], s[z]),
        ["mu"],
    ),
    "cholesky": mixture(
        (INCOMPLETE,),
        MEANS | {"L": (CHOLESKY, [np.eye(2).tolist()] * 2)},
        lambda z, mu, factor: dist.MultivariateNormal(mu[z], scale_tril=factor[z]),
        lambda x, mu, factor: bivariate(x, mu, square(factor)),
    ),
    "diagonal": mixture(
        (INCOMPLETE,),
        MEANS | S,
        lambda z, mu, s: dist.MultivariateNormal(mu[z], torch.diag(s)),
        lambda x, mu, s: bivariate(x, mu, np.diag(s)),
    ),
    "lkj": mixture(
        (INCOMPLETE,),
        MEANS | S | {"L": (CORRELATION, np.eye(2).tolist())},
        lambda z, mu, s, factor: dist.MultivariateNormal(mu[z], scale_tril=s[:, None] * factor),
        lambda x, mu, s, factor: bivariate(x, mu, square(s[:, None] * factor)),
        "sL",
    ),
    "gated": case(gated, (T + Z, X), {"gate": (REAL, [0, 0])} | MU | S, gated_sum, {"gate"}),
    "tied-weights": case(
        hardy_weinberg,
        (random.normal(4.0 * random.binomial(2, 0.4, 150)),),
        {"p": (UNIT, 0.5), "mu": (REAL, [1, 3, 7])},
        lambda x, p, mu: mix(stats.binom.pmf([2, 1, 0], 2, p), normal(x[:, None], mu, 1)),
        {"p"},
    ),
    "torch-module": Case(
        experts,
        (T, LINES),
        W | {"s": LINE["s"], "experts$$$weight": (REAL, [[-0.5], [2]]), "experts$$$bias": LINE["a"]},
        lambda t, y, w, s, b, a: mix(w, normal(y[:, None], a + b.T * t[:, None], s)),
    ),
}
CASES["poisson-regression"].numerical = CASES["gated"].numerical = "newton"


@pytest.mark.parametrize("name", CASES)
def test_trap(name):
    check_optimum(CASES[name])
    check_queries(CASES[name], covariates=range(len(CASES[name].data) - 1))


@pytest.mark.parametrize("name", ["exposure", "lines", "gamma", "gated", "sort", "mean-feeds-scale"])
@pytest.mark.slow
def test_the_search_needs_no_start(name):
    assert CASES[name].fitted(starts=6).log_likelihood > CASES[name].direct[0] - 1e-4


@pytest.mark.parametrize("name", ["gamma", "cholesky", "torch-module"])
def test_pyro_finds_the_same_maximum(name):
    found = CASES[name].fitted(method="mle", init=CASES[name].init)
    assert found.log_likelihood == pytest.approx(CASES[name].direct[0], abs=1e-4)


def test_an_uncentred_covariate_and_an_offset_leave_the_maximum_as_it_was():
    year = 2000 + T
    moved = formula((year, LINES + year**2), LINE, lambda z, t, a, b, s: (a[z] + b[z] * t + t**2, s))
    assert set(emzoo.explain(moved.program, *moved.data, show=False).updates.values()) == {"closed-form"}
    assert moved.fitted(starts=6).log_likelihood == pytest.approx(CASES["lines"].direct[0], abs=1e-4)


def test_the_linkage_example_has_its_published_estimate_and_error():
    fit = case(linkage, ([125, 18, 20, 34],), {"t": (UNIT, 0.5)}, None).fit
    t = (15 + np.sqrt(53809)) / 394  # the root of the score, 197 t² - 15 t - 68
    information = 125 / (2 + t) ** 2 + 38 / (1 - t) ** 2 + 34 / t**2
    assert fit.params["t"] == pytest.approx(t, abs=1e-6)
    assert fit.standard_errors()["t"] == pytest.approx(information**-0.5, rel=1e-4)


def test_a_narrow_trap_that_only_the_answer_shows():
    """Between 8 and 10 the formula bends, and nowhere else."""
    bent = formula((X,), MU | S, lambda z, mu, s: ((mu + 0.5 * (1 - (mu - 9).abs()).relu())[z], s[z]))
    plain = formula((X,), MU | S, lambda z, mu, s: (mu[z], s[z]))
    fit = bent.fitted(init=bent.init | {"mu": [2, 7]})
    assert fit.log_likelihood == pytest.approx(bent.log_likelihood(fit.params), rel=1e-10)
    assert fit.log_likelihood == pytest.approx(plain.direct[0], abs=1e-4)


class Logistic(dist.TorchDistribution):
    """A user's own distribution, with a density and nothing else."""

    arg_constraints, support = {}, REAL

    def __init__(self, centre):
        self.centre = centre
        super().__init__(centre.shape)

    def log_prob(self, x):
        return self.centre - x - 2 * (self.centre - x).exp().log1p()


def test_a_distribution_of_ones_own_fits_and_saves_but_cannot_be_drawn_from(tmp_path):
    own = mixture((X,), MU, lambda z, mu: Logistic(mu[z]), stats.logistic.logpdf, ["mu"])
    check_optimum(own)
    own.fit.save(tmp_path / "fit.npz")
    np.testing.assert_allclose(
        emzoo.load(tmp_path / "fit.npz", own.program).log_prob(X), own.by_unit(own.fit.params)
    )
    with pytest.raises(emzoo.ModelError, match="needs a sample method"):
        own.fit.sample(3)


def test_a_table_that_holds_its_own_covariate_must_be_passed_to_sample():
    def body(table, b):
        with pyro.plate("rows", len(table)):
            pyro.sample("y", dist.Normal(b * table[:, 0], 0.01), obs=table[:, 1])

    fit = case(body, (np.c_[T, 2 * T],), {"b": (REAL, 0)}, None).fit
    np.testing.assert_allclose(fit.sample(2, [[1.0, 0], [5, 0]]), [2, 10], atol=0.05)
    with pytest.raises(ValueError, match="covariate"):
        fit.sample(2)
