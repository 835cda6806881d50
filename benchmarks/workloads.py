"""The same data, start and number of iterations, for emzoo and for each peer.

A runner takes a number of iterations, and returns a function that gives the log likelihood reached,
so that scoring stays out of the timing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass

Runner = Callable[[int], Callable[[], float]]


@dataclass
class Workload:
    ours: Runner
    peers: dict[str, Runner]
    flops: float
    """Of the two matrix products in one iteration."""


def blobs(rows: int, columns: int, k: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Overlapping, sheared clusters, and a start at random rows."""
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(rows, columns)), random.integers(k, size=rows)
    for label in range(k):
        shear = np.eye(columns) + random.normal(size=(columns, columns)) * 0.5 / columns**0.5
        x[labels == label] = x[labels == label] @ shear + random.normal(size=columns) * 5 / columns**0.5
    means = x[[np.argmax(labels == label) for label in range(k)]]
    return x, {"weights": np.full(k, 1 / k), "means": means, "covariances": np.tile(np.cov(x.T), (k, 1, 1))}


def textbook(model: Any, data: Any, start: dict[str, np.ndarray]) -> Runner:
    def run(iterations: int) -> Callable[[], float]:
        fit = emzoo.fit(model, data, init=start, max_iter=iterations, tol=0, accelerate=False)
        return lambda: fit.log_likelihood

    return run


def users_mixture(k: int, columns: int) -> Callable[[torch.Tensor], None]:
    """A Gaussian mixture as a Pyro user might write it: other names, `pyro.param`, a Cholesky factor."""

    def model(data: torch.Tensor) -> None:
        shares = pyro.param("shares", torch.ones(k) / k, constraint=dist.constraints.simplex)
        centres = pyro.param("centres", torch.zeros(k, columns))
        roots = pyro.param(
            "roots", torch.eye(columns).repeat(k, 1, 1), constraint=dist.constraints.lower_cholesky
        )
        with pyro.plate("data", len(data)):
            group = pyro.sample("group", dist.Categorical(shares))
            pyro.sample("obs", dist.MultivariateNormal(centres[group], scale_tril=roots[group]), obs=data)

    return model


def users_runner(x: np.ndarray, start: dict[str, np.ndarray]) -> Runner:
    own = {
        "shares": start["weights"],
        "centres": start["means"],
        "roots": np.linalg.cholesky(start["covariances"]),
    }
    return textbook(users_mixture(*start["means"].shape), x, own)


def gaussian(rows: int, columns: int, k: int) -> Workload:
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel
    from sklearn.mixture import GaussianMixture as Sklearn

    x, start = blobs(rows, columns, k)

    def sklearn(iterations: int) -> Callable[[], float]:
        given = {"weights_init": start["weights"], "means_init": start["means"]}
        given["precisions_init"] = np.linalg.inv(start["covariances"])
        peer = Sklearn(
            k, tol=0, reg_covar=0, max_iter=iterations, init_params="random_from_data", **given
        ).fit(x)
        return lambda: peer.score(x) * rows

    def pomegranate(iterations: int) -> Callable[[], float]:
        pairs = zip(start["means"], start["covariances"], strict=True)
        normals = [
            Normal(torch.tensor(mean), torch.tensor(cov), check_data=False).double() for mean, cov in pairs
        ]
        weights, data = torch.tensor(start["weights"]), torch.from_numpy(x)
        peer = (
            GeneralMixtureModel(normals, weights, max_iter=iterations, tol=0, check_data=False)
            .double()
            .fit(data)
        )
        return lambda: float(peer.log_probability(data).sum())

    flops = 4.0 * rows * k * (columns + 1) * (columns + 2) / 2
    return Workload(
        textbook(GaussianMixture(k), x, start), {"scikit-learn": sklearn, "pomegranate": pomegranate}, flops
    )


def answers(rows: int, items: int, categories: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws from latent classes, and unrelated probabilities [class, item, category] to start from."""
    random = np.random.default_rng(0)
    truth, guess = random.dirichlet(np.full(categories, 2.0), (2, k, items))
    return (random.random((rows, items, 1)) > truth[random.integers(k, size=rows)].cumsum(2)).sum(2), guess


def latent_class(rows: int, items: int, categories: int, k: int) -> Workload:
    from stepmix.stepmix import StepMix

    x, guess = answers(rows, items, categories, k)
    start = {"weights": np.full(k, 1 / k)} | {f"{item}_probs": guess[:, item] for item in range(items)}

    class Started(StepMix):
        def _initialize_parameters(self, *args: Any) -> None:
            super()._initialize_parameters(*args)
            self.weights_, self._mm.parameters["pis"] = start["weights"], guess.reshape(k, -1)

    def stepmix(iterations: int) -> Callable[[], float]:
        peer = Started(k, measurement="categorical", max_iter=iterations, abs_tol=0, progress_bar=0).fit(x)
        return lambda: peer.score(x) * rows

    return Workload(
        textbook(LatentClass(k), x, start), {"StepMix": stepmix}, 4.0 * rows * k * items * categories
    )


def chain(steps: int, k: int) -> Workload:
    from hmmlearn.hmm import GaussianHMM

    random = np.random.default_rng(0)
    states = np.where(random.random(steps) < 0.1, random.integers(k, size=steps), 0).cumsum() % k
    x = (2.0 * states + random.normal(size=steps))[:, None]
    start = {"start": np.full(k, 1 / k), "transitions": 0.5 * np.eye(k) + 0.5 / k}
    start |= {"means": np.linspace(-1, 2 * k, k)[:, None], "covariances": np.full((k, 1, 1), 4.0)}

    def hmmlearn(iterations: int) -> Callable[[], float]:
        settings = {
            "min_covar": 0,
            "covars_prior": 0,
            "tol": -np.inf,
            "init_params": "",
            "implementation": "scaling",
        }
        peer = GaussianHMM(k, "diag", n_iter=iterations, **settings)
        peer.startprob_, peer.transmat_ = start["start"], start["transitions"]
        peer.means_, peer.covars_ = start["means"], start["covariances"][:, 0]
        peer.fit(x)
        return lambda: peer.score(x)

    return Workload(
        textbook(HiddenMarkov(k), x, start), {"hmmlearn": hmmlearn}, 4.0 * steps * k * 3 + 6.0 * steps * k * k
    )
