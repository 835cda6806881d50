"""A fit's parameters cell by cell: their labels, their spreads and their digits."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..inference.uncertainty.default import TOO_SLOW
from ..models import Model
from ..results.fitted import Fitted
from ..results.intervals import Spreads, default_errors, default_kind, named_intervals
from .document import PLUS_MINUS

WORK = 2e7
"""Past this many parameters times rows, standard errors and ICL are not computed unasked."""
WIDE = 60
"""Past so many parameters, they and not the overhead set the cost of a row."""
SWEEPS = 15
"""Where there is only a bound, each pass is an ascent of about so many."""
CHECK = 6
"""The passes for each parameter that it takes to check whether the likelihood is near quadratic."""
INTERVAL_NAMES = {"wald": "Wald", **{by: by for by in ("profile", "posterior", "linear-response")}}
ERROR_NAMES = {
    "information": "standard error",
    "sandwich": "sandwich standard error",
    "posterior": "posterior standard deviation",
    "linear-response": "posterior standard deviation, by linear response",
}


class Cell(NamedTuple):
    """One number of a site, and what a table calls it."""

    site: str
    place: tuple[int, ...]
    label: str


def sites_of(fit: Fitted) -> list[str]:
    """In the program's order, except that variances come last, though a conjugate prior draws them first."""
    return sorted(fit.params, key=lambda site: site.endswith("variances"))


def axes_of(fit: Fitted, site: str) -> dict[str, Any]:
    """Each axis's name and labels. A function of the user's own has neither."""
    if not isinstance(fit.model, Model):
        return {}
    return fit.model.axes().get(site, {"component": None} if fit.params[site].ndim else {})


def _is_symmetric(fit: Fitted, site: str) -> bool:
    if isinstance(fit.model, Model):
        return "other_column" in axes_of(fit, site)
    x = fit.params[site]
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2]
    return is_square and np.allclose(x, x.swapaxes(-1, -2), 1e-9, 0) and not np.allclose(x.sum(-1), 1)


def cells_of(fit: Fitted, site: str, skip: int = 0) -> Iterator[Cell]:
    """The cells over all but the first `skip` axes. A symmetric matrix gives its upper triangle."""
    shape, is_symmetric = fit.params[site].shape, _is_symmetric(fit, site)
    given: Sequence[Any] = [*axes_of(fit, site).values()] or [None] * len(shape)
    labels = [names or range(size) for names, size in zip(given, shape, strict=True)][skip:]
    to = "to " if skip and "next_component" in axes_of(fit, site) else ""
    for place in np.ndindex(shape[skip:]):
        if not is_symmetric or place[-2] <= place[-1]:
            inside = ", ".join(str(names[i]) for names, i in zip(labels, place, strict=True))
            yield Cell(site, place, f"{site}[{to}{inside}]" if place else site)


def abridged(sites: Sequence[Iterable[Cell]], most: int) -> tuple[list[Cell], bool]:
    """At most `most` cells, shared fairly among the sites; and whether any were left out."""
    heads = [list(islice(cells, most + 1)) for cells in sites]
    share = next((n for n in range(most, 2, -1) if sum(len(head[:n]) for head in heads) <= most), 2)
    kept = [cell for head in heads for cell in head[:share]][:most]
    return kept, len(kept) < sum(map(len, heads))


def _rows(fit: Fitted) -> float:
    if fit.task is None:
        return 0
    rows = max((len(x) for x in fit.task.args if getattr(x, "ndim", 0)), default=1)
    return rows if fit.task.partitions is None else math.inf


def is_quick(fit: Fitted, name: str, work: float) -> bool:
    """Whether asking the fit for `name` answers, or refuses, without a long wait."""
    rows, size = _rows(fit), max(1, fit.n_params)
    if name == "standard_errors" and rows:  # a pass for each parameter, each as long as there are parameters
        rows = (rows + size) * max(1, size / WIDE) * (SWEEPS if fit.is_bound else 1)
    return name in fit.remembered or rows * size <= work


def named_spreads(fit: Fitted, work: float = WORK, by: str | None = None) -> Spreads:
    """The errors and their kind. If linear response would take long, the posterior's own spread stands in."""
    is_slow = fit.method != "hard-em" and not is_quick(fit, "standard_errors", work)
    if by is None and is_slow and fit.draws is None:
        raise ModelError(
            "Standard errors take long on these data. Call standard_errors(), and they will be shown."
        )
    by = by or ("posterior" if is_slow else None)
    return Spreads(by, fit.standard_errors(by)) if by else default_errors(fit)


def spreads_of(fit: Fitted, work: float = WORK, by: str | None = None) -> tuple[dict[str, np.ndarray], str]:
    """The standard errors or posterior standard deviations; or none, and the reason."""
    try:
        return named_spreads(fit, work, by).values, ""
    except ModelError as error:
        return {}, str(error)


def is_corrected(fit: Fitted, work: float = WORK) -> bool:
    """Whether the spreads that are shown are not those of the fit's own draws, but linear response's."""
    return fit.draws is not None and named_spreads(fit, work).by == "linear-response"


def quick_intervals(fit: Fitted, work: float = WORK, level: float = 0.95) -> Spreads:
    """The default intervals, or an error if they would take long."""
    # A pass costs about a tenth of a unit for each row, and as much again for every ten parameters.
    passes = work / (_rows(fit) * (0.1 + fit.n_params / 100)) if fit.task else math.inf
    is_known = (None, level) in fit.remembered.get("spreads", ())
    if not is_known and default_kind(fit) != "posterior" and passes < CHECK * fit.n_params:
        raise ModelError(TOO_SLOW)
    return named_intervals(fit, level, passes=passes)


def estimates_table(fit: Fitted, by: str | None = None) -> pd.DataFrame:
    """A row for each parameter cell, with its `estimate` and its `spread` (NaN where there is none).

    >>> import emzoo
    >>> found = emzoo.fit(emzoo.models.GaussianMixture(1), emzoo.datasets.load("exercise-9.3"))
    >>> estimates_table(found).index.tolist()
    ['weights[0]', 'means[0, y]', 'covariances[0, y, y]']
    """
    spreads, _ = spreads_of(fit, by=by)
    cells = [cell for site in sites_of(fit) for cell in cells_of(fit, site)]
    rows = [
        (fit.params[site][place], spreads[site][place] if spreads else math.nan) for site, place, _ in cells
    ]
    labels = pd.Index([cell.label for cell in cells], name="parameter")
    return pd.DataFrame(rows, labels, ["estimate", "spread"], float)


def _exponent(x: float) -> int:
    return math.floor(math.log10(abs(x)))


def number(x: float, digits: int = 4, scale: float = math.nan) -> str:
    """At least `digits` significant digits, and enough to show two of `scale`.

    >>> number(1.7e9 + 0.25, scale=0.1), number(1.23456e-6), number(0.5)
    ('1700000000.25', '1.235e-06', '0.5000')
    """
    if not x or not math.isfinite(x):
        return f"{x + 0.0:g}"
    first = _exponent(float(f"{x:.{digits - 1}e}"))
    if 0 < scale < math.inf:
        digits = min(15, max(digits, first - _exponent(scale) + 2))
    return f"{x:.{max(0, digits - 1 - first)}f}" if -4 <= first < max(6, digits) else f"{x:.{digits - 1}e}"


def estimate_text(fit: Fitted, spreads: dict[str, np.ndarray], site: str, place: tuple[int, ...]) -> str:
    """An estimate with its spread. Without one, it has the digits that tell it from the other components'."""
    values = fit.params[site]
    x, spread = float(values[place]), float(spreads[site][place]) if spreads else math.nan
    if math.isnan(x):
        return "not estimated"
    is_probability = bool(place) and values[place[:-1]].min() >= 0 and np.isclose(values[place[:-1]].sum(), 1)
    if abs(x) < 1e-8 * (1 if is_probability and not spread > 0 else spread):
        x = 0.0  # what is left of a value that EM drives toward 0
    if spread > 1e-14 * abs(x):
        return number(x, scale=spread) + PLUS_MINUS + number(spread, 2)
    apart = float(np.ptp(np.moveaxis(values, 0, -1)[place[1:]])) if place else 0.0
    text = number(x, scale=apart / 10 if apart > 1e-12 * abs(x) else math.nan)
    if not spreads:
        return text
    return text + PLUS_MINUS + ("?" if math.isnan(spread) else "0")


def interval_text(ends: np.ndarray) -> str:
    """Both ends, with the digits that the width calls for."""
    low, high = map(float, ends)
    if not low < high:
        return "-"
    width = high - low if math.isfinite(high - low) else math.nan
    return " to ".join(number(0.0 if abs(x) < 1e-6 * width else x, 3, width) for x in (low, high))


def spreads_with_legend(fit: Fitted, work: float, by: str | None = None) -> tuple[dict[str, np.ndarray], str]:
    """What ± shows, and what that is; or nothing, and why."""
    try:
        found = named_spreads(fit, work, by)
    except ModelError as error:
        return {}, str(error)
    is_raw = fit.method == "vb" and found.by == "posterior"
    return found.values, f"± is one {ERROR_NAMES[found.by]}{', of mean field with no correction' * is_raw}."
