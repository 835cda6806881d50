"""What a fit, a comparison and a selection say about themselves, in a terminal and in a notebook."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd

from ..errors import ModelError
from ..inference.methods import METHODS
from ..models import DawidSkene
from ..results.classification import class_name
from ..results.fitted import Fitted
from ..results.several import CRITERIA, LEVEL, ComparisonRecord, SelectionRecord
from .document import PLUS_MINUS, Block, Column, Heading, Paragraph, Table
from .estimates import (
    INTERVAL_NAMES,
    WORK,
    Cell,
    abridged,
    axes_of,
    cells_of,
    estimate_text,
    interval_text,
    is_corrected,
    is_quick,
    number,
    quick_intervals,
    sites_of,
    spreads_with_legend,
)
from .tables import GOODNESS_MEANINGS, GOODNESS_NAMES, coefficient_blocks, statistic

MOST_ROWS = 60
MOST_COMPONENTS = 12
NO_LIKELIHOOD = "There is no log likelihood, AIC or BIC: the latents are not integrated out."
ONLY_A_BOUND = (
    "The latents cannot be integrated out exactly, so the log likelihood is a lower bound, and AIC and BIC "
    "are upper bounds."
)
SAMPLING_WEIGHTS = "The weights are sampling weights, scaled to a mean of 1."

CRITERION_NAMES = {
    **{name: GOODNESS_NAMES[name] for name in CRITERIA if name in GOODNESS_NAMES},
    "cv": "held-out log likelihood",
    "loo": "leave-one-out log density",
    "lrt": "bootstrap p-value",
}
_HEADERS = {
    "log_likelihood": "log lik.",
    "n_params": "params",
    **GOODNESS_NAMES,
    "lrt": "bootstrap p",
    "pareto_k": "Pareto k",
}
_FORMATS = {
    **dict.fromkeys(["value", "log_likelihood", "held_out", "evidence_gap"], ".4f"),
    **dict.fromkeys(["seconds", "gap", *GOODNESS_NAMES, "cv", "loo", "loo_error"], ".2f"),
    **dict.fromkeys(["steps", "n_params"], ",.0f"),
    **dict.fromkeys(["agreement", "lrt"], ".3f"),
    "pareto_k": ".2f",
}
_MEANINGS = {
    "value": "value is each method's own objective; only values of the same objective compare.",
    "held_out": "held out is the mean log predictive density of the test rows; higher is better.",
    "agreement": "agreement is the adjusted Rand index with {first}'s clustering: 1 is the same.",
    "gap": "gap is the largest distance of an estimate from {truth}'s, in posterior standard deviations.",
    "evidence_gap": "evidence gap is how far the ELBO falls short of the exact log evidence.",
}


def counted(n: float, noun: str) -> str:
    """A number with its noun, in the plural where that is due."""
    return f"{n:,.10g} {noun}{'' if n == 1 else 's'}"


def counted_units(fit: Fitted) -> str:
    """`n_rows`, which counts groups or items where the model gathers rows into them."""
    noun = (
        "group"
        if getattr(fit.model, "group", None)
        else "item"
        if isinstance(fit.model, DawidSkene)
        else "row"
    )
    return counted(fit.n_rows, noun)


def _grid(cells: Sequence[Cell], headers: Mapping[str, Any], text: Callable[[Any, Cell], str]) -> list[Block]:
    columns = [Column(header, [text(key, cell) for cell in cells]) for header, key in headers.items()]
    return [Table([Column("parameter", [cell.label for cell in cells], False), *columns])] if cells else []


def _legend(tables: Sequence[Block], meaning: str, is_cut: bool, whole: str) -> list[Block]:
    cells = [x for table in tables if isinstance(table, Table) for c in table.columns[1:] for x in c.cells]
    signs = {"?": "the value is on a boundary, or the data do not settle it", "0": "the value is fixed"}
    lines = [meaning] + [
        f"± {sign} means that {why}."
        for sign, why in signs.items()
        if any(cell.endswith(PLUS_MINUS + sign) for cell in cells)
    ]
    if is_cut:
        lines.append(f"Abridged: {whole} holds every estimate.")
    return [Paragraph(" ".join(lines), "note")]


def _fit_estimates(fit: Fitted, work: float, most: int) -> list[Block]:
    """Components stand side by side; what they share follows."""
    spreads, meaning = spreads_with_legend(fit, work)
    own = [site for site in sites_of(fit) if next(iter(axes_of(fit, site)), "") == "component"]
    k = max((len(fit.params[site]) for site in own), default=0)
    rows, are_rows_cut = abridged([cells_of(fit, site, skip=1) for site in own], most)
    shared, is_cut = abridged([cells_of(fit, site) for site in sites_of(fit) if site not in own], most)

    def tables(text: Callable[[str, tuple[int, ...]], str], header: str) -> list[Block]:
        def cell_text(first: tuple[int, ...], cell: Cell) -> str:
            is_absent = bool(first) and first[0] >= len(fit.params[cell.site])
            return "" if is_absent else text(cell.site, first + cell.place)

        components = {class_name(fit, j): (j,) for j in range(min(k, MOST_COMPONENTS))}
        return _grid(rows, components, cell_text) + _grid(shared, {header: ()}, cell_text)

    blocks = tables(partial(estimate_text, fit, spreads), "estimate")
    blocks += _legend(blocks, meaning, are_rows_cut or is_cut or k > MOST_COMPONENTS, "params")
    try:
        by, ends = quick_intervals(fit, work) if spreads else ("", {})
    except ModelError as error:  # an old file has none, and asking again would not help
        return blocks + [Paragraph(str(error), "note")] * (fit.task is not None)
    shown = tables(lambda site, place: interval_text(ends[site][place]), "interval") if ends else []
    return blocks + _section(f"95% intervals ({INTERVAL_NAMES.get(by)})", shown)


def _criteria(fit: Fitted, work: float) -> list[Block]:
    objective, value = fit.objective
    error = PLUS_MINUS + number(fit.elbo_error, 2) if fit.elbo_error else ""
    if fit.is_mcmc:
        objective = f"mean {objective}"
    scores = {objective: f"{value:.4f}{error}"}
    is_integrated = not math.isnan(fit.log_likelihood)
    if is_integrated:
        scores["log likelihood"] = f"{'at least ' * fit.is_bound}{fit.log_likelihood:.4f}"
    criteria = {"AIC": fit.aic, "BIC": fit.bic}
    with suppress(ModelError):
        if is_integrated and not fit.is_bound and is_quick(fit, "icl", work):
            criteria["ICL"] = fit.icl
    listed = ", ".join(f"{name} {x:.2f}" for name, x in criteria.items())
    absent = "" if "ICL" in criteria or fit.is_bound else " ICL was not computed."
    names = {"r_hat": "largest R-hat", "pareto_k": "largest Pareto k"}
    names |= {"ess": "least effective sample size", "ess_tail": "in the tails"}
    checks = {
        names.get(name, name.replace("_", " ")): f"{x:.3f}" if name in ("r_hat", "pareto_k") else f"{x:,.0f}"
        for name, x in fit.diagnostics.items()
        if name != "is_bound"
    }
    first, *rest = (", ".join(f"{name} {x}" for name, x in each.items()) for each in (scores, checks))
    verdict = f"{listed} (lower is better).{absent}" if is_integrated else NO_LIKELIHOOD
    lines = [f"{first}.", verdict, *(f"{line}." for line in rest if line)]
    return [Paragraph(line[0].upper() + line[1:]) for line in lines]


def _bounds(fits: Iterable[Fitted | None]) -> list[Block]:
    return [Paragraph(ONLY_A_BOUND, "note")] if any(fit and fit.is_bound for fit in fits) else []


def _weighting(fit: Fitted) -> list[Block]:
    return [Paragraph(SAMPLING_WEIGHTS)] if fit.weight_type == "sampling" else []


def _section(heading: str, blocks: Sequence[Block]) -> list[Block]:
    return [Heading(heading), *blocks] if blocks else []


def _findings(fits: Mapping[str, Fitted]) -> list[Block]:
    """`fits` are keyed by the words to put before their findings."""
    found = [
        Paragraph(f"{prefix}{finding.message} ({finding.code})", "warning")
        for prefix, fit in fits.items()
        for finding in fit.findings
    ]
    return _section("Findings", found)


def fit_title(fit: Fitted) -> Paragraph:
    """The model, and the method that fitted it."""
    engine = "Pyro's " if METHODS[fit.method].engine == "Pyro" else ""
    return Paragraph(f"{fit.name}, fitted by {engine}{fit.method}", "title")


def fit_blocks(
    fit: Fitted, work: float = WORK, most: int = MOST_ROWS, only_ratios: bool = True
) -> list[Block]:
    """A fit's summary with at most `most` rows to a table, and nothing that takes over `work`.

    With `only_ratios`, coefficients get a table of their own only if some are logarithms of ratios.
    """
    steps = counted(fit.n_iter, "draw" if fit.is_mcmc else "step")
    ending = f"Converged after {steps}" if fit.converged else f"Not converged after {steps}"
    outcome = "Summed exactly" if fit.method == "exact" else ending
    sizes = f"{counted_units(fit)}, {counted(fit.n_params, 'free parameter')}"
    return [
        fit_title(fit),
        Paragraph(f"{sizes}. {outcome}, in {fit.seconds:.2f} s."),
        *_weighting(fit),
        *_criteria(fit, work),
        *_bounds([fit]),
        *_fit_estimates(fit, work, most),
        *coefficient_blocks(fit, most, work, only_ratios),
        *_findings({"": fit}),
    ]


def _columns(table: pd.DataFrame) -> list[Column]:
    def text(name: str, x: Any) -> str:
        if isinstance(x, float) and math.isnan(x):
            return "-"
        if isinstance(x, bool):
            return "yes" if x else "no"
        return statistic(name, x) if name in GOODNESS_NAMES else format(x, _FORMATS.get(name, ""))

    return [
        Column(_HEADERS.get(name, name.replace("_", " ")), [text(name, x) for x in cells], name in _FORMATS)
        for name, cells in table.to_dict("list").items()
    ]


def comparison_blocks(comparison: ComparisonRecord, work: float = WORK, most: int = MOST_ROWS) -> list[Block]:
    """A comparison's summary. `work` and `most` are as in `fit_blocks`."""
    fits, table = comparison.fits, comparison.table
    first = next(iter(fits.values()))
    names = {"first": first.method, "truth": table["gap"].idxmin() if "gap" in table else None}
    columns = {}
    for method, fit in fits.items():
        columns[method] = fit, spreads_with_legend(fit, work / len(fits))
        if is_corrected(fit, work / len(fits)):  # the gap between the two spreads is the lesson
            raw = (
                fit.standard_errors("posterior"),
                "± is the mean-field spread itself, before that correction.",
            )
            columns[f"{method} (raw)"] = fit, raw
    sites = sites_of(first)
    cells, is_cut = abridged([cells_of(first, site) for site in sites], most)
    estimates = _grid(
        cells,
        {header: (fit, spreads) for header, (fit, (spreads, _)) in columns.items()},
        lambda column, cell: estimate_text(column[0], column[1], cell.site, cell.place),
    )
    spreads: dict[str, list[str]] = {}
    for method, (_, (_, legend)) in columns.items():
        spreads.setdefault(legend, []).append(method)
    meaning = " ".join(f"For {', '.join(methods)}: {text}" for text, methods in spreads.items())
    title = f"{first.name} on {counted_units(first)}, by {counted(len(fits), 'method')}"
    if table["converged"].all():
        table = table.drop(columns="converged")
    return [
        Paragraph(title, "title"),
        *_weighting(first),
        Table(_columns(table.reset_index())),
        *(Paragraph(text.format(**names), "note") for name, text in _MEANINGS.items() if name in table),
        *_bounds(fits.values()),
        Heading("Estimates"),
        *estimates,
        *_legend(estimates, meaning, is_cut, "estimates"),
        *_section("Notes", [Paragraph(note, "item") for note in comparison.notes]),
        *_findings({f"{method}: ": fit for method, fit in fits.items()}),
    ]


def candidate_blocks(selection: SelectionRecord) -> list[Block]:
    """The table of candidates, the rule of choice, and what went wrong with the others."""
    table, by = selection.table.reset_index(drop=True), selection.by
    best, direction = int(table["best"].argmax()), CRITERIA[by]
    names = [f"{'*' if i == best else ' '} {name}" for i, name in enumerate(table["model"])]
    shown = [x for x in table if x in _FORMATS and (x == by or table[x].notna().any())]
    if "g_squared" in shown and math.isnan(table["g_squared"][best]):  # only one class escapes its covariates
        shown = [x for x in shown if x not in ("g_squared", "chi_square", "residual_df")]
    further = [x for x in shown if x in GOODNESS_NAMES and x not in ("aic", "bic", "icl", by)]
    columns = [Column("  model", names, False), *_columns(table[[x for x in shown if x not in further]])]
    meanings = [GOODNESS_MEANINGS[x] for x in shown if x in GOODNESS_MEANINGS]
    if direction == "test":
        rule = f"Each candidate is tested against the one before, for as long as p is at most {LEVEL}."
    else:
        behind = (table[by] - table[by][best]).abs()
        columns.append(Column("behind", ["-" if math.isnan(x) else f"{x:.2f}" for x in behind]))
        rule = f"By {CRITERION_NAMES[by]}, {direction} is better; behind is the distance from the best."
        meanings += ["bootstrap p tests each candidate against the one before."] * ("lrt" in shown)
    remarks: list[Block] = []
    for name, codes, reason in table.loc[~table["best"], ["model", "findings", "reason"]].to_numpy():
        if reason:
            remarks.append(Paragraph(f"{name} was not fitted: {reason}", "item"))
        elif codes:
            remarks.append(Paragraph(f"{name} has findings: {codes}.", "item"))
    among = f"{counted(len(table), 'candidate')} on {counted_units(selection.best)}"
    return [
        Paragraph(f"Best by {CRITERION_NAMES[by]}: {selection.best.name}", "title"),
        Paragraph(f"{among}, fitted by {selection.best.method}."),
        *_weighting(selection.best),
        Table(columns, best),
        *[Table([columns[0], *_columns(table[further])], best)] * bool(further),
        Paragraph(" ".join(["* marks the choice.", rule, *meanings]), "note"),
        *_bounds(selection.fits),
        *_section("Other candidates", remarks),
    ]


def selection_blocks(selection: SelectionRecord, work: float = WORK) -> list[Block]:
    """The candidates, and the ratios and findings of the one chosen."""
    ratios = coefficient_blocks(selection.best, MOST_ROWS, work, only_ratios=True)
    return candidate_blocks(selection) + ratios + _findings({f"{selection.best.name}: ": selection.best})
