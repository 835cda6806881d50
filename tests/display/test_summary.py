import dataclasses
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest

import emzoo
from emzoo import summary
from emzoo.display.estimates import number
from emzoo.models import DawidSkene, GaussianMixture, HiddenMarkov, LatentClass

FAITHFUL = emzoo.datasets.load("faithful")
EXERCISE = emzoo.datasets.load("exercise-9.3")
START = {"means": [[-60.0], [30.0]]}


def width(line):
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in line)


def numbers_in(text, label):
    line = next(line for line in text.splitlines() if line.startswith(label))
    return [float(word) for word in line.removeprefix(label).split() if word != "±"]


@pytest.fixture(scope="module")
def comparison():
    methods = ["em", "mle", "map-em", "map", "hard-em", "vb"]
    return emzoo.compare(GaussianMixture(2), EXERCISE, methods=methods, init=START, test=[0.0, 30.0])


def test_the_table_holds_the_textbook_estimates_and_each_symmetric_cell_once():
    table = summary.estimates_table(emzoo.fit(GaussianMixture(1), FAITHFUL))
    assert table.index.tolist() == [
        "weights[0]",
        "means[0, eruptions]",
        "means[0, waiting]",
        "covariances[0, eruptions, eruptions]",
        "covariances[0, eruptions, waiting]",
        "covariances[0, waiting, waiting]",
    ]
    waiting = FAITHFUL["waiting"]
    expected = waiting.mean(), waiting.std(ddof=0) / len(waiting) ** 0.5
    assert table.loc["means[0, waiting]", ["estimate", "spread"]].tolist() == pytest.approx(
        expected, rel=1e-4
    )


def test_categories_and_raters_label_the_cells():
    ratings = pd.DataFrame([(i, who, "xy"[i % 2]) for i in range(6) for who in ("ann", "bo", "cy")])
    labels = summary.estimates_table(emzoo.fit(DawidSkene(), ratings, method="map-em", starts=1)).index
    assert {"weights[y]", "confusion[bo, x, y]", "confusion[bo, y, x]"} <= set(labels)


@pytest.mark.parametrize(("centre", "scale"), [(1.7e9, 1.0), (1e-6, 1e-8), (-3e20, 1e19)])
def test_printed_numbers_resolve_the_standard_error_in_any_units(centre, scale):
    x = centre + scale * np.random.default_rng(0).normal(size=100)
    mean, error = numbers_in(emzoo.fit(GaussianMixture(1), x).summary(), "means[0]")
    assert error == pytest.approx(x.std() / 10, rel=0.05)
    assert abs(mean - x.mean()) < error / 10


@pytest.mark.parametrize(
    ("x", "text"),
    [(0.99996, "1.000"), (-0.0, "0"), (np.nan, "nan"), (123456.7, "123457"), (2e7, "2.000e+07")],
)
def test_numbers_at_the_edges(x, text):
    assert number(x) == text


def test_chinese_names_align():
    fit = emzoo.fit(GaussianMixture(1), FAITHFUL.set_axis(["喷发时长", "wait"], axis=1))
    rows = [line for line in fit.summary().splitlines() if line.startswith(("means", "covariances"))]
    assert len(rows) == 10 and len({width(row.partition("±")[0]) for row in rows[:5]}) == 1
    assert len(set(map(width, rows[5:]))) == 1  # the intervals


def test_names_stay_text():
    fit = emzoo.fit(GaussianMixture(1), FAITHFUL.set_axis(["<script>", "a\x1b[2J\nb"], axis=1))
    assert "<script>" not in fit._repr_html_() and "means[&lt;script&gt;]" in fit._repr_html_()
    assert "\x1b" not in fit.summary() and r"means[a\x1b[2J\nb]" in fit.summary()


def test_a_large_model_is_abridged_and_keeps_to_the_width():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 15))).add_prefix("a long column name " * 3)
    text = emzoo.fit(
        GaussianMixture(8), x, method="hard-em", starts=1, fixed={"covariances": [np.eye(15)] * 8}
    ).summary()
    assert max(map(width, text.splitlines())) <= 100
    assert "Abridged" in text and "component 7" in text and len(text.splitlines()) < 150


def test_a_fit_without_errors_says_why():
    hard = emzoo.fit(GaussianMixture(2), EXERCISE, method="hard-em", init=START)
    assert "no standard errors" in hard.summary() and "±" not in hard.summary()
    assert summary.estimates_table(hard)["spread"].isna().all()
    loaded = dataclasses.replace(hard, method="em", data=None, task=None, remembered={})
    assert "saved without its standard errors" in loaded.summary()
    assert "ICL was not computed" in loaded._repr_html_()


def test_slow_errors_wait_to_be_asked_for(monkeypatch):
    monkeypatch.setattr(summary, "NOTEBOOK_WORK", 10)
    fit = emzoo.fit(GaussianMixture(1), FAITHFUL)
    assert "Call standard_errors()" in fit._repr_html_() and not fit.remembered
    fit.standard_errors()
    assert "one standard error" in fit._repr_html_()


def test_findings_and_boundaries_are_explained():
    fit = emzoo.fit(GaussianMixture(2), EXERCISE, init=START, max_iter=1, accelerate=False)
    assert "Not converged" in fit.summary() and "Raise max_iter. (not-converged)" in fit.summary()
    answers = pd.DataFrame([["a"] * 3] * 10 + [["b"] * 3] * 10)
    assert "± ? means" in emzoo.fit(LatentClass(2), answers, starts=4).summary()


def test_transitions_say_which_way_they_go():
    fit = emzoo.fit(HiddenMarkov(2, "poisson"), emzoo.datasets.load("earthquakes")["count"], starts=2)
    into_one = numbers_in(fit.summary(), "transitions[to 1]")[::2]
    assert into_one == pytest.approx(fit.params["transitions"][:, 1], abs=1e-4)


@pytest.mark.slow
def test_a_comparison_sets_every_method_side_by_side(comparison):
    text = comparison.summary()
    assert max(map(width, text.splitlines())) <= 100
    assert re.search(r"^em +emzoo +log likelihood +-71\.0634", text, re.MULTILINE)
    assert re.search(r"^map +Pyro +log posterior", text, re.MULTILINE)
    assert "held out is" in text and all(note in " ".join(text.split()) for note in comparison.notes)
    columns = [fit for fit in comparison.fits.values() for _ in range(2 if fit.method == "vb" else 1)]
    means = [fit.params["means"][0, 0] for fit in columns]  # vb's stands again beside its raw spread
    assert numbers_in(text, "means[0, y]") == pytest.approx(means, abs=0.01)
    assert comparison.estimates["vb"].columns.tolist() == ["estimate", "spread", "raw_spread"]
    assert comparison._repr_html_().count("<table>") == 2


def test_a_selection_marks_its_choice_and_explains_a_failure():
    selection = emzoo.select([GaussianMixture(k) for k in (1, 2, 200)], FAITHFUL, starts=2)
    text = selection.summary()
    assert text.startswith("Best by BIC: GaussianMixture(k=2)")
    assert numbers_in(text, "* GaussianMixture(k=2)")[-1] == 0
    assert "GaussianMixture(k=200) was not fitted" in text
    assert '<tr class="marked"><td class="text">* GaussianMixture(k=2)' in selection._repr_html_()


@pytest.mark.slow
def test_a_grouped_model_counts_groups_and_slow_intervals_wait(monkeypatch):
    model = emzoo.models.MixedModel("reaction ~ days", "subject")
    fit = emzoo.fit(model, emzoo.datasets.load("sleepstudy"))
    fit.standard_errors()
    monkeypatch.setattr(summary, "NOTEBOOK_WORK", 10)
    assert "18 groups" in fit._repr_html_() and "Call intervals()" in fit._repr_html_()
    fit.intervals()
    assert "95% intervals (profile)" in fit._repr_html_()
