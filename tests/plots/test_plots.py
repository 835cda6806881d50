import dataclasses
import warnings

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from latent_rows import LATENT_ROWS
from matplotlib import pyplot
from matplotlib.path import Path
from scipy import stats

import emzoo
from emzoo import models
from emzoo.distributions import HiddenChain
from emzoo.models import GaussianMixture
from emzoo.plots import canvas, kinds_for
from emzoo.plots.posteriors import smoothed


def load(name):
    return emzoo.datasets.load(name)[list(emzoo.datasets.describe(name).columns)]


def drawn(figure):
    """The figure's text, after drawing it. A missing glyph or a collapsed layout warns, and so fails."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        figure.draw_without_rendering()
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def curve(ax, label):
    return next(line for line in ax.lines if line.get_label().startswith(label)).get_data()


def without_data(fit):
    return dataclasses.replace(fit, data=None, task=None)


def mixture_of(family, prior):
    def program(x):
        weights = pyro.sample("w", dist.Dirichlet(torch.ones(2)))
        centres = pyro.sample("centres", prior.expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            pyro.sample("x", family(centres[z]), obs=x)

    return program


RANDOM = np.random.default_rng(0)
TRIALS = RANDOM.integers(5, 40, 100)
RATINGS = pd.DataFrame([(i, j, (i + (i % 7 == j)) % 3) for i in range(30) for j in range(4)])
CASES = {
    "three-coin": ("density", models.ThreeCoin(), load("three-coin")),
    "one column": ("density", GaussianMixture(2, "tied-spherical"), load("galaxies")),
    "missing cells": ("pairs", GaussianMixture(2, "diag"), load("airquality").iloc[:, :3]),
    "wide": ("scatter", GaussianMixture(2, "spherical"), RANDOM.normal(size=(50, 7))),
    "student": ("scatter", models.StudentMixture(2, "tied"), load("faithful")),
    "process": ("scatter", models.DirichletProcessMixture(3, "tied-diag"), load("faithful")),
    "poisson": ("density", models.PoissonMixture(2), load("london-deaths")),
    "zip": ("density", models.ZeroInflatedPoisson(), load("biochemists")),
    "binomial": ("density", models.BinomialMixture(2), load("saxony")),
    "binary classes": ("profiles", models.LatentClass(2), load("carcinoma")),
    "mixed classes": (
        "profiles",
        models.LatentClass(2, {"height": "normal", "weight": "poisson"}),
        emzoo.datasets.load("height-weight"),
    ),
    "raters": ("confusion", models.DawidSkene(), RATINGS),
    "lines": ("regression", models.RegressionMixture(2), load("iris")),
    "chain": ("regimes", models.HiddenMarkov(2), load("geyser")),
    "symbols": (
        "regimes",
        models.HiddenMarkov(2, "categorical"),
        [np.array(list("aabbc" * n)) for n in (3, 4)],
    ),
}


@pytest.fixture(scope="module")
def faithful():
    return emzoo.fit(GaussianMixture(2), load("faithful"), starts=2)


@pytest.fixture(scope="module")
def comparison():
    start = {"means": [[-60.0], [30.0]]}
    return emzoo.compare(GaussianMixture(2), load("exercise-9.3"), methods=["em", "map-em", "vb"], init=start)


def test_the_cases_cover_the_zoo():
    by_contract = {type(row.model) for row in LATENT_ROWS.values()}  # test_latent_contract.py draws them
    assert {type(model) for _, model, _ in CASES.values()} | by_contract == set(models.ZOO.values())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_every_model_draws_with_and_without_its_data(case):
    kind, model, data = CASES[case]
    fit = emzoo.fit(model, data, method="map-em", starts=1, max_iter=5)
    assert kinds_for(fit)[0] == kinds_for(without_data(fit), data)[0] == kind
    own = [each for each in kinds_for(fit) if each not in ("convergence", "posterior")]
    for figure in [*(fit.plot(kind=each) for each in own), without_data(fit).plot()]:
        assert any(type(model).__name__ in text for text in drawn(figure))


def test_the_density_is_the_mixture_of_its_components():
    fit = emzoo.fit(GaussianMixture(2), load("exercise-9.3"), init={"means": [[-60.0], [30.0]]})
    ax, (weights, means, variances) = (
        fit.plot().axes[0],
        (fit.params[x].ravel() for x in ("weights", "means", "covariances")),
    )
    x, total = curve(ax, "fitted")
    parts = weights * stats.norm.pdf(x[:, None], means, np.sqrt(variances))
    np.testing.assert_allclose(total, parts.sum(1), atol=1e-12)
    np.testing.assert_allclose(curve(ax, "component 1")[1], parts[:, 1], atol=1e-12)


def test_bars_respect_weights_and_skip_missing_cells():
    fit = emzoo.fit(models.PoissonMixture(1), [0, 1, 2, np.nan, 50], sample_weight=[5, 3, 2, 4, 0])
    ax = fit.plot().axes[0]
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.5, 0.3, 0.2])
    np.testing.assert_allclose(curve(ax, "fitted")[1], stats.poisson.pmf([0, 1, 2], 0.7), rtol=1e-4)


def test_varying_trials_give_the_expected_shares():
    fit = emzoo.fit(models.BinomialMixture(1), RANDOM.binomial(TRIALS, 0.3), TRIALS)
    shares = np.random.default_rng(1).binomial(TRIALS, fit.params["probs"], (3000, 100)) / TRIALS
    expected, _ = np.histogram(shares, np.linspace(-1e-9, 1 + 1e-9, 21), density=True)
    np.testing.assert_allclose(curve(fit.plot().axes[0], "fitted")[1], expected, atol=0.08)


@pytest.mark.parametrize("model", [GaussianMixture(1), models.StudentMixture(1)], ids=repr)
@pytest.mark.parametrize("width", [2, 6])
@pytest.mark.slow
def test_an_ellipse_holds_95_percent_of_the_rows_that_the_model_draws(model, width):
    random = np.random.default_rng(2)
    x = stats.multivariate_t(np.zeros(width), df=4, seed=2).rvs(300) @ random.normal(size=(width, width)) + 50
    fit = emzoo.fit(model, x, starts=1, max_iter=20)
    ax = fit.plot(fit.sample(20_000), kind="scatter").axes[0]
    points = ax.collections[0].get_offsets()
    assert len(points) == 3000
    assert Path(ax.lines[0].get_xydata()).contains_points(points).mean() == pytest.approx(0.95, abs=0.015)


def test_a_regression_line_is_least_squares():
    tone = load("tone")
    x, y = emzoo.fit(models.RegressionMixture(1), tone).plot().axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, np.polyval(np.polyfit(*tone.to_numpy().T, 1), x))


def own_chain(counts):
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    rates = pyro.sample("rates", dist.Gamma(1.0, 0.1).expand([2]).to_event(1))
    chain = HiddenChain(torch.ones(2) / 2, moves, dist.Poisson(rates), torch.tensor([len(counts)]))
    pyro.sample("counts", chain, obs=counts)


@pytest.mark.parametrize("model", [models.HiddenMarkov(2, "poisson"), own_chain], ids=["zoo", "own"])
@pytest.mark.slow
def test_regimes_mark_the_most_probable_path(model):
    counts = [1, 0, 2, 1, 30, 28, 33, 1, 2]
    fit = emzoo.fit(model, counts, init={"rates": [1.0, 30.0]})
    assert fit.plot().axes[0].collections[1].get_offsets().tolist() == [[4, 30], [5, 28], [6, 33]]


@pytest.mark.parametrize(
    ("family", "prior", "scale"),
    [
        (dist.Poisson, dist.Gamma(1.0, 0.1), "probability"),
        (lambda mean: dist.Normal(mean, 1.0), dist.Normal(0.0, 9.0), "density"),
    ],
)
def test_a_function_of_whole_numbers_is_drawn_as_its_family_is(family, prior, scale):
    fit = emzoo.fit(mixture_of(family, prior), [0, 1, 1, 2, 8, 9, 9, 11], init={"centres": [1.0, 9.0]})
    ax = fit.plot().axes[0]
    x, y = curve(ax, "fitted")
    parts = family(torch.tensor(fit.params["centres"])).log_prob(torch.tensor(x)[:, None]).exp().numpy()
    assert ax.get_ylabel() == scale
    np.testing.assert_allclose(y, parts @ fit.params["w"], rtol=1e-6)
    assert kinds_for(without_data(fit))[0] == "convergence"


def test_an_unknown_kind_lists_the_known_ones(faithful, comparison):
    with pytest.raises(emzoo.ModelError, match="scatter, convergence, posterior"):
        faithful.plot(kind="3d")
    with pytest.raises(emzoo.ModelError, match="convergence, density, posterior"):
        comparison.plot("pie")


def test_a_notebook_shows_a_figure_that_pyplot_does_not_hold(faithful):
    before, settings = pyplot.get_fignums(), dict(matplotlib.rcParams)
    shown, _ = DisplayFormatter().format(faithful.plot(kind="convergence"))
    assert set(shown) == {"text/plain", "image/png"}
    assert pyplot.get_fignums() == before and dict(matplotlib.rcParams) == settings


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_show_hands_the_figure_to_pyplot(faithful):
    figure = faithful.plot(kind="convergence")
    figure.show()
    assert pyplot.gcf() is figure
    pyplot.close(figure)


@pytest.mark.parametrize("has_fonts", [True, False])
@pytest.mark.slow
def test_names_are_drawn_as_text_or_replaced(monkeypatch, has_fonts):
    if not has_fonts:
        monkeypatch.setattr(canvas, "_installed_fonts", list)
    fit = emzoo.fit(GaussianMixture(1), load("faithful").set_axis(["身高", "$x_{$"], axis=1))
    texts = drawn(fit.plot())
    assert r"\$x_{\$" in texts
    assert "column 0" in texts or (has_fonts and "身高" in texts)
    assert r"means[0, \$x_{\$]" in drawn(fit.plot(kind="posterior"))


def test_smoothed_draws_follow_their_density():
    x, y = smoothed(np.random.default_rng(0).normal(1.7e9, 0.1, 100_000))
    np.testing.assert_allclose(y, stats.norm.pdf(x, 1.7e9, 0.1), atol=0.12)


def test_a_comparison_measures_each_method_from_its_own_end(comparison):
    by_step, by_time = comparison.plot("convergence").axes
    fit = comparison.fits["vb"]
    np.testing.assert_allclose(curve(by_step, "vb (ELBO)")[1], fit.elbo - fit.history, atol=2e-6)
    np.testing.assert_array_equal(by_time.lines[2].get_xdata(), fit.history_seconds)


@pytest.mark.slow
def test_a_comparison_overlays_posteriors_with_the_interval_of_em(comparison):
    figure, em = comparison.plot(), comparison.fits["em"]
    assert {"seconds", "Fitted densities", "em, with its 95% interval", "map-em"} <= set(drawn(figure))
    ax = next(ax for ax in figure.axes if ax.get_title() == "means[1, y]")
    band = ax.patches[0].get_window_extent().transformed(ax.transData.inverted()).intervalx
    expected = em.intervals()["means"][1, 0]
    assert band == pytest.approx(expected, abs=0.01)
    x, y = curve(ax, "vb")
    assert x[y.argmax()] == pytest.approx(comparison.fits["vb"].params["means"][1, 0], abs=2)


@pytest.mark.slow
def test_a_selection_has_a_line_for_each_covariance_type():
    candidates = [GaussianMixture(k, kind) for kind in ("full", "diag") for k in (2, 1, 200)]
    selection = emzoo.select(candidates, load("faithful"), starts=1)
    figure = selection.plot()
    assert {"full", "diag", "not fitted", "chosen"} <= set(drawn(figure))
    x, y = curve(figure.axes[0], "diag")
    assert list(x) == [1, 2, 200]
    np.testing.assert_array_equal(y, selection.table["bic"][[4, 3, 5]])


def test_candidates_without_a_k_come_by_name():
    selection = emzoo.select(
        [models.PoissonMixture(1), models.ZeroInflatedPoisson()], load("biochemists"), starts=1
    )
    assert {"PoissonMixture(k=1)", "ZeroInflatedPoisson()"} <= set(drawn(selection.plot()))
