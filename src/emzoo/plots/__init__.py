"""Matplotlib figures of fits, comparisons, selections and studies. `kinds_for` lists what can be drawn."""

from .comparisons import comparison_kinds, plot_comparison
from .fits import kinds_for, plot_fit
from .selections import plot_selection
from .studies import plot_study

__all__ = ["comparison_kinds", "kinds_for", "plot_comparison", "plot_fit", "plot_selection", "plot_study"]
