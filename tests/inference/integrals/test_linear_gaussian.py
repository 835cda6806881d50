"""Gaussian latents against dense algebra: y ~ N(mean, Z G Zᵀ + R), written out in full."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.linalg import block_diag
from torch.distributions import constraints

import emzoo
from emzoo.distributions import GaussianChain
from emzoo.inference.integrals import precision

random = np.random.default_rng(0)
GROUP = np.sort(random.integers(12, size=90))
ITEM, TIME = random.integers(7, size=90), random.normal(size=90)
Y = (
    3
    + TIME
    + random.normal(size=12)[GROUP] * (1 + TIME)
    + random.normal(size=7)[ITEM]
    + random.normal(size=90)
)
Y[[4, 50]] = np.nan
SERIES = 1.5 * np.random.default_rng(3).normal(size=40).cumsum() + random.normal(size=40)
SERIES[[0, 17, 18]] = np.nan
GROUPS, ITEMS, WALK = np.eye(12)[GROUP], np.eye(7)[ITEM], np.tri(40)


def real(name, *shape):
    return pyro.param(name, torch.zeros(shape))


def positive(name, *shape):
    return pyro.param(name, torch.ones(shape), constraint=constraints.positive)


def observe(mean, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, positive("s")), obs=y)


def effects(name, count, scale, mean=0.0):
    with pyro.plate(f"{name}s", count):
        return pyro.sample(name, dist.Normal(mean, scale))


def centred(group, y):
    observe(effects("b", 12, positive("tau"), real("m"))[group], y)


def not_centred(group, y):
    observe(real("m") + positive("tau") * effects("b", 12, 1.0)[group], y)


def by_design(design, y):
    observe(real("m") + design @ effects("b", 12, positive("tau")), y)


def in_a_loop(group, y):
    m, tau, s = real("m"), positive("tau"), positive("s")
    for g in pyro.plate("groups", 12):
        b, own = pyro.sample(f"b_{g}", dist.Normal(0.0, tau)), y[group == g]
        pyro.sample(f"y_{g}", dist.Normal(m + b, s).expand([len(own)]).to_event(1), obs=own)


def slopes(group, time, y):
    covariance = pyro.param("G", torch.eye(2), constraint=constraints.positive_definite)
    with pyro.plate("groups", 12):
        b = pyro.sample("b", dist.MultivariateNormal(torch.zeros(2), covariance))
    observe(real("m") + b[group, 0] + (real("c") + b[group, 1]) * time, y)


def crossed(group, item, y):
    observe(real("m") + effects("b", 12, positive("tau"))[group] + effects("a", 7, positive("rho"))[item], y)


def three_levels(group, y):
    regions = effects("a", 4, positive("rho"), real("m"))
    observe(effects("b", 12, positive("tau"), regions[torch.arange(12) // 3])[group], y)


def vector(mean, scale):
    return dist.Normal(mean + torch.zeros(1), scale).to_event(1)


def chain(y):
    matrix = real("a", 1, 1)
    observe(
        pyro.sample("b", GaussianChain(vector(0, 2.0), matrix, vector(0, positive("tau")), len(y)))[:, 0], y
    )


def markov(y):
    a, tau, s, b = real("a", 1, 1)[0, 0], positive("tau"), positive("s"), None
    for t in pyro.markov(range(len(y))):
        b = pyro.sample(f"b_{t}", dist.Normal(a * b, tau) if t else dist.Normal(0.0, 2.0))
        pyro.sample(f"y_{t}", dist.Normal(b, s), obs=y[t])


def gaussian_hmm(y):
    noise = dist.MultivariateNormal(torch.zeros(1), positive("s") ** 2 * torch.eye(1))
    model = dist.GaussianHMM(vector(0, 2.0), torch.eye(1), vector(0, positive("tau")), torch.eye(1), noise)
    pyro.sample("b", model, obs=y[:, None])


def improper(y):
    b = pyro.sample("b", dist.ImproperUniform(constraints.real, (), (len(y),)))
    pyro.sample("first", dist.Normal(0.0, 2.0), obs=b[0])
    pyro.sample("moves", dist.Normal(b[:-1], positive("tau")).to_event(1), obs=b[1:])
    observe(b, y)


def by_cumsum(y):
    observe(
        positive("tau") * pyro.sample("b", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1)).cumsum(0), y
    )


def autoregression(a, tau, first=2.0):
    lags = np.subtract.outer(np.arange(40), np.arange(40))
    root = np.tril(np.float64(np.squeeze(a)) ** np.abs(lags)) * np.r_[first, np.full(39, tau)]
    return root @ root.T


def regions(rho, tau):
    return rho**2 * np.kron(np.eye(4), np.ones((3, 3))) + tau**2 * np.eye(12)


SLOPES = (GROUPS[:, :, None] * np.c_[np.ones(90), TIME][:, None]).reshape(90, 24)
I12, I40 = np.eye(12), np.eye(40)
# The program, its arguments, and from the parameters: y's offset, Z, and the latents' mean and covariance.
CASES = {
    "centred": (centred, [GROUP, Y], lambda m, tau: (0, GROUPS, m, tau**2 * I12)),
    "not centred": (not_centred, [GROUP, Y], lambda m, tau: (m, tau * GROUPS, 0, I12)),
    "design": (by_design, [GROUPS, Y], lambda m, tau: (m, GROUPS, 0, tau**2 * I12)),
    "loop": (in_a_loop, [GROUP, Y], lambda m, tau: (m, GROUPS, 0, tau**2 * I12)),
    "slopes": (slopes, [GROUP, TIME, Y], lambda m, c, G: (m + c * TIME, SLOPES, 0, np.kron(I12, G))),
    "crossed": (
        crossed,
        [GROUP, ITEM, Y],
        lambda m, tau, rho: (m, np.c_[GROUPS, ITEMS], 0, block_diag(tau**2 * I12, rho**2 * np.eye(7))),
    ),
    "three levels": (three_levels, [GROUP, Y], lambda m, tau, rho: (0, GROUPS, m, regions(rho, tau))),
    "chain": (chain, [SERIES], lambda a, tau: (0, I40, 0, autoregression(a, tau))),
    "markov": (markov, [SERIES], lambda a, tau: (0, I40, 0, autoregression(a, tau))),
    "GaussianHMM": (
        gaussian_hmm,
        [SERIES],
        lambda tau: (0, I40, 0, autoregression(1, tau, np.hypot(2, tau))),
    ),
    "improper": (improper, [SERIES], lambda tau: (0, I40, 0, autoregression(1, tau))),
    "cumsum": (by_cumsum, [SERIES], lambda tau: (0, tau * WALK, 0, I40)),
}
CLOSED_FORM = [
    "centred",
    "design",
    "loop",
    "slopes",
    "crossed",
    "three levels",
    "chain",
    "markov",
    "improper",
]


def dense(name, params):
    """The log likelihood, and the latents' posterior mean and covariance."""
    (*_, y), s = CASES[name][1], params["s"]
    offset, design, mean, prior = CASES[name][2](**{key: x for key, x in params.items() if key != "s"})
    seen, mean = ~np.isnan(y), mean + np.zeros(len(prior))
    residual, design = (y - offset - design @ mean)[seen], design[seen]
    covariance = design @ prior @ design.T + s**2 * np.eye(seen.sum())
    gain = prior @ design.T @ np.linalg.inv(covariance)
    return (
        stats.multivariate_normal(cov=covariance).logpdf(residual),
        mean + gain @ residual,
        prior - gain @ design @ prior,
    )


@cache
def fitted(name):
    return emzoo.fit(CASES[name][0], *CASES[name][1])


def moved(params, step):
    cells = iter(step)
    found = {key: x + np.reshape([next(cells) for _ in range(x.size)], x.shape) for key, x in params.items()}
    return {key: (x + x.T) / 2 for key, x in found.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_fit_is_the_maximum_of_the_dense_likelihood(name):
    fit = fitted(name)
    is_at_zero = fit.params.get("rho", 1) < 1e-2
    assert fit.converged and [x.code for x in fit.findings] == ["boundary"] * int(is_at_zero)
    assert fit.log_likelihood == pytest.approx(dense(name, fit.params)[0], abs=1e-8)
    assert fit.log_prob().sum() == pytest.approx(fit.log_likelihood, abs=1e-8)
    size = sum(x.size for x in fit.params.values())
    gradient = optimize.approx_fprime(
        np.zeros(size), lambda step: dense(name, moved(fit.params, step))[0], 1e-6
    )
    assert_allclose(gradient, 0, atol=5e-3)
    assert fit.n_params == size - (name == "slopes")


@pytest.mark.parametrize("form", ["dense", "banded"])
@pytest.mark.parametrize("name", CASES)
def test_the_posterior_is_the_dense_one(name, form, monkeypatch):
    fit = fitted(name)
    if form == "banded":
        monkeypatch.setattr(precision, "LARGEST_SMALL_BLOCK", 16)
        monkeypatch.setenv("EMZOO_COMPILED", "always")
    _, mean, covariance = dense(name, fit.params)
    found = fit.predict(site="b").ravel()
    assert_allclose(found, mean[: len(found)], atol=1e-8)
    assert_allclose(fit.predict_sd(site="b").ravel() ** 2, covariance.diagonal()[: len(found)], atol=1e-8)


@pytest.mark.parametrize("name", CLOSED_FORM)
def test_regressions_on_the_latents_have_closed_forms(name):
    read = emzoo.explain(CASES[name][0], *CASES[name][1], show=False)
    assert set(read.updates.values()) == {"closed-form"}
    assert "integrated out exactly" in read.text and " b (" in read.text


def test_a_step_is_the_textbook_step(both_passes):
    start, seen = {"m": 1.0, "tau": 0.5, "s": 2.0}, ~np.isnan(Y)
    _, mean, covariance = dense("design", start)
    m = (Y - GROUPS @ mean)[seen].mean()
    s = np.sqrt(((Y - m - GROUPS @ mean) ** 2 + GROUPS @ covariance.diagonal())[seen].mean())
    fit = emzoo.fit(by_design, GROUPS, Y, init=start, max_iter=1, tol=0, accelerate=False)
    assert_allclose([fit.params[x] for x in start], [m, np.sqrt((mean**2 + covariance.diagonal()).mean()), s])


@pytest.mark.parametrize("name", ["centred", "not centred", "crossed", "chain"])
def test_the_errors_invert_the_dense_hessian(name):
    fit, h = fitted(name), 1e-3
    axes = np.eye(len(fit.params)) * h
    height = lambda step: dense(name, moved(fit.params, step))[0]  # noqa: E731
    bends = [[height(a + b) - height(a - b) - height(b - a) + height(-a - b) for a in axes] for b in axes]
    expected = np.sqrt(np.linalg.inv(-np.array(bends) / (4 * h**2)).diagonal())
    assert_allclose([x.item() for x in fit.standard_errors().values()], expected, rtol=5e-3)


@pytest.mark.parametrize("program", [centred, not_centred])
@pytest.mark.parametrize(("offset", "unit"), [(1e7, 1.0), (0.0, 1e6), (0.0, 1e-6)])
def test_the_units_of_the_data_do_not_matter(program, offset, unit, both_passes):
    fit = emzoo.fit(program, GROUP, offset + unit * Y)
    assert fit.log_likelihood + 88 * np.log(unit) == pytest.approx(fitted("centred").log_likelihood, abs=1e-4)
    assert fit.converged and not fit.findings


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_nor_do_those_of_a_random_slope(unit):
    fit = emzoo.fit(slopes, GROUP, TIME * unit, Y)
    assert fit.log_likelihood == pytest.approx(fitted("slopes").log_likelihood, abs=1e-4)


def level(y):
    observe(
        pyro.sample("b", GaussianChain(vector(0, 1e3), torch.eye(1), vector(0, positive("tau")), len(y)))[
            :, 0
        ],
        y,
    )


@pytest.mark.parametrize("program", [centred, not_centred, level])
def test_a_variance_whose_optimum_is_0_converges(program):
    y = np.tile([1.0, -1, 2, -2, 0.5, -0.5], 12) + 5  # every group has the same mean
    fit = emzoo.fit(program, *([] if program is level else [np.arange(72) // 6]), y)
    expected = stats.norm(5, y.std()).logpdf(y).sum()
    if program is level:
        expected = stats.multivariate_normal(cov=1e6 + y.var(ddof=1) * np.eye(72)).logpdf(y)
    assert fit.converged and [x.code for x in fit.findings] == ["boundary"] and fit.params["tau"] < 1e-2
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_covariance_whose_optimum_is_singular_converges(seed):
    y = 2 * TIME + np.random.default_rng(seed).normal(size=90)
    fit = emzoo.fit(slopes, GROUP, TIME, y)

    def loss(x):
        root = np.array([[x[2], 0], [x[3], x[4]]])
        covariance = SLOPES @ np.kron(I12, root @ root.T) @ SLOPES.T + x[5] ** 2 * np.eye(90)
        residual = y - x[0] - x[1] * TIME
        return (
            residual @ np.linalg.solve(covariance, residual) + np.linalg.slogdet(2 * np.pi * covariance)[1]
        ) / 2

    assert fit.converged and [x.code for x in fit.findings] == ["boundary"]
    assert fit.log_likelihood == pytest.approx(
        -optimize.minimize(loss, [0, 2, 0.3, 0.1, 0.3, 1]).fun, abs=1e-3
    )


def test_a_weight_repeats_a_group():
    weights = np.arange(12) % 3
    rows = np.concatenate([np.flatnonzero(g == GROUP) for g in np.repeat(np.arange(12), weights)])
    repeated = np.repeat(np.arange(12), np.bincount(GROUP)[np.repeat(np.arange(12), weights)])
    fit, expected = emzoo.fit(centred, GROUP, Y, sample_weight=weights), emzoo.fit(centred, repeated, Y[rows])
    assert (fit.log_likelihood, fit.bic) == pytest.approx((expected.log_likelihood, expected.bic), abs=1e-6)


@pytest.mark.parametrize("name", ["centred", "slopes", "chain"])
def test_mean_field_is_exact_where_the_posterior_factorises(name):
    fit = emzoo.fit(CASES[name][0], *CASES[name][1], method="vem")
    assert fit.elbo == pytest.approx(fitted(name).log_likelihood, abs=1e-6)


def test_for_crossed_effects_it_falls_short_by_the_divergence():
    fit = emzoo.fit(crossed, GROUP, ITEM, Y, method="vem")
    log_likelihood, _, covariance = dense("crossed", fit.params)
    divergence = (np.log(np.linalg.inv(covariance).diagonal()).sum() + np.linalg.slogdet(covariance)[1]) / 2
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-8)
    assert fit.elbo == pytest.approx(log_likelihood - divergence, abs=1e-8) and divergence > 0.1
    assert (np.diff(fit.history) > -1e-9).all()


def test_too_many_crossed_cells_are_refused():
    def program(group, item, y):
        observe(effects("b", 2500, positive("tau"))[group] + effects("a", 2500, positive("rho"))[item], y)

    with pytest.raises(emzoo.ModelError, match="'b' and 'a' has [0-9,]+ cells that hang together"):
        emzoo.fit(program, *random.integers(2500, size=(2, 20_000)), random.normal(size=20_000))


@pytest.mark.parametrize("name", CLOSED_FORM)
def test_the_compiled_steps_are_those_of_the_reference(name, monkeypatch):
    fits, start = [], {key: 1.2 * x for key, x in fitted(name).params.items()}
    for choice in "never", "always":
        monkeypatch.setenv("EMZOO_COMPILED", choice)
        fits.append(
            emzoo.fit(CASES[name][0], *CASES[name][1], init=start, max_iter=2, tol=0, accelerate=False)
        )
    assert_allclose(fits[0].history, fits[1].history, rtol=1e-11)
    for key in start:
        assert_allclose(fits[0].params[key], fits[1].params[key], rtol=1e-9)


def test_effects_whose_scales_share_a_site_with_the_noise_are_latents():
    def crossed(a, b, y):
        scales = pyro.param("scales", torch.ones(3), constraint=constraints.positive)
        u = pyro.sample("u", dist.Normal(0.0, scales[0]).expand([6]).to_event(1))
        v = pyro.sample("v", dist.Normal(0.0, scales[1]).expand([5]).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(u[a] + v[b], scales[2]), obs=y)

    random, (a, b) = np.random.default_rng(0), np.divmod(np.arange(30), 5)
    y = random.normal(size=6)[a] + random.normal(size=5)[b] + random.normal(size=30) / 2
    fit = emzoo.fit(crossed, a, b, y)
    covariance = np.stack([a[:, None] == a, b[:, None] == b, np.eye(30)], -1) @ fit.params["scales"] ** 2
    assert fit.log_likelihood == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y))
