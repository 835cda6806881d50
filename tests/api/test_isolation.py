"""A fit leaves the caller's state alone, and does not depend on it or on other threads."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo.models import GaussianMixture

ROW = ROWS["gaussian-full"]
METHODS = {
    "em": {},
    "map-em": {},
    "hard-em": {},
    "vb": {},
    "mle": {},
    "map": {},
    "svi": {"max_iter": 10},
    "nuts": {"max_iter": 4, "chains": 1},
}


def quick_fit(method, name="poisson"):
    return emzoo.fit(ROWS[name].model, *ROWS[name].data(60), method=method, starts=4, **METHODS[method])


def global_state():
    return {
        "store": {name: x.tolist() for name, x in pyro.get_param_store().items()},
        "handlers": len(pyro.poutine.runtime._PYRO_STACK),
        "validation": (dist.is_validation_enabled(), pyro.infer.is_validation_enabled()),
        "torch validation": torch.distributions.Distribution._validate_args,
        "torch random": torch.get_rng_state().tolist(),
        "numpy random": pickle.dumps(np.random.get_state()),
        "python random": random.getstate(),
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "numpy errors": np.geterr(),
    }


@pytest.fixture
def untouched():
    """The caller has a parameter of their own, under a name that the models also use."""
    threads = torch.get_num_threads()
    with pyro.get_param_store().scope():
        pyro.param("weights", torch.tensor([7.0]))
        torch.set_num_threads(2)
        before = global_state()
        yield lambda: [name for name, x in global_state().items() if x != before[name]] == []
    torch.set_num_threads(threads)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_global_state_is_untouched(method, untouched):
    fit = quick_fit(method)
    fit.predict(fit.sample(5))
    assert untouched()


@pytest.mark.slow
def test_global_state_is_untouched_by_the_other_entry_points(untouched, both_passes):
    emzoo.explain(ROW.model, *ROW.data(60))
    emzoo.compare(ROW.model, *ROW.data(60), methods=["em", "mle"], starts=4).fits["em"].standard_errors()
    emzoo.select([GaussianMixture(1), ROW.model], *ROW.data(60), by="lrt", replicates=19, starts=4)
    assert untouched()


def test_global_state_is_untouched_by_a_refusal(untouched):
    with pytest.raises(emzoo.DataError):
        emzoo.fit(GaussianMixture(3), [1.0, 1.0, 2.0], method="mle")
    assert untouched()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_the_callers_state_does_not_change_the_fit(method):
    plain, dtype = quick_fit(method), torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        with torch.random.fork_rng(), torch.no_grad(), pyro.validation_enabled(False):
            torch.manual_seed(123)
            other = quick_fit(method)
    finally:
        torch.set_default_dtype(dtype)
    assert_same_params(other.params, plain.params, rtol=1e-9)


@pytest.mark.slow
def test_the_inputs_are_not_written_to(both_passes):
    (x,) = ROW.data(60)
    x[::7, 0] = np.nan
    options = {
        "init": copy.deepcopy(ROW.wrong),
        "fixed": {"means": np.array([[0, np.nan], [np.nan, np.nan]])},
        "sample_weight": np.arange(60.0) % 3,
        "labels": np.append(np.full(59, np.nan), 1),
    }
    before = copy.deepcopy((x, options))
    for method in ("em", "mle"):
        emzoo.fit(ROW.model, x, method=method, **options)
    np.testing.assert_equal((x, options), before)
    assert GaussianMixture(2) == ROW.model


def assert_threads_equal_serial(jobs):
    def work(job):
        fit = quick_fit(*job)
        return fit.params, fit.history, fit.log_prob()

    serial = list(map(work, jobs))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(work, jobs)), serial)


@pytest.mark.slow
def test_methods_in_several_threads_equal_serial_ones(untouched):
    assert_threads_equal_serial([(method, "poisson") for method in METHODS])
    assert untouched()


@pytest.mark.slow
def test_models_in_several_threads_equal_serial_ones(both_passes):
    names = "gaussian-full", "latent-class", "hmm-poisson", "regression"
    assert_threads_equal_serial([("em", name) for name in names])


@pytest.mark.parametrize("method", ["em", "mle"])
def test_the_callers_inference_mode_and_plates_do_not_reach_a_fit(method):
    y = emzoo.datasets.load("exercise-9.3").to_numpy()
    with torch.inference_mode(), pyro.plate("outer", 3):
        fit = emzoo.fit(GaussianMixture(2), torch.tensor(y), method=method)
        errors = fit.standard_errors()
    assert fit.log_likelihood == pytest.approx(-71.06336186) and (errors["means"] > 0).all()
