"""A document is a list of blocks, written once and shown as terminal text or as HTML."""

import io
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Literal, NamedTuple

import rich.table
from rich.align import Align
from rich.cells import cell_len, chop_cells
from rich.console import Console, RenderableType
from rich.rule import Rule
from rich.text import Text

WIDTH = 100
WIDEST_LABEL = 48
PLUS_MINUS = " ± "
GAP = 2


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


def _console(width: int = 10_000) -> Console:
    """Of a fixed size, so that the text is the same in every terminal and notebook."""
    return Console(file=io.StringIO(), width=width, height=1, force_jupyter=False, legacy_windows=False)


def _rendered(layout: RenderableType, console: Console) -> str:
    lines = (
        "".join(piece.text for piece in line).rstrip() for line in console.render_lines(layout, pad=False)
    )
    return "\n".join(filter(None, lines))


def _paragraph_text(text: str, bullet: str) -> str:
    grid = rich.table.Table.grid(*(rich.table.Column(overflow="fold") for _ in range(2 if bullet else 1)))
    grid.add_row(*map(Text, filter(None, [bullet, " ".join(printable(text).split())])))
    return _rendered(grid, _console(WIDTH))


def plain_table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of words in columns, with no rule and no limit on the width."""
    grid = rich.table.Table.grid(padding=(0, GAP))
    for row in rows:
        grid.add_row(*map(Text, row))
    return _rendered(grid, _console())


def _split(column: Column) -> tuple[list[str], list[str]]:
    """The estimates and their errors, which line up apart."""
    parts = [cell.partition(PLUS_MINUS) if column.is_number else (cell, "", "") for cell in column.cells]
    return [value for value, _, _ in parts], [sign + error for _, sign, error in parts]


def _laid_out(column: Column) -> rich.table.Table:
    """The header, a rule, and the cells."""
    side: Literal["left", "right"] = "right" if column.is_number else "left"
    values, errors = _split(column)
    parts = [Text("\n".join(shortened(value, WIDEST_LABEL) for value in values), justify=side)]
    cells, layout = rich.table.Table.grid(), rich.table.Table.grid()
    cells.add_row(*parts, *([Text("\n".join(errors))] if any(errors) else []))
    for row in Text(printable(column.header), justify=side), Rule(characters="-"), Align(cells, side):
        layout.add_row(row)
    return layout


def _stacked(column: Column) -> Column:
    """Each error on a line of its own, below its estimate."""
    pairs = zip(*_split(column), strict=True)
    return column._replace(cells=[cell for value, error in pairs for cell in (value, error.strip())])


def _bands(columns: Iterable[Column], console: Console) -> list[list[rich.table.Table]]:
    """Columns that do not fit go on below, under the same labels."""
    labels, *others = map(_laid_out, columns)
    bands, used = [[labels]], (margin := console.measure(labels).maximum)
    for column in others:
        width = GAP + console.measure(column).maximum
        if len(bands[-1]) > 1 and used + width > WIDTH:
            bands.append([labels])
            used = margin
        bands[-1].append(column)
        used += width
    return bands


def _table_text(table: Table) -> str:
    console, texts = _console(), []
    for band in min(_bands(table.columns, console), _bands(map(_stacked, table.columns), console), key=len):
        grid = rich.table.Table.grid(padding=(0, GAP))
        grid.add_row(*band)
        texts.append(_rendered(grid, console))
    return "\n\n".join(texts)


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
            text += _paragraph_text(block.text, bullet)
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
