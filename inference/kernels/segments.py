"""Cutting a chain into segments for the chain kernel, and proving that the cuts changed nothing.

The first segment starts from the true forward message. If each later one starts from the message that its
predecessor ended on, all are true, and likewise backward. Where a seam shows, the margin widens; a chain
that never forgets ends up whole in one lane.
"""

from typing import NamedTuple

import numpy as np

from .blocks import Layout, new_block
from .chain_kernel import (
    BACKWARD_AT_END,
    BACKWARD_AT_START,
    FORWARD_AT_END,
    FORWARD_AT_START,
    RECORDS,
    STEPS,
    Segments,
    Sums,
    new_messages,
    new_sums,
    sum_segments,
)
from .simd import LANES
from .threads import map_in_threads, split

# Emissions are dropped below exp(EXP_FLOOR). While no prediction is below this, whose square is far larger,
# what was dropped cannot come to matter.
_SAFE_PREDICTION = 1e-130

SHORTEST_MARGIN = 64
_LENGTH_PER_MARGIN = 64  # Long segments can afford a wider margin from the outset.
MARGIN_GROWTH = 8
_SEAM_TOLERANCE = 1e-12


class Chain(NamedTuple):
    """The data, as `sum_segments` takes them."""

    data: np.ndarray
    weights: np.ndarray
    restarts: np.ndarray
    layout: Layout


class Totals(NamedTuple):
    log_likelihood: np.ndarray  # [starts]
    sums: np.ndarray  # [starts, features, states]
    transition_counts: np.ndarray  # [starts, from, to]
    exact: np.ndarray  # [starts]


def sum_chain(
    chain: Chain, natural: np.ndarray, transitions: np.ndarray, threads: int, margin: int = SHORTEST_MARGIN
) -> Totals:
    """Forward-backward for each start of the batch, with margins no shorter than `margin`."""
    starts, _, states = natural.shape
    shares = split(starts, threads)
    plan = plan_segments(len(chain.data), groups=threads // len(shares), margin=margin)
    found = new_sums(len(plan), natural)

    def sum_share(task: tuple[int, slice]) -> None:
        group, share = task
        scratch = new_block(chain.layout, states), new_messages(states, plan[group])
        sums = Sums(*(array[group, share] for array in found))
        sum_segments(*chain, natural[share], transitions[share], plan[group], *scratch, sums)

    map_in_threads(sum_share, [(group, share) for group in range(len(plan)) for share in shares])

    with np.errstate(all="ignore"):  # A start that underflowed holds infinities and NaNs.
        totals = Totals(
            found.log_likelihood.sum(axis=(0, 2)),
            found.features.sum(axis=0),
            found.flows.sum(axis=0)[:, :states] * transitions,
            found.lowest_prediction.min(axis=(0, 2), initial=1.0) >= _SAFE_PREDICTION,
        )
        redo = totals.exact & ~np.isnan(totals.log_likelihood) & ~_seams_agree(found.ends)
    if redo.any() and plan[0].margin:
        wider = sum_chain(chain, natural[redo], transitions[redo], threads, plan[0].margin * MARGIN_GROWTH)
        for array, replacement in zip(totals, wider, strict=True):
            array[redo] = replacement
    return totals


def plan_segments(steps: int, groups: int, margin: int) -> list[Segments]:
    """Up to so many groups of segments, which cover the chain."""
    if not steps:
        return []
    length = _whole_blocks(-(-steps // (groups * LANES)))
    margin = _whole_blocks(max(margin, length // _LENGTH_PER_MARGIN))
    if length + 2 * margin >= steps:
        return [Segments(first=0, length=_whole_blocks(steps), margin=0)]
    return [Segments(first, length, margin) for first in range(0, steps, length * LANES)]


def _whole_blocks(steps: int) -> int:
    return steps + -steps % STEPS


def _seams_agree(ends: np.ndarray) -> np.ndarray:
    """For each start, whether every segment starts on the messages that the one before it ended on."""
    groups, starts, states, _ = ends.shape
    ends = ends.reshape(groups, starts, states, RECORDS, LANES)
    ends = ends.transpose(1, 3, 2, 0, 4).reshape(starts, RECORDS, states, groups * LANES)
    ends = ends / ends.sum(axis=2, keepdims=True)
    before = ends[:, [FORWARD_AT_END, BACKWARD_AT_END], :, :-1]
    after = ends[:, [FORWARD_AT_START, BACKWARD_AT_START], :, 1:]
    return (abs(before - after) <= _SEAM_TOLERANCE * before + np.finfo(float).tiny).all(axis=(1, 2, 3))
