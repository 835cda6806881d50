"""Factor a banded precision as L D Lᵀ, and find the means and the band of its inverse (Takahashi, 1973)."""

import numpy as np

from .compiling import kernel


@kernel
def smooth(
    width: int, bands: np.ndarray, means: np.ndarray, inverses: np.ndarray, pivots: np.ndarray
) -> None:
    """band[i * width + k] is the sum of the entries (i, i + k) and (i + k, i), and is overwritten with L.

    `means` come in as the information vectors. Going forward is the filter, and going back the smoother.
    """
    size = pivots.shape[1]
    for start in range(len(bands)):
        band, mean, inverse, pivot = bands[start], means[start], inverses[start], pivots[start]
        for i in range(size):
            for k in range(1, width):
                band[i * width + k] /= 2
        for i in range(size):
            at, reach = i * width, min(width, size - i)
            pivot[i] = band[at] if band[at] > 0 else np.nan
            for k in range(1, reach):
                factor = band[at + k] / pivot[i]
                for m in range(k, reach):
                    band[at + k * width + m - k] -= factor * band[at + m]
                band[at + k] = factor
                mean[i + k] -= factor * mean[i]
        for i in range(size - 1, -1, -1):
            at, reach = i * width, min(width, size - i)
            mean[i], inverse[at] = mean[i] / pivot[i], 1 / pivot[i]
            for k in range(1, reach):
                mean[i] -= band[at + k] * mean[i + k]
                for m in range(1, reach):
                    inverse[at + k] -= band[at + m] * inverse[at + min(k, m) * width + abs(k - m)]
                inverse[at] -= band[at + k] * inverse[at + k]
