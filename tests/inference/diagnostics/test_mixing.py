"""R-hat and the effective sample sizes, against ArviZ on every cell."""

import arviz as az
import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import emzoo
from emzoo.inference.diagnostics.mixing import mixing

pytestmark = pytest.mark.slow


def test_the_worst_of_many_cells_is_found():
    x = lfilter([1], [1, -0.5], np.random.default_rng(0).standard_t(3, (4, 300, 40)), axis=1)
    x[0, :, 7] *= 3  # only the folded R-hat sees this
    cells = x.transpose(2, 0, 1)
    expected = {
        "r_hat": max(float(az.rhat(cell)) for cell in cells),
        "ess": min(float(az.ess(cell, method="bulk")) for cell in cells),
        "ess_tail": min(float(az.ess(cell, method="tail", prob=0.05)) for cell in cells),
    }
    assert mixing(torch.from_numpy(np.dstack([x, np.ones((4, 300))]))) == pytest.approx(expected)
    assert expected["r_hat"] > 1.05


def test_one_chain_that_drifts_is_caught():
    noise = torch.from_numpy(np.random.default_rng(0).normal(size=(1, 401, 1)))
    assert mixing(noise)["r_hat"] < 1.02
    assert mixing(noise + torch.linspace(0, 3, 401)[:, None])["r_hat"] > 1.1


def test_too_few_effective_draws_are_no_convergence_and_the_export_has_the_statistics(tmp_path):
    fit = emzoo.fit(emzoo.models.PoissonMixture(1), [3, 4, 5], method="nuts", max_iter=12, chains=2)
    assert not fit.converged and "a summary needs 100" in fit.findings[0].message
    fit.save(tmp_path / "fit")
    for each in (fit, emzoo.load(tmp_path / "fit")):
        stats = each.to_arviz([3, 4, 5])["sample_stats"]
        assert stats["diverging"].dtype == bool and (stats["n_steps"] > 0).all()
        rates, prior = fit.draws["rates"][..., 0], fit.model
        kernel = (12 + prior.prior_shape - 1) * np.log(rates) - (3 + prior.prior_rate) * rates
        assert np.ptp(stats["lp"].values - kernel) < 1e-9
