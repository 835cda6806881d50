"""The stochastic block model.

    z ~ Categorical(weights), for each node        edge from i to j | z ~ Bernoulli(probs[z[i], z[j]])

Nowicki and Snijders (2001). By mean field: Daudin, Picard and Robin (2008).
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError
from .base import ENUMERATE, Model, sample_probability, sample_weights
from .support.tables import column_names, matrix


def _adjacency(data: Any) -> Tensor:
    """With NaN on the diagonal. Where rows and columns have the same labels, the rows set the order."""
    if isinstance(data, pd.DataFrame) and sorted(rows := [*map(str, data.index)]) == sorted(
        column_names(data) or ()
    ):
        x = matrix(data, rows)
    else:
        x = matrix(data, column_names(data))
    if x.shape[0] != x.shape[1] or len(x) < 2:
        raise DataError(
            f"The data have shape {tuple(x.shape)}. Pass an adjacency matrix, with a row and a column for "
            "each of two or more nodes."
        )
    x = x.clone().fill_diagonal_(torch.nan)
    if (is_wrong := (x != 0) & (x != 1) & ~x.isnan()).any():
        row, column = is_wrong.nonzero()[0].tolist()
        raise DataError.of(
            "Row {row} holds {value:g}. Write 1 for an edge, 0 for none, and NaN for a pair that was not "
            "observed.",
            row=row,
            value=float(x[row, column]),
        )
    return x


@dataclass(frozen=True, repr=False)
class BlockModel(Model):
    """A network whose nodes fall in k blocks. It takes the adjacency matrix, and ignores the diagonal.

    >>> BlockModel(3)
    BlockModel(k=3)
    """

    name = "blocks"
    inputs = ("adjacency",)
    default_method = "vem"
    is_bounded = True

    k: int
    _: KW_ONLY
    directed: bool | None = None
    """By default, whether the matrix differs from its transpose."""
    concentration: float = 1.1
    probs_concentration: float = 1.1

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        x = _adjacency(data[0])
        return {"names": None, "directed": bool((x < x.T).any())}  # another network has other nodes

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        x = _adjacency(data[0])
        if not self.directed and (differs := x < x.T).any():
            raise DataError.of(
                "Row {row} differs from its column, but the network is undirected. Pass a symmetric matrix, "
                "or fit with directed=True.",
                row=int(differs.nonzero()[0, 0]),
            )
        return (x if self.directed else x.fmax(x.T),)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return (torch.zeros(n, n, dtype=torch.float64),)

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        x = drawn["edges"].long()
        return (x.triu(1) + (x.tril(-1) if self.directed else x.triu(1).T)).numpy()

    @property
    def _pairs(self) -> Tensor:
        """[k, k]: each pair of blocks' place in the upper triangle, row by row."""
        places, (a, b) = torch.zeros(self.k, self.k, dtype=torch.long), torch.triu_indices(self.k, self.k)
        places[a, b] = places[b, a] = torch.arange(len(a))
        return places

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {} if self.directed else {"probs": values["pair_probs"][..., self._pairs]}

    def axes(self) -> dict[str, dict[str, Any]]:
        pairs = [f"{a}-{b}" for a, b in torch.triu_indices(self.k, self.k).T.tolist()]
        return {"probs": {"from": range(self.k), "to": range(self.k)}, "pair_probs": {"pair": pairs}}

    def program(self, adjacency: Tensor) -> None:
        n, k, weights = len(adjacency), self.k, sample_weights(self.k, self.concentration)
        if self.directed:
            probs, counts = sample_probability("probs", self.probs_concentration, k, k), ~adjacency.isnan()
        else:
            probs = sample_probability("pair_probs", self.probs_concentration, k * (k + 1) // 2)[self._pairs]
            counts = (~adjacency.isnan()).triu(1)
        with pyro.plate("nodes", n):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
        with pyro.plate("from", n, dim=-2), pyro.plate("to", n, dim=-1):
            edge = dist.Bernoulli(probs[z[:, None], z[None, :]])
            pyro.sample("edges", edge.mask(counts), obs=adjacency.nan_to_num())
