"""The contract for a program that a user writes, held against a likelihood written again in NumPy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyro
import torch
from scipy import optimize, special
from torch.distributions import biject_to, constraints

import emzoo

REAL, POSITIVE = constraints.real, constraints.positive
UNIT, SIMPLEX = constraints.unit_interval, constraints.simplex
CHOLESKY, CORRELATION = constraints.lower_cholesky, constraints.corr_cholesky


def mix(weights, logs):
    """log Σ weights · exp(logs) over the last axis."""
    return np.logaddexp.reduce(np.log(weights) + logs, -1)


def normal(x, mean, sd):
    """The normal log density; 0 for a missing value."""
    return np.where(np.isnan(x), 0, -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi)))


def poisson(x, rate):
    return np.where(np.isnan(x), 0, special.xlogy(x, rate) - rate - special.gammaln(x + 1))


def bernoulli(x, p):
    return np.where(np.isnan(x), 0, special.xlogy(x, p) + special.xlog1py(1 - x, -p))


def forward(start, moves, logs):
    """The forward algorithm on logs [sequence, step, state]. `moves[..., t, :, :]` leads into step t."""
    moves = np.broadcast_to(moves, (*logs.shape, logs.shape[-1]))
    message = np.log(start) + logs[:, 0]
    for t in range(1, logs.shape[1]):
        message = mix(moves[:, t].swapaxes(1, 2), message[:, None]) + logs[:, t]
    return mix(1.0, message)


def paths(random, start, moves, count, steps):
    states = [random.choice(len(start), count, p=start)]
    for _ in range(steps - 1):
        states.append((random.random((count, 1)) > np.cumsum(moves, 1)[states[-1]]).sum(1))
    return np.stack(states, 1)


class _Triangle(torch.distributions.Transform):
    """Three numbers to a 2 × 2 Cholesky factor."""

    domain, codomain = constraints.real_vector, CHOLESKY

    def _call(self, u):
        return torch.stack([u[..., 0].exp(), 0 * u[..., 0], u[..., 1], u[..., 2].exp()], -1).unflatten(
            -1, (2, 2)
        )

    def _inverse(self, x):
        return torch.stack([x[..., 0, 0].log(), x[..., 1, 0], x[..., 1, 1].log()], -1)


@dataclass
class Case:
    program: Callable
    data: tuple
    start: dict
    """For each site, its support and a starting value."""
    likelihood: Callable
    """From the data and the sites' values, in order, to the log likelihood of each independent unit."""
    gradient: set = field(default_factory=set)
    """The sites that have no closed form."""
    prior: Callable | None = None
    """From the sites' values to the log prior. With one, the case is fitted by MAP-EM."""
    numerical = "gradient"
    redundant: int = 0
    """How many coordinates the fit does not count, as the constant that softmax forgets."""
    options: dict = field(default_factory=dict)

    @property
    def method(self):
        return "map-em" if self.prior else "em"

    @property
    def init(self):
        return {name: np.array(value, float) for name, (_, value) in self.start.items()}

    @cached_property
    def fit(self):
        return self.fitted(init=self.init)

    def fitted(self, **options):
        return emzoo.fit(self.program, *self.data, **{"method": self.method, **self.options, **options})

    def by_unit(self, params):
        data = [x.double().numpy() if isinstance(x, torch.Tensor) else x for x in self.data]
        return np.atleast_1d(self.likelihood(*data, *(params[name] for name in self.start)))

    def log_likelihood(self, params):
        return (self.by_unit(params) * self.options.get("sample_weight", 1)).sum()

    def objective(self, params):
        values = [params[name] for name in self.start]
        return self.log_likelihood(params) + (np.sum(self.prior(*values)) if self.prior else 0)

    @cached_property
    def direct(self):
        """SciPy's maximum from the same start: the objective there, and how many coordinates it moved."""
        maps = {name: _Triangle() if c is CHOLESKY else biject_to(c) for name, (c, _) in self.start.items()}
        free = {name: maps[name].inv(torch.tensor(x)) for name, x in self.init.items()}
        ends = list(itertools.pairwise(np.cumsum([0, *(u.numel() for u in free.values())])))

        def loss(vector):
            pieces = {
                n: torch.tensor(vector[a:b]).view(free[n].shape) for n, (a, b) in zip(free, ends, strict=True)
            }
            return -self.objective({name: maps[name](u).numpy() for name, u in pieces.items()})

        start = np.concatenate([u.flatten() for u in free.values()])
        with np.errstate(all="ignore"):
            found = optimize.minimize(loss, start, method="BFGS", options={"gtol": 1e-4})
        return -found.fun, len(start)


def declared(body, start):
    """A program that declares each site with `pyro.param`, and hands the values to `body` after the data."""

    def program(*data):
        body(*data, *(pyro.param(n, torch.tensor(x) + 0.0, constraint=c) for n, (c, x) in start.items()))

    return program


def case(body, data, start, likelihood, *rest, **options):
    return Case(declared(body, start), data, start, likelihood, *rest, **options)


def check_optimum(case):
    """The verdicts, the ascent, the likelihood, the count of parameters, and the maximum itself."""
    read = emzoo.explain(case.program, *case.data, method=case.method, show=False)
    assert read.updates == {n: case.numerical if n in case.gradient else "closed-form" for n in case.start}
    fit, (best, coordinates) = case.fit, case.direct
    assert fit.converged
    assert (np.diff(fit.history) >= -1e-9 * np.abs(fit.history[1:])).all()
    np.testing.assert_allclose(fit.log_likelihood, case.log_likelihood(fit.params), rtol=1e-10)
    np.testing.assert_allclose(fit.history[-1], case.objective(fit.params), rtol=1e-8)
    assert fit.n_params == coordinates - case.redundant
    assert case.objective(case.init) < best - 0.1, "the start must not be the answer"
    np.testing.assert_allclose(case.objective(fit.params), best, rtol=0, atol=1e-4)


def check_queries(case, site=None, covariates=()):
    """`log_prob`, `predict`, `predict_proba`, `standard_errors` and `sample` of the fit."""
    fit, rows = case.fit, len(case.data[-1]) if np.ndim(case.data[-1]) else len(case.data[0])
    np.testing.assert_allclose(fit.log_prob(*case.data), case.by_unit(fit.params), rtol=1e-9, atol=1e-12)
    if site is not False:
        probabilities, best = fit.predict_proba(*case.data, site=site), fit.predict(*case.data, site=site)
        np.testing.assert_allclose(probabilities.sum(-1), 1)
        assert (best == probabilities.argmax(-1)).mean() > 0.8  # Viterbi's path may differ at a few steps
    errors = fit.standard_errors()
    assert {name: x.shape for name, x in errors.items()} == {name: x.shape for name, x in fit.params.items()}
    assert any((x > 0).any() for x in errors.values())
    if covariates is not False:
        drawn = fit.sample(rows, *(case.data[i] for i in covariates))
        for x in drawn.values() if isinstance(drawn, dict) else [drawn]:
            assert len(x) == rows and np.isfinite(x).all()
