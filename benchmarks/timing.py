"""Timing on a fixed number of threads, and results as Markdown tables."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits

THREADS = 2


@contextmanager
def on_threads() -> Iterator[None]:
    torch.set_num_threads(THREADS)
    with threadpool_limits(THREADS):
        yield


def timed(work: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The shortest of a few runs, since noise only ever adds; and the first run's result."""
    runs = []
    for _ in range(repeats):
        began = time.perf_counter()
        runs.append((work(), time.perf_counter() - began))
    return min(seconds for _, seconds in runs), runs[0][0]


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
