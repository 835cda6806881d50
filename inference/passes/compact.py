"""The same likelihood with less work: no padding, like columns as one factor, and repeated rows once."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from ..core import Part
from ..core.tensors import FLOAT, distinct, fingerprints, same

GLANCED_ROWS = 5000
MOST_DISTINCT = 0.8
"""Repeated rows are counted once only if that leaves at most this share of them."""


def compact(part: Part) -> Part:
    """Its rows are no longer the user's."""
    if part.role != "data":
        return part
    if not part.splits:
        return _without_padding(part) if part.has_value else part
    alike = defaultdict(list)
    for factor in part.factors:
        alike[factor.merge_key or factor.name].append(factor)
    part = dataclasses.replace(part, factors=[x.merged(rest) if rest else x for x, *rest in alike.values()])
    if part.weights is not None and (part.weights == 0).any():
        part = part.select(part.weights.nonzero()[:, 0])
    return _distinct_rows(part) if _has_repeats(part) else part


def _without_padding(part: Part) -> Part:
    """A latent that leads to no observation changes no likelihood, but would count in a path or a bound."""
    latents, rows = part.latents.without_padding(part.has_value, part.labelled_rows())
    if isinstance(rows, slice):
        return dataclasses.replace(part, latents=latents)
    if part.needs_rows:  # the program gives every row
        return part
    has_value = {factor: x[rows] for factor, x in part.has_value.items()}
    return dataclasses.replace(part.rearranged(latents, slice(None), rows), has_value=has_value)


def _columns(part: Part) -> Iterator[Tensor]:
    """Everything that varies by row, as vectors over the rows."""
    varying = [pair for factor in part.factors for pair in factor.row_tensors().values()]
    for x, axis in varying + [(x, 2) for x in part.labels.values()]:
        yield from x.movedim(axis, -1).flatten(0, -2)


def _has_repeats(part: Part) -> bool:
    """A cheap look at some rows, so that continuous data are never sorted."""
    hashes = fingerprints(_columns(part.take(slice(None, None, max(1, part.rows // GLANCED_ROWS)))))
    return hashes.dim() > 0 and len(hashes.unique()) < 0.95 * len(hashes)


def _distinct_rows(part: Part) -> Part:
    first, codes = distinct(fingerprints(_columns(part)))
    # Two rows may share a fingerprint.
    if len(first) > MOST_DISTINCT * len(codes) or not all(same(x, x[first][codes]) for x in _columns(part)):
        return part
    return part.select(first, codes.bincount(part.weights).to(FLOAT))
