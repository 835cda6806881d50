"""How often default 95% intervals hold the truth, and how wide they are.

Usage: intervals.py [methods] [designs] [replicates]

Methods and designs are lists with commas, or `all`. A method may name a kind of interval, as em:wald.
A design is one of DESIGNS, at both sizes, or one size of it, as overlapping-40.
"""

import sys
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from timing import heading, row

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass, MixedModel

METHODS = ("em", "vb", "gibbs", "svi")
SIZES = (40, 2000)
REPLICATES, SLOW_REPLICATES = 200, {"svi": 50, "nuts": 50}


def normals(gap: float, rows: int) -> tuple[Any, ...]:
    return GaussianMixture(2), {"weights": [0.4, 0.6], "means": [0, gap], "covariances": 1}, rows


def classes(rows: int) -> tuple[Any, ...]:
    """Five yes-or-no answers."""
    yes = {"a": (0.15, 0.85), "b": (0.2, 0.8), "c": (0.25, 0.9), "d": (0.3, 0.75), "e": (0.1, 0.7)}
    probs = {f"{name}_probs": [[1 - p, p] for p in own] for name, own in yes.items()}
    return LatentClass(2), {"weights": [0.4, 0.6], **probs}, rows


def chain(rows: int) -> tuple[Any, ...]:
    """Sequences of 20 steps, since one sequence says next to nothing of `start`."""
    truth = {
        "start": [0.4, 0.6],
        "transitions": [[0.85, 0.15], [0.1, 0.9]],
        "means": [0, 3],
        "covariances": 1,
    }
    return HiddenMarkov(2), truth, [np.linspace(0, 1, 20)] * (rows // 20)


def mixed(rows: int) -> tuple[Any, ...]:
    """A random intercept, for groups of five rows."""
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=rows), "group": np.arange(rows) // 5})
    truth = {"coefficients": [1, 0.5], "random_covariance": 1, "variance": 1}
    return MixedModel("y ~ x", "group"), truth, table


DESIGNS = {
    "separated": lambda rows: normals(5, rows),
    "overlapping": lambda rows: normals(2, rows),
    "classes": classes,
    "chain": chain,
    "mixed": mixed,
}


def measure(design: str, rows: int, method: str, kinds: list[str | None], replicates: int) -> None:
    began = time.process_time()
    found = emzoo.study(*DESIGNS[design](rows), [method], replicates, by=kinds)
    seconds = (time.process_time() - began) / replicates
    for name, x in found.table.iterrows():
        coverage = found.parameters.loc[name, "coverage"]
        row(
            design,
            rows,
            name,
            f"{x.coverage:.1%} ± {x.coverage_error:.1%}",
            f"{x.width:.3g}",
            f"{coverage.min():.0%} {coverage.idxmin()}",
            f"{x.rmse:.3g}",
            f"{x.held_out_loss:.4f}",
            f"{x.failures:.0%}, {x.unconverged:.0%}",
            f"{x.seconds:.2f}, {seconds:.2f}",
        )


def main(methods: str = "all", designs: str = "all", replicates: str = "") -> None:
    kinds: dict[str, list[str | None]] = {}
    for method, _, kind in (x.partition(":") for x in (METHODS if methods == "all" else methods.split(","))):
        kinds.setdefault(method, []).append(kind or None)
    heading(
        *("design", "rows", "method", "coverage", "width", "least coverage", "RMSE", "held-out loss"),
        *("failed, unconverged", "seconds, CPU of a replicate"),
    )
    for design, _, size in (x.partition("-") for x in (DESIGNS if designs == "all" else designs.split(","))):
        for rows in [int(size)] if size else SIZES:
            for method, own in kinds.items():
                measure(design, rows, method, own, int(replicates or SLOW_REPLICATES.get(method, REPLICATES)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(*sys.argv[1:])
