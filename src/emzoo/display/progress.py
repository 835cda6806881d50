"""A progress line on stderr, for work that turns out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE = 1.0
"""Seconds of work before anything is shown, unless progress was asked for."""


@contextmanager
def progress_bar(
    label: str, show: bool | None, total: int | None = None, unit: str = "steps"
) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. With `show` None, only a terminal gets the bar."""
    if not (show or (show is None and sys.stderr is not None and sys.stderr.isatty())):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    out_of = f"/{total}" if total else ""
    count = "{task.completed}" + f"{out_of} {unit}"
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn(count),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=Console(stderr=True), transient=not show, redirect_stdout=False)
    task, due = bar.add_task(label, total=total), time.monotonic() + (0 if show else PATIENCE)
    with ExitStack() as shown:

        def step() -> None:
            bar.advance(task)
            if not bar.live.is_started and time.monotonic() >= due:
                shown.enter_context(bar)

        yield step
