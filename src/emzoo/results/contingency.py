"""A model of categorical answers against their contingency table: as a whole, and pair by pair."""

import math
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import ModelError
from ..inference.families.support import unwrap
from ..inference.queries import AtPoint, Fixed
from ..inference.reading.simulating import observing
from ..inference.reading.statements import Statement, Trace
from ..inference.reading.tracing import run
from ..inference.task import Task
from ..models import Model
from .classification import posteriors
from .records import FitRecord


class Items(NamedTuple):
    """The columns of answers that one observed site holds."""

    site: Statement
    axis: int  # of the rows, in the site's value
    codes: np.ndarray  # [row, item], with -1 where the answer is missing
    probs: np.ndarray  # [row, item, category], in this run of the program


def _items_of(site: Statement, n: int) -> Items | None:
    base, _, mask = unwrap(site.distribution, site.mask)
    if n not in site.value.shape or mask is False:
        return None
    if isinstance(base, torch.distributions.Bernoulli):
        probs = torch.stack([1 - base.probs, base.probs], -1)
    elif isinstance(base, torch.distributions.Categorical):
        probs = base.probs
    else:
        return None
    shape = torch.broadcast_shapes(site.value.shape, probs.shape[:-1])
    if shape.numel() != site.value.numel():
        return None
    codes = site.value.double().nan_to_num(-1)
    codes = (codes if mask is None else codes.where(mask, -1)).expand(shape)
    by_row = (x.movedim(shape.index(n), 0) for x in (codes, probs.expand(*shape, -1)))
    codes, probs = (x.reshape(n, -1, *x.shape[len(shape) :]) for x in by_row)
    return Items(site, site.value.shape.index(n), codes.long().numpy(), probs.detach().numpy())


def _trace(fit: FitRecord, model: AtPoint, **latents: Tensor) -> Trace:
    runner = model.problem.structure.runner
    return run(runner.program, runner.args, fit.values | latents, None)


def _observed(trace: Trace, n: int) -> list[Items | None]:
    return [_items_of(site, n) for site in trace.having("observed") if not site.is_hidden]


def _has_covariates(fit: FitRecord, task: Task, items: list[Items], rows: np.ndarray, logs: Any) -> bool:
    """Whether an answer pattern's probability changes when it is moved to another of these rows."""
    order = np.arange(len(logs))
    order[rows] = np.random.default_rng(0).permutation(rows)
    moved = {x.site.name: x.site.value.index_select(x.axis, torch.from_numpy(order)) for x in items}
    others = Fixed(replace(task, program=observing(task.program, moved)), fit.values).log_prob().numpy()
    return not np.allclose(others[rows], logs[order[rows]], 1e-6, 1e-6)


def table_statistics(fit: FitRecord, task: Task, model: AtPoint) -> dict[str, float]:
    """G², Pearson's χ² and their degrees of freedom, over the complete rows; nothing if there is no table."""
    if task.partitions is not None or task.labels is not None or len(model.problem.data) != 1:
        return {}
    if model.problem.variational is not None:  # its rows are not independent, or have only a bound
        return {}
    if any(factor.is_continuous for factor in model.problem.factors):
        return {}
    weights = model.problem.data[0].unit_weights.numpy()
    found = _observed(_trace(fit, model), len(weights))
    if not (items := [x for x in found if x]) or len(items) < len(found):
        return {}
    codes, logs = np.hstack([x.codes for x in items]), model.log_prob().numpy()
    rows = np.flatnonzero((codes >= 0).all(1) & (weights > 0))
    if not len(rows) or _has_covariates(fit, task, items, rows, logs):
        return {}
    patterns = pd.DataFrame(codes[rows]).groupby([*range(codes.shape[1])], sort=False).ngroup().to_numpy()
    counts, n = np.bincount(patterns, weights[rows]), weights[rows].sum()
    log_ratios = np.log(counts[patterns] / n) - logs[rows]  # observed over expected
    cells = math.prod(x.probs.shape[2] ** x.probs.shape[1] for x in items)
    with np.errstate(over="ignore"):
        return {
            "g_squared": max(0.0, float(2 * weights[rows] @ log_ratios)),
            "chi_square": max(0.0, float(weights[rows] @ np.exp(log_ratios) - n)),
            "residual_df": cells - 1 - fit.n_params if cells < 2**1000 else math.inf,
        }


def _names(fit: FitRecord, items: list[Items]) -> list[str]:
    """The data's own, where the sites are named for them or one site holds them all."""
    names, columns = [], getattr(fit.model, "raters", None) or fit.binding.columns
    for each in items:
        name, width = each.site.name, each.codes.shape[1]
        name = name.removeprefix("column ") if isinstance(fit.model, Model) else name
        names += [f"{name}[{j}]" for j in range(width)] if width > 1 else [name]
    return [*map(str, columns)] if len(items) == 1 and len(columns) == len(names) else names


def bivariate_residuals(fit: FitRecord, task: Task) -> pd.DataFrame:
    """Pearson's χ² of each pair of items over its degrees of freedom (Vermunt and Magidson, 2013)."""
    model = Fixed(task, fit.values)
    if task.partitions is not None:
        raise ModelError("Bivariate residuals need the data in memory. Fit a sample of the rows.")
    latents = _trace(fit, model).having("latent")
    if len(latents) != 1 or model.problem.structure.variables or model.problem.variational is not None:
        raise ModelError("Bivariate residuals need a model whose only latent is each row's class.")
    (latent,), (probs, weights) = latents, posteriors(model, None)
    by_class = [
        [x for x in _observed(_trace(fit, model, **{latent.name: value}), len(probs)) if x]
        for value in latent.distribution.enumerate_support()
    ]
    codes = [column for x in by_class[0] for column in x.codes.T]
    if len(codes) < 2:
        raise ModelError("Bivariate residuals need at least two categorical or yes/no columns.")
    given = [  # [row, class, category] for each item
        np.stack([x.probs[:, j] for x in site], 1) * (site[0].codes[:, j] >= 0)[:, None, None]
        for site in zip(*by_class, strict=True)
        for j in range(site[0].codes.shape[1])
    ]
    names, shares, pairs = _names(fit, by_class[0]), (weights[:, None] * probs)[..., None], []
    for a, b in combinations(range(len(codes)), 2):
        expected = np.tensordot(shares * given[a], given[b], ([0, 1], [0, 1]))
        both = (codes[a] >= 0) & (codes[b] >= 0)
        cells = codes[a][both] * expected.shape[1] + codes[b][both]
        observed = np.bincount(cells, weights[both], expected.size).reshape(expected.shape)
        is_possible = expected > 1e-12
        chi_square = ((observed - expected)[is_possible] ** 2 / expected[is_possible]).sum()
        df = math.prod(max(0, int(is_possible.any(axis).sum()) - 1) for axis in (0, 1))
        pairs.append((names[a], names[b], chi_square / df if df else math.nan, chi_square, df))
    table = pd.DataFrame(pairs, columns=["first", "second", "residual", "chi_square", "df"])
    return table.sort_values("residual", ascending=False, kind="stable", ignore_index=True)
