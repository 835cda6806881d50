"""The records of several fits: by several methods, or of several candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from ..errors import InputError
from .fitted import Fitted

CRITERIA = dict.fromkeys(["bic", "aic", "sabic", "caic", "icl"], "lower")
CRITERIA |= {"cv": "higher", "loo": "higher", "lrt": "test"}
LEVEL = 0.05
"""Of the bootstrap likelihood-ratio test."""


@dataclass(repr=False)
class ComparisonRecord:
    """One model's fit by each method."""

    fits: Mapping[str, Fitted]
    table: pd.DataFrame
    """A row for each method."""
    notes: list[str]


@dataclass(repr=False)
class SelectionRecord:
    """Each candidate's fit, and the one chosen."""

    best: Fitted
    table: pd.DataFrame
    """A row for each candidate, in the order given. One that could not be fitted has its `reason`."""
    fits: Sequence[Fitted | None]
    by: str
    errors: Mapping[int, InputError] = field(default_factory=dict)
    """Why each candidate that has no fit has none, by its place."""
