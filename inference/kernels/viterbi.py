"""Viterbi's algorithm on eight segments of a chain at once. The cuts are tested as in `segments.py`."""

import math

import numpy as np

from .blocks import Block, Layout, aligned_zeros, new_block, read_block
from .chain_kernel import STEPS, Segments
from .compiling import kernel, subroutine
from .products import score
from .segments import MARGIN_GROWTH, SHORTEST_MARGIN, Chain, plan_segments
from .simd import LANES, gather, load, splat, store, where

_SEAM_TOLERANCE = 1e-10
_PACKED = 4  # So many states' pointers share a word, a byte each.
# The columns of a state's messages. Two take turns; then those on entering the segment; then the lowest peak.
_ENTERING, _LOWEST = 2 * LANES, 3 * LANES


@subroutine
def _advance(
    restarts: np.ndarray,
    first: int,
    stride: int,
    log_moves: np.ndarray,
    scores: np.ndarray,
    messages: np.ndarray,
) -> None:
    """Through one block. The scores give way to each state's best source, the lowest of equals."""
    states = len(scores)
    for step in range(STEPS):
        at, now, following = step * LANES, step % 2 * LANES, (step + 1) % 2 * LANES
        best, leader = splat(-math.inf), splat(0.0)
        for state in range(states):
            leader = where(load(messages, state, now) > best, state, leader)
            best = where(load(messages, state, now) > best, load(messages, state, now), best)
        store(
            messages, 0, _LOWEST, where(best < load(messages, 0, _LOWEST), best, load(messages, 0, _LOWEST))
        )
        begins, word = gather(restarts, first + step, 0, stride) > 0.0, splat(0.0)
        for state in range(states):
            peak, winner = splat(-math.inf), splat(0.0)
            for source in range(states):
                arrival = load(messages, source, now) + log_moves[source, state]
                winner, peak = where(arrival > peak, source, winner), where(arrival > peak, arrival, peak)
            arrival = where(begins, log_moves[states, state], peak - best)
            store(messages, state, following, arrival + load(scores, state, at))
            word = word * (state % _PACKED > 0) + where(begins, leader, winner) * (1 << state % _PACKED * 8)
            store(scores, state // _PACKED, at, word)


@kernel
def fill_pointers(
    data: np.ndarray,
    ones: np.ndarray,
    restarts: np.ndarray,
    layout: Layout,
    natural: np.ndarray,
    log_moves: np.ndarray,
    segments: Segments,
    block: Block,
    messages: np.ndarray,
    pointers: np.ndarray,
) -> None:
    """For each step and state, the best state before. A new sequence points to the best end of the last."""
    (factors, scores, _), (first, length, margin) = block, segments
    for offset in range(-margin, length, STEPS):
        for state in range(len(scores) if offset == 0 else 0):
            store(messages, state, _ENTERING, load(messages, state, 0))
        read_block(data, ones, layout, first + offset, 1, length, factors)
        score(factors, layout.pairs, natural, scores)
        _advance(restarts, first + offset, length, log_moves, scores, messages)
        for lane in range(LANES if offset >= 0 else 0):
            row = first + offset + lane * length
            for word in range(pointers.shape[1]):
                for step in range(min(STEPS, len(pointers) - row)):  # unsigned indices spare numba a test
                    pointers[np.uint64(row + step), word] = scores[word, np.uint64(step * LANES + lane)]


@kernel
def follow_pointers(pointers: np.ndarray, path: np.ndarray) -> None:
    """From one step past the end."""
    last, packed = np.uint64(0), np.uint64(_PACKED)
    for step in range(len(path), 0, -1):
        word = pointers[np.uint64(step), last // packed]
        path[np.uint64(step - 1)] = last = word >> last % packed * np.uint64(8) & np.uint64(255)


def best_states(chain: Chain, natural: np.ndarray, log_moves: np.ndarray) -> tuple[float, np.ndarray]:
    """The log probability of the least likely step; and the path, among at most 256 states."""
    steps, states, margin = len(chain.data), natural.shape[1], SHORTEST_MARGIN
    pointers, path = np.empty((steps + 1, -(-states // _PACKED)), np.uint32), np.empty(steps, np.int64)
    while True:
        (segments,) = plan_segments(steps + 1, 1, margin)
        block, messages = new_block(chain.layout, states), aligned_zeros(states, _LOWEST + LANES)
        fill_pointers(*chain, natural, log_moves, segments, block, messages, pointers)
        leaving, _, entering, lowest = messages.reshape(states, -1, LANES).swapaxes(0, 1)
        is_seam = segments.length * np.arange(1, LANES) <= steps
        with np.errstate(invalid="ignore"):
            before, after = ((x - x.max(0))[:, is_seam] for x in (leaving[:, :-1], entering[:, 1:]))
        if np.allclose(before, after, _SEAM_TOLERANCE, _SEAM_TOLERANCE):
            follow_pointers(pointers, path)
            return lowest[0].min(), path
        margin = segments.margin * MARGIN_GROWTH
