"""The tables of a paper: as DataFrames, and as blocks of a document."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..results.classification import average_posteriors, class_name, classification
from ..results.coefficients import coefficient_sites, with_ratios
from ..results.contingency import bivariate_residuals
from ..results.fitted import Fitted
from ..results.goodness import goodness
from ..results.intervals import intervals, normal_quantile
from ..results.three_step import ThreeStepRecord
from .document import Block, Column, Heading, Paragraph, Table
from .estimates import (
    INTERVAL_NAMES,
    WORK,
    Cell,
    cells_of,
    is_quick,
    number,
    quick_intervals,
    sites_of,
    spreads_of,
)

MOST_PAIRS = 10
MOST_ITEMS = 60
MOST_CLASSES = 12
GOODNESS_NAMES = {
    "aic": "AIC",
    "bic": "BIC",
    "sabic": "SABIC",
    "caic": "CAIC",
    "icl": "ICL",
    "relative_entropy": "entropy",
    "smallest_class": "smallest",
    "g_squared": "G²",
    "chi_square": "χ²",
    "residual_df": "df",
}
GOODNESS_MEANINGS = {
    "relative_entropy": "entropy is relative: 1 if every row's class is certain.",
    "smallest_class": "smallest is the least share of a class.",
    "g_squared": "G² and χ² are over the complete rows; they are tests only if df is well below the rows.",
}


def _estimates(fit: Fitted, cells: Iterable[Cell], level: float, by: str | None = None) -> pd.DataFrame:
    normal_quantile(level)
    errors = ends = {}
    with suppress(ModelError):  # the method has none, or they were not saved
        errors = fit.standard_errors()
        ends = intervals(fit, level, "posterior" if fit.draws else "wald")
    if ends:  # a fit that has the cheapest kind has the others, or says why not
        ends = intervals(fit, level, by)
    rows = [
        (label, fit.params[site][place], errors[site][place] if errors else math.nan)
        + (tuple(ends[site][place]) if ends else (math.nan, math.nan))
        for site, place, label in cells
    ]
    return pd.DataFrame(rows, columns=["parameter", "estimate", "error", "low", "high"])


def estimates(fit: Fitted, level: float = 0.95) -> pd.DataFrame:
    """See `Fit.estimates`."""
    return _estimates(fit, (cell for site in sites_of(fit) for cell in cells_of(fit, site)), level)


def coefficients(fit: Fitted, level: float = 0.95, by: str | None = None) -> pd.DataFrame:
    """See `Fit.coefficients`."""
    if not (kinds := coefficient_sites(fit)):
        raise ModelError.of(
            "{name} has no formula, covariates, or coefficients of a logit or a log rate. estimates() has "
            "its parameters, and three_step() relates its classes to covariates.",
            name=fit.name,
        )
    cells = [cell for site in kinds for cell in cells_of(fit, site)]
    return with_ratios(_estimates(fit, cells, level, by), [kinds[x.site] for x in cells], fit.draws is None)


def statistic(name: str, x: float) -> str:
    """One of the values of `goodness`."""
    if math.isnan(x):
        return "-"
    if abs(x) >= 1e9 and name in ("chi_square", "residual_df"):
        return f"{x:.2e}"
    return format(
        x, {"residual_df": ",.0f", "relative_entropy": ".3f", "smallest_class": ".3f"}.get(name, ".2f")
    )


def _p_value(x: float) -> str:
    return "<0.001" if x < 0.001 else f"{x:.3f}"


def _table(
    frame: pd.DataFrame, headers: Mapping[str, str] | None = None, **texts: Callable[..., str]
) -> Table:
    columns, texts = [], {"p_value": _p_value, "df": "{}".format, **texts}
    for name, cells in frame.items():
        is_number, text = pd.api.types.is_numeric_dtype(cells), texts.get(name, number)
        shown = [("-" if math.isnan(x) else text(x)) if is_number else str(x) for x in cells]
        columns.append(Column(({"p_value": "p"} | {**(headers or {})}).get(name, name), shown, is_number))
    return Table(columns)


def _coefficient_table(table: pd.DataFrame, ratio: str) -> Table:
    """The interval is the ratio's, where there is one."""
    dropped = ["low", "high"] if ratio else ["ratio", "ratio_low", "ratio_high"]
    headers = {"ratio": f"{ratio} ratio", "ratio_low": "low", "ratio_high": "high"}
    return _table(table.drop(columns=[*dropped, "kind"], errors="ignore"), headers)


def coefficient_blocks(fit: Fitted, most: int, work: float, only_ratios: bool) -> list[Block]:
    """A table for each kind of coefficient; nothing if there are none, or if they have no errors yet."""
    kinds = {}
    with suppress(ModelError):
        kinds = coefficient_sites(fit) if is_quick(fit, "standard_errors", work) else {}
    if not (any(kinds.values()) if only_ratios else kinds) or not spreads_of(fit, work)[0]:
        return []
    try:
        asked, kind = None, quick_intervals(fit, work).by
    except ModelError:
        asked = kind = "wald"
    table = coefficients(fit, by=asked)
    note = (
        f"low and high bound a 95% {INTERVAL_NAMES[kind]} interval"
        + ", of the ratio where there is one" * any(table.kind)
        + "."
    )
    note += " p tests against 0." * ("p_value" in table)
    note += " Abridged: coefficients() holds them all." * (len(table) > most)
    tables = [_coefficient_table(rows, str(kind)) for kind, rows in table[:most].groupby("kind", sort=False)]
    return [Heading("Coefficients"), *tables, Paragraph(note, "note")]


def _class_blocks(fit: Fitted, task: Any) -> list[Block]:
    table = average_posteriors(fit, classification(fit, task, None))
    if not 1 < len(table) <= MOST_CLASSES:
        return []
    names = [class_name(fit, j) for j in range(len(table))]
    columns = [
        Column("assigned to", names, False),
        Column("rows", [f"{x:,.1f}".removesuffix(".0") for x in table["rows"]]),
        *(
            Column(name, ["-" if math.isnan(x) else f"{x:.3f}" for x in cells])
            for name, cells in zip(["share", *names], table.to_numpy().T[1:], strict=True)
        ),
    ]
    note = "The rows that are most probably in each component, and their mean probability of being in each."
    return [Heading("Average posterior probabilities"), Table(columns), Paragraph(note, "note")]


def _residual_blocks(fit: Fitted, task: Any) -> list[Block]:
    if max((np.prod(x.shape[1:]) for x in task.args if hasattr(x, "shape")), default=0) > MOST_ITEMS:
        return []
    pairs = bivariate_residuals(fit, task)
    note = (
        f"The largest {min(len(pairs), MOST_PAIRS)} of {len(pairs):,}. A residual is χ² over df. One well "
        "above 1 shows an association that the classes do not explain."
    )
    table = _table(pairs[:MOST_PAIRS], GOODNESS_NAMES, residual="{:.2f}".format, chi_square="{:.2f}".format)
    return [Heading("Bivariate residuals"), table, Paragraph(note, "note")]


def goodness_blocks(fit: Fitted, work: float = WORK) -> list[Block]:
    """The fit statistics, the classification and the largest residuals, as far as the model has them."""
    blocks: list[Block] = []
    if not is_quick(fit, "goodness", work):
        return blocks
    with suppress(ModelError):
        found = {name: x for name, x in goodness(fit).items() if not math.isnan(x)}
        columns = [Column(GOODNESS_NAMES[name], [statistic(name, x)]) for name, x in found.items()]
        meanings = ["The criteria are better when lower.", *filter(None, map(GOODNESS_MEANINGS.get, found))]
        blocks += [Heading("Goodness of fit"), Table(columns), Paragraph(" ".join(meanings), "note")] * bool(
            found
        )
    for section in (_class_blocks, _residual_blocks) if blocks and fit.task else ():
        with suppress(ModelError):
            blocks += section(fit, fit.task)
    return blocks


def three_step_blocks(found: ThreeStepRecord) -> list[Block]:
    """Its tables."""
    how = f"with the {found.correction.upper()} correction" if found.correction else "uncorrected"
    blocks: list[Block] = [Paragraph(f"Three-step estimates, {how}", "title")]
    if found.coefficients is not None:
        blocks += [Heading("Class membership"), _coefficient_table(found.coefficients, "odds")]
    if found.outcomes is not None:
        blocks += [Heading("Outcomes"), _table(found.outcomes)]
    if len(found.tests):
        tests = _table(found.tests, {"wald": "Wald χ²"}, wald="{:.2f}".format)
        blocks += [Heading("Tests that the classes do not differ"), tests]
    note = f"Intervals hold {100 * found.level:g}%. Errors are the sandwich's."
    return [*blocks, Paragraph(note, "note")]
