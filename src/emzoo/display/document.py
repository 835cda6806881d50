"""A document is a list of blocks, written once and shown as terminal text or as HTML."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

WIDTH = 100
WIDEST_LABEL = 48
PLUS_MINUS = " ± "
GAP = "  "


class Heading(NamedTuple):
    text: str


class Paragraph(NamedTuple):
    text: str
    style: str = ""
    """Plain, or one of: title, warning, note, item."""


class Column(NamedTuple):
    header: str
    cells: Sequence[str]
    is_number: bool = True


class Table(NamedTuple):
    columns: Sequence[Column]
    """The first one labels the rows."""
    marked: int | None = None


Block = Heading | Paragraph | Table

STYLE = """
.emzoo { line-height: 1.45 }
.emzoo p { margin: .3em 0; max-width: 62em; overflow-wrap: anywhere }
.emzoo h2 { font-size: 1.1em; margin: 1.3em 0 .3em }
.emzoo .title { font-size: 1.15em; font-weight: 600 }
.emzoo .note { opacity: .75; font-size: .9em }
.emzoo .item { display: list-item; margin-left: 1.2em }
.emzoo .warning { border-left: 4px solid #e69f00; background: #e69f001f; padding: .3em .7em }
.emzoo .scroll { overflow-x: auto }
.emzoo table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums }
.emzoo table th, .emzoo table td { padding: .2em .7em; text-align: right; white-space: nowrap }
.emzoo table th { border-bottom: 1px solid #888 }
.emzoo table th[colspan] { text-align: center }
.emzoo table .text { text-align: left }
.emzoo table .error { text-align: left; padding-left: 0; opacity: .7 }
.emzoo tbody tr:nth-child(even) { background: #8881 }
.emzoo tbody tr.marked { font-weight: 600; background: #56b4e933 }
"""


def printable(text: object) -> str:
    """Control characters in a user's label would move the cursor, so they are spelt out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


def shortened(text: object, width: int) -> str:
    """Cut in the middle, since labels tend to differ at their ends."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    half = (width - 1) // 2
    return f"{chop_cells(text, half)[0]}…{chop_cells(text[::-1], half)[0][::-1]}"


def _wrapped(text: str, first: str) -> Iterator[str]:
    line, indent = first, " " * len(first)
    for word in printable(text).split():
        for piece in chop_cells(word, WIDTH - len(first)):
            if cell_len(line + piece) > WIDTH:
                yield line.rstrip()
                line = indent
            line += piece + " "
    yield line.rstrip()


def _padded(cells: Sequence[str], right: bool) -> list[str]:
    width = max(map(cell_len, cells), default=0)
    gaps = [" " * (width - cell_len(cell)) for cell in cells]
    return [gap + cell if right else cell + gap for gap, cell in zip(gaps, cells, strict=True)]


def _split(column: Column) -> tuple[list[str], list[str]]:
    """The estimates and their errors, which line up apart."""
    parts = [cell.partition(PLUS_MINUS) if column.is_number else (cell, "", "") for cell in column.cells]
    return [value for value, _, _ in parts], [sign + error for _, sign, error in parts]


def _column_lines(column: Column) -> list[str]:
    values, errors = _split(column)
    values = _padded([shortened(value, WIDEST_LABEL) for value in values], column.is_number)
    cells = [value + error for value, error in zip(values, _padded(errors, False), strict=True)]
    header, *cells = _padded([printable(column.header), *cells], column.is_number)
    return [header, "-" * cell_len(header), *cells]


def _stacked(column: Column) -> Column:
    """Each error on a line of its own, below its estimate."""
    pairs = zip(*_split(column), strict=True)
    return column._replace(cells=[cell for value, error in pairs for cell in (value, error.strip())])


def _bands(columns: Iterable[Column]) -> list[list[list[str]]]:
    """Columns that do not fit go on below, under the same labels."""
    labels, *others = map(_column_lines, columns)
    bands = [[labels]]
    for lines in others:
        if len(bands[-1]) > 1 and cell_len(GAP.join(each[0] for each in [*bands[-1], lines])) > WIDTH:
            bands.append([labels])
        bands[-1].append(lines)
    return bands


def _table_text(table: Table) -> str:
    bands = min(_bands(table.columns), _bands(map(_stacked, table.columns)), key=len)
    lines = ((GAP.join(row).rstrip() for row in zip(*band, strict=True)) for band in bands)
    return "\n\n".join("\n".join(filter(None, band)) for band in lines)


def as_text(blocks: Sequence[Block]) -> str:
    """The document, at most 100 columns wide.

    >>> print(as_text([Table([Column("name", ["身高"], False), Column("cm", ["170 ± 2"])])]))
    name       cm
    ----  -------
    身高  170 ± 2
    """
    text = ""
    for before, block in zip([None, *blocks], blocks, strict=False):
        is_apart = isinstance(block, Heading | Table) or isinstance(before, Table)
        text += "\n\n" if is_apart and not isinstance(before, Heading) else "\n"
        if isinstance(block, Table):
            text += _table_text(block)
        else:
            bullet = {"warning": "! ", "item": "- "}.get(getattr(block, "style", ""), "")
            text += "\n".join(_wrapped(block.text, bullet))
    return text.lstrip("\n")


def _table_html(table: Table) -> str:
    header, columns = "", []
    for column in table.columns:
        values, errors = _split(column)
        style = "" if column.is_number else ' class="text"'
        span = ' colspan="2"' if any(errors) else ""
        header += f"<th{style}{span}>{escape(column.header)}</th>"
        columns.append([f"<td{style}>{escape(printable(value))}</td>" for value in values])
        if span:
            columns.append([f'<td class="error">{escape(error.strip())}</td>' for error in errors])
    rows = "".join(
        ('<tr class="marked">' if i == table.marked else "<tr>") + "".join(cells) + "</tr>\n"
        for i, cells in enumerate(zip(*columns, strict=True))
    )
    return f'<div class="scroll"><table><thead><tr>{header}</tr></thead><tbody>\n{rows}</tbody></table></div>'


def _block_html(block: Block) -> str:
    if isinstance(block, Table):
        return _table_html(block)
    text = escape(printable(block.text))
    return f"<h2>{text}</h2>" if isinstance(block, Heading) else f'<p class="{block.style}">{text}</p>'


def as_html(blocks: Sequence[Block], style: str = STYLE) -> str:
    """The document as a fragment. Its classes stop a notebook from reading `$` as mathematics.

    >>> "&lt;b&gt;" in as_html([Paragraph("<b>")])
    True
    """
    sheets = [f"<style>{style}</style>"] if style else []
    body = "\n".join([*sheets, *map(_block_html, blocks)])
    return f'<div class="emzoo tex2jax_ignore mathjax_ignore">\n{body}\n</div>'
