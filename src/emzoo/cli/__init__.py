"""The `emzoo` command. docs/command-line.md is its manual."""

import atexit
import gc
from collections.abc import Sequence


def main(args: Sequence[str] | None = None) -> None:
    """Run one command, by default from `sys.argv`, and exit with its status.

    >>> main(["fit", "gaussian", "faithful", "-k", "2"])  # doctest: +SKIP
    """
    if args is None:  # the process is ours: spare it the search for cycles among all that torch defines
        gc.set_threshold(200_000, 10, 100)
        atexit.register(gc.freeze)
    from .commands import app

    app(args, prog_name="emzoo")
