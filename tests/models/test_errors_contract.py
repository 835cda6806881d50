"""What the models with covariates or continuous latents promise of their standard errors."""

import numpy as np
import pytest
from covariate_rows import ROWS as COVARIATE_ROWS
from latent_rows import LATENT_ROWS

import emzoo

ROWS = COVARIATE_ROWS | {name: row for name, row in LATENT_ROWS.items() if row.is_exact}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_truth_lies_within_the_standard_errors(name):
    row = ROWS[name]
    fit = emzoo.fit(row.model, *row.data(10 * row.units, seed=2), init=row.wrong)
    errors = fit.standard_errors()
    scores = np.concatenate(
        [np.ravel((fit.params[site] - x) / errors[site]) for site, x in row.truth.items()]
    )
    assert np.abs(scores).max() < 4 and scores.std() > 0.1
    assert fit.findings == []
