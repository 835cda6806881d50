"""The same data, start and number of iterations, for emzoo and for each peer.

A runner takes a number of iterations, and returns a function that gives the log likelihood reached,
so that scoring stays out of the timing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from samples import answers, blobs, regimes

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass

Runner = Callable[[int], Callable[[], float]]


@dataclass
class Workload:
    ours: Runner
    peers: dict[str, Runner]
    flops: float
    """Of the two matrix products in one iteration."""


def textbook(model: Any, data: Any, start: dict[str, np.ndarray]) -> Runner:
    def run(iterations: int) -> Callable[[], float]:
        fit = emzoo.fit(model, data, init=start, max_iter=iterations, tol=0, accelerate=False)
        return lambda: fit.log_likelihood

    return run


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

    x, start = regimes(steps, k)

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
