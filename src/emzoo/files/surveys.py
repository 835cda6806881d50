"""What survey tools add to a table: further header rows, and columns about the response itself."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import DataError
from .cells import is_missing, is_number
from .kinds import DATE, OPEN_ENDED, RANGE
from .layout import Row, extent, sample
from .units import split_unit

IMPORT_ID = re.compile(r"""\{\s*["']ImportId["']""")
SUBHEADINGS = {"Response", "Open-Ended Response"}
QUESTION = re.compile(r"\S[?？]|\S+(?:\s+\S+){3}")
METADATA = re.compile(
    "(start|end|recorded)date|status|ipaddress|progress|durationinseconds|finished|externalreference"
    "|(response|respondent|collector)id|recipient(email|(last|first)name)|location(latitude|longitude)"
    "|distributionchannel|userlanguage|qrecaptchascore"
)
# Any table may have a status, a start date and an end date.
LEAST_METADATA = 5


def _key(cell: Any) -> str:
    return re.sub(r"[\W_]", "", str(cell)).casefold()


def metadata_columns(names: Sequence[str]) -> list[str]:
    """The columns that a survey tool adds to the answers, if this is such an export.

    >>> metadata_columns(["status", "progress", "Q1"])
    []
    """
    found = [name for name in names if METADATA.fullmatch(_key(name))]
    return found if len(found) >= LEAST_METADATA and any(_key(x).endswith("id") for x in found) else []


def has_subheadings(rows: Sequence[Row]) -> bool:
    """Whether the second row is SurveyMonkey's, below a first that may be narrow enough to seem a title."""
    if len(rows) < 3 or extent(rows[0]) < 2:
        return False
    marks = [cell for cell in map(str, rows[1]) if cell in SUBHEADINGS]
    # One alone may be the name of a column, below a title, unless it stands beside the ids' empty cell.
    is_marked = len(marks) > 1 or (bool(marks) and not rows[1][0] and bool(rows[0][0]))
    return is_marked and all(SUBHEADINGS.isdisjoint(map(str, row)) for row in sample(rows[2:]))


def count_header_rows(rows: Sequence[Row], row_number: int) -> int:
    """How many rows the header takes, given that it starts with the first, the file's `row_number`.

    >>> count_header_rows([["Q1", "Q2"], ["How old are you?", "How tall?"], ["31", "182"], ["45", "161"]], 1)
    2
    """
    for count, row in enumerate(rows[1:3], start=2):
        if any(IMPORT_ID.match(str(cell)) for cell in row):
            return count
    if has_subheadings(rows):
        return 2
    if len(rows) < 4 or any(map(is_number, rows[0])) or not (labels := _labels_above_answers(rows)):
        return 1
    repeats = sum(_key(a) == _key(b) != "" for a, b in zip(rows[0], rows[1], strict=False))
    questions = {label for label in labels if QUESTION.search(label)}
    # Two long answers that nobody else gave are likelier than three.
    are_questions = len(questions) > 2 or (len(labels) > 1 and any(map(_is_asked, labels)))
    if repeats > 1 or are_questions:
        return 2
    if len(set(labels)) > 1 or questions:
        raise DataError(
            f"Row {row_number + 1} ({', '.join(labels[:5])}) is unlike the rows below it. "
            f"Pass --header-rows 2 if it is part of the header, --skip-rows {row_number} if it holds the "
            "column names, or --header-rows 1 if it is data."
        )
    return 1


def _is_asked(cell: str) -> bool:
    return len(cell) > 1 and cell.endswith(("?", "？"))


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(re.fullmatch(f"{DATE}|{OPEN_ENDED}|{RANGE}", cell) or split_unit(cell))


def _labels_above_answers(rows: Sequence[Row]) -> list[str]:
    """The second row's words above numbers or recurring answers; none, if any of its cells is like data."""
    below, labels = sample(rows[2:]), []
    for place, cell in enumerate(str(cell).strip() for cell in rows[1]):
        if is_missing(cell):
            continue
        if _is_value(cell):
            return []
        answers = [
            str(row[place]).strip() for row in below if place < len(row) and not is_missing(row[place])
        ]
        if cell in answers and (len(set(answers)) > 1 or len(answers) == len(below)):
            return []  # but a tick box's label is also its only answer
        least = 1.5 if _is_asked(cell) else 5
        are_values = 2 * sum(map(_is_value, answers)) > len(answers)
        if cell not in answers and (are_values or len(answers) >= least * len(set(answers)) > 0):
            labels.append((place, cell))
    is_recurring = any(place < len(row) and row[place] == cell for row in rows[2:] for place, cell in labels)
    return [] if is_recurring else [cell for _, cell in labels]
