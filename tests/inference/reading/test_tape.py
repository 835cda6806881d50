"""A tape gives what its function does, and leaves out what its result does not need."""

import pytest
import torch

from emzoo.inference.core.tensors import unbroadcast
from emzoo.inference.reading.tape import record


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x, rows: x[:, None].expand(3, rows),
        lambda x, rows: x[:, None].expand(3, 2).expand(rows, 3, 2),
        lambda x, rows: torch.broadcast_tensors(torch.zeros(()).expand(rows, 1), x)[1],
    ],
)
def test_a_formula_that_is_the_same_for_all_rows_never_meets_them(repeat):
    """No machine could hold a gradient for so many rows."""
    tape = record(lambda x: unbroadcast(repeat(x.exp(), 10**15)), torch.zeros(3))
    x = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    assert tape(x).flatten().equal(x.exp())
    assert torch.autograd.grad(tape(x).sum(), x)[0].equal(x.exp())
