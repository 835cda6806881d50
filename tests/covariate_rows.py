"""The contract's rows for formulas, covariates, noise, lags and long tables, stated again in SciPy."""

import itertools

import numpy as np
import pandas as pd
from latent_rows.groups import take_groups
from latent_rows.row import LatentRow
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp
from zoo_rows import choose, density

from emzoo import models

BOX = [[-12.0], [14.0]]


def terms(column):
    return np.c_[np.ones(len(column)), column]


def log_shares(params, table):
    """[row, class]."""
    if "weights" in params:
        return np.log(params["weights"]) + np.zeros((len(table), 1))
    logits = terms(table["w"]) @ np.atleast_2d(params.get("membership", params.get("zero_coefficients"))).T
    return log_softmax(np.c_[np.zeros(len(table)), logits], 1)


def log_density(law, y):
    """0 where y is missing."""
    return np.where(np.isnan(y), 0, density(law, np.nan_to_num(y)))


def mixture(model, truth, wrong, law, columns, size=1):
    """`law(params, table, z)` is the distribution of y in each row. Each `size` rows share a class."""

    def simulate(params, rng, n):
        ids = np.arange(n).repeat(size)
        table = pd.DataFrame({"id": ids, "x": rng.normal(size=n * size), "w": rng.normal(size=n)[ids]})
        table["n"], logs = rng.integers(5, 15, n * size), log_shares(params, table[::size])
        each = [law(params, table, z).rvs(n * size, random_state=rng) for z in range(logs.shape[1])]
        table["y"] = np.choose(choose(rng, np.exp(logs))[ids], each)
        return (table[[*columns, *["id"] * (size > 1)]],)

    def log_prob(params, table):
        logs = log_shares(params, table)
        own = np.stack([log_density(law(params, table, z), table["y"]) for z in range(logs.shape[1])], 1)
        return logsumexp((logs / size + own).reshape(-1, size, logs.shape[1]).sum(1), 1)

    def draw(fit, n, table):
        drawn = fit.sample(len(table), table) if len(columns) > 1 else fit.sample(n)
        return (table.assign(y=np.ravel(drawn)),)

    take = {"take": take_groups} if size > 1 else {}
    return LatentRow(model, truth, wrong, simulate, log_prob, draw=draw, units=300 // size, **take)


def line(params, table, z):
    return terms(table["x"]) @ params["coefficients"][z]


def normal_line(params, table, z):
    return stats.norm(line(params, table, z), np.sqrt(params["variances"][z]))


def negative_binomial(params, table, z):
    size = params["dispersions"][z]
    return stats.nbinom(size, size / (size + np.exp(line(params, table, z))))


def normal(params, table, z):
    if z == len(params["means"]):
        return stats.uniform(BOX[0][0], np.ptp(BOX))
    return stats.norm(params["means"][z, 0], np.sqrt(params["covariances"][z, 0]))


def chain(model, truth, wrong, laws, columns):
    """A shuffled long table of sequences of five steps. `laws(params, z, y before)` are by column."""
    lags, observed = model.lags, [name for name in columns if name != "w"]

    def log_moves(params, w):
        if "transitions" in params:
            return np.log(params["transitions"]) + np.zeros((len(w), 1, 1))
        logits = terms(w) @ params["transition_coefficients"][:, 0].T
        return log_softmax(np.stack([0 * logits, logits], -1), -1)

    def simulate(params, rng, n):
        steps, z, y = [], rng.choice(2, n, p=params["start"]), np.zeros(n)
        for t in range(5):
            step = {"id": np.arange(n), "t": t, "w": rng.normal(size=n), "y": rng.normal(size=n)}
            if t >= lags:
                each = [[law.rvs(n, random_state=rng) for law in laws(params, j, y)] for j in range(2)]
                step |= {name: np.choose(z, own) for name, *own in zip(observed, *each, strict=True)}
                z = choose(rng, np.exp(log_moves(params, step["w"]))[np.arange(n), z])
            y = step["y"]
            steps.append(pd.DataFrame(step))
        return (pd.concat(steps, ignore_index=True).sample(frac=1, random_state=0)[["id", "t", *columns]],)

    def log_paths(params, table):
        """Every path [path, step], and [sequence, path] its log joint density."""
        wide = table.assign(w=table.get("w", 0)).pivot(index="id", columns="t")
        paths = np.array(list(itertools.product(range(2), repeat=5 - lags)))
        logs = np.log(params["start"])[paths[:, 0]] + np.zeros((len(wide), 1))
        for t, states in enumerate(paths.T, lags):
            before = wide["y", t - 1].to_numpy() if lags else np.zeros(len(wide))
            each = [
                sum(
                    log_density(law, wide[name, t])
                    for name, law in zip(observed, laws(params, j, np.nan_to_num(before)), strict=True)
                )
                for j in range(2)
            ]
            logs += np.where(np.isnan(before), 0, each).T[:, states]
            if t > lags:
                logs += log_moves(params, wide["w", t - 1])[:, paths[:, t - lags - 1], states]
        return paths, logs

    return LatentRow(
        model,
        truth | {"start": [0.6, 0.4]},
        wrong | {"start": [0.4, 0.6]},
        simulate,
        lambda params, table: logsumexp(log_paths(params, table)[1], 1),
        take_groups,
        log_paths,
    )


SHARES, WRONG_SHARES = {"weights": [0.35, 0.65]}, {"weights": [0.6, 0.4]}
GATE, WRONG_GATE = {"membership": [[0.5, 1.2]]}, {"membership": [[0, 0]]}
LINES, WRONG_LINES = {"coefficients": [[-0.5, -0.6], [2, 0.5]]}, {"coefficients": [[0.3, 0], [1.3, 0]]}
NOISES, WRONG_NOISES = {"variances": [0.3, 0.6]}, {"variances": [2, 2]}
BUMPS, WRONG_BUMPS = (
    {"means": [[0], [4]], "covariances": [[1], [0.5]]},
    {"means": [[1], [3]], "covariances": [[2], [2]]},
)
MOVES, WRONG_MOVES = {"transitions": [[0.8, 0.2], [0.3, 0.7]]}, {"transitions": [[0.5, 0.5]] * 2}
DRIVEN = {"transition_coefficients": [[[-1, 1]], [[1, 0.7]]]}
WRONG_DRIVEN = {"transition_coefficients": np.zeros((2, 1, 2))}
LONG = {"sequence": "id", "time": "t"}

MIXTURES = {
    "experts": mixture(
        models.RegressionMixture(2, "y ~ x", covariates="~ w"),
        GATE | LINES | NOISES,
        WRONG_GATE | WRONG_LINES | WRONG_NOISES,
        normal_line,
        "yxw",
    ),
    "groups": mixture(
        models.RegressionMixture(2, "y ~ x", covariates="~ w", group="id"),
        GATE | LINES | NOISES,
        WRONG_GATE | WRONG_LINES | WRONG_NOISES,
        normal_line,
        "yxw",
        3,
    ),
    "poisson": mixture(
        models.RegressionMixture(2, "y ~ x + offset(log(n))", "poisson"),
        SHARES | LINES,
        WRONG_SHARES | WRONG_LINES,
        lambda params, table, z: stats.poisson(table["n"] * np.exp(line(params, table, z))),
        "yxn",
    ),
    "binomial": mixture(
        models.RegressionMixture(2, "y ~ x", "binomial", trials="n"),
        SHARES | LINES,
        WRONG_SHARES | WRONG_LINES,
        lambda params, table, z: stats.binom(table["n"], expit(line(params, table, z))),
        "yxn",
    ),
    "negative-binomial": mixture(
        models.RegressionMixture(2, "y ~ x", "negative-binomial"),
        SHARES | {"coefficients": [[1.5, -0.6], [4, 0.5]], "dispersions": [2, 5]},
        WRONG_SHARES | {"coefficients": [[2, 0], [3.5, 0]], "dispersions": [1, 1]},
        negative_binomial,
        "yx",
    ),
    "zip": mixture(
        models.ZeroInflatedPoisson("y ~ x", covariates="~ w"),
        {"zero_coefficients": [-0.7, 1], "count_coefficients": [1, 0.5]},
        {"zero_coefficients": [0, 0], "count_coefficients": [0, 0]},
        lambda params, table, z: stats.poisson(
            (1 - z) * np.exp(terms(table["x"]) @ params["count_coefficients"])
        ),
        "yxw",
    ),
    "zip-without-formula": mixture(
        models.ZeroInflatedPoisson(covariates="~ w"),
        {"zero_coefficients": [-0.7, 1], "rate": 3},
        {"zero_coefficients": [0, 0], "rate": 1},
        lambda params, table, z: stats.poisson((1 - z) * params["rate"]),
        "yw",
    ),
    "latent-class": mixture(
        models.LatentClass(2, {"y": "poisson"}, covariates="~ w"),
        GATE | {"y_rates": [2, 9]},
        WRONG_GATE | {"y_rates": [4, 6]},
        lambda params, table, z: stats.poisson(params["y_rates"][z]),
        "yw",
    ),
    "gaussian": mixture(
        models.GaussianMixture(2, "diag", covariates="~ w"),
        GATE | BUMPS,
        WRONG_GATE | WRONG_BUMPS,
        normal,
        "yw",
    ),
    "noise": mixture(
        models.GaussianMixture(2, "diag", noise=True, bounds=BOX),
        {"weights": [0.3, 0.5, 0.2]} | BUMPS,
        {"weights": [0.45, 0.45, 0.1]} | WRONG_BUMPS,
        normal,
        "y",
    ),
}
CHAINS = {
    "driven": chain(
        models.HiddenMarkov(2, covariance="diag", covariates="~ w", **LONG),
        DRIVEN | BUMPS,
        WRONG_DRIVEN | WRONG_BUMPS,
        lambda params, z, _: [normal(params, None, z)],
        "yw",
    ),
    "driven-lags": chain(
        models.HiddenMarkov(2, lags=1, covariance="diag", covariates="~ w", **LONG),
        DRIVEN | {"intercepts": [[0], [4]], "ar": [[[0.5]], [[-0.2]]], "covariances": [[0.5], [0.3]]},
        WRONG_DRIVEN | {"intercepts": [[1], [3]], "ar": np.zeros((2, 1, 1)), "covariances": [[2], [2]]},
        lambda params, z, before: [
            stats.norm(
                params["intercepts"][z] + params["ar"][z, 0] * before, np.sqrt(params["covariances"][z])
            )
        ],
        "yw",
    ),
    "mixed-emissions": chain(
        models.HiddenMarkov(2, {"y": "gaussian", "n": "poisson", "c": "categorical"}, **LONG),
        MOVES
        | {
            "y_means": [0, 2],
            "y_variances": [1, 0.5],
            "n_rates": [1, 4],
            "c_probs": [[0.8, 0.2], [0.3, 0.7]],
        },
        WRONG_MOVES
        | {"y_means": [0.7, 1.3], "y_variances": [2, 2], "n_rates": [2, 3], "c_probs": [[0.5, 0.5]] * 2},
        lambda params, z, _: [
            stats.norm(params["y_means"][z], np.sqrt(params["y_variances"][z])),
            stats.poisson(params["n_rates"][z]),
            stats.bernoulli(params["c_probs"][z, 1]),
        ],
        "ync",
    ),
}
"""A chain's `posterior` lists every path with its log joint density."""
ROWS = MIXTURES | CHAINS
