"""Notice a code such as 9999 that stands for a missing cell, where nobody has said that it does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

BLOCK = 2**20
KEPT = 500
"""So many of a block's values stand for it."""
FEW_CATEGORIES = 12
APART, FAR, VERY_FAR = 1.5, 3, 20
"""How many times the range of the other values a code lies beyond them."""
REPEATED = 3

_NINES = np.array([10.0**digits - 1 for digits in range(3, 11)])
_LONG = np.concatenate(
    [_NINES, _NINES - 1, _NINES - 2, _NINES + 0.9, _NINES + 0.99, _NINES / 9 * 8, _NINES / 9 * 7]
).round(2)
_CLEAR = np.concatenate([_LONG, -_LONG, [99, 99.9, 99.99, -9, -99, -99.9, -99.99, -999.25, -32768]])
_CLEAR = np.union1d(_CLEAR, _CLEAR[abs(_CLEAR) < 1e6].astype(np.float32))
_CODES = np.union1d(_CLEAR, [98, 97, 88, 77, -98, -97, -88, -77, -8, -7])
"""The added ones count only beside a clear code, or beside a run of categories."""
_CODE_SET = frozenset(_CODES.tolist())
FEW_CELLS = 2_000


def lacks_codes(data: Any) -> bool:
    """A quick test that a small table of numbers passes, unless it holds a value that could be a code."""
    if not isinstance(data, (np.ndarray, pd.DataFrame, pd.Series)) or data.size > FEW_CELLS:
        return False
    cells = data if isinstance(data, np.ndarray) else data.to_numpy()
    return cells.dtype.kind in "iuf" and _CODE_SET.isdisjoint(cells.ravel().tolist())


def _extreme(x: np.ndarray, pick: np.ufunc) -> np.ndarray:
    """Of each column. NumPy is slow along a short axis, so rows are laid side by side first."""
    rows = len(x) // 256 * 256
    if rows and x.flags.c_contiguous:
        x = np.vstack([pick.reduce(x[:rows].reshape(rows // 256, -1)).reshape(256, -1), x[rows:]])
    return pick.reduce(x)


def digests(x: np.ndarray) -> Iterator[np.ndarray]:
    """For each column of x, a few of its values that settle `codes_among`. Digests can be joined."""
    blocks = [x[start : start + BLOCK] for start in range(0, len(x), BLOCK)]
    ends = np.array([[_extreme(block, np.fmin), _extreme(block, np.fmax)] for block in blocks], dtype=float)
    is_suspect = np.isin(ends[:, 0], _CODES) | np.isin(ends[:, 1], _CODES)
    for j in range(x.shape[1]):
        pieces = [
            _distinct(block[:, j]) if has_code else np.r_[own, block[:: len(block) // KEPT + 1, j]]
            for block, own, has_code in zip(blocks, ends[:, :, j], is_suspect[:, j], strict=True)
        ]
        yield np.concatenate(pieces, dtype=float)


def _distinct(column: np.ndarray) -> np.ndarray:
    """Those at both ends and some between, each a few times if it is repeated."""
    values, counts = np.unique(column[column == column], return_counts=True)
    counts = counts.clip(max=REPEATED)
    counts[KEPT:-KEPT][np.arange(len(counts[KEPT:-KEPT])) % (len(values) // KEPT + 1) > 0] = 0
    return values.repeat(counts)


def codes_among(digest: np.ndarray, may_be_categories: bool) -> list[float]:
    """The values that look like a code, and stand far apart from all the others."""
    values, counts = np.unique(digest[np.isfinite(digest)], return_counts=True)
    if not len(values) or _CODE_SET.isdisjoint(values[[0, -1]].tolist()):
        return []
    is_code = np.isin(values, _CODES)
    body, codes = values[~is_code], values[is_code]
    if len(body) < 2:
        return []
    low, high = body[0], body[-1]
    gaps = np.maximum(codes - high, low - codes) / (high - low)
    is_few = len(body) <= FEW_CATEGORIES
    if is_few and (body % 1 == 0).all() and high - low < 1.25 * len(body):  # a run, perhaps with a hole
        return codes[(gaps > FAR) | ((codes < 0) & (low in (0, 1)))].tolist()
    if len(body) < 4 or (is_few and may_be_categories):
        return []
    # Among values that are never negative, the sign itself sets a code apart.
    is_far = (gaps > VERY_FAR) | ((low >= 0) & ((codes <= -99) | ((codes < 0) & (gaps > 0.5))))
    if not is_few:  # a short list of prices or doses has wide gaps
        # So has a heavy tail, but in proportion a code is further out than the tail is from the middle.
        ends = np.where(codes > 0, high, low)
        is_far |= (gaps > FAR) & (abs(codes) * np.median(abs(body)) > ends**2)
        is_far |= (gaps > APART) & ((counts[is_code] >= REPEATED) | (codes <= -99) | (codes > 9000))
    return codes[is_far].tolist() if np.isin(codes[is_far], _CLEAR).any() else []
