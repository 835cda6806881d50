"""Which columns hold no measurements: identifiers, dates, text, or nothing."""

import re

import pandas as pd

from .cells import all_match, matches

INDEX_HEADING = re.compile(r"\s*|Unnamed: \d+")
STORED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid)|id[ _.-].*)|.*[a-z](ID|Id)|.*(编号|序号|学号|工号|編號)")
# These also name measurements (a heat index, nitric oxide), so the values must agree.
POSSIBLE_ID_NAME = re.compile(
    r"(?i)(.*[ _.-])?(no|nr|key|code)\.?|#|index|idx|row|number|obs|case|subject|participant|respondent"
    r"|(row|case|serial|record|patient|subject|customer|order|account|student|phone)[ _.-]?(number|num|id)?"
)
_CLOCK_FACE = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?"
_CLOCK = rf"{_CLOCK_FACE}(?: ?[AaPp][Mm]|Z|[-+]\d\d:?\d\d)?"
_DAY = (
    r"\d{4}[-/年]\d{1,2}(?:[-/月]\d{1,2}日?|月)?|\d{1,2}[-/]\d{1,2}[-/]\d{2,4}|\d{1,2}\.\d{1,2}\.\d{2}(?:\d\d)?"
    r"|\d{4}\.\d{1,2}\.\d{1,2}|(?:\d{1,2}[- ][A-Za-z]{3,9}|[A-Za-z]{3,9} \d{1,2}),?[- ]\d{2,4}"
)
DATE = f"(?:{_DAY})(?:[ T]{_CLOCK})?|{_CLOCK}"
COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
DATE_NAME = re.compile(r"(?i)^day$|(\b|_)date(\b|_)|datum|fecha|日期")
SERIAL_DATES = 25_569, 54_789  # 1970 to 2050, as a spreadsheet counts days
_AMOUNT = r"[$£€¥]?-?\d[\d.,]*[kK%]?"
OPEN_ENDED = (
    rf"(?i:(?:[<>≤≥~≈]=?|under|over|below|above|up to|at least|(?:less|fewer|more) than) ?"
    rf"{_AMOUNT}(?: ?[a-zµ/]+)?"
    rf"|{_AMOUNT}(?: ?\+| (?:or|and) (?:more|over|above|up|older|less|fewer|under)|以上|以下)(?: [a-zµ/]+)?)"
)
RANGE = rf"{_AMOUNT} ?(?:[-–]|to) ?{_AMOUNT}"
# 5'11", 12 st 4 lb, 1.2 ± 0.1 and 3.4*: measurements, though no single number.
COMPOUND = (
    r"""\d+['’] ?[\d.]*["”]?|[\d.]+ ?[a-z]{1,3} [\d.]+ ?[a-z]{1,3}"""
    r"|-?[\d.,]+ ?(?:(?:±|\+/-) ?[\d.,]+|\*+)"
)
DURATION_NAME = re.compile(
    r"(?i)duration|elapsed|length|spent|taken|wait|delay|latency|pace|split|\blap|dauer|durée|时长|用时"
    r"|(run|race|finish|chip|net|gun|response|reaction|travel|talk|hold|handle|total)[ _.-]?time"
)
CLOCK_NAME = re.compile(r"(?i)start|stamp|clock|arriv|depart|of[ _]day|wake|bed|(\b|_)(end|at|hour)(\b|_)")
# Times of day seldom all lie before this hour.
MORNING = 7
TRUTH_VALUES = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "是": 1, "否": 0}
YES_OR_NO = "yes or no, which --columns takes as 1 and 0"
FEW_CATEGORIES = 20


def is_numeric(text: pd.Series, numbers: pd.Series) -> bool:
    """Whether a column is meant to hold numbers: at least half of its values are.

    >>> is_numeric(pd.Series(["1", "2", "tall"]), pd.Series([1, 2, None]))
    True
    """
    return bool(2 * numbers.count() >= text.count())


def is_measured(text: pd.Series, numbers: pd.Series) -> bool:
    """Whether a column plausibly holds measurements, however many of its cells are no plain numbers.

    >>> is_measured(pd.Series(["<0.5", "<0.5", "1.7"]), pd.Series([None, None, 1.7]))
    True
    """
    if is_numeric(text, numbers):
        return True
    words = text[numbers.isna()].dropna()
    inexact = matches(words, f"{OPEN_ENDED}|{COMPOUND}" if numbers.count() else COMPOUND)
    return bool(
        2 * (numbers.count() + inexact.sum()) >= text.count() or numbers.nunique() > 2 * words.nunique()
    )


def are_sections(text: pd.Series, numbers: pd.Series) -> bool:
    """Whether cells count on past 1.9 to 1.10, as sections and versions do, and so are no numbers.

    >>> are_sections(pd.Series(["1.1", "1.9", "1.10"]), pd.Series([1.1, 1.9, 1.1]))
    True
    """
    return all_match(text.dropna(), r"\d+\.[1-9]\d*") and numbers.nunique() < text.nunique()


def is_duration(heading: str, text: pd.Series, seconds: pd.Series) -> bool:
    """Whether cells such as 1:23:45 are plainly lengths of time, rather than times of day.

    >>> is_duration("lap time", pd.Series(["12:30"]), pd.Series([750.0]))
    True
    """
    is_on_a_clock = matches(text, r"(?:[01]?\d|2[0-4]):\d\d(?::\d\d(?:[.,]\d+)?)?")
    if not is_on_a_clock.all() or DURATION_NAME.search(heading):
        return True
    is_short = seconds.max() < MORNING * 3600 and matches(text, r".*:.*:.*").any()
    is_log = seconds.is_monotonic_increasing and seconds.diff().nunique() <= len(seconds) / 10 + 1
    return bool(is_short and not is_log and not CLOCK_NAME.search(heading))


def truth_values(text: pd.Series) -> pd.Series | None:
    """A column of yes and no, or of true and false, as 1 and 0; None for any other.

    >>> truth_values(pd.Series(["Yes", "no"])).tolist()
    [1.0, 0.0]
    """
    lowered = text.str.lower()
    return lowered.map(TRUTH_VALUES).astype(float) if lowered.dropna().isin(TRUTH_VALUES).all() else None


def reason_to_leave_out(
    heading: str, text: pd.Series, numbers: pd.Series, allow_text: bool, has_unit: bool = False
) -> str | None:
    """Why a column that nobody asked for stays out of a fit, or None if it belongs there.

    >>> years = pd.Series(range(1900, 2007))
    >>> reason_to_leave_out("year", years.astype("string"), years, allow_text=False)
    'running numbers'
    """
    text = text.dropna()
    if text.empty:
        return "empty"
    if STORED_INDEX.fullmatch(heading):
        return "an unnamed index"
    if ID_NAME.fullmatch(heading.strip()) and (not (numbers % 1 > 0).any() or are_sections(text, numbers)):
        return "an identifier, by its name"
    if has_unit and is_numeric(text, numbers):
        return None
    words = text[numbers.isna()]
    if 2 * matches(words, _CLOCK_FACE).sum() > len(text):
        return "times of day; --columns takes them as durations"
    is_serial_date = DATE_NAME.search(heading) and numbers[text.index].between(*SERIAL_DATES).all()
    if 2 * matches(words, DATE).sum() > len(text) or all_match(text, COMPACT_DATE) or is_serial_date:
        return "dates or times"
    if is_numeric(text, numbers):
        return _numeric_identifier(heading.strip(), text, numbers.dropna())
    if is_measured(text, numbers[text.index]):
        return None
    if not allow_text:
        return YES_OR_NO if truth_values(text) is not None else f"text, such as {words.iloc[0]!r}"
    distinct = text.nunique()
    if distinct == len(text) > 2 or distinct > max(FEW_CATEGORIES, len(text) / 2):
        return "identifiers or free text: few values repeat"
    return None


def _numeric_identifier(heading: str, text: pd.Series, numbers: pd.Series) -> str | None:
    """Being all distinct is not enough, nor being sorted: measurements often are both."""
    if (numbers % 1 != 0).any():
        return "identifiers such as 1.1 and 1.10" if are_sections(text, numbers) and text.is_unique else None
    count, all_distinct = len(numbers), text.is_unique
    if all_distinct and INDEX_HEADING.fullmatch(heading):
        return "an unnamed index"
    if all_distinct and POSSIBLE_ID_NAME.fullmatch(heading):
        return "an identifier, by its name"
    is_consecutive = all_distinct and numbers.max() - numbers.min() == count - 1
    if is_consecutive and count >= (4 if numbers.is_monotonic_increasing else 10):
        return "running numbers"
    if text.nunique() > min(FEW_CATEGORIES, count - 1) and matches(text, r"0\d+").any():
        return "codes with leading zeros"
    if all_distinct and text.str.len().nunique() == 1 and all_match(text, r"\d{9,}"):
        return "identifiers: long numbers of one length"
    return None
