"""How a row of data becomes the features T(x) in log p = natural . T(x) + bias."""

from dataclasses import dataclass

import numpy as np

PRESENT, VALUE, PRODUCT, EQUALS = range(4)


@dataclass(frozen=True, eq=False)
class Recipe:
    """With v = (x - centre) / scale, and 0 where x is NaN, feature f is by its `kind`:

    PRESENT  1 where x[first] is not NaN
    VALUE    v[first]
    PRODUCT  v[first] * v[second]
    EQUALS   1 where x[first] == second
    """

    centre: np.ndarray
    scale: np.ndarray
    kind: np.ndarray
    first: np.ndarray
    second: np.ndarray
