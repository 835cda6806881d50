"""The flat step's factors whose log density is Σ count × log θ, or × log(1 - θ), or × -θ for an exposure."""

import numpy as np
import torch

from ...distributions import IMPOSSIBLE
from ..core import Point, Uncertainty
from ..core.tensors import FLOAT
from ..passes.dense import product
from ..passes.linear import LinearPass
from ..problem import Problem


class Counts:
    """One matrix says which cell each count speaks of. So it gives the natural parameters, and its transpose
    the M-step's sums. It is found by crediting one count at a time.
    """

    def __init__(
        self, problem: Problem, its_pass: LinearPass, columns: list[slice], prior: np.ndarray
    ) -> None:
        space, states = problem.space, its_pass.part.states
        pairs = [x for x in zip(its_pass.features, columns, strict=True) if not x[0].factor.is_continuous]
        self.columns = np.concatenate([[0], *(np.arange(x.start, x.stop) for _, x in pairs)])
        point = Point(space.pinned.nan_to_num(0.5)[None])
        each = torch.eye(states * len(self.columns), dtype=FLOAT).unflatten(1, (states, -1))
        counts, *own = each.split([1, *(x.stop - x.start for _, x in pairs)], 2)
        statistics = [(x, x.statistics(point, counts)) for x in its_pass.constant]
        natural = [sum((x.log_density(point) for x in its_pass.constant), 0 * counts[:1])]
        for (features, _), totals in zip(pairs, own, strict=True):
            table, _, kept = features.natural(point)
            natural.append(table)
            statistics.append((features.factor, features.statistics(kept, counts, totals)[0]))
        credited = torch.zeros(len(each), 2, space.size + 1, dtype=FLOAT)
        for factor, found in statistics:
            for argument in factor.arguments:
                factor.credit(argument, found, point.value, credited)
        sums, is_rate = credited.numpy(), space.is_a["rate"].numpy()
        is_counted = space.free.numpy() & (space.is_probability.numpy() | is_rate)
        which, self.cells = ((sums.any(0) | (prior != 0))[:, :-1] & is_counted).nonzero()
        # From here on the axes are [feature, state, start].
        by_state = sums[:, which, self.cells].reshape(states, len(self.columns), -1)
        self.matrix = by_state.swapaxes(0, 1).reshape(len(each), -1)
        self.prior = prior[which, self.cells, None]
        self.places, self.is_second = which * (space.size + 1) + self.cells, which[:, None] > 0
        self.has_seconds, self.is_exposure = which.any(), self.is_second & is_rate[self.cells, None]
        self.offset = torch.cat(natural, 2).numpy().T.reshape(-1, 1)
        self.offset = self.offset - product(self.matrix, self._logs(point.value.numpy().T))

    def _logs(self, parameters: np.ndarray) -> np.ndarray:
        cells = parameters.take(self.cells, 0)
        logs = np.log(
            np.maximum(np.where(self.is_second, 1 - cells, cells) if self.has_seconds else cells, 0)
        )
        np.maximum(logs, IMPOSSIBLE, out=logs)
        return np.where(self.is_exposure, -cells, logs) if self.has_seconds else logs

    def set_natural(
        self, parameters: np.ndarray, uncertainty: Uncertainty | None, natural: np.ndarray
    ) -> np.ndarray:
        """Returns the log prior."""
        logs = self._logs(parameters)
        if uncertainty is not None:
            logs += uncertainty.log_gap.numpy().reshape(logs.shape[1], -1).T.take(self.places, 0)
        natural[self.columns] = (product(self.matrix, logs) + self.offset).reshape(-1, *natural.shape[1:])
        return self.prior[:, 0] @ logs

    def credit(self, totals: np.ndarray, sums: np.ndarray) -> None:
        own = totals.take(self.columns, 0).reshape(len(self.matrix), -1)
        sums[self.places] = product(self.matrix.T, own) + self.prior
