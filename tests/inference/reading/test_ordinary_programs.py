"""Programs as users write them, beside the paths that the zoo takes: right, or refused for the true cause."""

import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from torch.distributions import constraints

import emzoo
from emzoo import DataError, ModelError
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass, RegressionMixture, StudentMixture


def rng(seed=0):
    return np.random.default_rng(seed)


def real(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 10.0).expand(shape).to_event(len(shape)))


def positive(name, *shape):
    return pyro.sample(name, dist.Gamma(2.0, 1.0).expand(shape).to_event(len(shape)))


def coin():
    return pyro.sample("share", dist.Beta(2.0, 2.0))


def maximum(log_likelihood, start):
    options = {"xatol": 1e-9, "fatol": 1e-11, "maxiter": 20_000}
    return -optimize.minimize(lambda p: -log_likelihood(*p), start, method="Nelder-Mead", options=options).fun


# Support


def beside_a_normal(law, style):
    def program(y):
        share, mean, scale, own = coin(), real("mean"), positive("scale"), law(positive("own"))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(share)).bool()
            if style == "mixture":
                pyro.sample("y", dist.MaskedMixture(z, own, dist.Normal(mean, scale)), obs=y)
            else:
                pyro.sample("own y", own.mask(~z), obs=y)
                pyro.sample("y", dist.Normal(mean, scale).mask(z), obs=y)

    return program


def shifted(rate):
    return dist.TransformedDistribution(dist.Exponential(rate), dist.transforms.AffineTransform(-0.5, 1.0))


LAWS = {
    "half-normal": (dist.HalfNormal, lambda x: stats.halfnorm(scale=x), 9.0),
    "exponential": (dist.Exponential, lambda x: stats.expon(scale=1 / x), 0.15),
    "log-normal": (lambda x: dist.LogNormal(2.0, x), lambda x: stats.lognorm(x, scale=np.e**2), 0.6),
    "gamma": (lambda x: dist.Gamma(x, 0.5), lambda x: stats.gamma(x, scale=2), 4.0),
    "shifted": (shifted, lambda x: stats.expon(-0.5, 1 / x), 0.15),
}


@pytest.mark.parametrize("style", ["mixture", "masks"])
@pytest.mark.parametrize("name", LAWS)
@pytest.mark.slow
def test_a_component_has_no_density_outside_its_support(name, style):
    law, peer, truth = LAWS[name]
    y = np.r_[peer(truth).rvs(120, random_state=1), rng(1).normal(-1, 1, 80)]

    def densities(share, mean, scale, own, y=y):
        return share * stats.norm.pdf(y, mean, scale) + (1 - share) * peer(own).pdf(y)

    fit = emzoo.fit(beside_a_normal(law, style), y, starts=4)
    best = maximum(lambda *p: np.log(densities(*p)).sum(), [0.4, -1, 1, truth])
    assert fit.log_likelihood == pytest.approx(best, abs=1e-4)
    assert_allclose(fit.log_prob([-4.0]), np.log(densities(**fit.params, y=[-4.0])))
    assert fit.predict_proba([-4.0]).tolist() == [[0, 1]]


def test_a_point_mass_takes_all_of_its_rows():
    def program(y):
        share, rate = coin(), positive("rate")
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(share)).bool()
            pyro.sample(
                "y", dist.MaskedMixture(z, dist.Exponential(rate), dist.Delta(torch.tensor(0.0))), obs=y
            )

    y = rng().exponential(0.2, 70)
    fit = emzoo.fit(program, np.r_[y, np.zeros(30)], starts=2)
    assert_allclose([fit.params["share"], fit.params["rate"]], [0.3, 1 / y.mean()], rtol=1e-5)


def test_a_count_above_one_components_trials_belongs_to_the_other():
    def program(y):
        share, p = coin(), pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Binomial(4 + 8 * pyro.sample("z", dist.Bernoulli(share)), p), obs=y)

    y = rng().binomial(np.repeat([4, 12], 60), 0.6)
    best = maximum(
        lambda s, p: np.log(s * stats.binom.pmf(y, 12, p) + (1 - s) * stats.binom.pmf(y, 4, p)).sum(),
        [0.5, 0.6],
    )
    assert emzoo.fit(program, y).log_likelihood == pytest.approx(best, abs=1e-6)


def one_site(law):
    def program(y, *covariates):
        distribution = law(*covariates)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", distribution, obs=y)

    return program


def test_a_value_on_the_edge_of_a_support_is_named():
    with pytest.raises(DataError, match="row 2|Row 2"):
        emzoo.fit(one_site(lambda: dist.Gamma(positive("shape"), positive("rate"))), [0.1, 3, 0, 0.01, 9])


def test_a_formula_cannot_gain_by_leaving_its_range():
    x = np.linspace(0, 1, 50)
    fit = emzoo.fit(one_site(lambda x: dist.Bernoulli(0.5 + real("slope") * (x - 0.5))), 1.0 * (x > 0.5), x)
    assert fit.log_likelihood <= np.log(0.5 + abs(x - 0.5)).sum() + 1e-9  # at the steepest slope allowed


@pytest.mark.parametrize("growth", [lambda x: x, torch.log], ids=["linear", "logarithmic"])
@pytest.mark.slow
def test_an_unbounded_objective_is_refused(growth):
    def program(y):
        pyro.factor("reward", growth(positive("size")))
        one_site(lambda: dist.Normal(real("mean"), 1.0))(y)

    with pytest.raises(ModelError, match="without bound as 'size'"):
        emzoo.fit(program, rng().normal(size=20))


def test_a_density_that_is_nan_is_not_called_a_collapse():
    with pytest.raises(ModelError, match="'y' is NaN"):
        emzoo.fit(one_site(lambda: dist.Laplace((-positive("x")).log(), 1.0)), rng().normal(size=20))


@pytest.mark.parametrize("level", [300.0, -1e5])
def test_a_start_that_underflows(level):
    def program(y, is_below):
        law = dist.Normal(real("mean"), positive("scale"))
        with pyro.plate("rows", len(y)):
            pyro.factor("y", torch.where(is_below == 1, law.cdf(y), law.log_prob(y).exp()).log())

    y = rng().normal(level, 3, 100)
    y, is_below = np.maximum(y, level - 2), y < level - 2
    best = maximum(
        lambda *p: np.where(is_below, stats.norm.logcdf(y, *p), stats.norm.logpdf(y, *p)).sum(), [level, 3]
    )
    assert emzoo.fit(program, y, 1.0 * is_below).log_likelihood == pytest.approx(best, abs=1e-5)


# NaN


@pytest.mark.parametrize(
    "choose",
    [
        lambda m, x: torch.where(x > 0, m[1], m[0]),
        lambda m, x: m[x.long()],
        lambda m, x: m[0] + x.bool() * m[1],
    ],
)
def test_a_missing_covariate_is_not_read_as_false(choose):
    x = np.r_[np.arange(19) % 2, np.nan]
    with pytest.raises(DataError, match=r"missing cell \(NaN\) of a covariate"):
        emzoo.fit(one_site(lambda x: dist.Normal(choose(real("means", 2), x), 1.0)), rng().normal(size=20), x)


@pytest.mark.parametrize("is_seen", [lambda y: y == y, lambda y: ~y.isnan(), lambda y: y > -100])
def test_a_program_may_mask_its_own_missing_cells(is_seen):
    def program(y):
        mean = real("mean")
        with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=is_seen(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y.nan_to_num())

    assert emzoo.fit(program, [1, np.nan, 5.0]).params["mean"] == pytest.approx(3)


# Pyro's own tools


def two_normals(y):
    weights, scale = pyro.sample("weights", dist.Dirichlet(torch.ones(2))), positive("scale")
    with pyro.plate("components", 2):
        means = pyro.sample("means", dist.Normal(0.0, 10 * scale))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(means[pyro.sample("z", dist.Categorical(weights))], scale), obs=y)


Y = rng().normal(np.repeat([0, 5], 30))


@pytest.mark.parametrize("method", ["em", "map-em"])
@pytest.mark.parametrize("held", [{"scale": 1.5}, {"means": [5.0, 0]}, {"weights": [0.5, 0.5], "scale": 2.0}])
@pytest.mark.slow
def test_conditioning_a_parameter_fixes_it(held, method):
    program = pyro.condition(two_normals, {name: torch.tensor(x) for name, x in held.items()})
    fit, right = emzoo.fit(program, Y, method=method), emzoo.fit(two_normals, Y, fixed=held, method=method)
    assert_allclose([fit.bic, fit.objective[1], fit.n_rows], [right.bic, right.objective[1], 60], rtol=1e-7)
    assert_allclose(fit.log_prob(Y[:3]), right.log_prob(Y[:3]), rtol=1e-4)
    assert fit.sample(7).shape == (7,)


def test_conditioning_on_the_data_observes_them():
    def program(y):
        with pyro.condition(data={"y": y}):
            mean = real("mean")
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.Normal(mean, 1.0))

    assert emzoo.fit(program, Y).log_likelihood == pytest.approx(stats.norm.logpdf(Y, Y.mean()).sum())


@pytest.mark.parametrize("clone", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_constraint_is_read_as_the_original(clone):
    def program(x):
        mean = pyro.param("mean", torch.zeros(2), constraint=clone(constraints.real))
        root = pyro.param("root", torch.eye(2), constraint=clone(constraints.lower_cholesky))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.MultivariateNormal(mean, scale_tril=root), obs=x)

    assert set(emzoo.explain(program, Y.reshape(30, 2), show=False).updates.values()) == {"closed-form"}


@pytest.mark.parametrize(
    ("term", "can_draw"), [(lambda m, y: -m.square(), True), (lambda m, y: (m * y).sum() / 9, False)]
)
def test_only_a_factor_on_the_rows_stops_a_draw(term, can_draw):
    def program(y):
        mean = real("mean")
        pyro.factor("tilt", term(mean, y))
        one_site(lambda: dist.Normal(mean, 1.0))(y)

    fit = emzoo.fit(program, Y)
    if can_draw:
        assert fit.sample(4000).mean() == pytest.approx(Y.sum() / 62, abs=0.06)
    else:
        with pytest.raises(ModelError, match="'tilt'"):
            fit.sample(60)


# Random effects

GROUP = np.arange(12).repeat(4)
SCORES = rng().normal(rng(1).normal(0, 2, 12)[GROUP])
EFFECTS = {
    "centred": lambda: pyro.sample("b", dist.Normal(0.0, positive("tau")).expand([12]).to_event(1)),
    "a log scale": lambda: real("b", 12) * real("tau").exp(),
    "softplus": lambda: real("b", 12) * torch.nn.functional.softplus(pyro.param("tau", torch.tensor(0.3))),
    "a common mean": lambda: pyro.sample("b", dist.StudentT(4.0, real("tau"), 1.0).expand([12]).to_event(1)),
}


@pytest.mark.parametrize("method", ["em", "map-em", "mle", "map"])
@pytest.mark.parametrize("name", EFFECTS)
def test_a_random_effect_is_integrated_out(name, method):
    program = one_site(lambda group: dist.Normal(EFFECTS[name]()[group], positive("sigma")))
    fit = emzoo.fit(program, SCORES, GROUP, method=method)
    assert fit.n_params == 2 and set(fit.params) == {"tau", "sigma"} and fit.predict().shape == (12,)


@pytest.mark.parametrize("shape", [(12, 4), (4, 12)])
def test_a_random_effect_in_a_plate_of_groups(shape):
    def program(y):
        tau = positive("tau")
        with pyro.plate("groups", len(y), dim=-2):
            b = pyro.sample("b", dist.Normal(0.0, tau))
            with pyro.plate("members", y.shape[1], dim=-1):
                pyro.sample("y", dist.Normal(b, 1.0), obs=y)

    y = SCORES.reshape(shape)
    assert emzoo.fit(program, y).params["tau"] ** 2 == pytest.approx(
        (y.mean(1) ** 2).mean() - 1 / shape[1], rel=1e-5
    )


def test_integrate_overrides_the_rule():
    program = one_site(
        lambda group: dist.Normal(
            pyro.sample("b", dist.Normal(0.0, 2.0).expand([12]).to_event(1))[group], positive("s")
        )
    )
    assert emzoo.fit(program, SCORES, GROUP).n_params == 13
    fit = emzoo.fit(program, SCORES, GROUP, integrate="b")
    law = stats.multivariate_normal(cov=4 + fit.params["s"] ** 2 * np.eye(4))
    assert fit.n_params == 1 and fit.log_likelihood == pytest.approx(law.logpdf(SCORES.reshape(12, 4)).sum())
    with pytest.raises(ModelError, match="names 'c'.*among: b"):
        emzoo.fit(program, SCORES, GROUP, integrate=["c"])


def test_a_site_that_may_be_either_is_refused():
    def law(x):
        return dist.Normal(
            x @ pyro.sample("b", dist.Normal(0.0, positive("tau")).expand([5]).to_event(1)), 1.0
        )

    x = rng(2).normal(size=(48, 5))
    y = rng(3).normal(x @ [1, 2, 0, -1, 1])
    with pytest.raises(ModelError, match=r"whether 'b' is a latent.*integrate=\['b'\].*integrate=\[\]"):
        emzoo.fit(one_site(law), y, x)
    fit = emzoo.fit(one_site(law), y, x, integrate=["b"])
    assert fit.log_likelihood == pytest.approx(
        stats.multivariate_normal(cov=fit.params["tau"] ** 2 * x @ x.T + np.eye(48)).logpdf(y)
    )
    fit = emzoo.fit(one_site(law), y, x, integrate=[])
    assert_allclose(fit.params["b"], np.linalg.lstsq(x, y, rcond=None)[0])
    assert np.isnan(fit.params["tau"]) and fit.log_prob().sum() == pytest.approx(fit.log_likelihood)


def test_a_class_for_each_group_of_rows():
    def program(y, group):
        weights, means = pyro.sample("weights", dist.Dirichlet(torch.ones(2))), real("means", 2)
        with pyro.plate("groups", 12):
            z = pyro.sample("z", dist.Categorical(weights))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(means[z[group]], 1.5), obs=y)

    fit = emzoo.fit(program, SCORES, GROUP)
    joint = stats.norm(fit.params["means"], 1.5).logpdf(SCORES.reshape(12, 4, 1)).sum(1) + np.log(
        fit.params["weights"]
    )
    shares = np.exp(joint) / np.exp(joint).sum(1, keepdims=True)
    assert_allclose(fit.log_prob(), np.log(np.exp(joint).sum(1)))
    assert_allclose(fit.params["means"], SCORES.reshape(12, 4).mean(1) @ shares / shares.sum(0), atol=1e-5)


def test_fixed_effects_are_parameters():
    fit = emzoo.fit(
        one_site(lambda group: dist.Laplace(real("b", 12)[group], positive("s"))), SCORES, GROUP, starts=1
    )
    assert fit.n_params == 13


def test_random_effects_stay_latent_when_their_spread_is_held():
    program = one_site(lambda g: dist.Normal(EFFECTS["centred"]()[g], 1.0))
    held = emzoo.fit(program, SCORES, GROUP, fixed={"tau": 2})
    marginal = stats.multivariate_normal(cov=4 + np.eye(4))
    assert held.log_likelihood == pytest.approx(marginal.logpdf(SCORES.reshape(12, 4)).sum())
    effects = emzoo.fit(program, SCORES, GROUP, fixed={"tau": 2}, integrate=[])
    assert_allclose(effects.params["b"], SCORES.reshape(12, 4).mean(1))


def test_a_posterior_has_no_likelihood_that_is_conditional_on_its_effects():
    def law(group):
        variance = pyro.sample("variance", dist.InverseGamma(2.0, 2.0))
        return dist.Normal(
            pyro.sample("b", dist.Normal(0.0, variance.sqrt()).expand([12]).to_event(1))[group], 1.0
        )

    fit = emzoo.fit(one_site(law), SCORES, GROUP, method="vb")
    marginal = stats.multivariate_normal(cov=fit.params["variance"] + np.eye(4))
    assert fit.n_params == 1 and fit.log_likelihood == pytest.approx(
        marginal.logpdf(SCORES.reshape(12, 4)).sum()
    )


# Searches that went astray


def test_a_mode_inside_a_prior_with_poles():
    def program(y):
        share, means, scale = pyro.sample("share", dist.Beta(0.5, 0.5)), real("means", 2), positive("scale")
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(means[pyro.sample("z", dist.Bernoulli(share)).long()], scale), obs=y)

    fit = emzoo.fit(program, [0, 0.5, 1, 20, 20.4, 21, 19, 20.2], method="map-em")
    assert fit.params["share"] == pytest.approx(4.5 / 7, abs=1e-6)


@pytest.mark.slow
def test_a_stack_of_identical_rows_is_named_only_where_it_would_be_a_group():
    x = np.r_[rng().normal(np.repeat([0, 9], 150)), np.full(45, 11.5)]
    with pytest.raises(DataError, match=r"45 rows are identical \(they hold 11.5\)"):
        emzoo.fit(GaussianMixture(3), x)
    assert np.bincount(emzoo.fit(GaussianMixture(2), x).predict()).tolist() == [150, 195]
    assert (emzoo.fit(GaussianMixture(3), x, method="map-em").predict()[-45:] == 2).all()


@pytest.mark.parametrize("model", [GaussianMixture(3), GaussianMixture(2, "tied"), StudentMixture(2)])
def test_too_few_rows_are_refused_before_the_program_is_read(model, monkeypatch):
    monkeypatch.delattr("emzoo.inference.reading.traced.Traced.read")
    with pytest.raises(DataError, match="over 40 column.*30 rows"):
        emzoo.fit(model, rng().normal(size=(30, 40)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_row_that_the_estimates_rule_out_goes_where_it_needs_the_fewest_zeros(seed):
    table = np.repeat([[0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], 20, axis=0)
    fit = emzoo.fit(LatentClass(2), table, seed=seed)
    assert fit.predict([[1, 0, 0, 0, 1], [0, 1, 1, 1, 0]]).tolist() == [0, 1]
    runs = [np.repeat([0, 1, 2], rng(i).integers(3, 7, 3)) for i in range(12)]
    fit = emzoo.fit(HiddenMarkov(3, "categorical"), runs, seed=seed)
    assert fit.predict([0, 0, 2, 2, 2, 1, 1, 1]).tolist() == [0, 0, 2, 2, 2, 1, 1, 1]


def test_lines_far_apart_have_their_least_squares_errors():
    group = np.arange(120) % 2
    x = rng().normal(3e4 * group, 1 + group)
    y = rng(1).normal(2 * x - 5e4 * group)
    fit = emzoo.fit(RegressionMixture(2), x, y)
    right = [stats.linregress(x[group == j], y[group == j]).stderr * (58 / 60) ** 0.5 for j in (0, 1)]
    assert not fit.findings
    assert_allclose(fit.standard_errors()["slopes"][:, 0], right, rtol=1e-3)
