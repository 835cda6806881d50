"""The `emzoo` command. docs/command-line.md is its manual."""

from collections.abc import Sequence


def main(args: Sequence[str] | None = None) -> None:
    """Run one command, by default from `sys.argv`, and exit with its status.

    >>> main(["fit", "gaussian", "faithful", "-k", "2"])  # doctest: +SKIP
    """
    from .commands import app

    app(args, prog_name="emzoo")
