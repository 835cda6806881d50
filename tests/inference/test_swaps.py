"""Any order of the components is made from swaps with the first, some of which turn a probability over."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from emzoo.inference.order.symmetry import Symmetry


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_each_cell_follows_its_component(order):
    """A mean for each component, and a probability that each swap turns over: so by the order's parity."""
    swaps = {i: np.r_[i, 1:i, 0, i + 1 : 4, 4 + 5] for i in range(1, 4)}
    vectors = np.random.default_rng(0).random((3, 5))
    moved = Symmetry("z", [[0, 1, 2, 3]], swaps).permute(torch.tensor(vectors), list(order))
    is_even = np.linalg.det(np.eye(4)[list(order)]) > 0
    assert_allclose(moved, np.c_[vectors[:, order], vectors[:, 4] if is_even else 1 - vectors[:, 4]])
