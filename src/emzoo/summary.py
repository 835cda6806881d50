"""Summaries of fits, comparisons and selections, for a terminal and for a notebook."""

from .display.blocks import comparison_blocks, fit_blocks, selection_blocks
from .display.document import as_html, as_text
from .display.estimates import WORK, estimates_table
from .results.fitted import Fitted
from .results.several import ComparisonRecord, SelectionRecord

__all__ = [
    "comparison_html",
    "comparison_text",
    "estimates_table",
    "fit_html",
    "fit_text",
    "selection_html",
    "selection_text",
]

NOTEBOOK_WORK = WORK / 10
"""A notebook shows a value unasked, so it waits for less."""


def fit_text(fit: Fitted) -> str:
    """The criteria, the estimates with their errors, and the findings, in 100 columns.

    >>> import emzoo
    >>> found = emzoo.fit(emzoo.models.GaussianMixture(2), emzoo.datasets.load("exercise-9.3"))
    >>> fit_text(found).splitlines()[2]
    'Log likelihood -71.0634.'
    """
    return as_text(fit_blocks(fit))


def fit_html(fit: Fitted) -> str:
    """As `fit_text`, for a notebook."""
    return as_html(fit_blocks(fit, NOTEBOOK_WORK))


def comparison_text(comparison: ComparisonRecord) -> str:
    """Each method's objective and cost, and the estimates side by side, in 100 columns."""
    return as_text(comparison_blocks(comparison))


def comparison_html(comparison: ComparisonRecord) -> str:
    """As `comparison_text`, for a notebook."""
    return as_html(comparison_blocks(comparison, NOTEBOOK_WORK))


def selection_text(selection: SelectionRecord) -> str:
    """The candidates with their criteria, and why any was not fitted, in 100 columns."""
    return as_text(selection_blocks(selection))


def selection_html(selection: SelectionRecord) -> str:
    """As `selection_text`, for a notebook."""
    return as_html(selection_blocks(selection, NOTEBOOK_WORK))
