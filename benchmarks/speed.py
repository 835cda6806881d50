"""emzoo against its peers, as ratios within one run. Usage: speed.py [section ...]"""

import math
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import torch
from covariates import covariates
from latents import continuous, factors, groups, level
from timing import THREADS, heading, on_threads, row, timed
from topics import topics
from workloads import Runner, answers, blobs, chain, gaussian, latent_class, textbook, users_runner

import emzoo
from emzoo.models import GaussianMixture

ITERATIONS = {
    "1,000,000 rows, 2 columns, 4 components": (partial(gaussian, 1_000_000, 2, 4), 30),
    "500,000 rows, 10 columns, 10 components": (partial(gaussian, 500_000, 10, 10), 25),
    "100,000 rows, 50 columns, 16 components": (partial(gaussian, 100_000, 50, 16), 6),
    "latent class, 200,000 rows, 20 items, 5 classes": (partial(latent_class, 200_000, 20, 4, 5), 20),
    "Baum-Welch, 500,000 steps, 5 states": (partial(chain, 500_000, 5), 3),
}


def per_iteration(run: Runner, extra: int, repeats: int = 3) -> tuple[float, float]:
    """The seconds of one iteration, and of the set-up: the slope and intercept through two run lengths."""
    short, long = (timed(partial(run, count), repeats)[0] for count in (1, 1 + extra))
    return (long - short) / extra, short - (long - short) / extra


def matmul_rate() -> float:
    """The better FLOP/s of NumPy and torch, just now: a shared machine's speed drifts within minutes."""
    square = np.random.default_rng(0).normal(size=(2000, 2000))
    seconds = min(timed(lambda x=x: x @ x, 5)[0] for x in (square, torch.from_numpy(square)))
    return 2 * len(square) ** 3 / seconds


def iterations() -> None:
    heading("one iteration", "emzoo", "its set-up", "peers", "faster by", "target", "share of matmul rate")
    for name, (make, target) in ITERATIONS.items():
        work = make()
        reached = work.ours(4)()
        for peer, run in work.peers.items():
            assert math.isclose(run(4)(), reached, rel_tol=1e-7), f"{peer} reaches another likelihood"
        ours, set_up = per_iteration(work.ours, 40)
        peak = matmul_rate()
        peers = {peer: per_iteration(run, 4, 2)[0] for peer, run in work.peers.items()}
        others = ", ".join(f"{peer} {1e3 * seconds:.0f} ms" for peer, seconds in peers.items())
        ratio, share = min(peers.values()) / ours, work.flops / ours / peak
        row(
            name,
            f"{1e3 * ours:.1f} ms",
            f"{1e3 * set_up:.0f} ms",
            others,
            f"{ratio:.1f}",
            target,
            f"{share:.0%} of {peak / 1e9:.0f} GFLOP/s",
        )


def whole_fits() -> None:
    from sklearn.mixture import GaussianMixture as Sklearn

    heading("whole fit", "emzoo", "other", "ratio", "target", "our objective less theirs")
    x, start = blobs(500_000, 10, 10)
    textbook(GaussianMixture(10), x, start)(1)
    ours, fit = timed(lambda: emzoo.fit(GaussianMixture(10), x), 2)
    theirs, peer = timed(lambda: Sklearn(10, random_state=0).fit(x), 2)
    gain = fit.log_likelihood - peer.score(x) * len(x)
    row(
        "defaults, 500,000 × 10, 10 components",
        f"{ours:.2f} s",
        f"scikit-learn {theirs:.2f} s",
        f"{theirs / ours:.1f}",
        2,
        f"{gain:.1f}",
    )
    zoo, own = (
        per_iteration(run, 40)[0] for run in (textbook(GaussianMixture(10), x, start), users_runner(x, start))
    )
    row(
        "a user's own program, per iteration",
        f"{1e3 * own:.1f} ms",
        f"the zoo's {1e3 * zoo:.1f} ms",
        f"{own / zoo:.2f}",
        "≤ 1.2",
        "",
    )
    for columns, k in (2, 4), (5, 5), (10, 10):
        _against_map(columns, k)
    _against_map(50, 16, most_steps=40)  # left to converge, it takes over half an hour


def _against_map(columns: int, k: int, most_steps: int | None = None) -> None:
    """Where `map` is stopped short of the optimum, the ratio is a lower bound."""
    x, start = blobs(100_000, columns, k)
    from_start = partial(emzoo.fit, GaussianMixture(k), x, init=start)
    ours, fit = timed(partial(from_start, method="map-em"))
    theirs, peer = timed(partial(from_start, method="map", max_iter=most_steps), 1)
    assert fit.converged
    row(
        f"one start, 100,000 × {columns}, {k} components",
        f"{ours:.2f} s",
        f"Pyro's map {theirs:.1f} s" + ("" if peer.converged else f", stopped at step {peer.n_iter}"),
        ("" if peer.converged else "over ") + f"{theirs / ours:.0f}",
        50,
        f"{fit.objective[1] - peer.objective[1]:z.4f}",
    )


_MEASURE = """
import sys, time, warnings, numpy as np, emzoo
from emzoo import models
warnings.simplefilter("ignore")
def megabytes(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) / 1e3
x, model = np.load(sys.argv[1]), models.{model}
emzoo.fit(model, x[:25_000], starts=1, max_iter=2)
open("/proc/self/clear_refs", "w").write("5")
before, began = megabytes("VmRSS"), time.perf_counter()
emzoo.fit(model, x)
print(time.perf_counter() - began, megabytes("VmHWM") - before)
"""


def _in_new_process(code: str, *args: str, **environment: str) -> list[float]:
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | environment
    return list(
        map(float, subprocess.check_output([sys.executable, "-c", code, *args], env=environment).split())
    )


def memory() -> None:
    """Linux only: it reads the peak resident size from /proc."""
    heading("default fit", "rows × columns", "data", "time", "extra memory", "limit")
    random = np.random.default_rng(0)
    lines = random.normal(size=(3_000_000, 6))
    lines[:, -1] += (lines[:, :-1] * random.choice(random.normal(0, 3, (3, 5)), len(lines))).sum(1)
    incomplete = np.where(random.random((5_000_000, 6)) < 0.05, np.nan, blobs(5_000_000, 6, 5)[0])
    for model, x in (
        ("GaussianMixture(4)", blobs(10_000_000, 2, 4)[0]),
        ("GaussianMixture(10)", blobs(5_000_000, 10, 10)[0]),
        ("GaussianMixture(16)", blobs(1_000_000, 50, 16)[0]),
        ("GaussianMixture(5)", incomplete),
        ("LatentClass(5)", answers(2_000_000, 20, 4, 5)[0]),
        ("PoissonMixture(3)", random.poisson(random.choice([1, 6, 20], 10_000_000))),
        ("RegressionMixture(3)", lines),
        (
            "StudentMixture(3)",
            random.standard_t(4, (1_000_000, 2)) + random.choice([0, 6, 12], (1_000_000, 1)),
        ),
        ("HiddenMarkov(3)", np.sort(blobs(10_000_000, 1, 3)[0].reshape(-1, 50)).reshape(-1, 1)),
        ("MixedModel('y ~ x', 'group', '~ x')", groups(20_000).to_records(index=False)),
        ("FactorAnalysis(5)", factors(2_000_000)),
        ("LocalLevel()", level(2_000_000)),
    ):
        for data in (x[: len(x) // 10], x):
            with tempfile.NamedTemporaryFile(suffix=".npy") as file:
                np.save(file.name, data)
                seconds, extra = _in_new_process(_MEASURE.format(model=model), file.name)
            size = data.nbytes / 1e6
            row(
                model + (", 5% of cells missing" if x is incomplete else ""),
                f"{len(data):,} × {len(data.dtype) or data[0].size}",
                f"{size:.0f} MB",
                f"{seconds:.1f} s",
                f"{extra:.0f} MB",
                f"{size + 200:.0f} MB",
            )


_FIRST_CALL = """
import time, warnings, numpy as np, emzoo
from emzoo.models import GaussianMixture, HiddenMarkov
warnings.simplefilter("ignore")
x = np.random.default_rng(0).normal(size=30_000)
for model in GaussianMixture(2), HiddenMarkov(2):
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        emzoo.fit(model, x, init={"means": [[-1], [1]]}, max_iter=2)
        seconds.append(time.perf_counter() - began)
    print(seconds[0] - seconds[1])
"""


def compiling() -> None:
    heading("extra time of a process's first large fit", "mixture", "then a chain")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty cache", "cached on disk"):
            row(
                state,
                *(f"{seconds:.1f} s" for seconds in _in_new_process(_FIRST_CALL, NUMBA_CACHE_DIR=cache)),
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with on_threads():
        for section in (iterations, whole_fits, continuous, topics, covariates, memory, compiling):
            if section.__name__ in sys.argv or len(sys.argv) == 1:
                section()
