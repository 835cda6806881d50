"""The three loops over the rows of a scalar normal site that is a regression on latents.

`families/gaussian/latent.py` is their reference. The first axis of what varies is (start, state).
"""

from typing import NamedTuple

import numpy as np

from .compiling import kernel


class Rows(NamedTuple):
    value: np.ndarray  # [row, position]; NaN where missing
    design: np.ndarray  # [row or 1, position, column]; the last columns each multiply a latent
    contexts: np.ndarray  # [row or 1, position]
    slots: np.ndarray  # of those last columns
    cells: np.ndarray  # [row, slot]
    places: np.ndarray  # [row, slot, slot]
    units: np.ndarray  # [row]


@kernel
def add_precision(
    rows: Rows,
    coefficients: np.ndarray,
    precisions: np.ndarray,
    entries: np.ndarray,
    information: np.ndarray,
    loadings: np.ndarray,
) -> None:
    """`loadings` [slot] is working memory."""
    value, design, contexts, slots, cells, places, _ = rows
    known, by_row, own_contexts = max(design.shape[2] - len(slots), 0), len(design) > 1, len(contexts) > 1
    for run in range(len(coefficients)):
        for row in range(len(value)):
            own, shared = np.uint32(row * by_row), np.uint32(row * own_contexts)
            for position in range(value.shape[1]):
                residual, context = value[row, position], contexts[shared, position]
                if np.isnan(residual):
                    continue
                residual -= coefficients[run, context, 0]
                for j in range(known):
                    residual -= coefficients[run, context, 1 + j] * design[own, position, j]
                for a in range(len(loadings)):
                    loadings[a] = 0.0
                for j in range(len(slots)):
                    loadings[slots[j]] += (
                        coefficients[run, context, 1 + known + j] * design[own, position, known + j]
                    )
                for a in range(len(loadings)):
                    weighted = precisions[run, context] * loadings[a]
                    information[run, cells[row, a]] += weighted * residual
                    for b in range(len(loadings)):
                        entries[run, places[row, a, b]] += weighted * loadings[b]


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
    value, design, contexts, slots, cells, _, units = rows
    known, by_row, own_contexts = max(design.shape[2] - len(slots), 0), len(design) > 1, len(contexts) > 1
    for run in range(len(coefficients)):
        for row in range(len(value)):
            own, shared = np.uint32(row * by_row), np.uint32(row * own_contexts)
            cost = 0.0
            for position in range(value.shape[1]):
                residual, context = value[row, position], contexts[shared, position]
                if np.isnan(residual):
                    continue
                residual -= coefficients[run, context, 0]
                for j in range(design.shape[2]):
                    latent = means[run, cells[row, slots[j - known]]] if j >= known else 1.0
                    residual -= coefficients[run, context, 1 + j] * design[own, position, j] * latent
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
    value, design, contexts, slots, cells, places, units = rows
    known, by_row, own_contexts = max(design.shape[2] - len(slots), 0), len(design) > 1, len(contexts) > 1
    last = len(u) - 1
    for run in range(len(coefficients)):
        for row in range(len(value)):
            own, shared = np.uint32(row * by_row), np.uint32(row * own_contexts)
            weight = weights[run, units[row]]
            for position in range(value.shape[1]):
                residual, context = value[row, position], contexts[shared, position]
                if np.isnan(residual) or weight == 0:
                    continue
                residual -= coefficients[run, context, 0]
                for j in range(design.shape[2]):
                    latent = means[run, cells[row, slots[j - known]]] if j >= known else 1.0
                    u[1 + j] = design[own, position, j] * latent
                    residual -= coefficients[run, context, 1 + j] * u[1 + j]
                u[0], u[last] = 1.0, residual
                if np.isnan(origins[run, context, last]):
                    for i in range(1, len(u)):
                        origins[run, context, i] = u[i]
                for i in range(len(u)):
                    u[i] -= origins[run, context, i] if i else 0.0
                    for j in range(i + 1):
                        sums[run, context, i, j] += weight * u[i] * u[j]
                for i in range(len(slots)):
                    weighted = weight * design[own, position, known + i]
                    for j in range(i + 1):
                        covariance = covariances[run, places[row, slots[i], slots[j]]]
                        spreads[run, context, i, j] += (
                            weighted * design[own, position, known + j] * covariance
                        )
