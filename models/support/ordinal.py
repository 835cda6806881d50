"""The order in which a reader expects labels."""

import re
from collections.abc import Iterable
from typing import Any

_SCALES = [
    re.split(r",\s*", scale)
    for scale in (
        "strongly disagree, disagree, somewhat disagree, slightly disagree, neutral, neither, undecided, "
        "neither agree nor disagree, slightly agree, somewhat agree, agree, strongly agree",
        "very dissatisfied, dissatisfied, somewhat dissatisfied, neutral, "
        "neither satisfied nor dissatisfied, somewhat satisfied, satisfied, very satisfied",
        "very unlikely, unlikely, somewhat unlikely, neutral, somewhat likely, likely, very likely",
        "never, almost never, rarely, seldom, occasionally, sometimes, often, frequently, usually, "
        "very often, almost always, always",
        "never, yearly, monthly, weekly, daily",
        "none, very low, low, mid, medium, moderate, high, very high",
        "none, mild, moderate, severe, very severe",
        "very poor, very bad, poor, bad, fair, average, good, very good, excellent",
        "small, medium, large",
    )
]
_OPEN_BELOW = re.compile(r"(<=?|≤|under|less than|up to)\s*(?=\D?\d)")
_OPEN_ABOVE = re.compile(r"(>=?|≥|over|more than)\s*(?=\D?\d)")
_NUMBER = re.compile(r"(^-?\d+\.\d+|^-\d+|\d{1,3}(?:,\d{3})+(?!\d)|\d+)")


def _key(label: Any) -> tuple[Any, ...]:
    """Text and numbers in turn, then whether a range is open below or above."""
    if not isinstance(label, str):
        return ("", label, ""), 0, ""
    text, side = label.strip().casefold(), 0
    for opening, its_side in (_OPEN_BELOW, -1), (_OPEN_ABOVE, 1):
        if found := opening.match(text):
            text, side = text[found.end() :], its_side
    pieces = _NUMBER.split(text)
    return tuple(float(x.replace(",", "")) if i % 2 else x for i, x in enumerate(pieces)), side, label


def natural_order(labels: Iterable[Any]) -> list[Any]:
    """Numbers by value, also inside text; the words of a usual scale from low to high; then the rest.

    >>> natural_order(["10+", "2", "<2", "10"]), natural_order(["High", "Low", "Don't know", "Medium"])
    (['<2', '2', '10', '10+'], ['Low', 'Medium', 'High', "Don't know"])
    """
    labels = sorted(labels, key=_key)
    if len(labels) > 20:
        return labels
    words = {label: str(label).strip().casefold().replace("_", " ") for label in labels}
    scale = max(_SCALES, key=lambda scale: sum(word in scale for word in words.values()))
    ranks = {label: scale.index(word) for label, word in words.items() if word in scale}
    if len(ranks) < max(2, len(labels) / 2):
        return labels
    return sorted(labels, key=lambda label: ranks.get(label, len(scale)))
