"""Summaries of a crowd's ratings, from which each rater's prior takes its centre and its strength."""

import numpy as np
from scipy.special import softmax

GREATEST_STRENGTH = 50.0
"""Raters never count as wholly alike, so that a busy one keeps their own confusion in any crowd."""
BUSY = 10
"""Past so many ratings of a class, a rater shows their own error rates."""


def rough_classes(votes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each item's class probabilities, from its votes [item, rating], if every rater knows or else guesses.

    A guess follows the ratings' overall shares. Fleiss' kappa is then the square of the chance of knowing.
    """
    k, totals = votes.shape[1], votes.sum(1)
    shares = (weights @ votes + 1) / (weights @ totals + k)
    pairs, by_chance = weights @ (totals * (totals - 1)), shares @ shares
    kappa = 0.5
    if pairs > 0 and k > 1:
        kappa = (weights @ (votes * (votes - 1)).sum(1) / pairs - by_chance) / (1 - by_chance)
    knows = np.sqrt(np.clip(kappa, 0.01, 0.98))
    confusion = knows * np.eye(k) + (1 - knows) * shares
    return softmax(np.log(shares) + votes @ np.log(confusion).T, axis=1)


def strength_of(counts: np.ndarray, squares: np.ndarray) -> float:
    """The Dirichlet-multinomial's strength by the method of moments: low if raters differ beyond chance.

    `counts` [rater, class, rating] sums the items' class probabilities, and `squares` their squares.
    """
    pooled = counts.sum(0) / counts.sum((0, 2))[:, None].clip(min=1e-300)
    n, n_squares = counts.sum(2, keepdims=True), squares.sum(2, keepdims=True)
    # Both sums are over pairs of different ratings by one rater.
    alike = (counts - n * pooled) ** 2 - squares * (1 - 2 * pooled) - n_squares * pooled**2
    at_most = (n**2 - n_squares) * pooled * (1 - pooled)
    correlation = (alike / (n + BUSY)).sum() / max((at_most / (n + BUSY)).sum(), 1e-6)
    return float(1 / np.clip(correlation, 1 / (GREATEST_STRENGTH + 1), 0.5) - 1)


def crowd_prior(
    raters: np.ndarray, ratings: np.ndarray, weights: np.ndarray, k: int
) -> tuple[np.ndarray, float]:
    """The pooled confusion matrix and its worth in ratings, from codes [item, turn] padded with -1."""
    items, turns = np.nonzero(ratings >= 0)
    raters, ratings = raters[items, turns], ratings[items, turns]
    votes = np.bincount(items * k + ratings, minlength=len(weights) * k).reshape(-1, k)
    classes, cells, size = rough_classes(votes, weights), raters * k + ratings, (raters.max() + 1) * k
    counts, squares = (
        np.stack([np.bincount(cells, (weights * x)[items], size).reshape(-1, k) for x in columns], 1)
        for columns in (classes.T, classes.T**2)
    )
    pooled = counts.sum(0) + np.eye(k) + 0.1
    # At a mode, a rating props up its own rater. Among sparse raters a weak prior thus leaves many modes.
    n = counts.sum((1, 2))
    least = GREATEST_STRENGTH * (n / (1 + 2 * n / k)).sum() / max(n.sum(), 1e-300)
    return pooled / pooled.sum(1, keepdims=True), max(strength_of(counts, squares), least)
