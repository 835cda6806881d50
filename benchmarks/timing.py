"""Timing on a fixed number of threads, and results as Markdown tables.

With `--cpu` a benchmark runs on one thread and counts processor time, which suits a busy machine.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

BY_CPU = "--cpu" in sys.argv
THREADS = 1 if BY_CPU else 2


@contextmanager
def on_threads() -> Iterator[None]:
    torch.set_num_threads(THREADS)
    with threadpool_limits(THREADS):
        yield


def chosen(names: Collection[str]) -> list[str]:
    """The names on the command line, or else all."""
    asked = [word for word in sys.argv[1:] if word != "--cpu"]
    if unknown := set(asked) - set(names):
        sys.exit(f"Not known: {', '.join(sorted(unknown))}. Choose among: {', '.join(names)}.")
    return [name for name in names if name in asked or not asked]


def clock() -> float:
    """The process's own clock would do, but it counts in ticks while a timer is set on it."""
    return time.thread_time() + sum(os.times()[2:4]) if BY_CPU else time.perf_counter()


def timed(work: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The shortest of a few runs, since noise only ever adds; and the first run's result."""
    began = clock()
    result, seconds = work(), [clock() - began]
    for _ in range(repeats - 1):
        began = clock()
        work()  # a result that was kept would make each run touch new memory
        seconds.append(clock() - began)
    return min(seconds), result


def measured(work: Callable[[], Any]) -> tuple[float, float]:
    """The seconds of one run, and the megabytes by which it raised the resident size. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return timed(work, 1)[0], megabytes("VmHWM") - before


def megabytes(key: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1e3


def python(*args: Any, **environment: str) -> str:
    """What a new interpreter prints. It can import the benchmarks."""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS), "PYTHONPATH": path} | environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, as the peers do
    done = subprocess.run([sys.executable, *map(str, args)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1e3 * seconds:.3g} ms"


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
