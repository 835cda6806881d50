"""Small programs of two unknowns, a and b, each with its log posterior written again in SciPy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

from emzoo.distributions import HiddenChain

RANDOM = np.random.default_rng(3)
UNIT, REAL, POSITIVE = np.linspace(0, 1, 202)[1:-1], np.linspace(-7, 7, 201), np.geomspace(0.01, 100, 200)


@dataclass
class Case:
    program: Callable
    data: tuple
    log_joint: Callable
    """Of a [grid, 1] and b [grid]."""
    grids: tuple
    options: dict = field(default_factory=dict)

    def moments(self):
        """The posterior mean and variance of each unknown."""
        a, b = self.grids
        logs = self.log_joint(a[:, None], b) + np.log(np.outer(np.gradient(a), np.gradient(b)))
        shares = special.softmax(logs)
        found = {}
        for name, grid, margin in (("a", a, shares.sum(1)), ("b", b, shares.sum(0))):
            found[name] = margin @ grid, margin @ (grid - margin @ grid) ** 2
        return found


def assignments(n):
    return np.array(list(itertools.product([0, 1], repeat=n)))


def chances():
    return pyro.sample("a", dist.Beta(2.0, 3.0)), pyro.sample("b", dist.Beta(3.0, 2.0))


def of_chances(a, b):
    return stats.beta(2, 3).logpdf(a) + stats.beta(3, 2).logpdf(b)


def level_and_variance():
    return pyro.sample("a", dist.Normal(0.0, 2.0)), pyro.sample("b", dist.InverseGamma(5.0, 4.0))


def of_level_and_variance(a, b):
    return stats.norm(0, 2).logpdf(a) + stats.invgamma(5, scale=4).logpdf(b)


def either(chance, z):
    return chance if z else 1 - chance


X = np.array([-1.1, 0.3, 2.4, 1.7, -0.4, 3.0, 0.9, 2.2])
COUNTS, WEIGHTS = np.array([0.0, 1, 2, 3, 5, 8]), np.array([4, 3, 1, 2, 3, 1])


def counts(x):
    a, b = pyro.sample("a", dist.Beta(2.0, 3.0)), pyro.sample("b", dist.Gamma(6.0, 2.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(a)).long()
        pyro.sample("x", dist.Poisson(torch.stack([torch.tensor(0.5), b])[z]), obs=x)


def of_counts(a, b, weights=WEIGHTS):
    rows = [np.log((1 - a) * stats.poisson.pmf(x, 0.5) + a * stats.poisson.pmf(x, b)) for x in COUNTS]
    return stats.beta(2, 3).logpdf(a) + stats.gamma(6, scale=0.5).logpdf(b) + np.tensordot(weights, rows, 1)


def chain(x):
    a, b = chances()
    moves = torch.stack([torch.stack([1 - a, a]), torch.stack([1 - b, b])])
    emission = dist.Normal(torch.tensor([0.0, 2.0]), 1.0)
    pyro.sample("x", HiddenChain(torch.tensor([0.3, 0.7]), moves, emission, [5, 3]), obs=x)


def of_chain(a, b):
    total = 0
    for z in assignments(8):
        p = stats.norm.pdf(X, 2 * z).prod() * either(0.7, z[0]) * either(0.7, z[5])
        for t in (1, 2, 3, 4, 6, 7):
            p = p * either(b if z[t - 1] else a, z[t])
        total = total + p
    return of_chances(a, b) + np.log(total)


def nested(x):
    given = torch.stack(chances())
    with pyro.plate("groups", x.shape[0], dim=-2):
        c = pyro.sample("c", dist.Bernoulli(0.4)).long()
        with pyro.plate("members", x.shape[1], dim=-1):
            z = pyro.sample("z", dist.Bernoulli(given[c]))
            pyro.sample("x", dist.Normal(2 * z, 1.0), obs=x)


def of_nested(a, b):
    def members(p, group):
        return np.prod([p * stats.norm.pdf(x, 2) + (1 - p) * stats.norm.pdf(x) for x in group], 0)

    return of_chances(a, b) + sum(np.log(0.6 * members(a, x) + 0.4 * members(b, x)) for x in X.reshape(2, 4))


SHAPE = np.array([[1.0, 0.8], [0.8, 1.0]])
PAIRS = np.array([[0.5, 1.2], [2.0, np.nan], [np.nan, -0.7], [1.5, np.nan], [np.nan, 0.1], [2.5, 1.9]])


def pairs(law):
    def program(x):
        means = torch.stack([pyro.sample(name, dist.Normal(0.0, 2.0)) for name in "ab"])
        with pyro.plate("rows", len(x)):
            pyro.sample("x", law(means, torch.tensor(np.linalg.cholesky(SHAPE))), obs=x)

    return program


def of_pairs(law):
    def log_joint(a, b):
        means = np.stack(np.broadcast_arrays(a, b), -1)
        seen = [(x, ~np.isnan(x)) for x in PAIRS]
        rows = sum(law(SHAPE[has][:, has]).logpdf((x - means)[..., has]) for x, has in seen)
        return stats.norm(0, 2).logpdf(means).sum(-1) + rows

    return log_joint


def heavy(x):
    a, b = level_and_variance()
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.StudentT(3.0, a, b.sqrt()), obs=x)


def of_heavy(a, b):
    return of_level_and_variance(a, b) + sum(stats.t(3, a, b**0.5).logpdf(x) for x in X)


GROUPS = np.array([0, 0, 1, 1, 2, 2, 2, 3])


def intercepts(group, y):
    a, b = level_and_variance()
    with pyro.plate("groups", 4):
        effects = pyro.sample("effects", dist.Normal(0.0, b.sqrt()))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(a + effects[group], 0.7), obs=y)


def of_intercepts(a, b):
    laws = [stats.multivariate_normal(cov=0.49 * np.eye(8) + v * (GROUPS[:, None] == GROUPS)) for v in b]
    return of_level_and_variance(a, b) + np.stack([law.logpdf(X - a) for law in laws], 1)


def half_normal_scale(x):
    a, b = pyro.sample("a", dist.Normal(0.0, 2.0)), pyro.sample("b", dist.HalfNormal(2.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("x", dist.Normal(a + z, b), obs=x)


def of_half_normal_scale(a, b):
    rows = sum(np.logaddexp(stats.norm(a, b).logpdf(x), stats.norm(a + 1, b).logpdf(x)) for x in X)
    return stats.norm(0, 2).logpdf(a) + stats.halfnorm(scale=2).logpdf(b) + rows


FROM, TO = np.triu_indices(6, 1)
EDGES = (RANDOM.random(15) < np.where((FROM < 3) == (TO < 3), 0.9, 0.2)).astype(float)


def network(i, j, y):
    a, b = chances()
    with pyro.plate("nodes", 6):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.6, 0.4])))
    with pyro.plate("pairs", len(y)):
        pyro.sample("y", dist.Bernoulli(torch.stack([b, a, a, b]).view(2, 2)[z[i], z[j]]), obs=y)


def of_network(a, b):
    total = 0
    for z in assignments(6):
        p = np.where(z, 0.4, 0.6).prod()
        for i, j, y in zip(FROM, TO, EDGES, strict=True):
            p = p * either(b if z[i] == z[j] else a, y)
        total = total + p
    return of_chances(a, b) + np.log(total)


def factorial(x):
    stays, z = chances(), [0, 0]
    for t in pyro.markov(range(len(x))):
        moves = [torch.stack([p, 1 - p, 1 - p, p]).view(2, 2) for p in stays]
        z = [pyro.sample(f"{name}_{t}", dist.Categorical(moves[i][z[i]])) for i, name in enumerate("uv")]
        pyro.sample(f"x_{t}", dist.Normal(2.0 * z[0] - z[1], 0.7), obs=x[t])


def of_factorial(a, b):
    paths = assignments(6)
    stays = (np.diff(paths, prepend=0) == 0).sum(1)
    first, second = (p[..., None] ** stays * (1 - p[..., None]) ** (6 - stays) for p in (a[:, 0], b))
    densities = stats.norm.pdf(X[:6], 2 * paths[:, None] - paths, 0.7).prod(2)
    return of_chances(a, b) + np.log(first @ densities @ second.T)


WORDS = np.array([[1.0, 1, 0, 1], [0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 1, 0]])


def topics(words):
    table, alpha = pyro.sample("a", dist.Beta(2.0, 3.0)), pyro.sample("b", dist.Gamma(6.0, 6.0))
    table = torch.stack([table, torch.tensor(0.9)])
    with pyro.plate("documents", len(words), dim=-2):
        shares = pyro.sample("shares", dist.Dirichlet(alpha * torch.ones(2)))
        with pyro.plate("places", words.shape[1], dim=-1):
            z = pyro.sample("z", dist.Categorical(shares))
            pyro.sample("words", dist.Bernoulli(table[z]), obs=words)


def of_topics(a, b):
    total = stats.beta(2, 3).logpdf(a) + stats.gamma(6, scale=1 / 6).logpdf(b)
    for document in WORDS:
        ways = 0
        for z in assignments(4):
            p = np.exp(special.betaln(b + z.sum(), b + 4 - z.sum()) - special.betaln(b, b))
            for topic, word in zip(z, document, strict=True):
                p = p * either(0.9 if topic else a, word)
            ways = ways + p
        total = total + np.log(ways)
    return total


SUMMED_OUT = {
    "frequencies": Case(counts, (COUNTS,), of_counts, (UNIT, POSITIVE), {"sample_weight": WEIGHTS}),
    "chain": Case(chain, (X,), of_chain, (UNIT, UNIT)),
    "factorial": Case(factorial, (X[:6],), of_factorial, (UNIT, UNIT)),
    "nested": Case(nested, (X.reshape(2, 4),), of_nested, (UNIT, UNIT)),
    "missing cells": Case(
        pairs(lambda means, root: dist.MultivariateNormal(means, scale_tril=root)),
        (PAIRS,),
        of_pairs(lambda shape: stats.multivariate_normal(cov=shape)),
        (REAL, REAL),
    ),
    "heavy tails with missing cells": Case(
        pairs(lambda means, root: dist.MultivariateStudentT(3.0, means, root)),
        (PAIRS,),
        of_pairs(lambda shape: stats.multivariate_t(shape=shape, df=3)),
        (REAL, REAL),
    ),
    "heavy tails": Case(heavy, (X,), of_heavy, (REAL, POSITIVE)),
    "random intercepts": Case(intercepts, (GROUPS, X), of_intercepts, (REAL, POSITIVE)),
    "not conjugate": Case(half_normal_scale, (X,), of_half_normal_scale, (REAL, POSITIVE)),
    "fractional weights": Case(
        counts,
        (COUNTS,),
        lambda a, b: of_counts(a, b, WEIGHTS / 2),
        (UNIT, POSITIVE),
        {"sample_weight": WEIGHTS / 2, "weight_type": "frequency"},
    ),
}
DRAWN_IN_TURN = {
    "network": Case(network, (FROM, TO, EDGES), of_network, (UNIT, UNIT)),
    "topics": Case(topics, (WORDS,), of_topics, (UNIT, POSITIVE)),
}
