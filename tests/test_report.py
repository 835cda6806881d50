import base64
import dataclasses
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import emzoo
from emzoo.models import BinomialMixture, GaussianMixture, HiddenMarkov
from emzoo.report import comparison_page, fit_page, selection_page, write_page

PEOPLE = emzoo.datasets.load("height-weight")[["height", "weight"]].set_axis(
    ["<script>", "体重 $x_{"], axis=1
)
PEOPLE = PEOPLE.mask(np.arange(400).reshape(200, 2) % 150 == 0)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


def check_self_contained(page, images):
    assert not {"script", "link", "iframe"} & set(page.tags)
    assert len(page.links) == images
    for link in page.links:
        assert base64.b64decode(link.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def fit():
    return emzoo.fit(GaussianMixture(2), PEOPLE, starts=1, max_iter=3)


def test_a_fit_page_has_the_data_the_estimates_the_findings_and_the_plots(fit):
    page = Page(fit_page(fit, notes=["Read from <script>.csv"]))
    check_self_contained(page, images=2)
    assert "Read from <script>.csv" in page.texts
    assert "200 rows and 2 columns, with 3 missing cells." in page.texts
    assert page.after("<script>", 2) == ["148 to 197", "3"]
    mean, error = page.after("means[体重 $x_{]", 2)
    assert float(mean) == pytest.approx(fit.params["means"][0, 1], abs=0.01) and error.startswith("±")
    assert any("Raise max_iter" in text for text in page.texts)


def test_a_loaded_fit_says_that_it_has_no_data(fit):
    page = Page(fit_page(dataclasses.replace(fit, data=None, task=None)))
    check_self_contained(page, images=2)
    assert any("does not keep its data" in text for text in page.texts)


def test_sequences_count_end_to_end():
    sequences = [np.array([1, 0, np.nan, 9, 8]), np.array([7.0, 9, 1])]
    page = Page(fit_page(emzoo.fit(HiddenMarkov(2, "poisson"), sequences, starts=1, max_iter=1)))
    assert "8 rows and 1 column, with 1 missing cell." in page.texts


def test_several_inputs_and_weights_are_described():
    table = pd.DataFrame({"won": [1, 2, 5], "played": [6, 6, 6]})
    page = Page(
        fit_page(emzoo.fit(BinomialMixture(1), table[["won"]], table[["played"]], sample_weight=[2, 3, 4]))
    )
    assert page.after("won", 1) == ["1 to 5"] and page.after("played", 1) == ["6 to 6"]
    assert any("weights sum to 9." in text for text in page.texts)


@pytest.mark.slow
def test_a_comparison_page():
    comparison = emzoo.compare(GaussianMixture(1), PEOPLE.dropna(), methods=["em", "vb"])
    page = Page(comparison_page(comparison, notes=["From a file."]))
    check_self_contained(page, images=3)
    assert {"From a file.", "ELBO", "means[0, <script>]", *comparison.notes} <= set(page.texts)


@pytest.mark.slow
def test_a_selection_page_reports_the_chosen_fit_too():
    selection = emzoo.select([GaussianMixture(1), GaussianMixture(150)], PEOPLE, starts=1)
    page = Page(selection_page(selection))
    assert {"Best by BIC: GaussianMixture(k=1)", "means[<script>]"} <= set(page.texts)
    assert any("k=150) was not fitted" in text for text in page.texts) and "script" not in page.tags


def test_a_page_is_written_as_utf_8_and_returned(tmp_path):
    assert (
        write_page("<p>身高</p>", tmp_path / "out.html") == write_page("<p>身高</p>", None) == "<p>身高</p>"
    )
    assert [path.read_bytes() for path in tmp_path.iterdir()] == ["<p>身高</p>".encode()]
    with pytest.raises(emzoo.DataError, match="nowhere"):
        write_page("", tmp_path / "nowhere" / "out.html")
