"""The bundled tables hold the right numbers and are all credited."""

import dataclasses
import re
from importlib import resources
from pathlib import Path

import pytest

from emzoo import datasets
from emzoo.errors import DataError

SHAPES = {
    "three-coin": (10, 1),
    "exercise-9.3": (15, 1),
    "sheared-blobs": (800, 3),
    "height-weight": (200, 3),
    "faithful": (272, 2),
    "galaxies": (82, 1),
    "iris": (150, 5),
    "crabs": (200, 7),
    "diabetes": (145, 4),
    "airquality": (153, 4),
    "london-deaths": (1096, 1),
    "saxony": (6115, 2),
    "carcinoma": (118, 7),
    "election": (1785, 12),
    "tone": (150, 2),
    "biochemists": (915, 1),
    "geyser": (299, 2),
    "earthquakes": (107, 2),
    "holzinger-swineford": (301, 9),
    "biochemists-full": (915, 6),
    "election-party": (1760, 13),
    "tribolium": (27, 4),
    "speed": (439, 4),
    "sleepstudy": (180, 3),
    "nile": (100, 2),
    "lsat6": (1000, 5),
}


def test_every_bundled_file_is_listed():
    bundled = {path.stem for path in Path(datasets.__file__).parent.glob("*.csv")}
    assert set(datasets.names()) == bundled == set(SHAPES)


@pytest.mark.parametrize("name", SHAPES)
def test_shape_and_numeric_default_columns(name):
    data, columns = datasets.load(name), list(datasets.describe(name).columns)
    assert data.shape == SHAPES[name]
    assert list(data[columns].select_dtypes("number")) == columns


def test_docs_credit_every_data_set():
    page = (Path(__file__).parents[2] / "docs" / "datasets.md").read_text(encoding="utf-8")
    for about in map(datasets.describe, datasets.names()):
        assert f"| `{about.name}` | {about.source} | {about.licence} |" in page


def test_the_books_numbers():
    assert datasets.load("three-coin")["heads"].tolist() == [1, 1, 0, 1, 0, 0, 1, 0, 1, 1]
    points = datasets.load("exercise-9.3")["y"]
    assert (points.mean(), points.std(ddof=0)) == pytest.approx((20.93333333, 36.46453376))


def test_documented_quirks():
    assert datasets.load("height-weight").loc[11, ["height", "weight"]].tolist() == [166, 57]
    assert datasets.load("galaxies").loc[77, "velocity"] == 26690
    assert datasets.load("airquality").isna().sum().tolist() == [37, 7, 0, 0]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("height-weight", ("height", "weight")),
        ("earthquakes", ("count",)),
        ("sheared-blobs", ("x1", "x2")),
        ("saxony", ("boys", "children")),
        ("tone", ("stretchratio", "tuned")),
    ],
)
def test_default_columns_leave_out_labels(name, columns):
    assert datasets.describe(name).columns == columns


def test_a_description_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        datasets.describe("iris").title = "other"


@pytest.mark.parametrize("function", [datasets.load, datasets.describe])
def test_an_unknown_name_lists_the_known_ones(function):
    with pytest.raises(DataError, match="'irises'.*three-coin.*earthquakes"):
        function("irises")


def test_every_licence_that_a_data_set_names_has_its_text_beside_the_data():
    titles = {"GPL-2": "Version 2, June 1991", "GPL-3": "Version 3, 29 June 2007", "BSD-3-Clause": "hmmlearn"}
    licences = " ".join(datasets.describe(name).licence for name in datasets.names()).replace(" >= ", "-")
    named = set(re.findall(r"[A-Z]{2,}[\w.-]*", licences))
    assert named == titles.keys()
    for name in named:
        assert titles[name] in (resources.files(datasets) / "licences" / f"{name}.txt").read_text()
