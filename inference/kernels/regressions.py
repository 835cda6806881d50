"""The three loops over the rows of a scalar normal site that is a regression on latents.

`families/gaussian/latent.py` is their reference. The first axis of what varies is (start, state).
"""

from typing import NamedTuple

import numpy as np

from .compiling import inlined, kernel


class Rows(NamedTuple):
    """A tuple's length is known to the compiler, which then unrolls the short loops over the latents."""

    value: np.ndarray  # [row, position]; NaN where missing
    design: np.ndarray  # [row or 1, position, column]; the last columns each multiply a latent
    contexts: np.ndarray  # [row or 1, position]
    cells: np.ndarray  # [row, slot]
    places: np.ndarray  # [row, slot, slot]
    units: np.ndarray  # [row]
    slots: tuple[np.uint32, ...]  # of those last columns


class _Cell(NamedTuple):
    context: int
    residual: float  # the value less the part of its mean that no latent is in
    known: np.ndarray  # the design's columns for that part
    columns: np.ndarray  # and those that multiply the latents
    slopes: np.ndarray  # with their coefficients


@inlined
def _cell(rows: Rows, coefficients: np.ndarray, row: int, position: int) -> _Cell:
    context = rows.contexts[np.uint32(row * (len(rows.contexts) > 1)), position]
    beta, x = coefficients[context], rows.design[np.uint32(row * (len(rows.design) > 1)), position]
    residual, known = rows.value[row, position] - beta[0], np.uint32(len(x) - len(rows.slots))
    for j in range(known):
        residual -= beta[1 + j] * x[j]
    return _Cell(context, residual, x[:known], x[known:], beta[1 + known :])


@kernel
def add_precision(
    rows: Rows, coefficients: np.ndarray, precisions: np.ndarray, entries: np.ndarray, information: np.ndarray
) -> None:
    cells, places, slots = rows.cells, rows.places, rows.slots
    for run, row, position in np.ndindex((len(coefficients),) + rows.value.shape):
        context, residual, _, x, slopes = _cell(rows, coefficients[run], row, position)
        if np.isnan(residual):
            continue
        for i in range(len(slots)):
            weighted = precisions[run, context] * slopes[i] * x[i]
            information[run, cells[row, slots[i]]] += weighted * residual
            for j in range(len(slots)):
                entries[run, places[row, slots[i], slots[j]]] += weighted * slopes[j] * x[j]


@kernel
def add_log_density(
    rows: Rows,
    coefficients: np.ndarray,
    precisions: np.ndarray,
    log_norms: np.ndarray,
    means: np.ndarray,
    totals: np.ndarray,
) -> None:
    """At the latents' means, to each unit's total."""
    for run, row, position in np.ndindex((len(coefficients),) + rows.value.shape):
        context, residual, _, x, slopes = _cell(rows, coefficients[run], row, position)
        if np.isnan(residual):
            continue
        for i in range(len(rows.slots)):
            residual -= slopes[i] * x[i] * means[run, rows.cells[row, rows.slots[i]]]
        totals[run, rows.units[row]] -= (precisions[run, context] * residual**2 + log_norms[run, context]) / 2


@kernel
def add_moments(
    rows: Rows,
    coefficients: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
    origins: np.ndarray,
    sums: np.ndarray,
    spreads: np.ndarray,
    u: np.ndarray,
) -> None:
    """Lower triangles of Σ u uᵀ, for u = (1, design, residual) at the means, and of the latents' covariance.

    Each context takes its first row as the origin of u, which comes in as NaN, so that no digits cancel.
    """
    cells, places, slots, last = rows.cells, rows.places, rows.slots, np.uint32(len(u) - 1)
    for run, row, position in np.ndindex((len(coefficients),) + rows.value.shape):
        context, residual, known, x, slopes = _cell(rows, coefficients[run], row, position)
        weight = weights[run, rows.units[row]]
        if np.isnan(residual) or weight == 0:
            continue
        for j in range(len(known)):
            u[1 + j] = known[j]
        for i in range(len(slots)):
            u[1 + len(known) + i] = column = x[i] * means[run, cells[row, slots[i]]]
            residual -= slopes[i] * column
            for j in range(i + 1):
                covariance = covariances[run, places[row, slots[i], slots[j]]]
                spreads[run, context, i, j] += weight * x[i] * x[j] * covariance
        u[0], u[last] = 1.0, residual
        if np.isnan(origins[run, context, last]):
            for i in range(len(u)):
                origins[run, context, i] = u[i] if i else 0.0
        for i in range(len(u)):
            u[i] -= origins[run, context, i]
            for j in range(i + 1):
                sums[run, context, i, j] += weight * u[i] * u[j]
