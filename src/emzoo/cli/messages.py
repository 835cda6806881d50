"""What the command says: results on stdout, and the rest on stderr."""

import io
import json
import math
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from ..errors import DataError, FitWarning, ModelError
from .terms import reworded

INTERRUPTED = 130
MOST_NAMED = 20


@contextmanager
def engine(rows: Any = None, own_file: str | None = None) -> Iterator[None]:
    """Around a call into the library, or into the user's `own_file`, whose prints must not reach stdout."""
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore", FitWarning)  # the findings are told afterwards, from the fit
            yield
    except (DataError, ModelError) as error:
        raise error.saying(reworded(error.message, rows)) from error
    except Exception as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == own_file
        ]
        if isinstance(error, SyntaxError) and own_file is not None:
            raise ModelError(f"{error.filename}, line {error.lineno}: {error.msg}.") from error
        if not lines:
            raise
        raise ModelError(f"{own_file}, line {lines[-1]}: {type(error).__name__}: {error}") from error


@contextmanager
def guarded() -> Iterator[None]:
    """Around a whole command: bad input and Ctrl-C end it with one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy code page lacks ± or Chinese
    try:
        yield
    except (DataError, ModelError) as error:
        say(f"Error: {error}")
        raise typer.Exit(1) from None
    except MemoryError:
        say("Error: The memory ran out. Use fewer rows, columns or components.")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        say("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None


def say(message: str) -> None:
    """Tell the user. A file's text must not steer the terminal, so control characters are spelt out."""
    print(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda x: repr(x[0])[1:-1], message), file=sys.stderr)


def some(names: Sequence[str]) -> str:
    """Names for a message, cut short if they are many."""
    shown = ", ".join(names[:MOST_NAMED])
    return f"{shown} and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else shown


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    """Strict JSON, in which NaN and infinity are null."""
    print(json.dumps(_plain(value), allow_nan=False))
