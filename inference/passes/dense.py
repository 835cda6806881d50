"""A mixture's sums over features that are few enough to keep. In NumPy, whose exponential is the quicker."""

import numpy as np
import torch
from torch import Tensor, from_numpy

ON_ONE_THREAD = 2**18
"""NumPy's BLAS takes a product of up to so many multiplications without waking threads of its own."""
SAFE_LOG_TOTAL = 345
"""While the log of each row's total is within this of 0, no term that matters overflows or underflows."""
EMPTY = 1e-200
"""A count below this is 0, as in `normalise`: its other sums would be denormal, and have no digits."""
MOST_FEATURES, CACHED_CELLS, FEWEST_AT_ONCE = 2**21, 2**16, 8


def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x @ y for a matrix y, on no more threads than torch may use."""
    if x.size * y.shape[1] <= ON_ONE_THREAD:
        return x @ y if x.ndim == 2 else (x.reshape(-1, len(y)) @ y).reshape(*x.shape[:-1], -1)
    if x.ndim == 3 and y.size < x.shape[1] * y.size <= ON_ONE_THREAD:  # one product for each matrix of x
        return x @ y
    return (from_numpy(x) @ from_numpy(y)).numpy()


class DenseRows:
    """The features are 1 and then T: the first natural parameter is the bias, and the first sum the count."""

    def __init__(self, stored: Tensor, weights: Tensor) -> None:
        self.features = torch.constant_pad_nd(stored, (0, 0, 1, 0), 1.0).numpy()
        self.weights, count = weights.numpy().copy(), len(self.features)
        self.weighted = np.zeros((len(weights), count + -count % 4))  # BLAS is quicker on whole vectors
        self.weighted[:, :count] = (self.features * self.weights).T

    def __call__(
        self, natural: np.ndarray, guesses: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood, and sums shaped like `natural`: [feature, state, start].

        `guesses` [start, state, row] add to the log joint.
        """
        count, states, starts = natural.shape
        at_once = max(1, CACHED_CELLS // (states * len(self.weights)))
        if (on_one_thread := ON_ONE_THREAD // self.weighted.size) >= FEWEST_AT_ONCE:
            at_once = min(at_once, on_one_thread)
        log_likelihood, sums = np.empty(starts), np.empty_like(natural)
        for first in range(0, starts, at_once):
            some = slice(first, first + at_once)
            logs = product(natural[..., some].transpose(1, 2, 0).copy(), self.features)
            if guesses is not None:
                logs += guesses[some].swapaxes(0, 1)
            log_likelihood[some], own = self._sums(logs)
            sums[..., some] = own.transpose(2, 0, 1)[:count]
        if np.fmin.reduce(sums[0], None) <= EMPTY:
            sums *= sums[0] > EMPTY
        return log_likelihood, sums

    def _sums(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the log joint [state, start, row]."""
        joint = np.exp(logs)
        log_marginal = np.log(total := np.add.reduce(joint))
        if np.fmax.reduce(abs(log_marginal), None) > SAFE_LOG_TOTAL:
            peak = logs.max(0)
            log_marginal = peak + np.log(total := np.exp(logs - peak, out=joint).sum(0))
        joint *= np.reciprocal(total, out=total)
        return np.einsum("br,r", log_marginal, self.weights), product(joint, self.weighted)
