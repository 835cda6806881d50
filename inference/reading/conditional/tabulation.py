"""Make a program give the table of a `SharedGrid`: in a short run, each row stands for a node and a value."""

import math
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...core import Space, slice_rows
from ...core.tensors import FLOAT
from ...families.densities import hide, log_density
from ...families.support import is_discrete, unwrap
from ...integrals.quadrature import MOST_DENSITIES
from ...integrals.shared_grid import NODES_A_RUN
from ..evaluator import Batched
from ..statements import Statement
from ..terms import Axes
from .incidence import Met, cell_logs
from .runs import Runs, Sites

FEWEST_ITEMS, FEWEST_BLOCKS = 8, 30
"""With fewer, the adaptive nodes cost no more."""
MOST_VALUES = 12


def _given(site: Statement, axes: Axes) -> Tensor | None:
    """The site's values, with NaN for the missing. None unless each is a small whole number."""
    base, _, mask = unwrap(site.distribution, site.mask)
    if not is_discrete(base) or base.event_shape or mask is False:
        return None
    x = axes.table(hide(site.value, mask, 0).to(FLOAT))
    return x if torch.isin(x.nan_to_num(), torch.arange(MOST_VALUES)).all() else None


class _Table:
    """The program on just enough rows. The answers are 0, 1 and so on, below `values`."""

    def __init__(self, runs: Runs, axes: dict[str, Axes], values: int, space: Space, typical: Tensor) -> None:
        self.space, self.values, rows = space, values, torch.arange(NODES_A_RUN * values)

        def short(shape: tuple[int, ...], axis: int) -> torch.Size:
            return torch.Size([*shape[:axis], len(rows), *shape[axis + 1 :]])

        self.axes = {name: replace(x, shape=short(x.shape, x.rows[0])) for name, x in axes.items()}
        ((self.latent, variable),) = runs.variables.items()
        variable = replace(
            variable, shapes={self.latent: short(variable.shape, variable.shape.index(runs.size))}
        )
        args = slice_rows(runs.args, rows % runs.size, runs.size)
        self.runs = replace(runs, args=args, variables={self.latent: variable})
        self.prior = Batched(self._prior, typical, space.is_valid)
        inputs = torch.cat([typical, torch.zeros(NODES_A_RUN)])
        self.logs = Batched(self._logs, inputs, lambda x: space.is_valid(x[:, : space.size]))

    def _prior(self, vector: Tensor) -> dict[str, Tensor]:
        site = self.runs(self.space.restore(vector), torch.zeros(self.runs.size, dtype=FLOAT))[self.latent]
        base = unwrap(site.distribution)[0]
        return {"loc": base.loc.flatten()[:1], "scale": base.scale.flatten()[:1]}

    def _logs(self, inputs: Tensor) -> dict[str, Tensor]:
        """From parameters and then nodes to [node, answer]. The prior is the first answer."""
        vector, nodes = inputs.tensor_split([self.space.size])
        sites = self.runs(self.space.restore(vector), nodes.repeat_interleave(self.values))
        columns = [cell_logs(sites[self.latent], True).reshape(len(nodes), -1)[:, :1]]
        for name, axes in self.axes.items():
            shape = [size if axis in axes.rows else 1 for axis, size in enumerate(axes.shape)]
            value = torch.arange(self.values).repeat(len(nodes)).view(shape).to(sites[name].value.dtype)
            logs = log_density(unwrap(sites[name].distribution)[0], value, complete=True)
            columns.append(axes.table(logs).T.reshape(len(nodes), -1))
        return {"logs": torch.cat(columns, 1)}

    def __call__(self, vectors: Tensor, nodes: Tensor) -> Tensor:
        count, runs = nodes.shape[1], math.ceil(nodes.shape[1] / NODES_A_RUN)
        nodes = nodes[:, torch.arange(runs * NODES_A_RUN).view(runs, -1) % count].expand(len(vectors), -1, -1)
        inputs = torch.cat([vectors[:, None].expand(-1, runs, -1), nodes], 2).flatten(0, 1)
        return self.logs(inputs)["logs"].reshape(len(vectors), runs * NODES_A_RUN, -1)[:, :count]


def tabulated(
    runs: Runs, sites: Sites, meeting: dict[str, Met], space: Space, typical: Tensor
) -> dict[str, Any] | None:
    """The fields of a `SharedGrid`, if each cell of one normal latent has its own row of discrete answers."""
    axes = {name: each for met in meeting.values() for name, each in met.axes.items()}
    latent, variable = next(iter(runs.variables.items()))
    if (
        (runs.states, len(runs.variables)) != (1, 1)
        or runs.size < FEWEST_BLOCKS
        or runs.size not in variable.shape
        or axes.pop(latent, None) is None
        or type(unwrap(sites[latent].distribution)[0]) is not dist.Normal
        or not all(each.extent(each.rows) == [runs.size] for each in axes.values())
        or (items := sum(each.counts[1] for each in axes.values())) < FEWEST_ITEMS
    ):
        return None
    given = [x for name, each in axes.items() if (x := _given(sites[name], each)) is not None]
    values = 1 + int(max((x.nan_to_num().max() for x in given), default=0))
    if len(given) < len(axes) or items * values * runs.size > MOST_DENSITIES:
        return None
    table = _Table(runs, axes, values, space, typical)
    answers = [(x == torch.arange(values)[:, None, None]).flatten(0, 1) for x in given]
    return {
        "prior": table.prior,
        "table": table,
        "answers": torch.cat([torch.ones(1, runs.size, dtype=FLOAT), *answers]),
        "numbers": NODES_A_RUN * (runs.size + items * values),
    }
