"""The kernels that keep an answer for each row: probabilities, log marginals and likeliest values."""

import math

import numpy as np

from .blocks import PEAK, TOTAL, Block, Layout, exponentiate, read_block
from .compiling import kernel, subroutine
from .mixture_kernel import normalise
from .products import BLOCK, score
from .simd import LANES, load, log, store

LEAST_PREDICTED = 1e-100


@kernel
def fill_rows(
    data: np.ndarray,
    ones: np.ndarray,
    begin: int,
    layout: Layout,
    natural: np.ndarray,
    block: Block,
    log_marginal: np.ndarray,
    probabilities: np.ndarray,
    values: np.ndarray,
) -> None:
    """From row `begin` on: log_marginal[start, row] and, unless they are empty, the other two."""
    factors, scores, scales = block
    for first in range(begin, len(data), BLOCK):
        read_block(data, ones, layout, first, LANES, 1, factors)
        rows = min(BLOCK, len(data) - first)
        for start in range(len(natural)):
            score(factors, layout.pairs, natural[start], scores)
            for row in range(rows if len(values) else 0):
                peak, winner = scores[0, row], 0
                for state in range(1, len(scores)):
                    winner = state if scores[state, row] > peak else winner
                    peak = max(peak, scores[state, row])
                values[first + row] = winner
            exponentiate(scores, scales)
            normalise(block)
            for at in range(0, BLOCK, LANES):
                store(scales, PEAK, at, load(scales, PEAK, at) + log(load(scales, TOTAL, at)))
            for row in range(rows):
                log_marginal[start, np.uint64(first + row)] = scales[PEAK, row]
            for row in range(rows if len(probabilities) else 0):
                for state in range(len(scores)):
                    probabilities[np.uint64(first + row), state] = scores[state, row]


@subroutine
def _smooth(probabilities: np.ndarray, moves: np.ndarray, ratios: np.ndarray) -> None:
    """Turn a sequence's filtered probabilities into smoothed ones, from its end back."""
    for step in range(len(probabilities) - 2, -1, -1):
        now, following = np.uint64(step), np.uint64(step + 1)
        for state in range(len(moves)):
            predicted = 0.0
            for source in range(len(moves)):
                predicted += probabilities[now, source] * moves[source, state]
            ratios[state] = probabilities[following, state] / predicted
        for source in range(len(moves)):
            onward = 0.0
            for state in range(len(moves)):
                onward += moves[source, state] * ratios[state]
            probabilities[now, source] *= onward


@kernel
def fill_smoothed(
    data: np.ndarray,
    ones: np.ndarray,
    ends: np.ndarray,
    layout: Layout,
    natural: np.ndarray,
    log_start: np.ndarray,
    moves: np.ndarray,
    block: Block,
    messages: np.ndarray,
    log_marginal: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Scaled forward-backward: each sequence's log marginal and, unless they are empty, the probabilities.

    It gives up, and leaves NaN, if a state is ever so unlikely beforehand that scaling could lose it.
    """
    factors, scores, scales = block
    states, sequence, begin, peaks, product = len(scores), 0, 0, 0.0, 1.0
    for first in range(0, len(data), BLOCK):
        read_block(data, ones, layout, first, LANES, 1, factors)
        score(factors, layout.pairs, natural, scores)
        start, later = begin, sequence
        while later < len(ends) and start < first + BLOCK:
            for state in range(states if start >= first else 0):
                scores[state, start - first] += log_start[state]
            start, later = ends[later], later + 1
        exponentiate(scores, scales)
        for row in range(min(BLOCK, len(data) - first)):
            step, total = first + row, 0.0
            for state in range(states):
                predicted = 1.0 if step == begin else 0.0
                for source in range(0 if step == begin else states):
                    predicted += messages[0, source] * moves[source, state]
                if not predicted > LEAST_PREDICTED:
                    return
                messages[1, state] = predicted * scores[state, row]
                total += messages[1, state]
            for state in range(states):
                messages[0, state] = messages[1, state] / total
            for state in range(states if len(probabilities) else 0):
                probabilities[np.uint64(step), state] = messages[0, state]
            peaks, product = peaks + scales[PEAK, row], product * total
            if step + 1 == ends[sequence] or product < LEAST_PREDICTED:
                peaks, product = peaks + math.log(product), 1.0
            if step + 1 == ends[sequence]:
                _smooth(probabilities[begin : step + 1], moves, messages[1])
                log_marginal[sequence], peaks, sequence, begin = peaks, 0.0, sequence + 1, step + 1
