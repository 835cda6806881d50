"""The three loops over the rows of a scalar normal site that is a regression on latents.

`families/gaussian/latent.py` is their reference. The first axis of what varies is (start, state).
"""

from typing import NamedTuple

import numpy as np

from .compiling import kernel, subroutine


class Rows(NamedTuple):
    """A tuple's length is known to the compiler, which then unrolls the short loops over the latents."""

    value: np.ndarray  # [row, position]; NaN where missing
    design: np.ndarray  # [row or 1, position, column]; the last columns each multiply a latent
    contexts: np.ndarray  # [row or 1, position]
    cells: np.ndarray  # [row, slot]
    places: np.ndarray  # [row, slot, slot]
    units: np.ndarray  # [row]
    slots: tuple[np.uint32, ...]  # of those last columns


@subroutine
def _known_residual(rows: Rows, coefficients: np.ndarray, row: int, position: int) -> float:
    """The value less the part of its mean that no latent is in."""
    residual, own = rows.value[row, position] - coefficients[0], np.uint32(row * (len(rows.design) > 1))
    for j in range(rows.design.shape[2] - len(rows.slots)):
        residual -= coefficients[1 + j] * rows.design[own, position, j]
    return residual


@kernel
def add_precision(
    rows: Rows, coefficients: np.ndarray, precisions: np.ndarray, entries: np.ndarray, information: np.ndarray
) -> None:
    value, design, contexts, cells, places, _, slots = rows
    known = np.uint32(design.shape[2] - len(slots))
    for run in range(len(coefficients)):
        for row in range(len(value)):
            own, shared = np.uint32(row * (len(design) > 1)), np.uint32(row * (len(contexts) > 1))
            for position in range(value.shape[1]):
                beta, x = coefficients[run, contexts[shared, position]], design[own, position]
                residual = _known_residual(rows, beta, row, position)
                if np.isnan(residual):
                    continue
                for i in range(len(slots)):
                    weighted = (
                        precisions[run, contexts[shared, position]] * beta[1 + known + i] * x[known + i]
                    )
                    information[run, cells[row, slots[i]]] += weighted * residual
                    for j in range(len(slots)):
                        loading = beta[1 + known + j] * x[known + j]
                        entries[run, places[row, slots[i], slots[j]]] += weighted * loading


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
    value, design, contexts, cells, _, units, slots = rows
    known = np.uint32(design.shape[2] - len(slots))
    for run in range(len(coefficients)):
        for row in range(len(value)):
            own, shared, cost = np.uint32(row * (len(design) > 1)), np.uint32(row * (len(contexts) > 1)), 0.0
            for position in range(value.shape[1]):
                context = contexts[shared, position]
                beta, x = coefficients[run, context], design[own, position]
                residual = _known_residual(rows, beta, row, position)
                if np.isnan(residual):
                    continue
                for i in range(len(slots)):
                    residual -= beta[1 + known + i] * x[known + i] * means[run, cells[row, slots[i]]]
                cost += precisions[run, context] * residual * residual + log_norms[run, context]
            totals[run, units[row]] -= cost / 2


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
    value, design, contexts, cells, places, units, slots = rows
    known, last = np.uint32(design.shape[2] - len(slots)), np.uint32(len(u) - 1)
    for run in range(len(coefficients)):
        for row in range(len(value)):
            own, shared = np.uint32(row * (len(design) > 1)), np.uint32(row * (len(contexts) > 1))
            weight = weights[run, units[row]]
            for position in range(value.shape[1]):
                context = contexts[shared, position]
                beta, x = coefficients[run, context], design[own, position]
                residual = _known_residual(rows, beta, row, position)
                if np.isnan(residual) or weight == 0:
                    continue
                for j in range(known):
                    u[1 + j] = x[j]
                for i in range(len(slots)):
                    u[1 + known + i] = x[known + i] * means[run, cells[row, slots[i]]]
                    residual -= beta[1 + known + i] * u[1 + known + i]
                    for j in range(i + 1):
                        covariance = covariances[run, places[row, slots[i], slots[j]]]
                        spreads[run, context, i, j] += weight * x[known + i] * x[known + j] * covariance
                u[0], u[last] = 1.0, residual
                if np.isnan(origins[run, context, last]):
                    for i in range(len(u)):
                        origins[run, context, i] = u[i] if i else 0.0
                for i in range(len(u)):
                    u[i] -= origins[run, context, i]
                    for j in range(i + 1):
                        sums[run, context, i, j] += weight * u[i] * u[j]
