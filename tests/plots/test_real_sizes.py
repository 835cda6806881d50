"""Many sequences, items and candidates, and long names."""

import numpy as np
import pandas as pd
import pytest
from test_plots import curve, drawn

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, ItemResponse, LatentClass

pytestmark = pytest.mark.slow


def test_many_sequences_get_a_row_each():
    states = [np.arange(5 + i % 4) >= i % 6 for i in range(40)]
    random = np.random.default_rng(0)
    fit = emzoo.fit(HiddenMarkov(2), [random.normal(20.0 * x) for x in states], starts=2)
    figure = fit.plot()
    assert "40 sequences" in " ".join(drawn(figure))
    rows = [row.compressed().tolist() for row in figure.axes[0].images[0].get_array()]
    assert sorted(rows) == sorted(x.astype(int).tolist() for x in states)


@pytest.mark.parametrize(
    ("model", "items", "answers"),
    [
        (LatentClass(2), 25, 6),
        (LatentClass(2), 60, 2),
        (LatentClass(2, {"item 0": "poisson"}), 25, 3),
        (ItemResponse(), 25, 2),
    ],
)
def test_every_item_is_named(model, items, answers):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.binomial(answers - 1, random.uniform(0.2, 0.8, (150, 1)), (150, items)))
    table = table.add_prefix("item ")
    assert set(table) <= set(drawn(emzoo.fit(model, table, starts=1).plot()))


def test_a_legend_and_a_title_stay_inside_the_figure():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.random((100, 12)) < random.random((100, 1))).add_prefix("WOULD RECOMMEND ")
    figure = emzoo.fit(ItemResponse(), table, starts=1).plot()
    drawn(figure)
    for box in (x.get_window_extent() for x in (*figure.legends, *figure.texts)):
        assert 0 <= box.x0 < box.x1 <= figure.bbox.width


def test_one_bad_candidate_does_not_flatten_the_curve():
    random = np.random.default_rng(0)
    x = random.normal(200.0 * (np.arange(300) % 2))
    found = emzoo.select([GaussianMixture(k) for k in (1, 2, 3)], x, starts=4)
    figure, (bad, *others) = found.plot(), found.table["bic"]
    low, high = figure.axes[0].get_ylim()
    assert low < min(others) < max(others) < high < bad and np.ptp(others) > (high - low) / 2
    assert "off the scale" in drawn(figure)


def test_covariate_effects_are_the_odds_ratios_and_the_logistic_curve():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=300)})
    table["y"] = random.normal(9.0 * (random.logistic(size=300) < table["x"]))
    fit = emzoo.fit(GaussianMixture(2, covariates="~ x"), table, starts=2)
    ((intercept, slope),), error = fit.params["membership"], fit.standard_errors()["membership"][0, 1]
    forest, curves = fit.plot(kind="effects"), fit.plot(kind="covariates")
    assert {"odds ratio", "1 vs 0, x"} <= set(drawn(forest))
    ends = np.exp(slope + np.array([-1.96, 1.96]) * error)
    assert forest.axes[0].lines[0].get_xdata() == pytest.approx(ends, rel=1e-4)
    x, probs = curve(curves.axes[0], "component 1")
    assert probs == pytest.approx(1 / (1 + np.exp(-intercept - slope * x)))
