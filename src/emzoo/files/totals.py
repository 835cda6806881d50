"""Rows that sum up other rows, and so are no observations."""

import numpy as np
import pandas as pd

from .cells import matches
from .kinds import is_numeric
from .table import without

SUBTOTAL = r"(?i:sub[- ]?total|zwischensumme|sous-total|小计|小計)[:：]?"
SUMMARY = (
    r"(?i:(?:\S+ )?total[se]?|total \S+|sum|summe|gesamt|insgesamt|suma|totaal|итого|всего|mean|average"
    r"|[合总總共] *[计計]|总和|平均值?|합계)[:：]?(?: *[(（].*)?"
)
CLOSING_ROWS = 3
# Whole numbers that add up to less than this may well do so by chance: 0, 1, 2, 0, 3.
TELLING_SUM = 20


def totals_rows(text: pd.DataFrame, numbers: pd.DataFrame) -> dict[int, str]:
    """The totals rows of a table without blank rows: position to reason.

    >>> numbers = pd.DataFrame({"x": [10, 25, 30, 65]})
    >>> totals_rows(numbers.astype("string"), numbers)
    {3: 'it equals the sum of the rows above'}
    """
    found: dict[int, str] = {}
    for name in text:
        found |= _labelled_rows(text[name], numbers)
    rest = without(numbers, found)
    if len(rest) and _is_total(rest.iloc[-1], rest.iloc[:-1]):
        found[rest.index[-1]] = "it equals the sum of the rows above"
    return dict(sorted(found.items()))


def may_end_in_total(numbers: pd.DataFrame) -> bool:
    """Whether the last row equals the column sums, be it only by chance.

    >>> may_end_in_total(pd.DataFrame({"x": [1, 0, 2, 3]}))
    True
    """
    last = numbers.iloc[-1].dropna()
    above = numbers.iloc[:-1][last.index]
    return bool((_addends(above) >= 2).any() and np.allclose(last, above.sum(), rtol=1e-9, atol=0))


def _labelled_rows(text: pd.Series, numbers: pd.DataFrame) -> dict[int, str]:
    """A label alone proves little, since "Total" and "Average" are also answers and names."""
    if (words := text[numbers[text.name].isna()]).empty:
        return {}
    is_subtotal = matches(words, SUBTOTAL)
    labels = words[is_subtotal | matches(words, SUMMARY)]
    counts = labels.value_counts()
    among_numbers = is_numeric(text, numbers[text.name])
    ends = {*text.index[:1], *text.index[-CLOSING_ROWS:]}
    # The totals of groups are few; a label on a third of the rows is a category.
    may_close_groups = 3 * len(labels) <= len(text)
    found, group_start = {}, 0
    for position, label in labels.items():
        if (
            among_numbers
            or is_subtotal[position]
            or (position in ends and counts[label] == 1)
            or (may_close_groups and may_end_in_total(numbers.loc[group_start:position]))
        ):
            found[position] = f"it is labelled {label!r}"
        group_start = position + 1
    return found


def _is_total(last: pd.Series, above: pd.DataFrame) -> bool:
    """Whether at least half of a row's numbers are column sums, one of them beyond coincidence."""
    last = last.dropna()
    above = above[last.index]
    # A total far above every addend is allowed the rounding of the cells as they were displayed.
    tolerance = np.where(last.abs() > 3 * above.abs().max(), 1e-3, 1e-9)
    is_sum = (last - above.sum()).abs() <= tolerance * last.abs()
    is_telling = (_addends(above) >= 3) & ((last.abs() >= TELLING_SUM) | (last % 1 != 0))
    return bool((is_sum & is_telling).any() and is_sum.mean() >= 0.5)


def _addends(numbers: pd.DataFrame) -> pd.Series:
    return (numbers.abs() > 0).sum()
