"""Dawid-Skene's default against a majority vote and against maximum likelihood, on simulated crowds.

Usage: crowds.py [designs for each kind of crowd]
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import torch
from timing import heading, row

import emzoo
from emzoo.models import DawidSkene

ITEMS = 300
KINDS = ("equal skill", "mixed skill", "30% spammers", "20% adversaries", "each biased", "all biased alike")


def confusions(kind: str, raters: int, k: int, random: np.random.Generator) -> np.ndarray:
    """[rater, true class, rating]."""
    skill = np.full(raters, 0.75) if kind == "equal skill" else random.uniform(0.65, 0.9, raters)
    found = np.where(np.eye(k, dtype=bool), skill[:, None, None], (1 - skill[:, None, None]) / (k - 1))
    turn = random.permutation(raters) + 1
    if kind == "30% spammers":
        found[turn <= 0.3 * raters] = random.dirichlet(np.full(k, 2), (raters, 1))[turn <= 0.3 * raters]
    if kind == "20% adversaries":
        found[turn <= 0.2 * raters] = np.roll(found[turn <= 0.2 * raters], 1, 2)
    if "biased" in kind:
        favourites = random.integers(0, k, raters if kind == "each biased" else 1)
        found = 0.7 * found + 0.3 * np.eye(k)[favourites][:, None]
    return found


def crowd(kind: str, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The ratings of a random design, and the true classes."""
    random = np.random.default_rng([KINDS.index(kind), seed])
    k, each = random.choice([2, 2, 3, 4, 6]), random.choice([2, 3, 3, 5, 10])
    per_rater = random.choice([2, 4, 10, 30, 100, 500])
    is_unbalanced, has_long_tail, has_repeats = random.random(3) < 0.3
    raters = max(each, ITEMS * each // per_rater)
    shares = (0.25 ** (np.arange(k) / (k - 1) ** 0.5)) ** is_unbalanced
    truth = random.choice(k, ITEMS, p=shares / shares.sum())
    activity = np.arange(1.0, raters + 1) ** -float(has_long_tail)
    who = np.array([random.choice(raters, each, has_repeats, activity / activity.sum()) for _ in truth])
    probs = confusions(kind, raters, k, random)[who, truth[:, None]]
    ratings = (random.random((ITEMS, each, 1)) > probs.cumsum(-1)[..., :-1]).sum(-1)
    table = {"item": np.arange(ITEMS).repeat(each), "rater": who.ravel(), "rating": ratings.ravel()}
    return pd.DataFrame(table), truth


def vote(table: pd.DataFrame, truth: np.ndarray) -> float:
    """The majority's accuracy, with ties broken at random."""
    votes = pd.crosstab(table["item"], table["rating"]).to_numpy()
    leads = votes == votes.max(1, keepdims=True)
    return (leads[np.arange(len(truth)), truth] / leads.sum(1)).mean()


def measure(kind: str, seed: int) -> dict[str, float]:
    table, truth = crowd(kind, seed)
    began = time.process_time()
    found = emzoo.fit(DawidSkene(), table).predict()
    seconds = time.process_time() - began
    return {
        "seconds": seconds,
        "vote": vote(table, truth),
        "default": np.mean(found == truth),
        "em": np.mean(emzoo.fit(DawidSkene(), table, method="em").predict() == truth),
        "seeds": np.mean(emzoo.fit(DawidSkene(), table, seed=1).predict() == found),
    }


def main(designs: int) -> None:
    results = pd.DataFrame(
        [{"kind": kind, **measure(kind, seed)} for kind in KINDS for seed in range(designs)]
    )
    heading("crowds", "designs", "vote", "`em`", "default", "its worst against the vote")
    for name, own in results.groupby("kind", sort=False):
        worst = 100 * (own["default"] - own["vote"]).min()
        row(name, len(own), *(f"{own[x].mean():.1%}" for x in ("vote", "em", "default")), f"{worst:+.1f}")
    print(f"\nTwo seeds agree on every item in {(results['seeds'] == 1).sum()} of {len(results)} designs.")
    print(f"CPU seconds: median {results['seconds'].median():.1f}, most {results['seconds'].max():.1f}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(int(sys.argv[1]) if sys.argv[1:] else 15)
