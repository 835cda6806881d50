"""Tiny conjugate problems of two components, solved by brute force over every assignment.

A case's `joint(q)` is log ∫ p(θ) exp E_q log p(x, z | θ) dθ, in closed form. When q is one assignment that
is log p(x, z). With the entropy of q added it is the mean-field bound at the best q(θ).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pyro
import pyro.distributions as dist
import torch

from emzoo import models

tensor = partial(torch.tensor, dtype=torch.float64)
eye = partial(torch.eye, dtype=torch.float64)

POINTS = tensor([[-2.0, 1.0], [3.1, -0.5], [-1.4, 1.9], [2.2, -1.5], [-2.6, 0.2], [3.9, -1.0], [2.5, 0.1]])
COUNTS = tensor([0.0, 1.0, 9.0, 12.0, 7.0, 1.0, 3.0])
NAN = math.nan
ANSWERS = tensor([[0, 0, 2], [1, 1, 0], [0, NAN, 2], [1, 1, 1], [0, 0, 2], [1, 1, 0], [0, 1, 2]])
BOOK_MODEL = models.GaussianMixture(
    2, concentration=1.0, prior_mean=20.0, prior_strength=0.01, prior_df=4.0, prior_scale=800.0
)
MEAN, STRENGTH, DF, SCALE = 0.5, 0.1, 4.0, 1.5


@dataclass
class Q:
    """A distribution over assignments: `paths` is one-hot [assignment, row, component]."""

    paths: torch.Tensor
    chances: torch.Tensor

    @property
    def r(self):
        return torch.einsum("a,aik->ik", self.chances, self.paths)

    @property
    def moves(self):
        return torch.einsum("a,aij,aik->jk", self.chances, self.paths[:, :-1], self.paths[:, 1:])


def dirichlet(counts, concentration):
    def log_beta(a):
        return (a.lgamma().sum(-1) - a.sum(-1).lgamma()).sum()

    prior = torch.zeros_like(counts) + concentration
    return log_beta(prior + counts) - log_beta(prior)


def poisson(r, x, shape=2.0, rate=0.5):
    events, exposure = shape + x @ r, rate + r.sum(0)
    each = events.lgamma() - events * exposure.log() + shape * math.log(rate) - math.lgamma(shape)
    return each.sum() - ((x + 1).lgamma() @ r).sum()


def categorical(r, column, concentration):
    return dirichlet(
        r.T @ (column[:, None] == ANSWERS.new_tensor(range(int(column.nan_to_num().max()) + 1))).double(),
        concentration,
    )


def regression(weights, y, design):
    """Rows y = design B + noise of covariance Σ, with Σ inverse-Wishart and B normal about 0 given Σ."""
    (_, d), p, n = y.shape, design.shape[1], weights.sum()
    precision = STRENGTH * eye(p) + (design.T * weights) @ design
    fitted = torch.linalg.solve(precision, (design.T * weights) @ y)
    scatter = SCALE * eye(d) + (y.T * weights) @ y - fitted.T @ precision @ fitted
    gammas = torch.mvlgamma((DF + n) / 2, d) - torch.mvlgamma(tensor(DF / 2), d)
    means = d * (p * math.log(STRENGTH) - precision.logdet() - n * math.log(math.pi))
    return gammas + (means + DF * d * math.log(SCALE) - (DF + n) * scatter.logdet()) / 2


def gaussian(r, x, kind):
    """Whatever shares a covariance is one regression, on indicators of its means."""
    tied = [r] if kind.startswith("tied") else r.split(1, 1)
    blocks = {"diag": x.T[:, :, None, None], "spherical": x[None, :, :, None]}
    total = 0
    for own, y in itertools.product(tied, blocks.get(kind.removeprefix("tied-"), x[None, :, None])):
        n, k, m = len(x), own.shape[1], y.shape[1]
        cells = (y - MEAN).repeat(1, k, 1).flatten(0, 1)
        total = total + regression(own.repeat_interleave(m), cells, eye(k * m).repeat(n, 1))
    return total


def chain(q):
    return dirichlet(q.r[0], 1.1) + dirichlet(q.moves, 1.1)


def sticks(r):
    return dirichlet(r.sum(0), tensor([1.0, 3.0]))


def lines(q, x):
    design = torch.stack([torch.ones_like(x[:, 0]), (x[:, 0] - 1) / 2], 1)
    return dirichlet(q.r.sum(0), 1.1) + sum(regression(r, x[:, 1:] - MEAN, design) for r in q.r.T)


def gamma_precisions(x):
    weights = pyro.sample("weights", dist.Dirichlet(tensor([1.1, 1.1])))
    with pyro.plate("components", 2):
        precisions = pyro.sample("precisions", dist.Gamma(DF / 2, SCALE / 2))
        means = pyro.sample("means", dist.Normal(MEAN, (STRENGTH * precisions).rsqrt()))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Normal(means[z], precisions[z].rsqrt()), obs=x[:, 0])


def wishart_precisions(x):
    weights = pyro.sample("weights", dist.Dirichlet(tensor([1.1, 1.1])))
    with pyro.plate("components", 2):
        precisions = pyro.sample("precisions", dist.Wishart(tensor(DF), eye(2) / SCALE))
        prior = dist.MultivariateNormal(tensor([MEAN, MEAN]), precision_matrix=STRENGTH * precisions)
        means = pyro.sample("means", prior)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.MultivariateNormal(means[z], precision_matrix=precisions[z]), obs=x)


@dataclass
class Case:
    """The model is fitted to all but the last row of `x`, which is left to predict."""

    model: Callable
    x: torch.Tensor
    joint: Callable
    options: dict = field(default_factory=dict)

    def _problem(self):
        """The rows with their weights spelt out, and the assignments that agree with the labels."""
        n = len(self.x) - 1
        rows = torch.arange(n).repeat_interleave(torch.tensor(self.options.get("sample_weight", [1] * n)))
        labels = torch.tensor(self.options.get("labels", [-1] * n))[rows].tolist()
        paths = itertools.product(*([0, 1] if label < 0 else [label] for label in labels))
        return self.x[rows], eye(2)[torch.tensor(list(paths))]

    def _with_last_row(self, q, x):
        """`joint` with the last row added, and summed over its component."""
        longer = (torch.cat([q.paths, z.expand(len(q.paths), 1, 2)], 1) for z in eye(2))
        x = torch.cat([x, self.x[-1:]])
        return torch.stack([self.joint(Q(paths, q.chances), x) for paths in longer]).logsumexp(0)

    def exact(self):
        """The log evidence, and the predictive density of the last row."""
        x, paths = self._problem()
        each = [Q(path[None], tensor([1.0])) for path in paths]
        evidence, longer = (
            torch.stack([joint(q, x) for q in each]).logsumexp(0)
            for joint in (self.joint, self._with_last_row)
        )
        return float(evidence), float((longer - evidence).exp())

    def mean_field(self):
        """The best bound by coordinate ascent from the likeliest assignments, and its predictive density."""
        x, paths = self._problem()
        logs = torch.stack([self.joint(Q(path[None], tensor([1.0])), x) for path in paths])
        ends = [self._ascend(Q(paths, eye(len(paths))[i]), x) for i in logs.topk(3).indices]
        bound, q = max(ends, key=lambda end: end[0])
        return bound, float((self._with_last_row(q, x) - self.joint(q, x)).exp())

    def _ascend(self, q, x):
        bound, last = -math.inf, math.nan
        while not bound - last < 1e-11:
            chances = q.chances.requires_grad_()
            joint = self.joint(q, x)
            bound, last = float((joint + torch.special.entr(chances).sum()).detach()), bound
            # The gradient in an assignment's chance is its expected log joint under the best q(θ).
            q = Q(q.paths, torch.autograd.grad(joint, chances)[0].softmax(0))
        return bound, q

    def predictive(self, fit):
        """The fit's predictive density of the last row, and its Monte Carlo error."""
        logs = [fit.pointwise_log_likelihood(x).sum(-1) for x in (self.x, self.x[:-1])]
        densities = torch.tensor(logs[0] - logs[1]).exp()
        return float(densities.mean()), float(densities.std() / densities.numel() ** 0.5)


def _mixture(kind):
    return lambda q, x: dirichlet(q.r.sum(0), 1.1) + gaussian(q.r, x, kind)


def _counts(q, x):
    return dirichlet(q.r.sum(0), 1.1) + poisson(q.r, x)


def _one_rate_fixed(q, x):
    return (
        dirichlet(q.r.sum(0), 1.1)
        + q.r[:, 0] @ dist.Poisson(tensor(1.0)).log_prob(x)
        + poisson(q.r[:, 1:], x)
    )


def _means_fixed(q, x):
    """Given its mean, a variance is inverse-gamma, as if the prior's mean were one more row."""
    means, shape = tensor([-2.0, 3.0]), (DF + 1) / 2
    rate, half = (SCALE + STRENGTH * (means - MEAN) ** 2) / 2, q.r.sum(0) / 2
    posterior = (shape + half).lgamma() - (shape + half) * (rate + (q.r * (x - means) ** 2).sum(0) / 2).log()
    each = posterior + shape * rate.log() - math.lgamma(shape) - half * math.log(2 * math.pi)
    return dirichlet(q.r.sum(0), 1.1) + each.sum()


def _coins(q, x):
    heads = dirichlet(q.r.T @ torch.stack([x, 12 - x], 1), 2.0)
    return dirichlet(q.r.sum(0), 2.0) + heads + sum(math.log(math.comb(12, int(each))) for each in x)


_NORMAL = {"prior_mean": MEAN, "prior_strength": STRENGTH, "prior_df": DF, "prior_scale": SCALE}
_GAMMA = {"prior_shape": 2.0, "prior_rate": 0.5}
_POISSON = models.PoissonMixture(2, **_GAMMA)
CASES = {
    kind: Case(models.GaussianMixture(2, kind, **_NORMAL), POINTS, _mixture(kind))
    for kind in ("full", "tied", "diag", "tied-diag", "spherical", "tied-spherical")
} | {
    "coins": Case(models.ThreeCoin(12), COUNTS, _coins),
    "poisson": Case(_POISSON, COUNTS, _counts),
    "weights": Case(_POISSON, COUNTS, _counts, {"sample_weight": [2, 0, 1, 1, 3, 1]}),
    "labels": Case(_POISSON, COUNTS, _counts, {"labels": [1, -1, -1, -1, 1, -1]}),
    "fixed weights": Case(
        _POISSON,
        COUNTS,
        lambda q, x: q.r.sum(0) @ tensor([0.8, 0.2]).log() + poisson(q.r, x),
        {"fixed": {"weights": [0.8, 0.2]}},
    ),
    "one rate fixed": Case(_POISSON, COUNTS, _one_rate_fixed, {"fixed": {"rates": [1.0, NAN]}}),
    "fixed means": Case(
        models.GaussianMixture(2, **_NORMAL), POINTS[:, :1], _means_fixed, {"fixed": {"means": [-2.0, 3.0]}}
    ),
    "sticks": Case(
        models.DirichletProcessMixture(2, concentration=3.0, **_NORMAL),
        POINTS[1:],
        lambda q, x: sticks(q.r) + gaussian(q.r, x, "full"),
    ),
    "regression": Case(models.RegressionMixture(2, x_mean=[1.0], x_variance=[4.0], **_NORMAL), POINTS, lines),
    "latent class": Case(
        models.LatentClass(2, probs_concentration=0.5),
        ANSWERS,
        lambda q, x: dirichlet(q.r.sum(0), 1.1) + sum(categorical(q.r, column, 0.5) for column in x.T),
    ),
    "poisson chain": Case(
        models.HiddenMarkov(2, "poisson", **_GAMMA), COUNTS, lambda q, x: chain(q) + poisson(q.r, x)
    ),
    "gaussian chain": Case(
        models.HiddenMarkov(2, **_NORMAL), POINTS, lambda q, x: chain(q) + gaussian(q.r, x, "full")
    ),
    "categorical chain": Case(
        models.HiddenMarkov(2, "categorical", probs_concentration=0.3),
        ANSWERS[:, 0],
        lambda q, x: chain(q) + categorical(q.r, x, 0.3),
    ),
    "gamma precisions": Case(gamma_precisions, POINTS[:, :1], _mixture("full")),
    "wishart precisions": Case(wishart_precisions, POINTS, _mixture("full")),
}
