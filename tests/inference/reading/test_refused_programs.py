"""What EM cannot serve is refused by name, and the method that the message offers does run."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import emzoo

X = np.random.default_rng(4).normal(np.repeat([-3.0, 3.0], 10), 0.5)


def means():
    return pyro.sample("mu", dist.Normal(torch.tensor([-1.0, 1.0]), 5.0).to_event(1))


def component(name="z"):
    return pyro.sample(name, dist.Categorical(torch.ones(2) / 2))


def continuous(x):
    mu = means()
    with pyro.plate("rows", len(x)):
        effect = pyro.sample("effect", dist.Normal(0.0, 0.3))
        pyro.sample("x", dist.Normal(mu[component()] + effect, 0.5), obs=x)


def effect_above_the_rows(x):
    mu, tau = means(), pyro.sample("tau", dist.Gamma(20.0, 200.0))
    effects = pyro.sample("effect", dist.Normal(0.0, tau).expand([4]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mu[component()] + effects[torch.arange(len(x)) % 4], 0.5), obs=x)


def walk(loop):
    def program(x):
        level = pyro.sample("centre", dist.Normal(0.0, 5.0))
        for t in loop(len(x)):
            effect = pyro.sample(f"effect_{t}", dist.Normal(level, 3.0))
            pyro.sample(f"x_{t}", dist.Normal(effect, 0.5), obs=x[t])

    return program


def subsampled(**how):
    def program(x):
        mu = means()
        with pyro.plate("rows", len(x), **how) as rows:
            pyro.sample("x", dist.Normal(mu[component()], 0.5), obs=x[rows])

    return program


def branching(x):
    mu = means()
    for i in pyro.plate("rows", len(x)):
        pyro.sample(f"x_{i}", dist.Normal(mu[1] if component(f"z_{i}") else mu[0], 0.5), obs=x[i])


def extra_site(x):
    mu = means()
    if mu[0] < mu[1]:
        pyro.sample("sometimes", dist.Normal(mu[0], 1.0), obs=x[0])
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mu[component()], 0.5), obs=x)


def around(observe):
    def program(x):
        mu = means()
        with pyro.plate("rows", len(x)):
            observe(x, mu, component())

    return program


def observe(mean, x, name="x", **options):
    return pyro.sample(name, dist.Normal(mean, 0.5), obs=x, **options)


def scaled(x, mu, z):
    with pyro.poutine.scale(scale=2.0):
        observe(mu[z], x)


def chain_in_a_plate(x):
    mu, z = means(), 0
    for t in pyro.plate("steps", len(x)):
        z = pyro.sample(f"z_{t}", dist.Categorical(torch.tensor([[0.9, 0.1], [0.1, 0.9]])[z]))
        observe(mu[z], x[t], f"x_{t}")


def crossed(x):
    mu, rows, columns = means(), pyro.plate("rows", 4, dim=-2), pyro.plate("columns", 5, dim=-1)
    with rows:
        u = component("u")
    with columns:
        v = component("v")
    with rows, columns:
        observe(mu[u] + v, x.view(4, 5))


FOR_SVI = {
    "under-rows": (effect_above_the_rows, "share a continuous latent"),
    "subsample-size": (subsampled(subsample_size=5), "'rows'"),
    "subsample": (subsampled(subsample=torch.arange(5)), "'rows'"),
}
FOR_NONE = {
    "branch-on-a-latent": (branching, "changes from run to run.*'z_0'.*svi"),
    "site-that-comes-and-goes": (extra_site, "changes from run to run.*'sometimes'.*svi"),
    "noise": (around(lambda x, mu, z: observe(mu[z] + torch.randn(()), x)), "changes from run to run.*'x'"),
    "item": (around(lambda x, mu, z: observe(mu[0].item() + z, x)), "'x' depends on 'mu'.*no gradient"),
    "detach": (around(lambda x, mu, z: observe(mu.detach()[z] ** 3, x)), "'x' depends on 'mu'.*no gradient"),
    "unbounded-latent": (around(lambda x, mu, z: observe(pyro.sample("n", dist.Poisson(2.0)), x)), "'n'"),
    "scale": (around(scaled), "'x'.*sample_weight"),
    "no-observation": (lambda x: means(), "observes nothing"),
    "same-name": (around(lambda x, mu, z: observe(mu[z], x, "z")), "two sites named 'z'"),
    "undeclared-axis": (around(lambda x, mu, z: observe(mu[z], x[:, None])), "'x'.*no plate declares"),
    "wrong-shape": (around(lambda x, mu, z: observe(mu[z], x[:7])), r"fails on these arguments \(\(20,\)\)"),
    "chain-in-a-plate": (chain_in_a_plate, r"depends on the latent 'z_\d+'.*pyro.markov"),
    "crossed-plates": (crossed, "u, v lie in crossed plates"),
}


@pytest.mark.parametrize("name", FOR_SVI)
@pytest.mark.slow
def test_the_method_that_a_refusal_offers_finds_the_groups(name):
    program, site = FOR_SVI[name]
    for refuser in (emzoo.fit, emzoo.explain):
        with pytest.raises(emzoo.ModelError, match=f"{site}.*method='svi'"):
            refuser(program, X)
    fit = emzoo.fit(program, X, method="svi", max_iter=150)
    np.testing.assert_allclose(np.sort(fit.params["mu"]), X.reshape(2, 10).mean(1), atol=0.4)


@pytest.mark.slow
def test_nuts_runs_on_a_continuous_latent():
    fit = emzoo.fit(continuous, X[7:13], method="nuts", max_iter=8, chains=1)
    assert "effect" not in fit.draws and fit.predict(site="effect").shape == (6,)


@pytest.mark.parametrize("loop", [lambda n: pyro.markov(range(n)), lambda n: pyro.plate("rows", n)])
def test_a_continuous_latent_in_a_loop_is_no_parameter(loop):
    fit = emzoo.fit(walk(loop), X)
    assert (
        not any(name.startswith("effect") for name in fit.params)
        and fit.predict(site="effect").shape == X.shape
    )


@pytest.mark.parametrize("name", FOR_NONE)
def test_a_faulty_program_is_named(name):
    program, message = FOR_NONE[name]
    with pytest.raises(emzoo.ModelError, match=message):
        emzoo.fit(program, X)


def test_a_missing_argument_is_named():
    with pytest.raises(emzoo.DataError, match="missing a required argument: 'y'"):
        emzoo.fit(lambda x, y: None, X)


def test_a_missing_covariate_is_named():
    def regression(x, y):
        with pyro.plate("rows", len(y)):
            observe(pyro.param("slope", torch.tensor(1.0)) * x, y)

    with pytest.raises(emzoo.DataError, match="row 3: a covariate is missing"):
        emzoo.fit(regression, np.where(np.arange(20) == 3, np.nan, X), X)


def test_a_cell_that_obs_mask_hides_cannot_feed_another_site():
    def feeds(x, mu, z):
        observe(observe(mu[z], x, obs_mask=x > -3), x, "y")

    with pytest.raises(emzoo.DataError, match="'y' is NaN"):
        emzoo.fit(around(feeds), X)
