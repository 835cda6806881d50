"""`explain` says which update each parameter gets, and why."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, StudentMixture

X = np.random.default_rng(5).gamma(np.repeat([2.0, 20.0], 15))


def program(x):
    w = pyro.sample("w", dist.Dirichlet(torch.ones(2)))
    pyro.sample("idle", dist.Beta(2.0, 2.0))
    with pyro.plate("components", 2):
        mu, s = pyro.sample("mu", dist.Normal(0.0, 10.0)), pyro.sample("s", dist.HalfCauchy(1.0))
        shape = pyro.sample("shape", dist.Gamma(2.0, 1.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(w))
        pyro.sample("x", dist.Normal(mu.sort().values[z], s[z]), obs=x)
        pyro.sample("y", dist.Gamma(shape[z], 1.0), obs=x)


def test_each_verdict_has_its_reason():
    read = emzoo.explain(program, X, show=False)
    assert {name for name, update in read.updates.items() if update == "gradient"} == {"mu", "shape"}
    assert "square link" in read.reasons["s"]
    assert "the mean of 'x'" in read.reasons["mu"]
    assert "'y'" in read.reasons["shape"] and "Gamma" in read.reasons["shape"]
    assert "is not estimated" in read.reasons["idle"]


def test_priors_count_only_for_the_methods_that_use_them():
    read = emzoo.explain(program, X, method="map-em", show=False)
    assert read.updates["s"] == "gradient" and "HalfCauchy prior" in read.reasons["s"]
    assert read.updates["idle"] == read.updates["w"] == "closed-form"


def test_it_prints_the_latents_and_every_parameter(capsys):
    read = emzoo.explain(program, X, fixed={"shape": [2, 20]})
    assert capsys.readouterr().out == f"{read}\n"
    assert "30 independent unit(s) observing x, y; latent z (2 values)" in read.text
    rows = {line.split()[0]: line.split()[2] for line in read.text.splitlines()[3:-2]}
    assert rows == read.updates | {"shape": "fixed"}
    assert "vb and exact do not apply" in read.text


@pytest.mark.parametrize("method", ["em", "map-em"])
@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "tied-diag", "spherical", "tied-spherical"])
@pytest.mark.slow
def test_every_gaussian_mixture_has_closed_forms(covariance, method):
    read = emzoo.explain(GaussianMixture(2, covariance), X.reshape(-1, 2), method=method, show=False)
    assert read.updates == dict.fromkeys(["weights", "means", "covariances"], "closed-form")
    assert "vb applies" in read.text


def test_a_chain_and_a_student_mixture_are_told_apart():
    assert "forward-backward" in emzoo.explain(HiddenMarkov(2), X, show=False).text
    updates = emzoo.explain(StudentMixture(2), X, show=False).updates
    assert updates["weights"] == updates["means"] == "closed-form"


def test_a_partly_fixed_covariance_takes_a_gradient_step():
    fixed = {"covariances": [[np.nan, 0.5], [0.5, np.nan]]}
    read = emzoo.explain(GaussianMixture(2, "tied"), X.reshape(-1, 2), fixed=fixed, show=False)
    assert read.updates == {"weights": "closed-form", "means": "closed-form", "covariances": "gradient"}
