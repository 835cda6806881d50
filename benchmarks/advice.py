"""What each method costs and delivers on two normal groups, at small and large n and overlap.

Usage: advice.py [method ...]
"""

import sys
import time
import warnings

import numpy as np
import torch
from scipy.stats import norm
from timing import heading, row

import emzoo
from emzoo.models import GaussianMixture

WEIGHTS = np.array([0.4, 0.6])
REPLICATES = {"em": 60, "map-em": 60, "vb": 60, "svi": 10, "nuts": 10}
"""Fewer for the slow methods. Each replicate gives three intervals: one weight and two means."""


def draw(rows: int, gap: float, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    return random.normal(size=rows) + gap * (random.random(rows) < WEIGHTS[1])


def intervals(fit: emzoo.Fit) -> np.ndarray:
    """The 95% intervals [2, 3] of the first weight and of both means."""
    if fit.draws is not None:
        draws = np.concatenate([fit.draws["weights"][..., :1], fit.draws["means"][..., 0]], -1)
        return np.quantile(draws, [0.025, 0.975], axis=(0, 1))
    centre, error = (np.r_[x["weights"][:1], x["means"][:, 0]] for x in (fit.params, fit.standard_errors()))
    return centre + np.outer([-1.96, 1.96], error)


def main(methods: list[str]) -> None:
    heading("rows", "gap", "method", "CPU seconds", "held-out loss", "on the first 10", "95% intervals cover")
    for rows, gap in ((40, 5.0), (40, 2.0), (2000, 5.0), (2000, 2.0)):
        test, truth = draw(1000, gap, 10**6), np.array([WEIGHTS[0], 0, gap])
        best = np.log(norm.pdf(test[:, None], truth[1:]) @ WEIGHTS).mean()
        for method in methods:
            seconds, losses, covered = [], [], []
            for seed in range(REPLICATES[method]):
                options = {"max_iter": 200} if method == "nuts" else {}
                began = time.process_time()
                fit = emzoo.fit(GaussianMixture(2), draw(rows, gap, seed), method=method, **options)
                seconds.append(time.process_time() - began)
                low, high = intervals(fit)
                losses.append(best - fit.predictive_log_prob(test).mean())
                covered += list((low <= truth) & (truth <= high))
            share = f"{np.mean(covered):.0%} of {len(covered)}"
            row(
                rows,
                gap,
                method,
                f"{np.median(seconds):.2f}",
                f"{np.mean(losses):.4f}",
                f"{np.mean(losses[:10]):.4f}",
                share,
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(sys.argv[1:] or list(REPLICATES))
