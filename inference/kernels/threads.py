"""Sharing work between plain threads. Numba's own pool is not safe to enter from several threads at once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

_SWITCHING = threading.Lock()
_OWN = threading.local()


def split(count: int, shares: int, multiple: int = 1) -> list[slice]:
    """Cut range(count), at multiples of `multiple`, into between one and `shares` nearly equal slices."""
    units = -(-count // multiple)
    shares = max(1, min(shares, units))
    edges = [units * share // shares * multiple for share in range(shares + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def map_in_threads(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Run the tasks side by side, the first in the caller's thread."""
    if len(tasks) < 2:
        return [function(task) for task in tasks]
    standing = getattr(_OWN, "pool", None)
    with nullcontext(standing) if standing else ThreadPoolExecutor(len(tasks)) as pool:
        others = [pool.submit(function, task) for task in tasks[1:]]
        return [function(tasks[0]), *(future.result() for future in others)]


def kernel_threads() -> int:
    """As many as the caller has given torch."""
    return getattr(_OWN, "threads", None) or torch.get_num_threads()


@contextmanager
def cores_for_kernels() -> Iterator[None]:
    """Keep threads waiting for the kernels, and run this thread's torch on one core. After each tiny
    operation its idle workers would otherwise spin for milliseconds, on the cores that the kernels need.
    """
    with ExitStack() as undo:
        with _SWITCHING:
            threads = torch.get_num_threads()
            if threads > 1 and torch.backends.openmp.is_available():
                undo.callback(vars(_OWN).clear)
                undo.callback(torch.set_num_threads, threads)
                _OWN.threads, _OWN.pool = threads, undo.enter_context(ThreadPoolExecutor(threads - 1))
                torch.set_num_threads(1)
                # That also set the default for new threads, which another thread can put back.
                _OWN.pool.submit(torch.set_num_threads, threads).result()
        yield
