"""The third step of a three-step analysis: relate the classes to other variables, allowing for the errors
of classification (Bolck, Croon and Hagenaars, 2004; Vermunt, 2010; Bakk, Tekle and Vermunt, 2013).

Each estimate solves  Σ weight · Σ r[class] · residual[class] = 0  over the rows. Under BCH, r is the row of
the inverse of the error matrix for the assigned class. Under ML it is the posterior, given that assignment.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.special import log_softmax, softmax

from ..errors import DataError

MOST_STEPS = 10_000
TOLERANCE = 1e-9
SEPARATED = 1e-9
"""With less information per row than this, a logit is on its way to infinity."""
STEP = 1e-5


class Structural(Protocol):
    """A model of the other variables, which are scaled so that its parameters are about 1."""

    def log_joint(self, theta: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """[row, class]: of the class, and of the outcome if there is one. `shares` are the first step's."""

    def equations(self, theta: np.ndarray, r: np.ndarray) -> np.ndarray:
        """[row, *theta.shape]: each row's term."""

    def update(self, theta: np.ndarray | None, r: np.ndarray) -> np.ndarray:
        """Solve the equations for weighted shares r [row, class], or take a step toward that."""


@dataclass
class Logit:
    """The class given the covariates. theta is [class - 1, term], against class 0."""

    x: np.ndarray

    def log_joint(self, theta: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
        return log_softmax(np.pad(self.x @ theta.T, [(0, 0), (1, 0)]), 1)

    def equations(self, theta: np.ndarray, r: np.ndarray) -> np.ndarray:
        return (r - np.exp(self.log_joint(theta)))[:, 1:, None] * self.x[:, None]

    def update(self, theta: np.ndarray | None, r: np.ndarray) -> np.ndarray:
        theta = np.zeros((r.shape[1] - 1, self.x.shape[1])) if theta is None else theta
        logs, weights = self.log_joint(theta), r.sum(1, keepdims=True)
        p = np.exp(logs[:, 1:])
        gradient = (r[:, 1:] - weights * p).T @ self.x
        spread = weights[..., None] * p[..., None] * (np.eye(len(theta)) - p[:, None])
        information = np.block([[(self.x.T * cell) @ self.x for cell in row] for row in spread.T])
        if np.linalg.eigvalsh(information)[0] < SEPARATED * weights.sum():
            return theta * np.nan
        step = np.linalg.solve(information, gradient.ravel()).reshape(theta.shape)
        while abs(step).max() > 1e-4 and not (r * (self.log_joint(theta + step) - logs)).sum() >= 0:
            step /= 2
        return theta + step


@dataclass
class Normal:
    """A numeric outcome given the class. theta is [class, (mean, variance)]."""

    y: np.ndarray  # [row, 1]

    def log_joint(self, theta: np.ndarray, shares: np.ndarray) -> np.ndarray:
        means, variances = theta[:, 0], theta[:, 1].clip(min=1e-12)
        return np.log(shares) - ((self.y - means) ** 2 / variances + np.log(variances)) / 2

    def equations(self, theta: np.ndarray, r: np.ndarray) -> np.ndarray:
        residuals = self.y - theta[:, 0]
        return r[..., None] * np.stack([residuals, residuals**2 - theta[:, 1]], -1)

    def update(self, theta: np.ndarray | None, r: np.ndarray) -> np.ndarray:
        means = (r * self.y).sum(0) / r.sum(0)
        return np.stack([means, (r * (self.y - means) ** 2).sum(0) / r.sum(0)], -1)


@dataclass
class Categorical:
    """A categorical outcome given the class. theta is [class, category]."""

    y: np.ndarray  # [row, category], 1 for the row's own

    def log_joint(self, theta: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return np.log(shares * (self.y @ theta.T).clip(min=1e-300))

    def equations(self, theta: np.ndarray, r: np.ndarray) -> np.ndarray:
        return r[..., None] * (self.y[:, None] - theta)

    def update(self, theta: np.ndarray | None, r: np.ndarray) -> np.ndarray:
        return r.T @ self.y / r.sum(0)[:, None]


@dataclass
class ThirdStep:
    """The rows' assignments, and how often those are wrong."""

    assigned: np.ndarray
    table: np.ndarray  # [assigned, true]: the summed posterior probabilities
    influence: np.ndarray  # [row, cell of the table]: what a unit of each row's weight adds to it
    correction: str | None
    weights: np.ndarray
    are_sampled: bool
    rows: np.ndarray  # those that this step uses

    @property
    def errors(self) -> np.ndarray:
        """[true, assigned]: the probability of each assignment."""
        return (self.table / self.table.sum(0)).T

    def shares(self, model: Structural, theta: np.ndarray | None) -> np.ndarray:
        """r [row, class]."""
        assigned = self.assigned[self.rows]
        if self.correction != "ml":
            return (np.linalg.inv(self.errors) if self.correction else np.eye(len(self.table)))[assigned]
        logs = np.log(self.errors.clip(min=1e-15)).T[assigned]
        sizes = self.table.sum(0) / self.table.sum()
        return softmax(logs if theta is None else logs + model.log_joint(theta, sizes), 1)

    def solve(self, model: Structural, name: str) -> np.ndarray:
        """By EM under ML. Otherwise the shares are constant."""
        theta = None
        for _ in range(MOST_STEPS):
            before, theta = (
                theta,
                model.update(theta, self.weights[self.rows, None] * self.shares(model, theta)),
            )
            if not np.isfinite(theta).all():
                break
            if before is not None and abs(theta - before).max() < TOLERANCE:
                return theta
        other = "bch" if self.correction == "ml" else "ml"
        raise DataError(
            f"The third step has no finite estimate for {name}: some class is all but absent at some of its "
            f"values. Merge rare levels, leave a term out, or try correction='{other}'."
        )

    def covariance(self, model: Structural, theta: np.ndarray) -> np.ndarray:
        """The sandwich of all three steps, over theta's cells (Bakk, Oberski and Vermunt, 2014)."""
        weights = self.weights[self.rows]

        def terms(at: np.ndarray, table: np.ndarray) -> np.ndarray:
            return model.equations(at, replace(self, table=table).shares(model, at)).reshape(len(weights), -1)

        by_theta = _jacobian(lambda x: weights @ terms(x, self.table), theta, np.ones(theta.shape))
        by_table = _jacobian(lambda x: weights @ terms(theta, x), self.table, self.table.clip(min=1e-9))
        influence = self.influence @ by_table.T
        influence[self.rows] += terms(theta, self.table)
        influence = influence @ np.linalg.pinv(by_theta).T
        return (influence.T * self.weights ** (1 + self.are_sampled)) @ influence


def _jacobian(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    steps = np.diag(STEP * scales.ravel()).reshape(-1, *x.shape)
    return np.stack([(function(x + step) - function(x - step)) / (2 * step.sum()) for step in steps], 1)
