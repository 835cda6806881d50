"""What the command says: results on stdout, the rest on stderr, in the command line's own terms."""

import io
import json
import math
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from ..errors import DataError, FitWarning, ModelError

INTERRUPTED = 130
MOST_NAMED = 20
_OPTIONS = "method|covariance|emission|device|guide|by|site|model|response|missing"
# Words that are also plain English are replaced only in the phrases where they name an option.
_PHRASES = {
    "sample_weight": "--weights",
    "weight_type": "--weight-type",
    "max_iter": "--max-iter",
    "batch_size": "--batch-size",
    "max_components": "-k",
    "Raise starts": "Raise --starts",
    "Leave out starts": "Leave out --starts",
    "out init": "out --init",
    "give init": "give --init",
    "Choose the columns to use": "Choose the columns with --columns",
    "GaussianMixture(1)": "gaussian with -k 1",
    "or give it a numeric type": "or give it a numeric type with --types",
    "LatentClass with columns=": "latent-class with --types",
    "with LatentClass": "with latent-class",
    "out of columns=": "out of --types",
    "give prior_scale": "give --set prior_scale=VALUE",
    "pass only those columns": "list them in --columns",
    "missing=[]": '--missing ""',
}
# Python's advice, with the command's in its place.
_ADVICE = {
    r"missing=\[([^\]]+)\]": lambda found: f"--missing {found[1].replace(', ', ',')}",
    r"columns=\{'([^']*)': '(\w+)'\}": lambda found: f"--types {shlex.quote(f'{found[1]}={found[2]}')}",
    r": table\.melt\(.*?its index": lambda found: "",
    r" If its labels are measurements, use astype\(float\)\.": lambda found: "",
    r"If they are numbers, convert.*": lambda found: "Leave it out, with --columns.",
}
# Quoted text comes first, and is left alone: it may be a column's name.
_PYTHON_TERM = re.compile(
    rf"(?P<quoted>(?<![\w=])'[^']*'(?!\w))"
    rf"|\b(?P<option>{_OPTIONS})=(?:'(?P<value>[\w:-]+)'|(?=[ .]))"
    rf"|\b(?P<phrase>{'|'.join(map(re.escape, _PHRASES))})(?!\w)"
    r"|\b(?P<rows>[Rr]ows? )(?P<places>\d+(?:, \d+)*)\b"
)


def reworded(message: str, rows: Sequence[int] | None = None) -> str:
    """An engine's message with the command's options, and with `rows`, the file's row numbers.

    >>> reworded("Row 0 is odd. Use method='map-em', or raise max_iter.", rows=[2, 3])
    'Row 2 is odd. Use --method map-em, or raise --max-iter.'
    """

    def replacement(found: re.Match[str]) -> str:
        if found["option"]:
            return f"--{found['option']} {found['value'] or ''}".strip()
        if found["phrase"]:
            return _PHRASES[found["phrase"]]
        places = [int(place) for place in found["places"].split(", ")] if found["places"] else []
        if places and rows is not None and max(places) < len(rows):
            return found["rows"] + ", ".join(str(rows[place]) for place in places)
        return found[0]

    for pattern, advice in _ADVICE.items():
        message = re.sub(pattern, advice, message)
    return _PYTHON_TERM.sub(replacement, message)


@contextmanager
def engine(rows: Sequence[int] | None = None, own_file: str | None = None) -> Iterator[None]:
    """Around a call into the library, or into the user's `own_file`, whose prints must not reach stdout."""
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore", FitWarning)  # the findings are told afterwards, from the fit
            yield
    except (DataError, ModelError) as error:
        raise type(error)(reworded(str(error), rows)) from error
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
