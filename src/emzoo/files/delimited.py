"""Rows of cells from a CSV or TSV file."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

import chardet
import clevercsv

from ..errors import DataError

SEPARATORS = ",;\t|"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
SAMPLE_LINES = 100
# Unicode is recognised with certainty. A table has too few words to tell the older encodings apart.
SURE_ENCODING = 0.8


def read_delimited(
    path: Path, encoding: str | None, skip_rows: int, separator: str | None, decimal: str | None
) -> tuple[list[list[str]], str | None]:
    """The rows after the first `skip_rows`, and their separator (None for a single column).

    >>> read_delimited(Path("people.csv"), None, 0, None, None)  # doctest: +SKIP
    ([['height', 'weight'], ['182', '77,5']], ';')
    """
    text = _decode(path.read_bytes(), encoding)
    lines = list(islice(io.StringIO(text, newline=""), skip_rows, None))
    sample = "\n".join(islice((line.rstrip("\r\n") for line in lines if line.strip()), SAMPLE_LINES))
    separator = _find_separator(sample, decimal) if separator is None else _named_separator(separator)
    reader = csv.reader(
        lines,
        delimiter=separator or "\x1f",  # a control character that splits nothing
        skipinitialspace=separator == " " or f'{separator} "' in sample,
        strict=True,
    )
    rows: list[list[str]] = []
    try:
        rows.extend(reader)
    except csv.Error as error:
        raise DataError(
            f"Row {skip_rows + len(rows) + 1} cannot be split into cells ({error}). "
            "Check its quotation marks, or pass --separator."
        ) from error
    return rows, separator


def _decode(raw: bytes, encoding: str | None) -> str:
    try:
        return raw.decode(encoding or _find_encoding(raw)).removeprefix("\ufeff")
    except LookupError as error:
        raise DataError(f"--encoding {encoding} is unknown. Try utf-8, utf-16, cp1252 or gbk.") from error
    except UnicodeError as error:
        raise DataError(f"The text cannot be decoded ({error}). Pass the right --encoding.") from error


def _find_encoding(raw: bytes) -> str:
    if not raw:
        raise DataError("The file is empty.")
    guess = chardet.detect(raw, max_bytes=len(raw), prefer_superset=True)
    encoding = guess["encoding"]
    if encoding is None:
        raise DataError("This is not a text, Excel or Parquet file. If it is text, pass its --encoding.")
    if guess["confidence"] < SURE_ENCODING and encoding != "utf-8":
        words = re.search(r"\w{0,20}[^\x00-\x7f].{0,20}", raw.decode(encoding, errors="replace"))
        reading = f"As {encoding} it reads {words[0].strip()!r}. " if words else ""
        raise DataError(
            f"The encoding is uncertain. {reading}"
            f"Pass --encoding {encoding.lower()} if that is right, or else another, "
            "such as utf-8, cp1252 (Western Windows) or gbk (Chinese Windows)."
        )
    return encoding


def _find_separator(sample: str, decimal: str | None) -> str | None:
    candidates = [candidate for candidate in SEPARATORS if candidate != decimal]
    dialect = clevercsv.Sniffer().sniff(sample.replace("\0", ""), delimiters=candidates)  # it rejects NUL
    if dialect is None:
        raise DataError("It is unclear what separates the cells. Pass --separator.")
    return dialect.delimiter or None


def _named_separator(name: str) -> str:
    separator = SEPARATOR_NAMES.get(name.lower(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise DataError(f"--separator must be one character, 'tab' or 'space', not {name!r}.")
    return separator
