"""Jobs that have no peer. Each function prepares one, and gives its seconds and, if measured, megabytes."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import samples
from races import csv_file
from timing import BY_CPU, measured, python, timed

import emzoo
from emzoo.models import GaussianMixture, ItemResponse, RegressionMixture

Cost = tuple[float, ...]


def warm(work: Callable[[], Any], repeats: int = 2) -> Cost:
    return timed(work, repeats)[:1]


def bootstrap_test() -> Cost:
    x = emzoo.datasets.load("faithful")
    emzoo.fit(GaussianMixture(3), x)
    return warm(partial(emzoo.likelihood_ratio_test, GaussianMixture(2), GaussianMixture(3), x), 1)


def small_fit(busy_processes: int) -> Cost:
    """The mean of several fits, since a neighbour's cost is in the slow ones."""
    fit = partial(emzoo.fit, GaussianMixture(3), samples.specimens())
    fit()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy_processes)]
    try:
        return (timed(lambda: [fit() for _ in range(10)], 1)[0] / 10,)
    finally:
        for other in others:
            other.kill()
            other.wait()


def svi() -> Cost:
    return warm(partial(emzoo.fit, GaussianMixture(2), emzoo.datasets.load("exercise-9.3"), method="svi"), 1)


def wide_summary() -> Cost:
    return measured(emzoo.fit(GaussianMixture(10, "diag"), samples.frames(1800, 64, 10), starts=1).summary)


def exam(people: int, items: int) -> Cost:
    x = samples.exam(people, items)
    return warm(lambda: emzoo.fit(ItemResponse(), x).summary(), 1)


_PREDICT = """
import atexit, sys, emzoo.cli
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
emzoo.cli.main(["predict", *sys.argv[1:]])
"""


def predict_command(folder: Path) -> Cost:
    """The megabytes are the whole process's."""
    rows, fit = csv_file(folder, 1_000_000), folder / "fit.emzoo"
    emzoo.fit(GaussianMixture(4), pd.read_csv(rows, nrows=5000)).save(fit)
    seconds, kilobytes = timed(partial(python, "-c", _PREDICT, fit, rows, "-o", folder / "out.csv"), 1)
    return seconds, float(kilobytes) / 1e3


def long_fit(folder: Path, mmap_mode: Any) -> Cost:
    np.save(folder / "rows.npy", samples.blobs(4_000_000, 10, 10)[0])
    x = np.load(folder / "rows.npy", mmap_mode)
    emzoo.fit(GaussianMixture(10), np.array(x[:25_000]), starts=1, max_iter=2)
    return warm(partial(emzoo.fit, GaussianMixture(10), x), 1)


def predictive_density(rows: int) -> Cost:
    x = samples.blobs(rows, 2, 3)[0]
    return measured(partial(emzoo.fit(GaussianMixture(3), x[:1000], method="vb").predictive_log_prob, x))


def regression(rows: int, predictors: int, k: int, **options: Any) -> Cost:
    return measured(partial(emzoo.fit, RegressionMixture(k), samples.lines(rows, predictors, k), **options))


_FIRST_FIT = """
import numpy as np, emzoo, timing
x, model = np.random.default_rng(0).normal(size=30_000), emzoo.models.GaussianMixture(2)
fit = emzoo.fit
def seconds():
    return timing.timed(lambda: fit(model, x, init={"means": [[-1], [1]]}, max_iter=2), 1)[0]
print(seconds() - seconds())
"""


def first_fit(folder: Path, runs: int) -> Cost:
    """In the last of so many processes, the first of which finds no compiled code on disk."""
    flags = ["--cpu"] * BY_CPU
    return ([float(python("-c", _FIRST_FIT, *flags, NUMBA_CACHE_DIR=str(folder))) for _ in range(runs)][-1],)
