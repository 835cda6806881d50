"""What every zoo model promises, checked against SciPy and against Pyro's own engines."""

import functools

import numpy as np
import pyro
import pytest
import torch
from latent_rows import LATENT_ROWS
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, TraceEnum_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_value
from scipy.special import logsumexp, softmax
from torch.distributions import biject_to
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo.models import ZOO, HiddenMarkov

UNITS = 150
every_model = pytest.mark.parametrize("name", ROWS)
every_em = pytest.mark.parametrize("method", ["em", "map-em", "hard-em"])


@functools.cache
def data_of(name):
    return ROWS[name].data(UNITS)


@functools.cache
def fitted(name, method):
    return emzoo.fit(ROWS[name].model, *data_of(name), method=method, init=ROWS[name].wrong)


def tensors(name, params):
    return {site: torch.tensor(params[site]) for site in ROWS[name].truth}


def pyro_objective(name, fit, priors):
    """Pyro's log likelihood or log posterior at the fit, and its gradient in unconstrained coordinates."""
    data, values = data_of(name), tensors(name, fit.params)
    sites = poutine.trace(poutine.condition(fit.model, values)).get_trace(*data).nodes
    links = {site: biject_to(sites[site]["fn"].support) for site in values}
    free = {site: links[site].inv(x).requires_grad_() for site, x in values.items()}
    model = poutine.condition(fit.model, {site: links[site](x) for site, x in free.items()})
    model = model if priors else poutine.block(model, hide=list(values))
    objective = -TraceEnum_ELBO(max_plate_nesting=2, strict_enumeration_warning=False).differentiable_loss(
        model, lambda *_: None, *data
    )
    gradient = torch.cat([x.flatten() for x in torch.autograd.grad(objective, list(free.values()))])
    return objective.item(), gradient.numpy()


def test_every_zoo_model_has_a_row():
    assert {type(row.model) for row in (ROWS | LATENT_ROWS).values()} == set(ZOO.values())


@every_model
@every_em
def test_the_objective_never_falls(name, method):
    fit = fitted(name, method)
    start = ROWS[name].log_joint(ROWS[name].wrong, *data_of(name))
    first = {"em": logsumexp(start, 1).sum(), "hard-em": start.max(1).sum(), "map-em": -np.inf}[method]
    assert fit.converged
    assert np.diff(fit.history, prepend=first).min() > -1e-8


@every_model
@every_em
def test_the_log_likelihood_is_the_brute_force_sum(name, method):
    fit = fitted(name, method)
    expected = ROWS[name].log_prob(fit.params, *data_of(name))
    # SciPy's t density subtracts log-gammas, which loses digits as the degrees of freedom run off.
    rounding = 1e-10 + 1e-14 * np.max(fit.params.get("degrees_of_freedom", 0))
    assert fit.log_likelihood == pytest.approx(expected.sum(), rel=0, abs=UNITS * rounding)
    np.testing.assert_allclose(fit.log_prob(*data_of(name)), expected, rtol=0, atol=rounding)


@every_model
@pytest.mark.parametrize("method", ["em", "map-em"])
def test_pyro_finds_the_same_objective_and_no_gradient(name, method):
    fit = fitted(name, method)
    objective, gradient = pyro_objective(name, fit, priors=method == "map-em")
    assert fit.history[-1] == pytest.approx(objective, abs=1e-6)
    assert np.abs(gradient).max() < 1e-3


@every_model
@pytest.mark.slow
def test_hard_assignments_are_a_fixed_point(name):
    row, data, fit = ROWS[name], data_of(name), fitted(name, "hard-em")
    assert fit.history[-1] == pytest.approx(row.log_joint(fit.params, *data).max(1).sum(), abs=1e-6)
    supervised = emzoo.fit(row.model, *data, method="em", labels=fit.predict(*data), init=row.wrong)
    assert supervised.history[-1] == pytest.approx(fit.history[-1], abs=1e-4)


@pytest.mark.parametrize("name", [n for n, row in ROWS.items() if not isinstance(row.model, HiddenMarkov)])
def test_predictions_follow_bayes_rule(name):
    fit, new = fitted(name, "em"), ROWS[name].data(20, seed=1)
    joint = ROWS[name].log_joint(fit.params, *new)
    np.testing.assert_allclose(fit.predict_proba(*new), softmax(joint, 1), atol=1e-9)
    np.testing.assert_array_equal(fit.predict(*new), joint.argmax(1))


@every_model
@pytest.mark.parametrize(("ours", "pyros"), [("em", "mle"), ("map-em", "map")])
@pytest.mark.slow
def test_gradient_methods_reach_the_same_optimum(name, ours, pyros):
    fit = emzoo.fit(ROWS[name].model, *data_of(name), method=pyros, init=ROWS[name].truth)
    assert fit.converged
    assert fit.history[-1] == pytest.approx(fitted(name, ours).history[-1], abs=1e-4)
    assert_same_params(fit.params, fitted(name, ours).params, rtol=1e-2, atol=1e-3)


@every_model
@pytest.mark.slow
def test_stock_svi_and_nuts_run_the_program(name):
    row, data = ROWS[name], ROWS[name].data(12)
    start = init_to_value(values=tensors(name, row.wrong))
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        guide = AutoDelta(poutine.block(row.model, hide=["z"]), init_loc_fn=start)
        elbo = TraceEnum_ELBO(max_plate_nesting=2, strict_enumeration_warning=False)
        svi = SVI(row.model, guide, pyro.optim.Adam({"lr": 0.02}), elbo)
        losses = [svi.step(*data) for _ in range(3)]
        kernel = NUTS(row.model, init_strategy=start, max_tree_depth=1, adapt_step_size=False, step_size=0.01)
        chain = MCMC(kernel, num_samples=2, warmup_steps=0, disable_progbar=True)
        chain.run(*data)
    assert losses[-1] < losses[0]
    for site, x in row.wrong.items():
        draws = chain.get_samples()[site].numpy()
        assert draws.shape == (2, *x.shape) and np.isfinite(draws).all() and (draws[-1] != x).any()


@every_model
@every_em
@pytest.mark.slow
def test_weights_equal_repeated_rows(name, method):
    row, data = ROWS[name], data_of(name)
    counts = np.random.default_rng(1).integers(0, 4, UNITS)
    options = {"method": method, "init": row.truth, "max_iter": 3, "tol": 0, "accelerate": False}
    weighted = emzoo.fit(row.model, *data, sample_weight=counts, **options)
    repeated = emzoo.fit(row.model, *row.take(data, np.arange(UNITS).repeat(counts)), **options)
    assert_same_params(weighted.params, repeated.params, rtol=1e-5, atol=1e-6)
    for criterion in ("log_likelihood", "bic", "icl"):
        assert getattr(weighted, criterion) == pytest.approx(getattr(repeated, criterion), abs=1e-4)


@every_model
@pytest.mark.slow
def test_the_truth_is_recovered_from_a_wrong_start(name):
    row = ROWS[name]

    def errors(params):
        return [np.abs((params[site] - x) / np.maximum(1, np.abs(x))).max() for site, x in row.truth.items()]

    fit = emzoo.fit(row.model, *row.data(6000, seed=2), init=row.wrong)
    assert min(errors(row.wrong)) > 0.2
    assert max(errors(fit.params)) < 0.15
    assert fit.findings == []


@every_model
@pytest.mark.slow
def test_a_fits_params_serve_as_init(name):
    fit = fitted(name, "em")
    again = emzoo.fit(ROWS[name].model, *data_of(name), method="em", init=fit.params)
    assert_same_params(again.params, fit.params, rtol=1e-3, atol=1e-4)
    assert again.n_iter < fit.n_iter


@every_model
@pytest.mark.slow
def test_samples_follow_the_fitted_model(name):
    """New rows are data that the model takes, and a fit to them is near the fit that drew them."""
    row, fit, n = ROWS[name], fitted(name, "em"), 4000
    given = row.data(n, seed=3)
    if len(given) == 1:
        drawn = (fit.sample(n),)
    elif name == "binomial":
        drawn = fit.sample(n, given[1]), given[1]
    else:
        drawn = given[0], fit.sample(n, given[0])
    again = emzoo.fit(row.model, *drawn, method="em", init=fit.params)
    # Wilks: twice the gain is chi-squared on n_params degrees of freedom.
    gain = again.log_likelihood - fit.log_prob(*drawn).sum()
    assert again.n_rows == n
    assert 0 < 2 * gain < fit.n_params + 6 * np.sqrt(2 * fit.n_params)
