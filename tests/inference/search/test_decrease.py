"""A wrong M-step cannot hide: its fall is in the history, and the fit has not converged."""

import numpy as np
import pytest

import emzoo
from emzoo.inference.updates.covariances import Covariances
from emzoo.inference.updates.probabilities import Simplices
from emzoo.models import GaussianMixture

X = np.random.default_rng(0).normal(size=200) + 3 * (np.arange(200) % 3 == 0)
START = {"weights": [0.5, 0.5], "means": [[-1], [4]], "covariances": [[[2]], [[2]]]}
FAULTS = {
    "twice the scatter": (Covariances, lambda self, scatter, count: 2 * scatter / count),
    "half the scatter": (Covariances, lambda self, scatter, count: scatter / count / 2),
    "squared counts": (Simplices, lambda self, counts, _: counts**2 / (counts**2).sum(1)[:, None]),
}


@pytest.mark.parametrize("options", [{}, {"init": START}, {"init": START, "accelerate": False}])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_m_step_is_a_decrease(fault, options, monkeypatch):
    sound = emzoo.fit(GaussianMixture(2), X, **options)
    assert sound.converged and np.diff(sound.history).min() > -1e-8
    monkeypatch.setattr(FAULTS[fault][0], "estimate", FAULTS[fault][1])
    fit = emzoo.fit(GaussianMixture(2), X, **options)
    assert not fit.converged and fit.findings[0].code == "decreased"
    assert np.diff(fit.history).min() < -1e-8 if len(fit.history) > 1 else fit.history[0] < sound.history[-1]
