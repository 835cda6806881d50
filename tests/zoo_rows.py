"""The table behind the contract test. A new model is one row in `ROWS`.

A row states the model a second time, in SciPy, so that nothing here depends on emzoo's own arithmetic.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp

from emzoo import models


def take_rows(data, units):
    return tuple(x.iloc[units] if isinstance(x, pd.DataFrame) else x[units] for x in data)


@dataclass(frozen=True)
class Row:
    model: models.Model
    truth: dict
    wrong: dict
    """A start far from the truth, with its components in the same order."""
    simulate: Callable
    """(params, rng, n) to the model's arguments, with n independent units."""
    log_joint: Callable
    """(params, *data) to log p(unit, latents) as [unit, value of the latents]."""
    take: Callable = take_rows
    """(data, indices) to the data that hold those units, in that order."""

    def __post_init__(self):
        for params in (self.truth, self.wrong):
            params.update({name: np.array(x, dtype=float) for name, x in params.items()})

    def data(self, n, seed=0):
        return self.simulate(self.truth, np.random.default_rng(seed), n)

    def log_prob(self, params, *data):
        return logsumexp(self.log_joint(params, *data), axis=1)


def mixture(model, truth, wrong, weights, component):
    """A row for a model of one observed array, whose `component(params, z)` is a SciPy distribution."""

    def simulate(params, rng, n):
        shares = weights(params)
        each = np.stack([component(params, z).rvs(n, random_state=rng) for z in range(len(shares))])
        return (each[rng.choice(len(shares), n, p=shares), np.arange(n)],)

    def log_joint(params, x):
        shares = weights(params)
        return np.log(shares) + np.stack([density(component(params, z), x) for z in range(len(shares))], 1)

    return Row(model, truth, wrong, simulate, log_joint)


def density(distribution, x):
    return distribution.logpmf(x) if hasattr(distribution, "logpmf") else distribution.logpdf(x)


def choose(rng, probs):
    """One draw from each row of probabilities."""
    return (rng.random(len(probs))[:, None] > probs.cumsum(1)[:, :-1]).sum(1)


def weights(params):
    return params["weights"]


def coin(name):
    return lambda params: np.array([1 - params[name], params[name]])


def matrices(covariances, kind, k, d):
    """Any covariance type as [component, column, column]."""
    if kind in ("full", "tied"):
        return np.broadcast_to(covariances, (k, d, d))
    variances = np.asarray(covariances)[..., None] if kind.endswith("spherical") else covariances
    return np.broadcast_to(variances, (k, d))[:, :, None] * np.eye(d)


def normal(kind):
    def component(params, z):
        covariances = matrices(params["covariances"], kind, *params["means"].shape)
        return stats.multivariate_normal(params["means"][z], covariances[z])

    return component


def poisson(params, z):
    return stats.poisson(params["rates"][z])


def symbols(params, z):
    return stats.rv_discrete(values=(range(params["probs"].shape[1]), params["probs"][z]))


def student(params, z):
    return stats.multivariate_t(params["means"][z], params["covariances"][z], params["degrees_of_freedom"][z])


FULL = [[[1.0, 0.5], [0.5, 1.5]], [[0.8, -0.3], [-0.3, 0.6]]]
COVARIANCES = {
    "full": (FULL, [3 * np.eye(2)] * 2),
    "tied": (FULL[0], 3 * np.eye(2)),
    "diag": ([[1.0, 1.5], [0.8, 0.6]], np.full((2, 2), 3)),
    "tied-diag": ([1.0, 1.5], [3, 3]),
    "spherical": ([1.2, 0.6], [3, 3]),
    "tied-spherical": (1.2, 3),
}


def ellipses(kind, truth, wrong):
    """The true and the wrong parameters of two normal components, with those given added."""
    return (
        truth | {"means": [[0, 1], [3, 3]], "covariances": COVARIANCES[kind][0]},
        wrong | {"means": [[1, 1.5], [2, 2]], "covariances": COVARIANCES[kind][1]},
    )


SHARES, WRONG_SHARES = {"weights": [0.35, 0.65]}, {"weights": [0.6, 0.4]}


def simulate_binomial(params, rng, n):
    trials = rng.integers(4, 15, n)
    return rng.binomial(trials, rng.choice(params["probs"], n, p=params["weights"])), trials


def binomial_joint(params, successes, trials):
    return np.log(params["weights"]) + stats.binom.logpmf(
        successes[:, None], trials[:, None], params["probs"]
    )


def simulate_lines(params, rng, n):
    x, z = rng.normal(1, 1, (n, 2)), rng.choice(2, n, p=params["weights"])
    line = params["intercepts"][z] + (params["slopes"][z] * x).sum(1)
    return x, rng.normal(line, np.sqrt(params["variances"][z]))


def lines_joint(params, x, y):
    lines = params["intercepts"] + x @ params["slopes"].T
    return np.log(params["weights"]) + stats.norm.logpdf(y[:, None], lines, np.sqrt(params["variances"]))


COLOURS = pd.Index(["blue", "green", "red"])


def simulate_survey(params, rng, n):
    z = rng.choice(2, n, p=params["weights"])
    columns = {
        "colour": COLOURS[choose(rng, params["colour_probs"][z])],
        "size": rng.normal(params["size_means"][z], np.sqrt(params["size_variances"][z])),
        "visits": rng.poisson(params["visits_rates"][z]),
    }
    return (pd.DataFrame(columns),)


def survey_joint(params, table):
    return (
        np.log(params["weights"] * params["colour_probs"].T[COLOURS.get_indexer(table["colour"])])
        + stats.norm.logpdf(table[["size"]], params["size_means"], np.sqrt(params["size_variances"]))
        + stats.poisson.logpmf(table[["visits"]], params["visits_rates"])
    )


def simulate_ratings(params, rng, n):
    z, raters = rng.choice(2, n, p=params["weights"]), len(params["confusion"])
    item, rater = np.divmod(np.arange(n * raters), raters)
    rating = choose(rng, params["confusion"][rater, z[item]])
    table = pd.DataFrame({"item": item, "rater": rater, "rating": rating})
    return (table[(rater == 0) | (rng.random(len(table)) < 0.85)],)


def ratings_joint(params, table):
    logs = pd.DataFrame(np.log(params["confusion"][table["rater"], :, table["rating"]]))
    return np.log(params["weights"]) + logs.groupby(table["item"].to_numpy()).sum().to_numpy()


def take_items(data, units):
    chosen = pd.DataFrame({"item": units}).reset_index().merge(data[0])
    return (chosen.drop(columns="item").rename(columns={"index": "item"}),)


def all_paths(params, log_emissions):
    """Every path [path, step] and its log joint density, from the emissions' logs [step, state]."""
    steps, k = log_emissions.shape
    paths = np.array(list(itertools.product(range(k), repeat=steps)))
    moves = np.log(params["transitions"])[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, np.log(params["start"])[paths[:, 0]] + moves + log_emissions[np.arange(steps), paths].sum(1)


def chain(emission, truth, wrong, component):
    """A row whose sequences have three to five steps, so that all paths can be listed."""

    def simulate(params, rng, n):
        path = [rng.choice(2, n, p=params["start"])]
        for _ in range(4):
            path.append(choose(rng, params["transitions"][path[-1]]))
        each = np.stack([component(params, z).rvs(size=(n, 5), random_state=rng) for z in range(2)])
        x = each[np.stack(path, 1), np.arange(n)[:, None], np.arange(5)]
        return ([x[i, : 3 + i % 3] for i in range(n)],)

    def log_joint(params, sequences):
        logs = np.stack([density(component(params, z), np.concatenate(sequences)) for z in range(2)], 1)
        joint = np.full((len(sequences), 2**5), -np.inf)
        for i, own in enumerate(np.split(logs, np.cumsum([len(x) for x in sequences])[:-1])):
            joint[i, : 2 ** len(own)] = all_paths(params, own)[1]
        return joint

    return Row(
        models.HiddenMarkov(2, emission),
        truth | {"start": [0.7, 0.3], "transitions": [[0.8, 0.2], [0.3, 0.7]]},
        wrong | {"start": [0.4, 0.6], "transitions": [[0.55, 0.45], [0.45, 0.55]]},
        simulate,
        log_joint,
        lambda data, units: ([data[0][i] for i in units],),
    )


def raters(*accuracies):
    return [[[a, 1 - a], [1.05 - a, a - 0.05]] for a in accuracies]


ROWS = {
    "three-coin": mixture(
        models.ThreeCoin(5),
        {"pi": 0.4, "p": 0.2, "q": 0.8},
        {"pi": 0.65, "p": 0.45, "q": 0.55},
        coin("pi"),
        lambda params, z: stats.binom(5, params["p" if z else "q"]),
    ),
    **{
        f"gaussian-{kind}": mixture(
            models.GaussianMixture(2, kind), *ellipses(kind, SHARES, WRONG_SHARES), weights, normal(kind)
        )
        for kind in COVARIANCES
    },
    "dirichlet-process": mixture(
        models.DirichletProcessMixture(2),
        *ellipses("full", {"sticks": [0.35]}, {"sticks": [0.6]}),
        lambda params: np.append(params["sticks"], 1 - params["sticks"]),
        normal("full"),
    ),
    "student": mixture(
        models.StudentMixture(2),
        *ellipses(
            "full", SHARES | {"degrees_of_freedom": [3, 4]}, WRONG_SHARES | {"degrees_of_freedom": [9, 9]}
        ),
        weights,
        student,
    ),
    "binomial": Row(
        models.BinomialMixture(2),
        SHARES | {"probs": [0.2, 0.7]},
        WRONG_SHARES | {"probs": [0.45, 0.5]},
        simulate_binomial,
        binomial_joint,
    ),
    "poisson": mixture(
        models.PoissonMixture(2),
        SHARES | {"rates": [2, 9]},
        WRONG_SHARES | {"rates": [4, 6]},
        weights,
        poisson,
    ),
    "zip": mixture(
        models.ZeroInflatedPoisson(),
        {"zero_weight": 0.3, "rate": 3},
        {"zero_weight": 0.6, "rate": 1},
        coin("zero_weight"),
        lambda params, z: stats.poisson(0 if z else params["rate"]),
    ),
    "latent-class": Row(
        models.LatentClass(2, columns={"size": "normal", "visits": "poisson"}),
        SHARES
        | {"colour_probs": [[0.6, 0.25, 0.15], [0.15, 0.25, 0.6]], "visits_rates": [1, 4]}
        | {"size_means": [0, 2], "size_variances": [1, 0.6]},
        WRONG_SHARES
        | {"colour_probs": [[0.3, 0.4, 0.3]] * 2, "visits_rates": [2, 2.5]}
        | {"size_means": [0.8, 1.2], "size_variances": [3, 3]},
        simulate_survey,
        survey_joint,
    ),
    "regression": Row(
        models.RegressionMixture(2),
        SHARES | {"intercepts": [-1, 2], "slopes": [[-1, 0.5], [1, 1.5]], "variances": [0.5, 1]},
        WRONG_SHARES | {"intercepts": [0, 1], "slopes": [[0, 0], [0, 1]], "variances": [4, 4]},
        simulate_lines,
        lines_joint,
    ),
    "dawid-skene": Row(
        models.DawidSkene(),
        SHARES | {"confusion": raters(0.9, 0.85, 0.8, 0.85, 0.75)},
        WRONG_SHARES | {"confusion": raters(*[0.6] * 5)},
        simulate_ratings,
        ratings_joint,
        take_items,
    ),
    "hmm-gaussian": chain("gaussian", *ellipses("full", {}, {}), normal("full")),
    "hmm-poisson": chain("poisson", {"rates": [2, 9]}, {"rates": [4, 6]}, poisson),
    "hmm-categorical": chain(
        "categorical",
        {"probs": [[0.75, 0.15, 0.1], [0.1, 0.15, 0.75]]},
        {"probs": [[0.45, 0.3, 0.25], [0.25, 0.3, 0.45]]},
        symbols,
    ),
}


def assert_same_params(found, expected, rtol=1e-6, atol=1e-8):
    for name, x in expected.items():
        np.testing.assert_allclose(found[name], x, rtol=rtol, atol=atol, err_msg=name)
