"""Coordinates for the rows of a large sparse table, in which rows with like entries lie close."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.tensors import generator, normal

POWER_STEPS, SPARE_AXES = 6, 5


def leading_axes(matrix: Any, count: int) -> Tensor:
    """[row, count]: the rows along the leading singular vectors, by Halko, Martinsson and Tropp (2011)."""
    basis = normal(generator(0), matrix.shape[1], min(count + SPARE_AXES, *matrix.shape)).numpy()
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    scores = matrix @ basis
    return torch.from_numpy(scores @ np.linalg.eigh(scores.T @ scores)[1][:, -count:])
