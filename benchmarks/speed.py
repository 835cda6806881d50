"""The engine's speed by the iteration, and its memory. Usage: speed.py [--cpu] [section ...]"""

import math
import tempfile
import warnings
from functools import partial

import numpy as np
import torch
from programs import users_latent_class, users_mixture, users_zero_inflated
from samples import answers, blobs, factors, groups, level, lines, visits, voters
from timing import chosen, duration, heading, on_threads, python, row, timed
from workloads import Runner, chain, gaussian, latent_class

import emzoo
from emzoo.models import GaussianMixture, LatentClass, ZeroInflatedPoisson

ITERATIONS = {
    "1,000,000 rows, 2 columns, 4 components": partial(gaussian, 1_000_000, 2, 4),
    "500,000 rows, 10 columns, 10 components": partial(gaussian, 500_000, 10, 10),
    "100,000 rows, 50 columns, 16 components": partial(gaussian, 100_000, 50, 16),
    "latent class, 200,000 rows, 20 items, 5 classes": partial(latent_class, 200_000, 20, 4, 5),
    "Baum-Welch, 500,000 steps, 5 states": partial(chain, 500_000, 5),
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
    heading("one iteration", "emzoo", "its set-up", "peers", "faster by", "share of matmul rate")
    for name, make in ITERATIONS.items():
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
            f"{share:.0%} of {peak / 1e9:.0f} GFLOP/s",
        )


def own_programs() -> None:
    heading("default fit", "a plain Pyro program", "the zoo's model", "ratio")
    x, table, (people, party, codes) = blobs(500_000, 10, 10)[0], visits(200_000), voters()
    design = np.c_[np.ones(len(table)), table[list("abcd")]]
    for name, zoo, own in (
        ("mixture, 500,000 × 10, 10 components", (GaussianMixture(10), x), (users_mixture(10, 10), x)),
        (
            "zero-inflated regression, 200,000 rows",
            (ZeroInflatedPoisson("y ~ .", covariates="~ ."), table),
            (users_zero_inflated, design, table.y.to_numpy()),
        ),
        (
            "election with party, 3 classes",
            (LatentClass(3, covariates="~ party"), people),
            (users_latent_class, np.c_[party**0, party], codes),
        ),
    ):
        (ours, fit), (users, same) = (timed(partial(emzoo.fit, *job)) for job in (zoo, own))
        assert abs(fit.log_likelihood - same.log_likelihood) < 0.01
        row(name, duration(users), duration(ours), f"{users / ours:.2f}")


def against_map() -> None:
    heading("from one start", "map-em", "Pyro's map", "faster by", "our objective less theirs")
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
        f"100,000 × {columns}, {k} components",
        f"{ours:.2f} s",
        f"{theirs:.1f} s" + ("" if peer.converged else f", stopped at step {peer.n_iter}"),
        ("" if peer.converged else "over ") + f"{theirs / ours:.0f}",
        f"{fit.objective[1] - peer.objective[1]:z.4f}",
    )


_MEASURE = """
import sys, numpy as np, emzoo, timing
x, model = np.load(sys.argv[1]), emzoo.models.{model}
emzoo.fit(model, x[:25_000], starts=1, max_iter=2)
print(*timing.measured(lambda: emzoo.fit(model, x)))
"""


def memory() -> None:
    """Linux only: it reads the peak resident size from /proc."""
    heading("default fit", "rows × columns", "data", "time", "extra memory", "limit")
    random = np.random.default_rng(0)
    incomplete = np.where(random.random((5_000_000, 6)) < 0.05, np.nan, blobs(5_000_000, 6, 5)[0])
    for model, x in (
        ("GaussianMixture(4)", blobs(10_000_000, 2, 4)[0]),
        ("GaussianMixture(10)", blobs(5_000_000, 10, 10)[0]),
        ("GaussianMixture(16)", blobs(1_000_000, 50, 16)[0]),
        ("GaussianMixture(5)", incomplete),
        ("LatentClass(5)", answers(2_000_000, 20, 4, 5)[0]),
        ("PoissonMixture(3)", random.poisson(random.choice([1, 6, 20], 10_000_000))),
        ("RegressionMixture(3)", lines(3_000_000, 5, 3)),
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
                seconds, extra = map(float, python("-c", _MEASURE.format(model=model), file.name).split())
            size = data.nbytes / 1e6
            row(
                model + (", 5% of cells missing" if x is incomplete else ""),
                f"{len(data):,} × {len(data.dtype) or data[0].size}",
                f"{size:.0f} MB",
                f"{seconds:.1f} s",
                f"{extra:.0f} MB",
                f"{size + 200:.0f} MB",
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = {section.__name__: section for section in (iterations, own_programs, against_map, memory)}
    with on_threads():
        for name in chosen(sections):
            sections[name]()
