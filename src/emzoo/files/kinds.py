"""Which columns hold no measurements: identifiers, dates, text, or nothing."""

import re

import pandas as pd

from .cells import matches

INDEX_HEADING = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__")
ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid)|id[ _.-].*)|.*[a-z](ID|Id)|.*(编号|序号|学号|工号|編號)")
# These also name measurements (a heat index, nitric oxide), so the values must agree.
POSSIBLE_ID_NAME = re.compile(
    r"(?i)(.*[ _.-])?(no|nr|key|code)\.?|#|index|idx|row|number|obs|case|subject|participant|respondent"
    r"|(row|case|serial|record|patient|subject|customer|order|account|student|phone)[ _.-]?(number|num|id)?"
)
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm]|Z|[-+]\d\d:?\d\d)?"
_DAY = (
    r"\d{4}[-/年]\d{1,2}(?:[-/月]\d{1,2}日?|月)?|\d{1,2}[-/]\d{1,2}[-/]\d{2,4}|\d{1,2}\.\d{1,2}\.\d{2}(?:\d\d)?"
    r"|\d{4}\.\d{1,2}\.\d{1,2}|(?:\d{1,2}[- ][A-Za-z]{3,9}|[A-Za-z]{3,9} \d{1,2}),?[- ]\d{2,4}"
)
DATE = f"(?:{_DAY})(?:[ T]{_CLOCK})?|{_CLOCK}"
COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
FEW_CATEGORIES = 20


def is_numeric(text: pd.Series, numbers: pd.Series) -> bool:
    """Whether a column is meant to hold numbers: at least half of its values are.

    >>> is_numeric(pd.Series(["1", "2", "tall"]), pd.Series([1, 2, None]))
    True
    """
    return bool(2 * numbers.count() >= text.count())


def reason_to_leave_out(heading: str, text: pd.Series, numbers: pd.Series, allow_text: bool) -> str | None:
    """Why a column that nobody asked for stays out of a fit, or None if it belongs there.

    >>> years = pd.Series(range(1900, 2007))
    >>> reason_to_leave_out("year", years.astype("string"), years, allow_text=False)
    'running numbers'
    """
    text = text.dropna()
    if text.empty:
        return "empty"
    if ID_NAME.fullmatch(heading.strip()) and not (numbers % 1 > 0).any():
        return "an identifier, by its name"
    if matches(text, DATE).mean() > 0.5 or matches(text, COMPACT_DATE).all():
        return "dates or times"
    if is_numeric(text, numbers):
        return _numeric_identifier(heading.strip(), text, numbers.dropna())
    if not allow_text:
        return f"text, such as {text[numbers.isna()].iloc[0]!r}"
    distinct = text.nunique()
    if distinct == len(text) > 2 or distinct > max(FEW_CATEGORIES, len(text) / 2):
        return "identifiers or free text: few values repeat"
    return None


def _numeric_identifier(heading: str, text: pd.Series, numbers: pd.Series) -> str | None:
    """Being all distinct is not enough, nor being sorted: measurements often are both."""
    if (numbers % 1 != 0).any():
        return None
    count, all_distinct = len(numbers), text.is_unique
    if all_distinct and INDEX_HEADING.fullmatch(heading):
        return "an unnamed index"
    if all_distinct and POSSIBLE_ID_NAME.fullmatch(heading):
        return "an identifier, by its name"
    has_no_gaps = all_distinct and numbers.max() - numbers.min() == count - 1
    if has_no_gaps and count >= (4 if numbers.is_monotonic_increasing else 10):
        return "running numbers"
    if text.nunique() > min(FEW_CATEGORIES, count - 1) and matches(text, r"0\d+").any():
        return "codes with leading zeros"
    if all_distinct and text.str.len().nunique() == 1 and matches(text, r"\d{9,}").all():
        return "identifiers: long numbers of one length"
    return None
