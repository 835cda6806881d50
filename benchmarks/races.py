"""Whole jobs, each as a user would run it in emzoo and in the library that they would otherwise use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import samples
from hmmlearn.hmm import GaussianHMM
from sklearn import decomposition, mixture
from statsmodels.discrete.count_model import ZeroInflatedPoisson
from statsmodels.formula.api import mixedlm
from statsmodels.tsa.statespace.structural import UnobservedComponents
from stepmix.stepmix import StepMix
from timing import python

import emzoo
from emzoo import models
from emzoo.inference.reading.forms import forget

CONVERGED = {"tol": 1e-8, "max_iter": 10_000}
TEN_STARTS = CONVERGED | {"n_init": 10}


class Race(NamedTuple):
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    their_height: Callable[[Any], float]
    """The log likelihood of their result, which is worked out after the timing."""
    our_height: Callable[[Any], float] = lambda fit: fit.log_likelihood


def gaussian(x: np.ndarray, k: int, covariance: str = "full", starts: int | None = None, **peer: Any) -> Race:
    return Race(
        partial(emzoo.fit, models.GaussianMixture(k, covariance), x, starts=starts),
        partial(mixture.GaussianMixture(k, covariance_type=covariance, random_state=0, **peer).fit, x),
        lambda peer: peer.score(x) * len(x),
    )


def anew(race: Race) -> Race:
    """With each program read in full, as in a process's first fit of it."""

    def ours() -> Any:
        forget()
        return race.ours()

    return race._replace(ours=ours)


def selection(x: np.ndarray) -> Race:
    grid = [(k, covariance) for covariance in ("full", "tied", "diag") for k in range(1, 6)]
    peers = [gaussian(x, *candidate, **TEN_STARTS) for candidate in grid]
    return Race(
        lambda: emzoo.select([models.GaussianMixture(*candidate) for candidate in grid], x).best,
        lambda: min((peer.theirs() for peer in peers), key=lambda peer: peer.bic(x)),
        peers[0].their_height,
    )


def variational(x: np.ndarray, k: int) -> Race:
    peer = mixture.BayesianGaussianMixture(n_components=k, n_init=10, max_iter=1000, random_state=0)

    def height(peer: Any) -> float:
        found = {"weights": peer.weights_, "means": peer.means_, "covariances": peer.covariances_}
        return emzoo.fit(models.GaussianMixture(k), x, fixed=found).log_likelihood

    return Race(partial(emzoo.fit, models.GaussianMixture(k), x, method="vb"), partial(peer.fit, x), height)


def chain(x: np.ndarray, k: int) -> Race:
    peers = [GaussianHMM(k, "full", n_iter=1000, tol=1e-6, random_state=seed) for seed in range(10)]
    return Race(
        partial(emzoo.fit, models.HiddenMarkov(k), x),
        lambda: max(GaussianHMM(**peer.get_params()).fit(x).score(x) for peer in peers),
        float,
    )


def probabilities(x: np.ndarray, k: int, rows: int, calls: int = 1) -> Race:
    """Both sides hold the same parameters. Each call gets rows that it has not seen."""
    fit = emzoo.fit(models.GaussianMixture(k), x[:10_000], starts=1)
    peer = mixture.GaussianMixture(k)
    peer.weights_, peer.means_ = fit.params["weights"], fit.params["means"]
    peer.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(fit.params["covariances"])).swapaxes(1, 2)
    batches = np.split(x[: rows * calls], calls)
    assert np.allclose(fit.predict_proba(x[-100:]), peer.predict_proba(x[-100:]))
    return Race(
        lambda: [fit.predict_proba(batch) for batch in batches],
        lambda: [peer.predict_proba(batch) for batch in batches],
        lambda _: peer.score_samples(x[: rows * calls]).sum(),
        lambda _: fit.log_prob(x[: rows * calls]).sum(),
    )


def viterbi(steps: int, k: int) -> Race:
    x, start = samples.regimes(steps, k)
    fit, peer = emzoo.fit(models.HiddenMarkov(k), x[:10_000], init=start), GaussianHMM(k, "diag")
    peer.startprob_, peer.transmat_ = fit.params["start"], fit.params["transitions"]
    peer.means_, peer.covars_ = fit.params["means"], fit.params["covariances"][:, 0]
    assert (fit.predict(x[-10_000:]) == peer.predict(x[-10_000:])).all()
    return Race(
        partial(fit.predict, x),
        partial(peer.predict, x),
        lambda _: peer.score(x),
        lambda _: fit.log_prob(x).sum(),
    )


_SCRIPT = """
import sys, pandas, sklearn.mixture
x = pandas.read_csv(sys.argv[1])
print(sklearn.mixture.GaussianMixture(4, random_state=0).fit(x).score(x) * len(x))
"""


def csv_file(folder: Path, rows: int) -> Path:
    x = samples.blobs(rows, 5, 4)[0]
    pd.DataFrame(x, columns=list("abcde")).to_csv(folder / "rows.csv", index=False, float_format="%.6f")
    return folder / "rows.csv"


def command_line(path: Path) -> Race:
    command = "-m", "emzoo", "fit", "gaussian", path, "-k", 4
    return Race(
        partial(python, *command),
        partial(python, "-c", _SCRIPT, path),
        float,
        lambda _: emzoo.fit(models.GaussianMixture(4), pd.read_csv(path)).log_likelihood,
    )


def mixed(table: pd.DataFrame) -> Race:
    return Race(
        partial(emzoo.fit, models.MixedModel("y ~ x", "group", "~ x"), table),
        lambda: mixedlm("y ~ x", table, groups="group", re_formula="~ x").fit(reml=False),
        lambda peer: peer.llf,
    )


def factors(x: np.ndarray, k: int) -> Race:
    return Race(
        partial(emzoo.fit, models.FactorAnalysis(k), x),
        partial(decomposition.FactorAnalysis(k).fit, x),
        lambda peer: peer.score(x) * len(x),
    )


def level(y: np.ndarray) -> Race:
    def kalman() -> Any:
        peer = UnobservedComponents(y, "local level", loglikelihood_burn=0)
        peer.initialize_known(np.zeros(1), 1e6 * np.eye(1))
        return peer.fit(disp=False)

    return Race(partial(emzoo.fit, models.LocalLevel(0.0, 1e6), y), kalman, lambda peer: peer.llf_obs.sum())


def topics(counts: Any, k: int) -> Race:
    """The likelihood has no closed form, so each side gives its words' log probability at its estimates."""
    peer = decomposition.LatentDirichletAllocation(k, learning_method="batch", max_iter=20, random_state=0)

    def height(shares: np.ndarray, topics: np.ndarray) -> float:
        cells, topics = counts.tocoo(), topics / topics.sum(1, keepdims=True)
        return cells.data @ np.log((shares[cells.row] * topics.T[cells.col]).sum(1))

    return Race(
        partial(emzoo.fit, models.TopicModel(k), counts),
        partial(peer.fit, counts),
        lambda peer: height(peer.transform(counts), peer.components_),
        lambda fit: height(fit.predict_proba(), fit.params["topics"]),
    )


def zero_inflated(table: pd.DataFrame) -> Race:
    design = np.c_[np.ones(len(table)), table[list("abcd")]]
    return Race(
        partial(emzoo.fit, models.ZeroInflatedPoisson("y ~ .", covariates="~ ."), table),
        lambda: ZeroInflatedPoisson.from_formula("y ~ a + b + c + d", table, exog_infl=design).fit(
            disp=False
        ),
        lambda peer: peer.llf,
    )


def election(k: int) -> Race:
    table, party, codes = samples.voters()
    newton = {"method": "newton-raphson", "intercept": True, "lr": 1, "max_iter": 1}
    settings = {"structural": "covariate", "structural_params": newton, "progress_bar": 0}
    return Race(
        partial(emzoo.fit, models.LatentClass(k, covariates="~ party"), table),
        lambda: StepMix(k, measurement="categorical_nan", n_init=10, random_state=0, **settings).fit(
            codes, party
        ),
        lambda peer: peer.score(codes, party) * len(codes),
    )
