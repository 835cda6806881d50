"""Mixed models and growth mixtures, by dense normal densities and by a fine grid."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logsumexp

from emzoo import models

from .row import LatentRow

GRID = np.linspace(-9, 9, 1201)


def visits(rng, n):
    """Groups of four to seven rows, shuffled, with text for ids."""
    group = rng.permutation(np.arange(n).repeat(4 + np.arange(n) % 4))
    table = pd.DataFrame({"id": [f"s{i:06}" for i in group], "t": rng.uniform(-2, 2, len(group))})
    return table, group, np.c_[np.ones(len(group)), table["t"]]


def by_group(table):
    for _, own in table.groupby("id"):
        own = own.dropna()
        yield np.c_[np.ones(len(own)), own["t"]], own["y"].to_numpy()


def take_groups(data, units):
    ids = np.unique(data[0]["id"])[units]
    chosen = pd.DataFrame({"id": ids, "new": np.arange(len(ids))}).merge(data[0])
    return (chosen.drop(columns="id").rename(columns={"new": "id"}),)


def draw(fit, n, table):
    return (table.assign(y=fit.sample(len(table), table)),)


def simulate_normal(params, rng, n):
    (table, group, x), covariance = visits(rng, n), params["random_covariance"]
    classes = rng.choice(2, n, p=params["weights"]) if "weights" in params else np.zeros(n, int)
    lines = np.atleast_2d(params["coefficients"])[classes]
    lines[:, : len(covariance)] += rng.multivariate_normal(0 * covariance[0], covariance, n)
    return (table.assign(y=rng.normal((x * lines[group]).sum(1), np.sqrt(params["variance"]))),)


def normal_terms(params, table):
    """For each group: each class's log joint density, residuals, and Z G Zᵀ + σ² I with G Zᵀ."""
    covariance = params["random_covariance"]
    for x, y in by_group(table):
        z, residuals = x[:, : len(covariance)], y - np.atleast_2d(params["coefficients"]) @ x.T
        total = z @ covariance @ z.T + params["variance"] * np.eye(len(y))
        logs = np.log(params.get("weights", 1)) + stats.multivariate_normal(cov=total).logpdf(residuals)
        yield np.atleast_1d(logs), residuals, total, z


def normal_log_prob(params, table):
    return np.array([logsumexp(logs) for logs, *_ in normal_terms(params, table)])


def normal_posterior(params, table):
    covariance, found = params["random_covariance"], []
    for logs, residuals, total, z in normal_terms(params, table):
        gain, shares = np.linalg.solve(total, z @ covariance), np.exp(logs - logsumexp(logs))
        means = residuals @ gain
        within = np.diag(covariance - covariance @ z.T @ gain)
        found.append([shares @ means, np.sqrt(within + shares @ (means - shares @ means) ** 2)])
    return tuple(np.swapaxes(found, 0, 1))


def counts(family, law, **settings):
    """A row with a random intercept, whose `law(linear predictor)` is a SciPy distribution."""

    def simulate(params, rng, n):
        table, group, x = visits(rng, n)
        effects = rng.normal(0, np.sqrt(params["random_covariance"].item()), n)
        return (table.assign(y=law(x @ params["coefficients"] + effects[group]).rvs(random_state=rng)),)

    def on_grid(params, table):
        effects, prior = GRID * np.sqrt(params["random_covariance"].item()), stats.norm.logpdf(GRID)
        logs = [
            law(x @ params["coefficients"] + effects[:, None]).logpmf(y).sum(1) for x, y in by_group(table)
        ]
        return effects, logs + prior - logsumexp(prior)

    def posterior(params, table):
        effects, logs = on_grid(params, table)
        shares = np.exp(logs - logsumexp(logs, 1, keepdims=True))
        mean = shares @ effects[:, None]
        return mean, np.sqrt(shares @ effects[:, None] ** 2 - mean**2)

    return LatentRow(
        models.MixedModel("y ~ t", "id", family=family, **settings),
        {"coefficients": [0.5, 0.4], "random_covariance": [[0.6]]},
        {"coefficients": [-0.5, -0.3], "random_covariance": [[2.0]]},
        simulate,
        lambda params, table: logsumexp(on_grid(params, table)[1], 1),
        take_groups,
        posterior,
        "effects",
        draw,
    )


NORMAL = (simulate_normal, normal_log_prob, take_groups, normal_posterior, "effects", draw)
ROWS = {
    "mixed": LatentRow(
        models.MixedModel("y ~ t", "id", "~ t"),
        {"coefficients": [2, -1], "random_covariance": [[1, 0.3], [0.3, 0.5]], "variance": 0.4},
        {"coefficients": [0, 0], "random_covariance": [[3, 0], [0, 2]], "variance": 2},
        *NORMAL,
    ),
    "mixed-poisson": counts("poisson", lambda linear: stats.poisson(np.exp(linear))),
    "mixed-binomial": counts("binomial", lambda linear: stats.binom(3, expit(linear)), trials=3),
    "growth-mixture": LatentRow(
        models.GrowthMixture(2, "y ~ t", "id"),
        {
            "weights": [0.35, 0.65],
            "coefficients": [[0, -1], [2, 1]],
            "random_covariance": [[0.8]],
            "variance": 0.5,
        },
        {
            "weights": [0.6, 0.4],
            "coefficients": [[0.7, 0], [1, 0.3]],
            "random_covariance": [[2]],
            "variance": 2,
        },
        *NORMAL,
    ),
}
