"""The library's messages in the command line's terms: its options, and the file's row numbers."""

import ast
import shlex
from typing import Any

from ..errors import Speller, as_message
from .options import OPTIONS_OF_FIELDS

_FLAGS = OPTIONS_OF_FIELDS | {"sample_weight": "--weights", "prior_scale": "--set prior_scale=VALUE"}
_ADVICE = {
    "Choose the columns to use": "Choose the columns with --columns",
    "pass only those columns": "list them in --columns",
    "give it a numeric type": "give it a numeric type with --types",
    "GaussianMixture(1)": "gaussian with -k 1",
    "LatentClass with columns=": "latent-class with --types",
    "LatentClass": "latent-class",
}


class CommandSpeller(Speller):
    """Advice that the command has no counterpart for is left out."""

    def option(self, python: str) -> str:
        name, _, literal = python.partition("=")
        flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
        if not literal:
            return flag
        value = literal[1:-1]  # without its quotes or brackets
        if literal.startswith("{"):
            value = shlex.quote(",".join(f"{key}={x}" for key, x in ast.literal_eval(literal).items()))
        elif literal.startswith("["):
            value = value.replace(", ", ",") or '""'
        return f"{flag} {value}"

    def advice(self, python: str) -> str:
        return _ADVICE.get(python, "")


def reworded(text: str, rows: Any = None) -> str:
    """A message with the command's options, and with `rows`, the file's row numbers.

    >>> from emzoo.errors import Message
    >>> reworded(Message("Row {row} is odd. Use {option:method='map-em'}.", row=0), rows=[2, 3])
    'Row 2 is odd. Use --method map-em.'
    """
    message = as_message(text)
    if rows is not None:
        message = message.renumbered(lambda row: int(rows[row]) if row < len(rows) else row)
    return CommandSpeller().spell(message)
