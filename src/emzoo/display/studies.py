"""A simulation study's summary."""

import math

import pandas as pd

from ..results.studies import StudyRecord
from .blocks import MOST_ROWS, counted
from .document import PLUS_MINUS, Block, Column, Heading, Paragraph, Table
from .estimates import number

HEADERS = {"rmse": "RMSE", "held_out_loss": "held-out loss"}
SHARES = ("coverage", "failures", "unconverged")
MOST_CAUSES = 3
MEANING = (
    "± is one Monte Carlo error. Bias, RMSE and width pool the parameters, each in its own unit; bias is the "
    "mean size of theirs. Width and seconds are medians. Held-out loss is the true log density of a new row "
    "less the fit's; lower is better."
)


def _columns(table: pd.DataFrame, names: list[str]) -> list[Column]:
    def text(name: str, x: float, error: float) -> str:
        if math.isnan(x):
            return "-"
        value, spread = (f"{x:.1%}", f"{error:.1%}") if name in SHARES else (number(x, 3), number(error, 2))
        return value + (PLUS_MINUS + spread if math.isfinite(error) else "")

    return [
        Column(HEADERS.get(name, name), [text(name, *x) for x in table[[name, f"{name}_error"]].to_numpy()])
        for name in names
    ]


def _failures(study: StudyRecord) -> list[Block]:
    firsts = study.runs.dropna(subset="failure").drop_duplicates("method").drop_duplicates("failure")
    said = firsts[["method", "replicate", "failure"]].to_numpy()[:MOST_CAUSES]
    return [Paragraph(f"{method} failed on replicate {i}: {why}", "item") for method, i, why in said]


def study_blocks(study: StudyRecord, most: int = MOST_ROWS) -> list[Block]:
    """The title comes first. At most so many parameters are listed, the least covered first if that cuts."""
    table, cells = study.table, study.parameters.reset_index()
    methods, count = Column("method", list(table.index), False), study.runs["replicate"].nunique()
    costs = ["held_out_loss", "seconds", *(name for name in SHARES[1:] if table[name].any())]
    blocks: list[Block] = [
        Paragraph(
            f"{study.name} on {counted(count, 'replicate')} of {counted(study.n_rows, 'row')}", "title"
        ),
        Paragraph(f"Coverage and width are those of {100 * study.level:g}% intervals."),
        Table([methods, *_columns(table, ["coverage", "width", "bias", "rmse"])]),
        Table([methods, *_columns(table, costs)]),
        Paragraph(MEANING, "note"),
    ]
    if len(cells):
        shown, truths = study.least_covered(most), cells.groupby("parameter")["truth"].first()
        columns = [Column("parameter", shown, False), Column("truth", [number(truths[x]) for x in shown])]
        for method, own in cells.groupby("method", sort=False):
            (coverage,) = _columns(own.set_index("parameter").loc[shown], ["coverage"])
            columns.append(coverage._replace(header=str(method)))
        rest = f" ({len(shown)} of {len(truths)}, the least covered)" if len(shown) < len(truths) else ""
        blocks += [Heading(f"Coverage by parameter{rest}"), Table(columns)]
    notes = [*(Paragraph(note, "item") for note in study.notes), *_failures(study)]
    return [*blocks, Heading("Notes"), *notes] if notes else blocks
