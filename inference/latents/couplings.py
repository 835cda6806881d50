"""What some rows of a factor say of the latent cells that they meet, under a q that factorises."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..core import Factor, sum_by
from ..core.tensors import FLOAT, take_rows
from ..families.categorical import Categorical
from ..families.multinomial import Multinomial

MOST_FEATURES = 16

Key = tuple[str, int]
"""A latent, with 1 for the table of its cells, or 2 for that of each step of a chain with the one before."""
Tables = dict[Key, Tensor]  # [batch, value, cell]


class Slot(NamedTuple):
    """The cell of one table that each row meets."""

    key: Key
    cells: Tensor
    size: int  # the number of cells in the table


@dataclass
class Coupling:
    """Rows of one factor that meet the same tables. Its `logs` are [batch, state, row or 1]."""

    factor: int
    rows: Tensor
    states: Tensor
    """The factor's state for each joint value of the slots. Where two uses are one cell, only the diagonal.
    """
    slots: list[Slot]
    weights: Tensor | None = None

    def own(self, logs: Tensor) -> Tensor:
        """Its share of the factor's logs."""
        return take_rows(logs.expand(-1, max(logs.shape[1], int(self.states.max()) + 1), -1), self.rows, 2)[
            :, self.states
        ]

    def _spread(self, q: Tables, slot: int) -> Tensor:
        key, cells, _ = self.slots[slot]
        x = q[key][:, :, cells]
        return x.view(len(x), *[1] * slot, -1, *[1] * (len(self.slots) - slot - 1), len(cells))

    def field(self, logs: Tensor, q: Tables, slot: int) -> Tensor:
        """[batch, value, cell]: the rows' expected log density, given each value of a cell in this slot."""
        x = logs.unflatten(1, [q[each.key].shape[1] for each in self.slots])
        for other in range(len(self.slots)):
            if other != slot:
                x = (x * self._spread(q, other)).sum(1 + other, keepdim=True)
        x = x.flatten(1, -2) if self.weights is None else x.flatten(1, -2) * self.weights
        return sum_by(self.slots[slot].cells, x, self.slots[slot].size)

    def add(self, q: Tables, total: Tensor) -> None:
        """Put the rows' responsibilities into those of the factor, [batch, state, row]."""
        x = self._spread(q, 0) * (1 if self.weights is None else self.weights)
        for slot in range(1, len(self.slots)):
            x = x * self._spread(q, slot)
        total[:, self.states[:, None], self.rows] = x.flatten(1, -2)


def features_of(factor: Factor) -> Tensor | None:
    """[row, feature], if the log density is linear in a few numbers of each row, alike for all rows."""
    if not isinstance(factor, Multinomial) or factor.contexts is not None or not factor.is_observed:
        return None
    if factor.value.shape[:2] != (1, 1) or len(factor.log_base) > 1 or factor.value.shape[2] == 1:
        return None
    x = factor.value[0, 0]
    if isinstance(factor, Categorical):
        return x == torch.arange(factor.n_categories) if factor.n_categories <= MOST_FEATURES else None
    return x if x.shape[1] <= MOST_FEATURES else None


@dataclass(kw_only=True)
class Product(Coupling):
    """The same for one or two slots, as products with a matrix for each feature, such as the adjacency.

    Its `logs` are the natural parameters [batch, state, feature]. The last two features are the base
    measure and 1.
    """

    features: Tensor  # [row of the factor, feature]
    log_base: Tensor

    def own(self, logs: Tensor) -> Tensor:
        return torch.nn.functional.pad(torch.nn.functional.pad(logs[:, self.states], (0, 1), value=1), (0, 1))

    @cached_property
    def _matrices(self) -> list[Any]:
        """For each slot, [feature × cell, cell of the other slot]."""
        ones = torch.ones(len(self.rows), 1, dtype=FLOAT)
        x = torch.cat([self.features[self.rows], ones * take_rows(self.log_base, self.rows, 1).T, ones], 1)
        row, feature = x.nonzero().T
        values = (x[row, feature] * (1 if self.weights is None else self.weights[row])).numpy()
        ends = [(slot.cells[row], slot.size) for slot in self.slots] + [(0 * row, 1)]
        found = []
        for (own, count), (other, others) in [ends[:2], ends[1::-1]][: len(self.slots)]:
            matrix = csr_array((values, (feature * count + own, other)), (x.shape[1] * count, others))
            is_dense = 8 * matrix.nnz > matrix.shape[0] * others
            found.append(torch.from_numpy(matrix.toarray()) if is_dense else matrix)
        return found

    def _sums(self, q: Tables, slot: int) -> Tensor:
        """[feature, cell, batch, value of the other slot]."""
        batch, matrix = len(q[self.slots[0].key]), self._matrices[slot]
        other = q[self.slots[1 - slot].key] if len(self.slots) > 1 else torch.ones(batch, 1, 1, dtype=FLOAT)
        x = other.flatten(0, 1).T.contiguous()
        x = matrix @ x if isinstance(matrix, Tensor) else torch.from_numpy(matrix @ x.numpy())
        return x.view(-1, self.slots[slot].size, *other.shape[:2])

    def field(self, logs: Tensor, q: Tables, slot: int) -> Tensor:
        natural = logs.unflatten(1, (q[self.slots[0].key].shape[1], -1))
        return torch.einsum(
            "bvof,fcbo->bvc", natural.transpose(1, 2) if slot else natural, self._sums(q, slot)
        )

    def add(self, q: Tables, total: Tensor) -> None:
        """Add the expected features to [batch, state, feature]."""
        total[:, self.states] += torch.einsum(
            "bvc,fcbo->bvof", q[self.slots[0].key], self._sums(q, 0)
        ).flatten(1, 2)
