"""Sharing work between plain threads. Numba's own pool is not safe to enter from several threads at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def split(count: int, shares: int, multiple: int = 1) -> list[slice]:
    """Cut range(count), at multiples of `multiple`, into between one and `shares` nearly equal slices."""
    units = -(-count // multiple)
    shares = max(1, min(shares, units))
    edges = [units * share // shares * multiple for share in range(shares + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def map_in_threads(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Run each task in a thread of its own, the first in the caller's."""
    if len(tasks) < 2:
        return [function(task) for task in tasks]
    with ThreadPoolExecutor(len(tasks)) as pool:
        others = [pool.submit(function, task) for task in tasks[1:]]
        return [function(tasks[0]), *(future.result() for future in others)]
