"""What both kernels do with a block of data: read it into factors, and exponentiate its scores."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..core.features import EQUALS, PRESENT, PRODUCT, VALUE, FeatureMap
from .compiling import subroutine
from .products import BLOCK, PITCH, TILE_WIDTH
from .simd import (
    LANES,
    exp_remainder,
    exp_scale,
    gather,
    lane_numbers,
    load,
    log,
    prefetch,
    small_exp,
    splat,
    store,
    where,
)

# The first rows of a block's factors. The feature map's own come after them.
ONE, WEIGHT, RESTART = range(3)
_RESERVED = 3

# The rows of `Block.scales`.
PEAK, TOTAL, _REMAINDER = range(3)


class Layout(NamedTuple):
    """A feature map in which every feature is the product of two factors, each read from one column."""

    columns: np.ndarray  # The columns to read.
    ends: np.ndarray  # Factors are in order of column; those of columns[i] end at ends[i].
    kind: np.ndarray  # PRESENT, VALUE or EQUALS, for each factor.
    origin: np.ndarray  # The centre of a VALUE, or the category of an EQUALS.
    inverse_scale: np.ndarray
    pairs: np.ndarray  # [features, 2], rows of a block's factors.


@lru_cache(maxsize=16)
def lay_out(feature_map: FeatureMap, extra: tuple[int, ...]) -> Layout:
    """The feature map's features, then one for each reserved factor in `extra`, then padding."""
    # Any other types would have the kernels compiled again.
    centre, scale = np.array([feature_map.centre, feature_map.scale], dtype=np.float64)
    kind, first, second = np.array([feature_map.kind, feature_map.first, feature_map.second], dtype=np.int64)
    is_product = kind == PRODUCT
    column = np.concatenate([first, second[is_product]])
    kind = np.concatenate([np.where(is_product, VALUE, kind), np.full(is_product.sum(), VALUE)])
    category = np.where(kind == EQUALS, np.resize(second, len(kind)), 0)

    order = np.lexsort([category, kind, column])
    wanted = np.stack([column, kind, category])[:, order]
    is_new = np.ones(len(order), dtype=bool)
    is_new[1:] = (wanted[:, 1:] != wanted[:, :-1]).any(axis=0)
    rows = np.empty_like(order)
    rows[order] = _RESERVED + is_new.cumsum() - 1
    column, kind, category = wanted[:, is_new]

    count = len(first)
    pairs = blank_pairs(count + len(extra))
    pairs[:count, 0] = rows[:count]
    pairs[:count, 1][is_product] = rows[count:]
    pairs[count : count + len(extra), 0] = extra
    columns, factor_counts = np.unique(column, return_counts=True)
    origin = np.where(kind == EQUALS, category, centre[column])
    return Layout(columns, factor_counts.cumsum(), kind.copy(), origin, 1 / scale[column], pairs)


def blank_pairs(features: int) -> np.ndarray:
    """Pairs for so many constant features, and as many more as fill the last tile."""
    return np.full((features + -features % TILE_WIDTH, 2), ONE, dtype=np.int64)


def aligned_zeros(*shape: int) -> np.ndarray:
    """An array with cache lines of its own: no vector straddles two, and no other thread shares one."""
    size = math.prod(shape)
    spacious = np.zeros(size + 4 * LANES)
    skip = -spacious.ctypes.data // spacious.itemsize % LANES + LANES
    return spacious[skip : skip + size].reshape(shape)


class Block(NamedTuple):
    """One thread's scratch space. Each array has a column for each row of data in the block."""

    factors: np.ndarray
    scores: np.ndarray  # [states]: log densities, then their exponentials, then responsibilities.
    scales: np.ndarray  # The PEAK taken out of the scores, and the TOTAL that normalises them.


def new_block(layout: Layout, states: int) -> Block:
    """Working memory for one thread, since a kernel allocates none."""
    factors = aligned_zeros(_RESERVED + len(layout.kind), PITCH)
    factors[ONE] = 1.0
    return Block(factors, aligned_zeros(states, PITCH), aligned_zeros(3, PITCH))


@subroutine
def read_block(
    data: np.ndarray,
    weights: np.ndarray,
    layout: Layout,
    first: int,
    step: int,
    stride: int,
    factors: np.ndarray,
) -> None:
    """Fill lane l of vector v of the factors from row `first + v * step + l * stride`.

    Rows past the end weigh 0. A single weight stands for all.
    """
    columns, ends, kinds, origins, inverse_scales, _ = layout

    # Each column waits in the place of its last factor, which is the last to need it.
    for vector in range(BLOCK // LANES):
        row, at = first + vector * step, vector * LANES
        weight = gather(weights, row, 0, stride) if len(weights) > 1 else splat(weights[0, 0])
        store(factors, WEIGHT, at, where(lane_numbers() * stride + row < len(data), weight, 0.0))
        for index in range(len(columns)):
            prefetch(data, row + BLOCK, index * LANES)
            store(factors, _RESERVED + ends[index] - 1, at, gather(data, row, columns[index], stride))

    index = 0
    for factor in range(len(kinds)):
        if factor == ends[index]:
            index += 1
        waiting = _RESERVED + ends[index] - 1
        kind, origin, inverse_scale = kinds[factor], origins[factor], inverse_scales[factor]
        for at in range(0, BLOCK, LANES):
            x = load(factors, waiting, at)
            if kind == EQUALS:
                value = where(x == origin, 1.0, 0.0)
            elif kind == PRESENT:
                value = where(x == x, 1.0, 0.0)
            else:
                value = where(x == x, (x - origin) * inverse_scale, 0.0)
            store(factors, _RESERVED + factor, at, value)


@subroutine
def exponentiate(scores: np.ndarray, scales: np.ndarray) -> None:
    """Replace scores by exp(scores - PEAK), so that the largest for each row of data is 1."""
    for at in range(0, BLOCK, LANES):
        peak = splat(-np.inf)
        for state in range(len(scores)):
            candidate = load(scores, state, at)
            peak = where(candidate > peak, candidate, peak)
        store(scales, PEAK, at, peak)
    # In one loop, each step would wait for the last, and too few vectors would be under way at once.
    for state in range(len(scores)):
        for at in range(0, BLOCK, LANES):
            x = load(scores, state, at) - load(scales, PEAK, at)
            store(scales, _REMAINDER, at, exp_remainder(x))
            store(scores, state, at, exp_scale(x))
        for at in range(0, BLOCK, LANES):
            store(scores, state, at, load(scores, state, at) * small_exp(load(scales, _REMAINDER, at)))


@subroutine
def add_log_likelihood(block: Block, log_likelihood: np.ndarray, start: int) -> None:
    """Add the weighted sum of PEAK + log(TOTAL) to the lanes of log_likelihood[start]."""
    factors, _, scales = block
    total = splat(0.0)
    for at in range(0, BLOCK, LANES):
        total += load(factors, WEIGHT, at) * (load(scales, PEAK, at) + log(load(scales, TOTAL, at)))
    store(log_likelihood, start, 0, load(log_likelihood, start, 0) + total)
