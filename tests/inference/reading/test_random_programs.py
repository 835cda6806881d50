"""Programs composed at random from latents, families, ties and formulas, against a brute-force sum."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from user_models import POSITIVE, REAL, SIMPLEX, UNIT, case, check_optimum, normal, poisson

ROWS = 160


class Link(NamedTuple):
    support: object
    apply: Callable  # on tensors, and so on NumPy's values after conversion
    invert: Callable
    is_closed: bool = True


def same(x):
    return x


LOCATIONS = [
    Link(REAL, same, same),
    Link(REAL, lambda x: 2 * x - 1, lambda y: (y + 1) / 2),
    Link(REAL, lambda x: x + x**3 / 50, lambda y: 0.8 * y, False),
]
SOFTPLUS = Link(REAL, lambda x: x.exp().log1p(), lambda y: np.log(np.expm1(y)), False)
RATES = [
    Link(POSITIVE, same, same),
    Link(POSITIVE, lambda x: 3 / x, lambda y: 3 / y),
    Link(REAL, torch.exp, np.log),
    SOFTPLUS,
]
SCALES = [
    *RATES[::2],
    Link(POSITIVE, torch.rsqrt, lambda y: y**-2),
    Link(POSITIVE, lambda x: x + 0.01, same, False),
]
CHANCES = [
    Link(UNIT, same, same),
    Link(UNIT, lambda x: 1 - x, lambda y: 1 - y),
    Link(REAL, torch.sigmoid, special.logit),
    Link(UNIT, torch.square, np.sqrt, False),
]


class Family(NamedTuple):
    arguments: list  # for each: its links, and its true value for each value of a latent
    pyro: Callable
    logs: Callable
    draw: Callable


FAMILIES = [
    Family(
        [(LOCATIONS, [-3, 1, 5]), (SCALES, [0.7, 1.1, 0.9])], dist.Normal, normal, lambda r, *a: r.normal(*a)
    ),
    Family([(RATES, [1.5, 9, 24])], dist.Poisson, poisson, lambda r, rate: r.poisson(rate)),
    Family(
        [(RATES, [0.3, 2, 12])],
        dist.Exponential,
        lambda x, rate: np.log(rate) - rate * x,
        lambda r, rate: r.exponential(1 / rate),
    ),
    Family(
        [(CHANCES, [0.15, 0.5, 0.85])],
        lambda p: dist.Binomial(20, p),
        lambda x, p: stats.binom.logpmf(x, 20, p),
        lambda r, p: r.binomial(20, p),
    ),
    Family(
        [(LOCATIONS, [-4, 0, 4])],
        lambda mean: dist.StudentT(5.0, mean),
        lambda x, mean: stats.t.logpdf(x - mean, 5),
        lambda r, mean: mean + r.standard_t(5, mean.shape),
    ),
]


class Source(NamedTuple):
    """Where an argument comes from: a site, through a link, indexed by a latent or tied across it."""

    site: str
    link: Link
    latent: int | None

    def value(self, sites, z):
        linked = self.link.apply(torch.as_tensor(sites[self.site]))
        return linked if self.latent is None else linked[z[self.latent]]


def compose(seed):
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    sizes = pick([[2], [3], [2, 2], [2, 3]])
    is_child = len(sizes) == 2 and pick([True, False])
    start = {f"w{i}": (SIMPLEX, [1 / k] * k) for i, k in enumerate(sizes)}
    if is_child:
        start["w1"] = SIMPLEX, [start["w1"][1]] * sizes[0]
    truth = [random.integers(k, size=ROWS) for k in sizes]
    columns, data, gradient = [], [], set()
    for j in range(2 * len(sizes)):
        family, latent, sources, true = pick(FAMILIES), j % len(sizes), [], []
        for a, (links, values) in enumerate(family.arguments):
            source = Source(f"column {j}, argument {a}", pick(links), None if a and pick([0, 1]) else latent)
            values = np.array(values[: sizes[latent]] if source.latent is not None else values[0])
            start[source.site] = source.link.support, source.link.invert(0.9 * values).tolist()
            gradient |= set() if source.link.is_closed else {source.site}
            sources.append(source)
            true.append(values[truth[latent]] if values.ndim else values)
        columns.append((family, sources))
        data.append(np.where(random.random(ROWS) < pick([0, 0.1]), np.nan, family.draw(random, *true)))

    def body(x, *values):
        sites = dict(zip(start, values, strict=True))
        with pyro.plate("rows", len(x)):
            z = [pyro.sample("first", dist.Categorical(sites["w0"]))]
            if len(sizes) == 2:
                z.append(
                    pyro.sample("second", dist.Categorical(sites["w1"][z[0]] if is_child else sites["w1"]))
                )
            for j, (family, sources) in enumerate(columns):
                pyro.sample(f"x{j}", family.pyro(*(s.value(sites, z) for s in sources)), obs=x[:, j])

    states = np.array(list(itertools.product(*map(range, sizes)))).T

    def likelihood(x, *values):
        sites = dict(zip(start, values, strict=True))
        joint = np.log(sites["w0"][:, None] * sites.get("w1", 1)).ravel()
        for column, (family, sources) in zip(x.T[..., None], columns, strict=True):
            logs = family.logs(column, *(s.value(sites, states).numpy() for s in sources))
            joint = joint + np.where(np.isnan(column), 0, logs)
        return np.logaddexp.reduce(joint, -1)

    options = pick([{}, {"sample_weight": random.integers(4, size=ROWS)}])
    return case(body, (np.stack(data, 1),), start, likelihood, gradient, options=options)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_a_random_program_reaches_the_direct_maximum(seed):
    check_optimum(compose(seed))
