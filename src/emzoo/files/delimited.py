"""Rows of cells from a CSV or TSV file."""

import codecs
import csv
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import chardet
import clevercsv
import pyarrow
import pyarrow.compute
import pyarrow.csv

from ..errors import DataError

SEPARATORS = ",;\t|"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
SAMPLE_LINES = 100
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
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


class Lines:
    """The text after its first `skip_rows` lines, to be split into rows of cells.

    >>> Lines("height;weight\\n182;77,5", 0, ";", None).rows()
    [['height', 'weight'], ['182', '77,5']]
    """

    def __init__(self, text: str, skip_rows: int, separator: str | None, decimal: str | None) -> None:
        self.text, self.skipped, self._end = text, skip_rows, 0
        sample = "\n".join(islice((x.rstrip("\r\n") for x in self._lines() if x.strip()), SAMPLE_LINES))
        self.separator = (
            _find_separator(sample, decimal) if separator is None else _named_separator(separator)
        )
        """None for a single column."""
        self._delimiter = self.separator or "\x1f"  # a control character that splits nothing
        self._is_spaced = self.separator == " " or f'{self.separator} "' in sample

    def _lines(self) -> Iterator[str]:
        for line in islice(LINE.finditer(self.text), self.skipped, None):
            self._end = line.end()
            yield line[0]

    def rows(self, most: float = math.inf) -> list[list[str]]:
        """From the first, up to so many that are not blank."""
        reader = csv.reader(
            self._lines(), delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True
        )
        rows: list[list[str]] = []
        try:
            for row in reader:
                rows.append(row)
                if not (most := most - bool("".join(row).strip())):
                    break
        except csv.Error as error:
            raise DataError(
                f"Row {self.skipped + len(rows) + 1} cannot be split into cells ({error}). "
                "Check its quotation marks, or pass --separator."
            ) from error
        return rows

    @property
    def has_more(self) -> bool:
        """Whether any text follows the rows that were last given."""
        return self._end < len(self.text)

    def rest(self, width: int) -> pyarrow.Table | None:
        """That text, split by Arrow. None unless each row has so many cells, quoted by the rules."""
        if self._is_spaced or not self._delimiter.isascii() or self.text.startswith("\ufeff", self._end):
            return None
        rest, mark = self.text[self._end :].encode(), f"\\x{ord(self._delimiter):02x}"
        cell, names = rf'(?:"(?:[^"]|"")*"|[^"{mark}\r\n][^{mark}\r\n]*|)', [*map(str, range(width))]
        if (is_quoted := b'"' in rest) and not pyarrow.compute.match_substring_regex(
            pyarrow.scalar(rest, pyarrow.large_binary()), rf"^{cell}(?:[{mark}\r\n]{cell})*$"
        ).as_py():
            return None
        try:
            return pyarrow.csv.read_csv(
                pyarrow.BufferReader(rest),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=is_quoted, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string())),
            )
        except pyarrow.ArrowInvalid:
            return None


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
