"""Scaled forward-backward, on eight segments of a chain at once, one in each lane.

Each step waits for the one before, so a single segment would leave the processor idle. But a chain forgets:
messages started from a guess, a margin outside a segment, are usually the true ones to rounding when they
reach it. The kernel records them at both ends of each segment, for the caller to compare with its neighbours.

Only the forward message into each block is kept. The way back computes the block again, which is cheaper
than writing every message to memory and fetching it.
"""

from typing import NamedTuple

import numpy as np

from .blocks import (
    RESTART,
    TOTAL,
    WEIGHT,
    Block,
    Layout,
    add_log_likelihood,
    aligned_zeros,
    blank_pairs,
    exponentiate,
    read_block,
)
from .compiling import kernel, subroutine
from .products import BLOCK, PITCH, accumulate, score
from .simd import LANES, gather, load, splat, store, where

STEPS = BLOCK // LANES  # Steps of each segment in a block.

# The messages recorded at the ends of a segment: those of the step before its first, and of its last.
RECORDS = 4
FORWARD_AT_START, BACKWARD_AT_START, FORWARD_AT_END, BACKWARD_AT_END = range(RECORDS)


class Segments(NamedTuple):
    """Lane l sums the steps from `first + l * length` on, having run from `margin` steps outside them."""

    first: int
    length: int  # A multiple of STEPS, as is the margin.
    margin: int


class Messages(NamedTuple):
    """One thread's scratch space for the recursions."""

    forward: np.ndarray  # Ones, then a row per state: vector v is the filtered distribution before step v.
    pairs: np.ndarray  # The states' rows of `forward`, as features.
    arrivals: np.ndarray  # [states]: times `forward` and the transition matrix, the expected transitions.
    backward: np.ndarray  # [states, LANES]
    checkpoints: np.ndarray  # [states, blocks * LANES]: the forward message into each block.


def new_messages(states: int, segments: Segments) -> Messages:
    """Working memory for one thread's forward and backward passes."""
    forward = aligned_zeros(1 + states, PITCH)
    forward[0] = 1.0
    pairs = blank_pairs(states)
    pairs[:states, 0] = 1 + np.arange(states)
    blocks = (segments.length + 2 * segments.margin) // STEPS
    checkpoints = aligned_zeros(states, (blocks + 1) * LANES)
    checkpoints[:, :LANES] = 1 / states
    return Messages(forward, pairs, aligned_zeros(states, PITCH), aligned_zeros(states, LANES), checkpoints)


class Sums(NamedTuple):
    """What the kernel finds for each start of the batch."""

    log_likelihood: np.ndarray  # [starts, LANES]
    features: np.ndarray  # [starts, features, states]
    flows: np.ndarray  # [starts, from, to]: transition counts divided by transition probabilities.
    lowest_prediction: np.ndarray  # [starts, LANES]
    ends: np.ndarray  # [starts, states, RECORDS * LANES]: the recorded messages.


def new_sums(groups: int, natural: np.ndarray) -> Sums:
    """With an axis in front for the groups of segments."""
    starts, features, states = natural.shape
    return Sums(
        log_likelihood=np.zeros((groups, starts, LANES)),
        features=np.zeros((groups, starts, features, states)),
        flows=np.zeros((groups, starts, len(blank_pairs(states)), states)),
        lowest_prediction=np.ones((groups, starts, LANES)),
        ends=np.zeros((groups, starts, states, RECORDS * LANES)),
    )


@subroutine
def _filter(
    block: Block, transitions: np.ndarray, forward: np.ndarray, lowest: np.ndarray, start: int
) -> None:
    """Carry the forward message through a block whose scores have been exponentiated."""
    factors, emissions, scales = block
    states = len(emissions)
    smallest = load(lowest, start, 0)
    for at in range(0, BLOCK, LANES):
        restarts = load(factors, RESTART, at) > 0.0
        total = splat(0.0)
        for state in range(states):
            predicted = splat(0.0)
            for source in range(states):
                predicted += load(forward, 1 + source, at) * transitions[source, state]
            predicted = where(restarts, 1.0, predicted)  # The start probabilities are in the emissions.
            smallest = where(predicted < smallest, predicted, smallest)
            joint = predicted * load(emissions, state, at)
            store(forward, 1 + state, at + LANES, joint)
            total += joint
        store(scales, TOTAL, at, total)
        inverse = 1.0 / total
        for state in range(states):
            store(forward, 1 + state, at + LANES, load(forward, 1 + state, at + LANES) * inverse)
    store(lowest, start, 0, smallest)


@subroutine
def _smooth(block: Block, transitions: np.ndarray, messages: Messages) -> None:
    """Carry the backward message through a filtered block, and turn its emissions into responsibilities."""
    factors, scores, scales = block
    forward, _, arrivals, backward, _ = messages
    states = len(scores)
    for at in range(BLOCK - LANES, -LANES, -LANES):
        restarts = load(factors, RESTART, at) > 0.0
        weight = load(factors, WEIGHT, at)
        inverse = 1.0 / load(scales, TOTAL, at)
        for state in range(states):
            message = load(backward, state, 0)
            store(arrivals, state, at, load(scores, state, at) * inverse * message)
            store(scores, state, at, load(forward, 1 + state, at + LANES) * message * weight)
        for source in range(states):
            message = splat(0.0)
            for state in range(states):
                message += load(arrivals, state, at) * transitions[source, state]
            store(backward, source, 0, where(restarts, 1.0, message))
        for state in range(states):
            store(arrivals, state, at, where(restarts, 0.0, load(arrivals, state, at) * weight))


@kernel
def sum_segments(
    data: np.ndarray,
    weights: np.ndarray,
    restarts: np.ndarray,
    layout: Layout,
    natural: np.ndarray,
    transitions: np.ndarray,
    segments: Segments,
    block: Block,
    messages: Messages,
    sums: Sums,
) -> None:
    """Add to `sums`. `restarts` has an extra row, which is set, so that nothing links steps past the end."""
    factors, scores, scales = block
    forward, pairs, arrivals, backward, checkpoints = messages
    first, length, margin = segments
    states = len(scores)
    own_start = margin // STEPS
    own_stop = own_start + length // STEPS
    blocks = own_stop + own_start

    for start in range(len(natural)):
        ends = sums.ends[start]
        for state in range(states):
            store(backward, state, 0, splat(1.0))

        # Out to the last block, then back as far as the margin.
        for visit in range(2 * blocks - 1 - own_start):
            returning = visit >= blocks - 1
            index = 2 * (blocks - 1) - visit if returning else visit
            step = first - margin + index * STEPS

            read_block(data, weights, layout, step, 1, length, factors)
            for offset in range(STEPS):
                store(factors, RESTART, offset * LANES, gather(restarts, step + offset, 0, length))
            score(factors, layout.pairs, natural[start], scores)
            exponentiate(scores, scales)

            for state in range(states):
                store(forward, 1 + state, 0, load(checkpoints, state, index * LANES))
            _filter(block, transitions[start], forward, sums.lowest_prediction, start)
            for state in range(states):
                store(checkpoints, state, (index + 1) * LANES, load(forward, 1 + state, BLOCK))
            if not returning:
                continue

            if index == own_stop - 1:
                for state in range(states):
                    store(ends, state, FORWARD_AT_END * LANES, load(forward, 1 + state, BLOCK))
                    store(ends, state, BACKWARD_AT_END * LANES, load(backward, state, 0))
            _smooth(block, transitions[start], messages)
            if index < own_stop:
                add_log_likelihood(block, sums.log_likelihood, start)
                _accumulate(factors, layout.pairs, sums.features[start], scores)
                _accumulate(forward, pairs, sums.flows[start], arrivals)

        for state in range(states):
            store(ends, state, FORWARD_AT_START * LANES, load(forward, 1 + state, 0))
            store(ends, state, BACKWARD_AT_START * LANES, load(backward, state, 0))


@subroutine
def _accumulate(factors: np.ndarray, pairs: np.ndarray, sums: np.ndarray, shares: np.ndarray) -> None:
    """One copy of the long generated code for both of its uses."""
    accumulate(factors, pairs, sums, shares)
