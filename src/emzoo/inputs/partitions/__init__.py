"""Data too large for memory, as partitions that are loaded one at a time. Each kind has its own file."""

from collections.abc import Sequence
from typing import Any

from ...models.support.formats import is_dask
from .mapped import is_large_map, mapped_source
from .source import NO_WEIGHT, Source, renumbered

__all__ = ["NO_WEIGHT", "Source", "partitioned", "renumbered"]


def partitioned(data: Sequence[Any], weights: Any = None, may_map: bool = True) -> Source | None:
    """The inputs cut as the first Dask collection or large memory map is. None if there is neither."""
    if (leader := next(filter(is_dask, data), None)) is not None:
        from .lazy import dask_source  # Dask is an extra

        return dask_source(leader, data, weights)
    if may_map and (leader := next(filter(is_large_map, data), None)) is not None:
        return mapped_source(leader, data, weights)
    return None
