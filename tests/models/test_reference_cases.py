"""The best known optima of public data sets: from nearby, and from default settings."""

import pytest
from reference_cases import CASES, model_and_data, near_optimum

import emzoo


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_from_the_stored_parameters(name, both_passes):
    case, fit = CASES[name], emzoo.fit(*model_and_data(name), init=near_optimum(name))
    assert fit.log_likelihood == pytest.approx(case.log_likelihood, abs=1e-4)
    assert (fit.n_params, fit.n_rows, fit.converged) == (case.n_params, case.n_rows, True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_from_default_settings(name):
    fit = emzoo.fit(*model_and_data(name))
    assert fit.log_likelihood == pytest.approx(CASES[name].log_likelihood, abs=0.01)
    assert fit.converged


@pytest.mark.parametrize("seed", range(3))
def test_one_start_on_the_london_deaths_takes_at_most_100_e_steps(seed):
    fit = emzoo.fit(*model_and_data("london_deaths_k2"), starts=1, seed=seed)
    assert fit.log_likelihood == pytest.approx(CASES["london_deaths_k2"].log_likelihood, abs=1e-4)
    assert fit.converged and fit.n_iter <= 100
