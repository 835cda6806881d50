"""The held-out log likelihood. A fold is held out by giving it no weight, so any program will do."""

import dataclasses
import math

import numpy as np
import torch

from ..errors import DataError
from ..inference.queries import ZERO_DENSITY
from ..inference.task import Options
from ..results.units import Units
from .fitted import Fit
from .fitting import run

TRACE = 0.01
"""The weight with which a held-out unit is let back in, if the other folds all but rule it out."""


def split(units: Units, folds: int, seed: int) -> np.ndarray:
    """[fold, unit]: the weight that each fold holds out."""
    weights, order, random = units.weights, units.order, np.random.default_rng(seed)
    held_out = np.zeros((folds, len(units)))
    # A frequency stands for so many rows, which each go their own way.
    are_copies = units.task.weight_type == "frequency" and weights.max() > 1
    copies = (weights[order] + 1e-9).astype(int) * are_copies
    if (count := max(len(order), copies.sum())) < folds:
        raise DataError.of(
            "{folds} folds need {folds} independent rows or sequences, but there are {count}. Use "
            "{option:by='bic'}.",
            folds=folds,
            count=count,
        )
    remainder = weights[order] - copies
    held_out[random.permutation(len(order)) % folds, order] = np.where(
        remainder > 1e-9 * copies, remainder, 0
    )
    held_out[:, order] += random.multinomial(copies, [1 / folds] * folds).T
    return held_out


def cross_validated(fit: Fit, options: Options, held_out: np.ndarray) -> float:
    """The total over the folds of `split`.

    A point estimate gives probability 0 to whatever its rows lack, and one rare answer would then outweigh
    all the others. A unit that gains more than 1 / TRACE from a trace of weight is scored with that trace.
    """
    task, in_sample, leap = fit.task_for(()), fit.predictive_log_prob(), -math.log(TRACE)

    def logs_under(weights: np.ndarray) -> np.ndarray:
        training = dataclasses.replace(task, weights=torch.from_numpy(weights))
        return run(fit.binding, training, None, fit.method, options).predictive_log_prob()

    total = 0.0
    for fold, held in enumerate(held_out):
        rest = np.delete(held_out, fold, 0).sum(0)
        logs = logs_under(rest)
        # With a trace, a rare answer comes within about one leap of its probability in the whole fit.
        is_ruled_out = (held > 0) & (logs < in_sample - 2 * leap)
        if is_ruled_out.any() and fit.draws is None:
            lifted = logs_under(rest + TRACE * is_ruled_out)
            logs = np.where(is_ruled_out & (lifted > logs + leap), lifted, logs)
        if len(impossible := np.flatnonzero((held > 0) & ~(logs > ZERO_DENSITY))):
            raise DataError.of(
                "Row {row} has probability 0 when it is held out. Use {option:by='bic'}.",
                row=int(impossible[0]),
            )
        total += float(logs[held > 0] @ held[held > 0])
    return total
