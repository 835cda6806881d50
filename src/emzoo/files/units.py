"""Numbers that are written with a unit: money, percentages, measures and durations."""

import re

import pandas as pd

_SIGN = r"[$¢£¤¥\u20a0-\u20c0฿￥￡＄]"
_CODES = (
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|TWD|KRW|INR|IDR|MYR|THB|PHP|VND|SEK|NOK|DKK|PLN|CZK|HUF"
    "|RON|RUB|UAH|TRY|ILS|AED|SAR|EGP|NGN|KES|ZAR|BRL|MXN|ARS|CLP|COP"
)
CURRENCY = rf"[A-Z]{{0,3}}{_SIGN}|{_CODES}|(?:kr|Rs|Fr)\.?|Rp|zł|Kč|元|円"
_MEASURE = r"(?:(?:sq|cu|fl|deg|degrees|per)\.? )?(?:[^\W\d_]|[%％‰°℃℉/²³·]){1,12}[23]?\.?"
_WITH_UNIT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-−+])?\s*(?P<before>{CURRENCY})?\s*(?P<inner>[-−(])?"
    r"(?P<digits>(?:\d[\d.,\s'’]*)?\d(?:[eE][-+]\d+)?|[.,]\d+|(?<=\s)-|(?<=[$£€])-)(?P<close>\))?"
    rf"\s*(?P<after>{CURRENCY}|{_MEASURE})?(?P<end>\))?"
)
_AMOUNT = r"\d+(?:[.,]\d+)?"
_CLOCK = re.compile(r"(?:(?P<d>\d+) days?,? )?(?:(?P<h>\d+):(?=\d\d:))?(?P<m>\d+):(?P<s>[0-5]\d(?:[.,]\d+)?)")
_SPELT_OUT = re.compile(
    rf"(?:P|(?=\d))(?:(?P<d>{_AMOUNT}) ?d(?:ays?)?,? ?)?T?(?:(?P<h>{_AMOUNT}) ?h(?:ours?|rs?)?,? ?)?"
    rf"(?:(?P<m>{_AMOUNT}) ?m(?:inutes?|ins?)?,? ?)?(?:(?P<s>{_AMOUNT}) ?s(?:econds?|ecs?)?)?",
    re.IGNORECASE,
)
# Class 7B, a 3D film, the 1980s, 2nd, 9 AM and 3 Feb.
_CODE = re.compile(
    r"\d+[A-JO-UX-Zabc]|\d{3}0s|\d+(?:st|nd|rd|th)"
    r"|\d\d? ?(?i:[ap]m|jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)"
)
SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
SAMPLE_CELLS = 200
# Addresses and codes also start with digits, but their endings are many.
MOST_UNITS = 8


def split_unit(cell: str) -> tuple[str, str] | None:
    """A cell's bare number and its unit, if it has that form. Accountants write -5 as (5), and 0 as -.

    >>> split_unit("($1,200.50)"), split_unit("77,5 kg"), split_unit("tall")
    (('-1,200.50', '$'), ('77,5', 'kg'), None)
    """
    found = _WITH_UNIT.fullmatch(cell)
    if not found or _CODE.fullmatch(cell) or cell.count("(") != cell.count(")"):
        return None
    is_negative = found["open"] or found["inner"] or found["sign"] in ("-", "−")
    digits = "0" if found["digits"] == "-" else found["digits"]
    unit = (found["before"] or "") + (found["after"] or "")
    unit = re.sub(r"(?<=[a-z]{3})s$", "", unit.rstrip(".").replace("％", "%"))  # 1 year, 2 years
    return "-" * bool(is_negative) + digits, unit


def split_units(words: pd.Series) -> pd.DataFrame:
    """The `number` and `unit` of the cells that have them; none, where the cells are text of another kind.

    >>> split_units(pd.Series(["$5", "free", "$7"]))["number"].tolist()
    ['5', '7']
    >>> len(split_units(pd.Series(["1st", "2nd", "3rd"])))
    0
    """
    is_worth_trying = any(map(split_unit, words.iloc[:: len(words) // SAMPLE_CELLS + 1]))
    distinct = words.unique().tolist() if is_worth_trying else []
    parts = {word: found for word in distinct if (found := split_unit(word))}
    units = {unit for _, unit in parts.values() if unit and not re.search(CURRENCY, unit)}
    # In "1 agree, 2 neutral" each ending has its one number: those are labels.
    if len(units) > MOST_UNITS or len(parts) == len(units) > 1:
        parts = {}
    words = words[words.isin(list(parts))]
    rows = [parts[word] for word in words.tolist()]
    return pd.DataFrame(rows, index=words.index, columns=["number", "unit"], dtype=words.dtype)


def seconds(cell: str) -> float | None:
    """The length of a duration. Two fields are minutes and seconds.

    >>> seconds("1:02:03"), seconds("2:30"), seconds("1h 30min"), seconds("soon")
    (3723.0, 150.0, 5400.0, None)
    """
    length = cell.removeprefix("-")
    found = _CLOCK.fullmatch(length) or _SPELT_OUT.fullmatch(length)
    if not found or _CODE.fullmatch(cell) or not any(found.groups()):
        return None
    total = sum(float((found[unit] or "0").replace(",", ".")) * size for unit, size in SECONDS.items())
    return total if length == cell else -total


def as_seconds(words: pd.Series) -> pd.Series:
    """The cells that are durations, in seconds.

    >>> as_seconds(pd.Series(["0:30", "never"])).tolist()
    [30.0]
    """
    is_worth_trying = any(seconds(word) is not None for word in words.iloc[:: len(words) // SAMPLE_CELLS + 1])
    lengths = {word: seconds(word) for word in words.unique()} if is_worth_trying else {}
    return words.map(lengths).astype(float).dropna()
