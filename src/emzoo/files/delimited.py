"""Rows of cells from a CSV or TSV file."""

import codecs
import csv
import io
from itertools import islice
from pathlib import Path

import chardet
import clevercsv

from ..errors import DataError

SEPARATORS = ",;\t|"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
SAMPLE_LINES = 100
# A table has few words to go by, and each further candidate makes the common ones likelier to be mistaken.
ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 gb18030 cp932 cp949".split()  # noqa: SIM905


def read_text(path: Path, encoding: str | None) -> tuple[str, str | None]:
    """A file's text, and its encoding unless that is UTF-8."""
    raw = path.read_bytes()
    if not raw:
        raise DataError("The file is empty.")
    encoding = encoding or chardet.detect(raw, max_bytes=len(raw), include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise DataError("This is not a text, Excel or Parquet file. If it is text, pass its --encoding.")
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise DataError(f"--encoding {encoding} is unknown. Try utf-8, utf-16, cp1252 or gbk.") from error
    except UnicodeError as error:
        raise DataError(f"The text cannot be decoded ({error}). Pass the right --encoding.") from error
    return text, None if codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig") else encoding


def split_rows(
    text: str, skip_rows: int, separator: str | None, decimal: str | None
) -> tuple[list[list[str]], str | None]:
    """The rows after the first `skip_rows`, and their separator (None for a single column).

    >>> split_rows("height;weight\\n182;77,5", 0, ";", None)
    ([['height', 'weight'], ['182', '77,5']], ';')
    """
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
