"""mclust's 14 covariance models on iris with three components."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import emzoo
from emzoo.inference.core import Point
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture

IRIS = emzoo.datasets.load("iris").iloc[:, :4]
# The highest sound optimum that a separate search found, and the number of free parameters.
BEST = {
    "EII": (-401.8022, 15),
    "VII": (-384.3141, 17),
    "EEI": (-361.4255, 18),
    "VEI": (-339.4687, 20),
    "EVI": (-338.7888, 24),
    "VVI": (-306.8605, 26),
    "EEE": (-256.3540, 24),
    "VEE": (-237.5602, 26),
    "EVE": (-233.3326, 30),
    "VVE": (-214.0532, 32),
    "EEV": (-214.4850, 36),
    "VEV": (-186.0733, 38),
    "EVV": (-205.5359, 42),
    "VVV": (-180.1855, 44),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BEST)
def test_the_best_optimum_has_the_shape_that_its_name_says(name):
    fit = emzoo.fit(GaussianMixture(3, name), IRIS)
    assert (fit.log_likelihood, fit.n_params) == pytest.approx(BEST[name], abs=1e-3)
    matrices = fit.params["covariances"]
    if name[2] == "I":
        matrices = np.eye(4) * (matrices[..., None, None] if name[1] == "I" else matrices[..., None])
    matrices = np.broadcast_to(matrices, (3, 4, 4))
    logs = [
        stats.multivariate_normal(m, c).logpdf(IRIS)
        for m, c in zip(fit.params["means"], matrices, strict=True)
    ]
    assert fit.log_likelihood == pytest.approx(logsumexp(logs, 0, fit.params["weights"][:, None]).sum())
    volumes = np.linalg.det(matrices) ** 0.25
    shapes = np.linalg.eigvalsh(matrices) / volumes[:, None]
    commutes = np.allclose(matrices @ matrices[0], matrices[0] @ matrices, atol=1e-12)
    is_equal = [np.allclose(volumes, volumes[0]), np.allclose(shapes, shapes[0]), commutes]
    assert is_equal == [letter != "V" for letter in name]


@pytest.mark.parametrize("name", ["VEI", "EVE", "VEV"])
def test_a_formula_keeps_its_statistics_and_the_compiled_pass(name, monkeypatch):
    found = []
    for choice in "never", "always":
        monkeypatch.setenv("EMZOO_COMPILED", choice)
        problem = prepare(GaussianMixture(3, name), [IRIS])[1].problem(priors=False)
        assert problem.passes[0].is_linear and not problem.parts[0].needs_rows
        found.append(problem.expect(Point(problem.structure.typical[None])).objective)
    assert problem.passes[0].part.latents.compiled
    assert_allclose(*found, rtol=1e-12)
