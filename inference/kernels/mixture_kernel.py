"""The E-step for independent rows. Eight consecutive rows share a vector."""

import numpy as np

from .blocks import PEAK, TOTAL, WEIGHT, Block, Layout, add_log_likelihood, exponentiate, read_block
from .compiling import kernel, subroutine
from .products import BLOCK, accumulate, score
from .simd import LANES, load, log, splat, store, where


@subroutine
def _keep_first_maximum(scores: np.ndarray, scales: np.ndarray) -> None:
    """Hard EM's stand-in for `exponentiate`: 1 for the first of the highest scores, 0 for the others."""
    for at in range(0, BLOCK, LANES):
        peak, winner = splat(-np.inf), splat(0.0)
        for state in range(len(scores)):
            candidate = load(scores, state, at)
            winner = where(candidate > peak, state, winner)
            peak = where(candidate == candidate, where(candidate > peak, candidate, peak), candidate)
        store(scales, PEAK, at, peak)
        for state in range(len(scores)):
            store(scores, state, at, where(winner == state, 1.0, 0.0))


@subroutine
def normalise(block: Block) -> None:
    """Scale each row's scores to add up to its weight."""
    factors, scores, scales = block
    for at in range(0, BLOCK, LANES):
        total = splat(0.0)
        for state in range(len(scores)):
            total += load(scores, state, at)
        store(scales, TOTAL, at, total)
        share = load(factors, WEIGHT, at) / total
        for state in range(len(scores)):
            store(scores, state, at, load(scores, state, at) * share)


@subroutine
def _add_evenly_weighted(block: Block, log_likelihood: np.ndarray, start: int) -> None:
    """As `add_log_likelihood`, with one logarithm. Each TOTAL is from 1 to the number of states."""
    factors, _, scales = block
    peaks, product = splat(0.0), splat(1.0)
    for at in range(0, BLOCK, LANES):
        peaks += load(scales, PEAK, at)
        product *= load(scales, TOTAL, at)
    total = load(factors, WEIGHT, 0) * (peaks + log(product))
    store(log_likelihood, start, 0, load(log_likelihood, start, 0) + total)


@kernel
def sum_rows(
    data: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    layout: Layout,
    natural: np.ndarray,
    hard: bool,
    block: Block,
    log_likelihood: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add to log_likelihood[start, lane] and sums[start, feature, state], shaped like `natural`.

    Each run of rows between two `bounds` is for its own equal share of the starts.
    """
    factors, scores, scales = block
    share = len(natural) // (len(bounds) - 1)
    for run in range(len(bounds) - 1):
        stop = bounds[run + 1]
        for first in range(bounds[run], stop, BLOCK):
            read_block(data[:stop], weights, layout, first, LANES, 1, factors)
            for start in range(run * share, (run + 1) * share):
                score(factors, layout.pairs, natural[start], scores)
                if hard:
                    _keep_first_maximum(scores, scales)
                else:
                    exponentiate(scores, scales)
                normalise(block)
                if len(weights) == 1 and first + BLOCK <= stop:
                    _add_evenly_weighted(block, log_likelihood, start)
                else:
                    add_log_likelihood(block, log_likelihood, start)
                accumulate(factors, layout.pairs, sums[start], scores)
