"""One self-contained page: the data used, the estimates, the findings and the plots."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .display.blocks import candidate_blocks, comparison_blocks, counted, counted_units, fit_blocks, fit_title
from .display.document import STYLE, Block, Column, Heading, Paragraph, Table, as_html, printable
from .display.estimates import number
from .display.studies import study_blocks
from .display.tables import goodness_blocks
from .files import atomic_write
from .inputs.arguments import as_argument
from .models import HiddenMarkov, Model
from .models.support.formats import is_dask, is_table
from .models.support.named_columns import NamedColumns
from .models.support.series import TimeSeries
from .models.support.tables import by_name, frame
from .plots import comparison_kinds, kinds_for, plot_comparison, plot_fit, plot_selection, plot_study
from .plots.canvas import png
from .results.fitted import Fitted
from .results.several import ComparisonRecord, SelectionRecord
from .results.studies import StudyRecord
from .version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure


MOST_ROWS = 300
"""A page has room for more estimates and columns than a terminal."""

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PAGE_STYLE = """
body { font-family: system-ui, sans-serif; color: #1c2126; background: white;
  max-width: 68em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em; overflow-wrap: anywhere }
.emzoo h2 { font-size: 1.2em; margin-top: 1.6em; border-bottom: 1px solid #d5d9dd }
.emzoo table { font-size: .93em }
figure { margin: 1.5em 0; break-inside: avoid }
img { width: 100%; max-width: 50em }
figcaption, footer { color: #59626b; font-size: .9em; max-width: 55em }
footer { margin-top: 3em }
"""
_CAPTIONS = {
    "density": "The fitted distribution, over a histogram of the data.",
    "scatter": "The rows, marked by their most probable component.",
    "pairs": "The rows in each pair of columns, marked by their most probable component.",
    "3d": "The rows in three dimensions, marked by their most probable component.",
    "profiles": "What each class tends to answer in each column.",
    "confusion": "How often each rater gives each rating, for each true class.",
    "regression": "Each component's line, with the rows marked by their most probable component.",
    "response": "The response against each term, with each component's mean.",
    "effects": "Each coefficient, as an odds or rate ratio where it is the logarithm of one.",
    "covariates": "The probability of each component, or of each move, against each covariate.",
    "shrinkage": "Each group's effects: from its own rows alone, and as the model draws them toward 0.",
    "trajectories": "Each class's mean response, over the groups marked by their most probable class.",
    "words": "Each topic's most probable words.",
    "blocks": "The edges sorted by block, and the probability of an edge between each pair of blocks.",
    "regimes": "The series marked by its most probable path, and each component's probability at each step.",
    "transitions": "The probability of moving from each component to each next one.",
    "loadings": "How strongly each column follows each factor.",
    "items": "The probability of each item's answers at each ability.",
    "level": "The series, under its level given all the steps.",
    "states": "The first columns with their fitted means, and the first states given all the steps.",
    "scores": "The posterior means of a continuous latent.",
    "convergence": "The method's objective at each step.",
    "posterior": "Each parameter's posterior, or its estimate with a 95% interval.",
}
_COMPARISON_CAPTIONS = {
    "convergence": "How quickly each method settles. Objectives differ, so lower is not a better fit.",
    "density": "What each method fitted, over the data.",
    "posterior": "Each parameter by each method: a curve is a posterior; a line or marker, an estimate.",
}


def _used_columns(fit: Fitted) -> list[tuple[str, pd.Series]]:
    """The columns of the data that the model read, under their names."""
    model, data, columns = fit.model, tuple(fit.binding.cleaned(fit.data or ())), []
    names: Sequence[Any] = [None] * len(data)
    if isinstance(model, Model):
        data = model.check_inputs(data)
        names = [fit.binding.columns or None] * len(data)
    if isinstance(model, NamedColumns) and model.named_columns:
        table = pd.concat(map(model.table, model.sequences(data[0])))
        return [(name, table[name]) for name in dict.fromkeys([*fit.binding.columns, *model.named_columns])]
    for each, own in zip(data, names, strict=True):
        if isinstance(model, HiddenMarkov | TimeSeries):
            each = pd.concat([frame(sequence, own) for sequence in model.sequences(each)])
        if not isinstance(model, Model) and isinstance(each, list | tuple):
            each = as_argument(each)
        if (isinstance(model, Model) or is_table(each)) and np.ndim(each):
            table = frame(by_name(each, own) if np.ndim(each) < 3 else np.reshape(each, (len(each), -1)))
            is_named = not isinstance(table.columns, pd.RangeIndex)
            columns += [(str(name) if is_named else "", values) for name, values in table.items()]
    return columns


def _contents(values: pd.Series) -> str:
    seen = values.dropna()
    if not len(seen) or not pd.api.types.is_any_real_numeric_dtype(seen):
        return counted(seen.nunique(), "distinct label")
    low, high = float(seen.min()), float(seen.max())
    ends = (
        f"{x:.0f}" if x.is_integer() and abs(x) < 1e15 else number(x, scale=high - low) for x in (low, high)
    )
    return " to ".join(ends)


def _data_blocks(fit: Fitted, notes: Sequence[str]) -> list[Block]:
    blocks: list[Block] = [Heading("Data used"), *map(Paragraph, notes)]
    if fit.data is None or fit.task is None or fit.task.partitions is not None or any(map(is_dask, fit.data)):
        why = "A saved fit does not keep its data" if fit.data is None else "The data were read in parts"
        names = ", ".join(fit.binding.columns[:MOST_ROWS])
        rows = counted_units(fit)
        if names:
            rows += f", in the columns {names}"
        return [*blocks, Paragraph(f"{rows}. {why}, so missing cells are not counted here.")]
    columns = _used_columns(fit)
    missing, shown = [int(values.isna().sum()) for _, values in columns], columns[:MOST_ROWS]
    rows = counted(max((len(values) for _, values in columns), default=0), "row")
    size = f"{rows} and {counted(len(columns), 'column')}, with {counted(sum(missing), 'missing cell')}."
    if fit.weight_type == "sampling":
        size += " They have sampling weights."
    elif fit.task.weights is not None:
        size += f" They are weighted, and the weights sum to {float(fit.task.weights.sum()):,.10g}."
    table = [
        Column("column", [str(i) for i in range(len(shown))], False),
        Column("name", [name for name, _ in shown], False),
        Column("values", [_contents(values) for _, values in shown], False),
        Column("missing", [f"{count:,}" for count in missing[:MOST_ROWS]]),
    ]
    return [*blocks, Paragraph(size), Table([column for column in table if any(column.cells)])]


def _fit_section(fit: Fitted, heading: str) -> list[Block]:
    _, *blocks = fit_blocks(fit, most=MOST_ROWS, only_ratios=False)
    all_clear: list[Block] = [Heading("Findings"), Paragraph("The fit raised no warnings.")]
    blocks += [] if fit.findings else all_clear
    return [Heading(heading), *blocks, *goodness_blocks(fit)]


def _fit_figures(fit: Fitted) -> list[tuple["Figure", str]]:
    """The model's own plot; its transitions and effects; its posterior if it has one; and its convergence."""
    first, *others = kinds_for(fit)
    wanted = {
        "transitions": True,
        "loadings": True,
        "effects": True,
        "covariates": True,
        "posterior": fit.draws is not None,
        "convergence": fit.n_iter > 1,
    }
    return [(plot_fit(fit, kind=kind), _CAPTIONS[kind]) for kind in [first, *filter(wanted.get, others)]]


def _image(figure: "Figure", caption: str) -> str:
    source = "data:image/png;base64," + base64.b64encode(png(figure, dpi=150)).decode()
    return f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>'


def _page(title: Block, source: str, blocks: Sequence[Block], figures: Iterable[tuple["Figure", str]]) -> str:
    assert isinstance(title, Paragraph)
    words = escape(printable(f"{source}: {title.text}" if source else title.text))
    images = "\n".join(_image(figure, escape(caption)) for figure, caption in figures)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{words}</title>
<style>{STYLE}{_PAGE_STYLE}</style>
</head>
<body>
<h1>{words}</h1>
{as_html([*blocks, Heading("Plots")], style="")}
{images}
<footer>Made by emzoo {__version__}.</footer>
</body>
</html>
"""


def fit_page(fit: Fitted, notes: Sequence[str] = (), source: str = "") -> str:
    """A fit's report. `notes` are lines about where the data came from, and `source` is their file's name.

    >>> import emzoo
    >>> found = emzoo.fit(emzoo.models.GaussianMixture(1), emzoo.datasets.load("faithful"))
    >>> "272 rows and 2 columns, with 0 missing cells." in fit_page(found)
    True
    """
    return _page(
        fit_title(fit), source, _data_blocks(fit, notes) + _fit_section(fit, "Estimates"), _fit_figures(fit)
    )


def comparison_page(comparison: ComparisonRecord, notes: Sequence[str] = (), source: str = "") -> str:
    """A comparison's report. The rest is as for `fit_page`."""
    first, kinds = next(iter(comparison.fits.values())), comparison_kinds(comparison)
    title, *blocks = comparison_blocks(comparison, most=MOST_ROWS)
    figures = [] if "density" in kinds else [(plot_fit(first), _CAPTIONS[kinds_for(first)[0]])]
    figures += [(plot_comparison(comparison, kind), _COMPARISON_CAPTIONS[kind]) for kind in kinds]
    return _page(title, source, [*_data_blocks(first, notes), Heading("Methods"), *blocks], figures)


def selection_page(selection: SelectionRecord, notes: Sequence[str] = (), source: str = "") -> str:
    """A selection's report, with that of the chosen fit. The rest is as for `fit_page`."""
    best, (title, *candidates) = selection.best, candidate_blocks(selection)
    blocks = [
        *_data_blocks(best, notes),
        Heading("Candidates"),
        *candidates,
        *_fit_section(best, "The chosen model"),
    ]
    return _page(
        title,
        source,
        blocks,
        [(plot_selection(selection), "The criterion of each candidate."), *_fit_figures(best)],
    )


def study_page(study: StudyRecord) -> str:
    """A simulation study's report."""
    title, *blocks = study_blocks(study, MOST_ROWS)
    return _page(title, "", blocks, [(plot_study(study), "How each method did over the replicates.")])


def write_page(html: str, path: str | PathLike[str] | None) -> str:
    """Write the page whole or not at all, if there is a path, and return it."""
    if path is not None:
        with atomic_write(path) as draft:
            draft.write_text(html, encoding="utf-8", errors="replace")
    return html
