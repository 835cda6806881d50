"""The order of rows and columns, blank rows and the scale of sampling weights change no result."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo.models import DawidSkene, HiddenMarkov

UNITS = 80


def as_tables(row, rng):
    """The row's data with names and an index, and a sampling weight for each unit. A chain is one Series."""
    data, ids = row.data(UNITS), pd.Index(rng.choice(10_000, UNITS, replace=False))
    if isinstance(row.model, DawidSkene):
        tables = [data[0].assign(item=ids[data[0]["item"]])]
    elif isinstance(row.model, HiddenMarkov):
        tables = [pd.Series([pd.DataFrame(x).add_prefix("c") for x in data[0]], ids)]
    else:
        tables = [pd.DataFrame(x).set_axis(ids) for x in data]
        tables = [
            x if isinstance(data[i], pd.DataFrame) else x.add_prefix("xy"[i]) for i, x in enumerate(tables)
        ]
    return tables, pd.Series(rng.uniform(0.3, 3, UNITS), ids)


def rows_permuted(model, tables, weights, rng):
    *tables, weights = (x.sample(frac=1, random_state=rng) for x in (*tables, weights))
    return tables, weights


def columns_permuted(model, tables, weights, rng):
    if isinstance(model, HiddenMarkov):
        return [pd.Series([x.iloc[:, ::-1] for x in tables[0]], tables[0].index)], weights
    return [x.iloc[:, ::-1] for x in tables], weights


def with_blank_rows(model, tables, weights, rng):
    blank = pd.RangeIndex(-15, 0)
    if isinstance(model, HiddenMarkov):
        tables = [pd.concat([pd.Series([tables[0].iloc[0] * np.nan] * 15, blank), tables[0]])]
    else:
        tables = [x.reindex(x.index.append(blank)) for x in tables]
    return tables, pd.concat([weights, pd.Series(40.0, blank)])


def weights_rescaled(model, tables, weights, rng):
    return tables, weights * 1234.5


def by_unit(fit, tables, ids):
    return fit.augment(*tables).loc[ids].drop(columns="label")


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_no_result_changes(name):
    row, rng = ROWS[name], np.random.default_rng(4)
    tables, weights = as_tables(row, rng)
    # The posterior mode also shows any change in the default priors.
    options = {"method": "map-em", "tol": 1e-9}
    first = emzoo.fit(row.model, *tables, sample_weight=weights, init=row.truth, **options)
    for change in rows_permuted, columns_permuted, with_blank_rows, weights_rescaled:
        changed, its_weights = change(row.model, tables, weights, rng)
        init = first.params if change is not columns_permuted else None
        fit = emzoo.fit(row.model, *changed, sample_weight=its_weights, init=init, **options)
        why = change.__name__
        for score in "n_rows", "n_params", "log_likelihood", "bic", "icl":
            assert_allclose(getattr(fit, score), getattr(first, score), 1e-6, err_msg=f"{why}: {score}")
        assert_allclose(fit.log_prob(*tables), first.log_prob(), 1e-5, 1e-5, err_msg=why)
        assert_allclose(
            by_unit(first, changed, weights.index), by_unit(first, tables, weights.index), err_msg=why
        )
        if init is not None:
            assert_same_params(fit.params, first.params, 1e-5, 1e-6)
            assert_same_params(fit.standard_errors(), first.standard_errors(), 1e-3, 1e-6)
