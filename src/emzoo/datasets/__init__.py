"""Small tables that come with emzoo, each with its source and that source's licence."""

from importlib import resources

import pandas as pd

from ..errors import DataError
from .catalogue import CATALOGUE, Description

__all__ = ["Description", "describe", "load", "names"]


def names() -> list[str]:
    """The names of the bundled data sets, the book's first.

    >>> names()[:2]
    ['three-coin', 'exercise-9.3']
    """
    return list(CATALOGUE)


def describe(name: str) -> Description:
    """What a data set holds, where it comes from, and which columns a model should use.

    >>> describe("height-weight").columns
    ('height', 'weight')
    """
    if name not in CATALOGUE:
        raise DataError(f"There is no data set named {name!r}. Choose from: {', '.join(CATALOGUE)}.")
    return CATALOGUE[name]


def load(name: str) -> pd.DataFrame:
    """A fresh copy of a data set, with all its columns. A missing cell is NaN.

    >>> load("faithful").shape
    (272, 2)
    """
    with resources.files(__name__).joinpath(f"{describe(name).name}.csv").open("rb") as file:
        return pd.read_csv(file)
