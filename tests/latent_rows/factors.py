"""Factors, items and Gaussian series, by dense algebra and by a fine grid."""

import numpy as np
from scipy import stats
from scipy.special import expit, logsumexp, softmax

from emzoo import models

from .row import LatentRow


def conditioned(x, mean, loadings, noise, prior_mean=None, prior=None):
    """For x = mean + loadings @ z + noise and a normal z: log p(seen cells), and z's mean and variances."""
    prior = np.eye(loadings.shape[1]) if prior is None else prior
    prior_mean = np.zeros(len(prior)) if prior_mean is None else prior_mean
    seen = ~np.isnan(x)
    if not seen.any():
        return 0.0, prior_mean, prior.diagonal()
    across, centred = (loadings @ prior)[seen], (x - mean - loadings @ prior_mean)[seen]
    covariance = across @ loadings[seen].T + np.diag(np.broadcast_to(noise, len(x))[seen])
    gain = np.linalg.solve(covariance, across).T
    log = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + centred @ np.linalg.solve(covariance, centred)) / 2
    return log, prior_mean + gain @ centred, (prior - gain @ across).diagonal()


def analysers(params):
    noise = params["noise_variances" if "noise_variances" in params else "noise_variance"]
    if "weights" in params:
        return params["weights"], params["means"], params["loadings"], noise
    return np.ones(1), params["mean"][None], params["loadings"][None], noise


def simulate_factors(params, rng, n):
    weights, means, loadings, noise = analysers(params)
    z, factors = rng.choice(len(weights), n, p=weights), rng.normal(size=(n, loadings.shape[-1], 1))
    return (rng.normal(means[z] + (loadings[z] @ factors)[..., 0], np.sqrt(noise)),)


def by_analyser(params, x):
    """The log joint [row, component], and the factors' means and variances [row, component, factor]."""
    weights, means, loadings, noise = analysers(params)
    found = [[conditioned(row, *each, noise) for each in zip(means, loadings, strict=True)] for row in x]
    logs, means, variances = (np.array([[each[i] for each in row] for row in found]) for i in range(3))
    return logs + np.log(weights), means, variances


def factor_moments(params, x):
    logs, means, variances = by_analyser(params, x)
    shares = softmax(logs, 1)[..., None]
    mean = (shares * means).sum(1)
    return mean, np.sqrt((shares * (variances + means**2)).sum(1) - mean**2)


def factors(model, truth, wrong):
    def log_prob(params, x):
        return logsumexp(by_analyser(params, x)[0], 1)

    return LatentRow(
        model, truth, wrong, simulate_factors, log_prob, posterior=factor_moments, site="factors"
    )


ABILITIES = np.linspace(-8, 8, 321)


def chances(params, item, ability):
    """[ability, answer]."""
    if "intercepts" not in params:
        logits = params["discriminations"][item] * ability[:, None] - params[f"item{item}_thresholds"]
    else:
        slope = params["discrimination"] if "discrimination" in params else params["discriminations"][item]
        logits = slope * ability[:, None] + params["intercepts"][item]
    return -np.diff(expit(logits), prepend=1, append=0)


def simulate_answers(params, rng, n):
    ability, count = rng.normal(size=n), len(params.get("intercepts", params.get("discriminations")))
    below = [chances(params, j, ability).cumsum(1)[:, :-1] for j in range(count)]
    return (np.stack([(rng.random((n, 1)) > each).sum(1) for each in below], 1).astype(float),)


def on_grid(params, x):
    """p(row, ability) times the grid's step, as [row, ability]."""
    joint = np.tile(stats.norm.pdf(ABILITIES) * (ABILITIES[1] - ABILITIES[0]), (len(x), 1))
    for j, column in enumerate(x.T):
        seen = ~np.isnan(column)
        joint[seen] *= chances(params, j, ABILITIES).T[column[seen].astype(int)]
    return joint


def ability_moments(params, x):
    joint = on_grid(params, x)
    mean, square = (joint @ ABILITIES**power / joint.sum(1) for power in (1, 2))
    return mean, np.sqrt(square - mean**2)


def items(kind, truth, wrong):
    def log_prob(params, x):
        return np.log(on_grid(params, x).sum(1))

    model = models.ItemResponse(kind)
    return LatentRow(
        model, truth, wrong, simulate_answers, log_prob, posterior=ability_moments, site="ability"
    )


def system(params):
    """The transition, the step's variance, the mean, the loadings and the noise."""
    if "level_variance" in params:
        return np.eye(1), params["level_variance"], np.zeros(1), np.eye(1), params["noise_variance"][None]
    return params["transition"], 1.0, params["mean"], params["loadings"], params["noise_variances"]


def simulate_series(params, rng, n):
    transition, variance, mean, loadings, noise = system(params)
    path = [rng.normal(0, np.sqrt(10), (n, len(transition)))]
    for _ in range(7):
        path.append(rng.normal(path[-1] @ transition.T, np.sqrt(variance)))
    x = rng.normal(mean + np.stack(path, 1) @ loadings.T, np.sqrt(noise))
    return ([x[i, : 6 + i % 3] for i in range(n)],)


def smoothed(params, x):
    """`conditioned`, for the whole path at once."""
    (transition, variance, mean, loadings, noise), steps = system(params), len(x)
    k = len(transition)
    sums = np.linalg.inv(np.eye(steps * k) - np.kron(np.eye(steps, k=-1), transition))
    prior = sums * np.r_[[10.0] * k, [variance] * (steps - 1) * k] @ sums.T
    whole = np.tile(mean, steps), np.kron(np.eye(steps), loadings), np.tile(noise, steps)
    log, means, variances = conditioned(np.ravel(x), *whole, prior=prior)
    shape = (steps,) if "level_variance" in params else (steps, k)
    return log, means.reshape(shape), np.sqrt(variances).reshape(shape)


def series(model, site, truth, wrong):
    return LatentRow(
        model,
        truth,
        wrong,
        simulate_series,
        lambda params, sequences: np.array([smoothed(params, x)[0] for x in sequences]),
        lambda data, units: ([data[0][i] for i in units],),
        lambda params, sequences: [
            np.concatenate([smoothed(params, x)[i] for x in sequences]) for i in (1, 2)
        ],
        site,
        units=30,
    )


# Its columns are orthogonal in units of the noise, and falling, as a fit reports them.
LOADINGS = [[2, 0.5], [2, -0.5], [1, 1], [2, -0.5], [0, 1.5], [1, 0], [0.5, 0]]
WRONG = {"mean": np.ones(7), "loadings": np.c_[np.ones(7), np.linspace(-0.3, 0.6, 7)]}
THRESHOLDS = [[-1, 0.5, 1.5], [-0.5, 1], [0.3], [-1.5, 0, 1]]

ROWS = {
    "factor-analysis": factors(
        models.FactorAnalysis(2),
        {"mean": np.arange(7), "loadings": LOADINGS, "noise_variances": [0.5] * 4 + [0.8, 1, 0.6]},
        WRONG | {"noise_variances": [3] * 7},
    ),
    "ppca": factors(
        models.FactorAnalysis(2, "spherical"),
        {"mean": np.arange(7), "loadings": LOADINGS, "noise_variance": 0.5},
        WRONG | {"noise_variance": 3},
    ),
    "factor-mixture": factors(
        models.FactorMixture(2, 1),
        {
            "weights": [0.35, 0.65],
            "means": [[0, 1, 0, 2], [4, 3, -2, 2]],
            "noise_variances": [0.5, 0.4, 0.6, 0.5],
        }
        | {"loadings": [[[1], [1.5], [1], [1]], [[1], [-1], [1], [1.5]]]},
        {"weights": [0.6, 0.4], "means": [[1, 1, 0, 1], [3, 2, -1, 1]], "noise_variances": [2] * 4}
        | {"loadings": np.full((2, 4, 1), 0.5)},
    ),
    "2pl": items(
        "2pl",
        {"discriminations": [1.5, 1, -1.2, 1.4, 1.2, 1], "intercepts": [0.5, -0.5, 0, 1, -1, 0]},
        {"discriminations": [0.5] * 6, "intercepts": [0.2] * 6},
    ),
    "1pl": items(
        "1pl",
        {"discrimination": 1.4, "intercepts": [0.5, -0.5, 0, 1]},
        {"discrimination": 0.5, "intercepts": [0.2] * 4},
    ),
    "graded": items(
        "graded",
        {"discriminations": [1.5, 1.2, 1.3, -1.2]}
        | {f"item{j}_thresholds": x for j, x in enumerate(THRESHOLDS)},
        {"discriminations": [0.5] * 4}
        | {f"item{j}_thresholds": np.add(x, 0.7) for j, x in enumerate(THRESHOLDS)},
    ),
    "local-level": series(
        models.LocalLevel(0, 10),
        "level",
        {"level_variance": 0.6, "noise_variance": 1.5},
        {"level_variance": 3, "noise_variance": 0.3},
    ),
    "state-space": series(
        models.StateSpace(1),
        "state",
        {"transition": [[0.7]], "mean": [1, -2], "loadings": [[1.5], [-0.6]], "noise_variances": [1, 0.5]},
        {"transition": [[0.1]], "mean": [0, 0], "loadings": [[0.5], [0.2]], "noise_variances": [3, 3]},
    ),
}
