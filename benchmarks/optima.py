"""How often default settings reach the best known optimum of hard public cases, for emzoo and its peers."""

import logging
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from hmmlearn.hmm import GaussianHMM, PoissonHMM
from sklearn.mixture import GaussianMixture as Sklearn
from stepmix.stepmix import StepMix
from timing import heading, on_threads, row, timed

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference_cases import CASES, model_and_data  # noqa: E402

SEEDS = 20
MARGIN = 0.01


def peer_of(model: Any, x: np.ndarray) -> tuple[str, Callable[[int], float]] | None:
    """A peer at its defaults, as a function from the seed to the log likelihood."""
    has_missing = bool(np.isnan(x).any())
    if isinstance(model, GaussianMixture) and not has_missing:
        settings = {"covariance_type": model.covariance}
        return (
            "scikit-learn",
            lambda seed: Sklearn(model.k, random_state=seed, **settings).fit(x).score(x) * len(x),
        )
    if isinstance(model, HiddenMarkov):
        kind, x = (PoissonHMM, x.astype(int)) if model.emission == "poisson" else (GaussianHMM, x)
        return "hmmlearn", lambda seed: kind(model.k, random_state=seed).fit(x).score(x)
    if isinstance(model, LatentClass):
        codes, settings = (
            x - np.nanmin(x),
            {"measurement": "categorical" + "_nan" * has_missing, "progress_bar": 0},
        )
        return (
            "StepMix",
            lambda seed: StepMix(model.k, random_state=seed, **settings).fit(codes).score(codes) * len(x),
        )
    return None


def reached(log_likelihoods: list[float], best: float) -> str:
    return f"{sum(abs(x - best) <= MARGIN for x in log_likelihoods)}/{len(log_likelihoods)}"


def main() -> None:
    heading("case", "emzoo reaches the best", "seconds a fit", "peer at its defaults")
    ours = theirs = 0.0
    thorough = []
    for name, case in CASES.items():
        model, *data = model_and_data(name)
        x, began = np.asarray(data[0], dtype=float), time.perf_counter()
        found = [emzoo.fit(model, *data, seed=seed).log_likelihood for seed in range(SEEDS)]
        seconds, peer = (time.perf_counter() - began) / SEEDS, peer_of(model, x)
        other = f"{peer[0]} {reached(list(map(peer[1], range(SEEDS))), case.log_likelihood)}" if peer else ""
        row(name, reached(found, case.log_likelihood), f"{seconds:.2f}", other)
        if peer and peer[0] == "scikit-learn":
            searching = Sklearn(
                model.k, covariance_type=model.covariance, n_init=50, tol=1e-8, random_state=0
            )
            ours, theirs = ours + seconds, theirs + timed(lambda peer=searching, x=x: peer.fit(x))[0]
            thorough.append(abs(searching.score(x) * len(x) - case.log_likelihood) <= MARGIN)
    print(
        f"\nThe complete-data Gaussian cases together: emzoo {ours:.1f} s; scikit-learn with n_init=50, "
        f"tol=1e-8 {theirs:.1f} s, reaching the best in {sum(thorough)} of {len(thorough)}."
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with on_threads():
        main()
