"""A mixture's sums over features that are few enough to keep. In NumPy, whose exponential is the quicker."""

import numpy as np
import torch
from torch import Tensor, from_numpy

ON_ONE_THREAD = 2**18
"""NumPy's BLAS takes a product of up to so many multiplications without waking threads of its own."""
SAFE_TOTAL = 1e150
"""While each row's total is within this factor of 1, no term that matters overflows or underflows."""
EMPTY = 1e-200
"""A count below this is 0, as in `normalise`: its other sums would be denormal, and have no digits."""
MOST_FEATURES, CACHED_CELLS = 2**21, 2**16


def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x @ y, on no more threads than torch may use."""
    return x @ y if len(x) * y.size <= ON_ONE_THREAD else (from_numpy(x) @ from_numpy(y)).numpy()


class DenseRows:
    """The features are 1 and then T: the first natural parameter is the bias, and the first sum the count."""

    def __init__(self, stored: Tensor, weights: Tensor) -> None:
        self.features = torch.constant_pad_nd(stored, (0, 0, 1, 0), 1.0).numpy()
        self.weights = weights.numpy().copy()
        self.weighted = np.ascontiguousarray((self.features * self.weights).T)

    def __call__(
        self, natural: np.ndarray, guesses: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood, and the sums [batch, state, feature]. `guesses` add to the log joint."""
        at_once = max(1, ON_ONE_THREAD // (natural.shape[1] * self.features.size))
        if at_once == 1:  # the products are torch's in any case, so take as many as stay in cache
            at_once = max(1, CACHED_CELLS // (natural.shape[1] * len(self.weights)))
        log_likelihood, sums = np.empty(len(natural)), np.empty_like(natural)
        for some in (slice(first, first + at_once) for first in range(0, len(natural), at_once)):
            log_likelihood[some], sums[some] = self._sums(
                natural[some], None if guesses is None else guesses[some]
            )
        return log_likelihood, sums * (sums[..., :1] > EMPTY)

    def _sums(self, natural: np.ndarray, guesses: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        starts, states, features = natural.shape
        logs = product(natural.reshape(-1, features), self.features).reshape(starts, states, -1)
        logs = logs if guesses is None else logs + guesses
        joint, peak = np.exp(logs), 0.0
        total = joint.sum(1)
        if np.fmin.reduce(total, None) < 1 / SAFE_TOTAL or np.fmax.reduce(total, None) > SAFE_TOTAL:
            peak = logs.max(1)
            total = np.exp(logs - peak[:, None], out=joint).sum(1)
        joint *= (1 / total)[:, None]
        sums = product(joint.reshape(starts * states, -1), self.weighted).reshape(natural.shape)
        return np.einsum("br,r", np.log(total) + peak, self.weights), sums
