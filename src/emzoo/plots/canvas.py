"""Figures, colours and safe labels. Nothing here touches pyplot's registry or rcParams unasked."""

import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from ..display.document import shortened
from ..errors import ModelError

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's palette, without the yellow, which is too faint on white."""
MARKERS = "os^DvPX*<>h"
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
GREY = "#c9cdd2"
WIDTH = 8.0
MOST_IN_LEGEND = 40
LETTERS_PER_INCH = 11.5
"""Of a heading, with some to spare for wide letters."""

Area = Figure | SubFigure


class Plot(Figure):
    """A figure that a notebook shows as a cell's value, though pyplot does not hold it."""

    def _repr_png_(self) -> bytes:
        return png(self)

    def show(self, warn: bool = True) -> None:
        """Hand the figure to pyplot, and open its window."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()


def png(figure: Figure, dpi: int = 100) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, metadata={"Software": None})
    return file.getvalue()


def new_figure(height: float = 4.8, width: float = WIDTH) -> Plot:
    return Plot((width, height), layout="constrained")


def panels(area: Area, count: int, across: int, **options: Any) -> list[Any]:
    """`count` axes in rows of at most `across`."""
    axes = list(area.subplots(rows_for(count, across), min(count, across), squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def rows_for(count: int, across: int) -> int:
    return math.ceil(count / across)


def colour(j: int) -> str:
    return COLOURS[j % len(COLOURS)]


def line(j: int) -> dict[str, Any]:
    """Series differ in their dashes or markers too, so colour is never the only cue."""
    return {"color": colour(j), "linestyle": DASHES[j % len(DASHES)]}


def mark(j: int) -> dict[str, Any]:
    return {"color": colour(j), "marker": MARKERS[j % len(MARKERS)]}


def legend(area: Area, axes: Iterable[Any], across: int = 4) -> None:
    """One legend below the panels, where it covers nothing, in as many columns as fit."""
    pairs = (zip(*ax.get_legend_handles_labels(), strict=True) for ax in axes)
    found = {label: handle for each in pairs for handle, label in each}
    if not found:
        return
    labels, handles = [*found][:MOST_IN_LEGEND], [*found.values()][:MOST_IN_LEGEND]
    title = first_of(len(labels), len(found), "series").strip() or None
    style: dict[str, Any] = {"frameon": False, "fontsize": 9, "handlelength": 3, "title_fontsize": 9}
    for most in range(across, 0, -1):
        rows = rows_for(len(labels), most)
        box = area.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=rows_for(len(labels), rows),
            title=title,
            **style,
        )
        if most == 1 or box.get_window_extent().width < 0.97 * area.bbox.width:
            break
        box.remove()
    if isinstance(area, Figure):  # the panels keep their room
        area.set_figheight(area.get_figheight() + 0.2 * max(0, rows - 2))
    for handle in box.legend_handles:
        if isinstance(handle, PathCollection):  # the points themselves may be tiny
            handle.set_sizes([30])


def heading(area: Area, text: str) -> None:
    """Wrapped to the figure's width."""
    width = int(LETTERS_PER_INCH * area.bbox.width / area.dpi)
    area.suptitle("\n".join(textwrap.fill(each, width) for each in text.split("\n")), fontsize=11)


def first_of(shown: int, total: int, things: str) -> str:
    """A note for a title, if only some of the things are shown."""
    return f" (the first {shown:,} of {total:,} {things})" if shown < total else ""


@cache
def _installed_fonts() -> list[str]:
    """Read from the disk, since matplotlib's own list misses fonts installed after it was made."""
    paths = (path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower())
    return sorted(paths, key=lambda path: ("bold" in path.lower(), "serif" in path.lower(), path))


@cache
def _covers(path: str, letters: frozenset[str]) -> bool:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return False
    return all(font.get_char_index(ord(letter)) for letter in letters)


def _default_font() -> str:
    return font_manager.findfont(font_manager.FontProperties())


def _font_for(text: str) -> str | None:
    letters = frozenset(text) - {"\n"}
    if _covers(_default_font(), letters):
        return _default_font()
    return next((path for path in _installed_fonts() if _covers(path, letters)), None)


def safe(text: object, otherwise: str, width: int = 40) -> str:
    """A user's text as a label: never mathematics, and `otherwise` if no installed font can draw it."""
    text = shortened(text, width)
    return text.replace("$", r"\$") if _font_for(text) else otherwise


def safe_all(texts: Iterable[object], noun: str, width: int = 40) -> list[str]:
    """As `safe`, numbering those that cannot be drawn."""
    return [safe(text, f"{noun} {i}", width) for i, text in enumerate(texts)]


def label_ticks(axis: Any, labels: Sequence[str], room: int) -> None:
    """Name the positions 0, 1, ... Labels that need more than `room` letters are slanted, and thinned."""
    places = range(0, len(labels), rows_for(len(labels), max(4, room // 3)))
    is_crowded = axis.axis_name == "x" and len(places) * (max(map(len, labels)) + 1) > room
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axis.set_ticks(places, [labels[i] for i in places], **slant)


def finish(figure: Figure) -> Figure:
    """Give the axes one style, and each text a font that has its letters."""
    for ax in figure.axes:
        ax.tick_params(labelsize=9)
        if ax.name != "3d":
            ax.spines[["top", "right"]].set_visible(False)
    for text in figure.findobj(Text):
        font = _font_for(text.get_text())
        if font not in (None, _default_font()):
            text.get_fontproperties().set_file(font)
    return figure


def chosen_kind(kind: str, kinds: Sequence[str], hint: str = "") -> str:
    if kind not in kinds:
        raise ModelError(f"There is no plot of kind {kind!r} here. Choose one of: {', '.join(kinds)}.{hint}")
    return kind
