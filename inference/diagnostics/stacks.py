"""Many identical rows among continuous ones. As a component of their own they have no finite likelihood,
so the best sound optimum passes them over, and spends that component on nothing.
"""

import dataclasses
import math

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ...errors import DataError
from ..core.tensors import FLOAT, distinct, fingerprints
from ..em import EM
from ..problem import Problem
from ..search.iteration import advance
from ..search.multistart import Search
from ..search.runs import Limits, Runs

FEWEST_ROWS = 10
LEAST_SHARE = 0.02
"""A stack has so many times the weight of a usual distinct row, and this share of all the weight."""


def _stack(problem: Problem) -> Tensor | None:
    """The rows that hold the most repeated values, if those stand out. Rounded data repeat everywhere."""
    part = problem.data[0]
    continuous = [f for f in part.factors if f.is_continuous and f.row_tensors()]
    tables = [f.value[0].transpose(0, 1).flatten(1) for f in continuous]
    if not tables:
        return None
    codes = distinct(fingerprints(column for table in tables for column in table.T))[1]
    counts = codes.bincount(part.weights).to(FLOAT)
    if counts.max() < max(FEWEST_ROWS * counts.quantile(0.9), LEAST_SHARE * counts.sum()):
        return None
    return codes == counts.argmax()


def check_stacks(problem: Problem, vector: Tensor, n_params: int, seed: int) -> None:
    """Refuse an optimum that has no component for a stack, though the other rows could spare one."""
    if not (len(problem.data) == len(problem.latents) == 1 and problem.data[0].latents.has_independent_rows):
        return
    (part,), ((name, (k, rows, _)),) = problem.data, problem.latents.items()
    if k == 1 or part.labels or not problem.space.free.all() or (stack := _stack(problem)) is None:
        return
    weights = part.unit_weights
    counts = problem.answers_at(vector).marginals[name][0] * weights
    if (counts[:, stack].sum(1) > 0.5 * counts.sum(1)).any():
        return

    def on_the_rest(labels: dict[str, Tensor]) -> Problem:
        rest = dataclasses.replace(part, weights=weights * ~stack, labels=labels)
        return problem.with_parts([rest if each is part else each for each in problem.parts])

    limits = Limits(max_iter=200, tol=1e-4)
    with_all = advance(Runs(EM(on_the_rest({})), vector[None], limits))
    without_last = (torch.arange(k) == k - 1).to(FLOAT)[None, :, None].expand(1, k, rows) * IMPOSSIBLE
    fewer = on_the_rest({name: without_last})
    gain = float(with_all.objective) - Search(EM(fewer), fewer, limits, seed).run(16).objective
    if gain < n_params / k * math.log(problem.n_observations) / 2:  # BIC's price of a component
        first = next(f for f in part.factors if f.is_continuous).value[0, :, stack][:, 0].flatten()[:4]
        raise DataError.of(
            "{count:,.0f} rows are identical (they hold {values}), and the others need fewer than {k} "
            "components. A component on those rows has no variance, so the likelihood has no "
            "maximum. Use {option:method='map-em'} to make them a group; or drop them, or use fewer "
            "components.",
            count=float(weights[stack].sum()),
            values=", ".join(f"{x:g}" for x in first),
            k=k,
        )
