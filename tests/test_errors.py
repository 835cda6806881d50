"""An error carries what its message names, and keeps it on the way between processes."""

import pickle

import numpy as np
import pandas as pd
import pytest

import emzoo
from emzoo.models import GaussianMixture, PoissonMixture

X = np.linspace(0, 1, 40) ** 2
INFINITE = pd.DataFrame({"a": X, "{b}": np.where(np.arange(40) == 7, np.inf, X)})
CASES = {
    "a cell": (GaussianMixture(1), INFINITE, {}, {"row": 7, "column": "{b}", "option": None}),
    "a count": (PoissonMixture(1), [1, 2, 2.5, 4], {}, {"row": 2, "site": "counts", "column": None}),
    "a weight": (GaussianMixture(1), X, {"sample_weight": 0.9 - X}, {"row": 37, "option": "sample_weight"}),
    "an option": (GaussianMixture(1), X, {"weight_type": "{odd}"}, {"row": None, "option": "weight_type"}),
}


@pytest.mark.parametrize(("model", "data", "options", "fields"), CASES.values(), ids=CASES)
def test_the_fields_survive_pickling(model, data, options, fields):
    with pytest.raises((emzoo.DataError, emzoo.ModelError)) as caught:
        emzoo.fit(model, data, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, str(caught.value))
    assert {name: getattr(copy, name) for name in fields} == fields
    assert copy.message.renumbered(lambda row: row + 100).field("row") == (copy.row and copy.row + 100)
