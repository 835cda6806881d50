"""Every model, method and call, through Python, the estimator and the command line, small and large.

Usage: width.py [--cpu] [section ...] [model ...]

Each stands beside its peer, or else beside the E-steps that it needs. The widest gaps are listed last.
"""

import logging
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import races
import samples
import sklearn.mixture
from timing import chosen, duration, heading, on_threads, python, row, timed

import emzoo
import emzoo.sklearn
from emzoo import models as zoo
from emzoo.inference.core import Point
from emzoo.inference.methods import METHODS
from emzoo.inference.queries import Fixed

LARGE_ROWS, MOST_SECONDS, STARTS = 50_000, 20, 10
Measure = tuple[str, Callable[[], Any], str, float]
"""A name and its work; then the name of what it stands beside, and that one's seconds."""

SIMULATED = {
    "ratings": samples.ratings,
    "corpus": lambda: pd.DataFrame(samples.corpus(100, 3, 60, 40)[0].toarray()).add_prefix("w"),
    "series": lambda: pd.DataFrame(samples.level(200)[:, None] + samples.factors(200)[:, :3]).add_prefix("y"),
}
SLEEP = "reaction ~ days", "subject", "~ days"
# fmt: off
CASES: dict[str, tuple[Any, str, str]] = {  # a model, its data, and its options on the command line
    "three-coin": (zoo.ThreeCoin(), "three-coin", ""),
    "gaussian": (zoo.GaussianMixture(3), "diabetes", "-k 3"),
    "student": (zoo.StudentMixture(2), "faithful", "-k 2"),
    "dirichlet-process": (zoo.DirichletProcessMixture(8), "galaxies", "-k 8"),
    "binomial": (zoo.BinomialMixture(2), "saxony", "-k 2"),
    "poisson": (zoo.PoissonMixture(2), "london-deaths", "-k 2"),
    "zip": (zoo.ZeroInflatedPoisson(), "biochemists", ""),
    "latent-class": (zoo.LatentClass(3), "election", "-k 3"),
    "regression": (zoo.RegressionMixture(2), "tone", "-k 2"),
    "dawid-skene": (zoo.DawidSkene(), "ratings", ""),
    "hmm": (zoo.HiddenMarkov(2), "geyser", "-k 2"),
    "mixed": (zoo.MixedModel(*SLEEP), "sleepstudy", "--formula reaction~days --group subject --random ~days"),
    "growth-mixture": (zoo.GrowthMixture(2, *SLEEP[:2]), "sleepstudy",
                       "-k 2 --formula reaction~days --group subject"),
    "factor-analysis": (zoo.FactorAnalysis(3), "holzinger-swineford", "-k 3"),
    "factor-mixture": (zoo.FactorMixture(2, 1), "crabs", "-k 2 --factors 1"),
    "item-response": (zoo.ItemResponse(), "lsat6", ""),
    "topics": (zoo.TopicModel(3), "corpus", "-k 3"),
    "blocks": (zoo.BlockModel(3), "network", "-k 3"),
    "local-level": (zoo.LocalLevel(), "nile", ""),
    "state-space": (zoo.StateSpace(1), "series", "-k 1"),
}
PEERS = {
    "gaussian": ("scikit-learn, 10 starts", lambda x: races.gaussian(x.to_numpy(), 3, **races.TEN_STARTS)),
    "hmm": ("hmmlearn, 10 starts", lambda x: races.chain(x.to_numpy(), 2)),
    "factor-analysis": ("scikit-learn", lambda x: races.factors(x.to_numpy(), 3)),
    "local-level": ("statsmodels", lambda x: races.level(x.to_numpy(float)[:, 0])),
    "topics": ("scikit-learn", lambda x: races.topics(x.to_numpy(), 3)),
}
# fmt: on


def table_of(name: str, is_large: bool) -> pd.DataFrame:
    """The large one is copies of the small, with new ids and blurred measurements."""
    source = CASES[name][1]
    if source == "network":
        return samples.network(600 if is_large else 60)
    table = SIMULATED[source]() if source in SIMULATED else emzoo.datasets.load(source)
    if source not in SIMULATED and not CASES[name][0].named_columns:
        table = table[list(emzoo.datasets.describe(source).columns)]
    copies = max(1, LARGE_ROWS * is_large // len(table) // (1 + table.shape[1] // 20))
    table = pd.concat([table] * copies, ignore_index=True)
    for column in {"subject", "item"} & {*table}:
        table[column] = pd.factorize(table[column])[0] * copies + table.index * copies // len(table)
    for column in table.select_dtypes("number") if copies > 1 else ():
        if (
            table[column].nunique() > 20
            and column not in ("subject", "item")
            and name not in ("topics", "zip")
        ):
            table[column] += np.random.default_rng(len(column)).normal(
                0, table[column].std() / 20, len(table)
            )
    return table


def e_step(fit: emzoo.Fit) -> float:
    model = Fixed(fit.task_for(()), fit.values)
    points = Point(model.point.value.repeat(2, 1))  # a single point's answer would be remembered
    return timed(partial(model.problem.expect, points))[0] / 2


def calls(name: str, is_large: bool, folder: Path) -> Iterator[Measure]:
    model, table = CASES[name][0], table_of(name, is_large)
    fit = emzoo.fit(model, table)

    def steps(count: int) -> tuple[str, float]:
        return f"{count:,} E-steps", count * step

    step, search = e_step(fit), STARTS * fit.n_iter
    beside = (PEERS[name][0], timed(PEERS[name][1](table).theirs, 1)[0]) if name in PEERS else steps(search)
    yield "fit", partial(emzoo.fit, model, table), *beside
    if hasattr(model, "k"):
        yield (
            "select",
            partial(emzoo.select, [replace(model, k=k) for k in (1, 2, 3)], table),
            *steps(3 * search),
        )
    for call in "predict", "log_prob", "augment":
        yield call, partial(getattr(fit, call), table), *steps(1)
    for call in "standard_errors", "intervals", "summary":
        yield call, getattr(fit, call), *steps(fit.n_params)
    yield "plot", lambda: fit.plot().savefig(folder / "plot.png"), *steps(1)
    yield "save, load", lambda: (fit.save(folder / "fit"), emzoo.load(folder / "fit")), *steps(fit.n_params)


def methods(name: str, is_large: bool, folder: Path) -> Iterator[Measure]:
    """On large data, only those that iterate like EM. A sampler needs a pass for each of 4,000 draws."""
    model, table = CASES[name][0], table_of(name, is_large)
    fit = emzoo.fit(model, table)
    step, is_like_em = e_step(fit), {"map-em", "hard-em", "vem", "vb"}.__contains__
    for method in filter(is_like_em, METHODS) if is_large else METHODS:
        count = STARTS * fit.n_iter if is_like_em(method) or method == "em" else 4000
        yield method, partial(emzoo.fit, model, table, method=method), f"{count:,} E-steps", count * step
    if not is_large:
        yield "compare", partial(emzoo.compare, model, table), "12,000 E-steps", 12_000 * step


def estimator(name: str, is_large: bool, folder: Path) -> Iterator[Measure]:
    for kind in ("full", "diag") if name == "gaussian" else ():
        x, ours = table_of(name, is_large).to_numpy(), emzoo.sklearn.GaussianMixture(3, covariance_type=kind)
        theirs = sklearn.mixture.GaussianMixture(3, covariance_type=kind, **races.TEN_STARTS)
        for call in "fit", "predict", "predict_proba", "score_samples", "bic":
            seconds = timed(partial(getattr(theirs, call), x), 1)[0]
            yield f"{call}, {kind}", partial(getattr(ours, call), x), "scikit-learn", seconds


def commands(name: str, is_large: bool, folder: Path) -> Iterator[Measure]:
    (model, _, options), table, data = CASES[name], table_of(name, is_large), folder / "rows.csv"
    table.to_csv(data, index=False)
    start = timed(partial(python, "-c", "import pandas, pyro"), 1)[0]
    beside = "Pyro's import, and Python's fit", start + timed(partial(emzoo.fit, model, table), 1)[0]
    run, saved = partial(python, "-m", "emzoo"), folder / "fit.emzoo"
    yield "fit --save", partial(run, "fit", name, data, *options.split(), "--save", saved), *beside
    yield "predict", partial(run, "predict", saved, data, "-o", folder / "out.csv"), "Pyro's import", start


SECTIONS = {
    f"{size}-{section.__name__}": partial(section, is_large=size == "large")
    for section in (calls, methods, estimator, commands)
    for size in ("small", "large")
}


def capped(work: Callable[[], Any]) -> float:
    """The seconds of one run, which is stopped when it has used MOST_SECONDS of processor time."""
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        return timed(work, 1)[0]
    except KeyboardInterrupt:
        if signal.getitimer(signal.ITIMER_PROF)[0]:
            raise
        return MOST_SECONDS
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    names, gaps = chosen(SECTIONS | CASES), []
    columns = "section", "model", "call", "time", "beside", "its time"
    heading(*columns)
    for section in [x for x in names if x in SECTIONS] or SECTIONS:
        for name in [x for x in names if x in CASES] or CASES:
            with tempfile.TemporaryDirectory() as folder:
                for call, work, beside, other in SECTIONS[section](name, folder=Path(folder)):
                    with suppress(emzoo.ModelError, emzoo.DataError):  # this call or method does not serve it
                        seconds = capped(work)
                        shown = "over " * (seconds == MOST_SECONDS) + duration(seconds)
                        gaps.append((seconds - other, section, name, call, shown, beside, duration(other)))
                        row(*gaps[-1][1:])
    heading(*columns)
    for _, *cells in sorted(gaps)[-25:]:
        row(*cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    with on_threads():
        main()
