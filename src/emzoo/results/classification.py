"""How sharply a fit tells its classes apart: the entropy, and the table of assigned against true classes."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import entr

from ..inference.core import Partition
from ..inference.core.tensors import own_autograd
from ..inference.queries import AtPoint, Fixed
from ..inference.task import Task
from .records import FitRecord


class Classification(NamedTuple):
    """Weighted sums over the rows. Those of two partitions add."""

    table: np.ndarray
    """[assigned, true]: the posterior probabilities of the rows that are most probably in each class."""
    entropy: float

    @property
    def shares(self) -> np.ndarray:
        return self.table.sum(0) / self.table.sum()

    @property
    def relative_entropy(self) -> float:
        k = len(self.table)
        return float(1 - self.entropy / (self.table.sum() * math.log(k))) if k > 1 else math.nan


def class_names(fit: FitRecord) -> tuple[Any, ...] | None:
    """What the model's data, or the command line's column of labels, call the first classes."""
    labels = fit.remembered.get("layout", {}).get("labels")
    return getattr(fit.model, "class_labels", None) or (tuple(labels) if labels else None)


def class_name(fit: FitRecord, j: int, noun: str = "component") -> str:
    """Its name if it has one, and otherwise its number."""
    if getattr(fit.model, "noise", None) is True and j == fit.model.k:
        return "noise"
    names = class_names(fit) or ()
    return str(names[j]) if j < len(names) and not isinstance(names[j], int | float) else f"{noun} {j}"


def posteriors(model: AtPoint, site: str | None) -> tuple[np.ndarray, np.ndarray]:
    """[row, class], and each row's weight. A step has its sequence's weight, and a blank unit has none."""
    probs, (part, name) = model.probabilities(site), model.part_of(site)
    weights = part.unit_weights
    if model.problem.variational is None:  # otherwise a unit is informed by the rows of others too
        weights = weights * (part.latents.unit_sizes(part.has_value) > 0)
    if len(weights) != len(probs):
        weights = part.latents.per_row(weights, name)[part.latents.shown(name)][: len(probs)]
    weights = weights.reshape(-1, *[1] * (probs.dim() - 2)).expand(probs.shape[:-1])
    return probs.flatten(0, -2).numpy(), weights.flatten().numpy()


def classified(probs: np.ndarray, weights: np.ndarray) -> Classification:
    """From the results of `posteriors`."""
    assigned, k = probs.argmax(1), probs.shape[1]
    table = np.stack([np.bincount(assigned, weights * column, k) for column in probs.T], 1)
    return Classification(table, float(weights @ entr(probs).sum(1)))


@own_autograd()
def _of_partition(task: Task, values: dict[str, torch.Tensor], site: Any, rows: Partition) -> Classification:
    own = replace(task, args=rows.args, weights=rows.weights, labels=rows.labels)
    return classified(*posteriors(Fixed(own, values), site))


def classification(
    fit: FitRecord, task: Task, site: str | None, model: AtPoint | None = None
) -> Classification:
    """Over all the fit's rows. `model` is the task at the fit's values, if it has been read already."""
    if task.partitions is None:
        return classified(*posteriors(model or Fixed(task, fit.values), site))
    each = task.partitions.map(partial(_of_partition, replace(task, partitions=None), fit.values, site))
    return Classification(*map(sum, zip(*each, strict=True)))  # type: ignore[arg-type]


def average_posteriors(fit: FitRecord, found: Classification) -> pd.DataFrame:
    """A row for each assigned class: its `rows`, their `share`, and their mean probability of each class."""
    counts, names = found.table.sum(1), [*(class_names(fit) or ())]
    names += range(len(names), len(counts))
    means = found.table / np.where(counts > 0, counts, np.nan)[:, None]
    columns = {f"probability_{name}": column for name, column in zip(names, means.T, strict=True)}
    sizes = {"rows": counts.round(9), "share": counts / counts.sum()}
    return pd.DataFrame(sizes | columns, pd.Index(names, name="label"))
