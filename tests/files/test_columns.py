"""Identifiers, text and totals stay out of a fit, with a reason; measurements stay in."""

import numpy as np
import pandas as pd
import pytest

from emzoo import datasets
from emzoo.errors import DataError
from emzoo.files import choose_columns

HEIGHTS = [182, 161, 170, 158, 175]


def choose(columns, requested=None, allow_text=False, **options):
    return choose_columns(pd.DataFrame(columns), requested, allow_text=allow_text, **options)


@pytest.mark.parametrize("allow_text", [False, True])
@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", [1, 2, 3, 4, 5], "running numbers"),
        ("patientID", [7, 7, 31, 90, 12], "identifier"),
        ("学号", [7, 8, 31, 90, 12], "identifier"),
        ("case no", [7, 8, 31, 90, 12], "identifier"),
        ("", [7, 8, 31, 90, 12], "unnamed index"),
        ("Unnamed: 0", [7, 8, 31, 90, 12], "unnamed index"),
        ("zip", ["01234", "90210", "10001", "60601", "02139"], "leading zeros"),
        ("card", [f"1234567890123456789{digit}" for digit in "19374"], "long numbers"),
        ("section", ["1.1", "1.2", "1.9", "1.10", "2.1"], "1.1 and 1.10"),
        ("name", list("abcde"), "text"),
        ("notes", [None] * 5, "empty"),
        ("seen", ["31.01.2024", "2024-02-01", "2/1/24", "2024-02-01", "1 Feb 2024"], "dates"),
        ("seen", pd.to_datetime(["2024-02-01"] * 5), "dates"),
        ("visit date", [45323, 45335, 45335, 45402, 45001], "dates"),
        ("seen", [20240131, 20240201, 20240201, 20240305, 20241224], "dates"),
    ],
)
def test_left_out_with_a_reason(name, values, reason, allow_text):
    choice = choose({name: values, "height": HEIGHTS}, allow_text=allow_text)
    assert choice.used == ["height"]
    assert reason in choice.left_out[name or "column_1"]


@pytest.mark.parametrize("name", ["lipid", "income", "heat index", "width"])
def test_distinct_sorted_measurements_are_kept(name):
    assert choose({name: [31000, 42500, 47000, 58200, 91000]}).used == [name]


@pytest.mark.parametrize("name", datasets.names())
@pytest.mark.slow
def test_real_tables_lose_no_rows_and_no_measurements(name):
    data = datasets.load(name)
    expected = data.select_dtypes("number").drop(columns="year", errors="ignore")
    pd.testing.assert_frame_equal(choose_columns(data, None, allow_text=False).frame, expected)


def test_requested_names_ignore_case_and_spaces():
    choice = choose({"ID": [1, 2, 3, 4, 5], " Height ": HEIGHTS, "x": HEIGHTS}, ["height", " id"])
    assert choice.frame.to_dict("list") == {"height": HEIGHTS, "id": [1, 2, 3, 4, 5]}
    assert choice.left_out == {"x": "not requested"}


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        (["hight"], "no column 'hight'.*height"),
        (["height", "HEIGHT"], "named twice"),
        (["Ab"], "Several columns"),
        (["sex"], "'sex', row 1: 'M'"),
        (["notes"], "empty"),
    ],
)
def test_bad_requests(requested, message):
    with pytest.raises(DataError, match=message):
        choose({"height": HEIGHTS, "ab": 1, "AB": 2, "sex": "M", "notes": None}, requested)


def test_text_as_categories():
    choice = choose({"answer": [" yes", "None", "NA", "yes", "Yes"]}, allow_text=True)
    assert choice.frame["answer"].fillna("missing").tolist() == ["yes", "None", "missing", "yes", "Yes"]
    assert "both 'yes' and 'Yes'" in choice.notes[-1]


def test_a_word_on_a_scale_is_a_category_only_by_request():
    columns = {"children": ["1", "2", "1", "many"]}
    with pytest.raises(DataError, match="row 4: 'many'.*--missing.*--columns"):
        choose(columns, allow_text=True)
    assert choose(columns, ["children"], allow_text=True).frame.to_dict("list") == columns


def test_truth_values_by_request():
    assert choose({"heads": [True, False, True]}, ["heads"]).frame["heads"].tolist() == [1, 0, 1]


def test_reserved_columns_come_apart():
    columns = {"height": HEIGHTS, "W": [1, 2, 1, 1, 3]}
    choice = choose(columns, reserved=["w"])
    assert (choice.used, choice.reserved["w"].tolist()) == (["height"], [1, 2, 1, 1, 3])
    with pytest.raises(DataError, match="cannot both"):
        choose(columns, ["w"], reserved=["w"])


@pytest.mark.parametrize(
    ("columns", "kept"),
    [
        ({"who": [*"abcde", "Total:"], "x": [*HEIGHTS, 999]}, [0, 1, 2, 3, 4]),
        ({"n": [1, 2, 3, 4, 5, "合计"], "x": [*HEIGHTS, 846]}, [0, 1, 2, 3, 4]),
        ({"who": ["Grand total", *"abcde"], "x": [846, *HEIGHTS]}, [1, 2, 3, 4, 5]),
        ({"who": [*"abcde", "Sum", "Mean"], "x": [*HEIGHTS, 846, 169.2]}, [0, 1, 2, 3, 4]),
        ({"who": ["a", "b", "Total"] * 2, "x": [1, 2, 3, 4, 1, 5]}, [0, 1, 3, 4]),
        ({"x": [*HEIGHTS, 846]}, [0, 1, 2, 3, 4]),
        ({"n": [1, 2, 3, 4, 5, 6], "x": [*HEIGHTS, 846]}, [0, 1, 2, 3, 4]),
        ({"x": [0.1, 0.2, 0.4, 0.7], "y": [1, 5, 2, np.nan]}, [0, 1, 2]),
    ],
)
def test_totals_rows_are_left_out(columns, kept):
    choice = choose(columns)
    assert choice.frame.index.tolist() == kept
    assert "left out as a totals row" in choice.notes[0]


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [0, 1, 0, 0, 1]},
        {"x": [0, 0, 0, 0]},
        {"x": [0, 25, 0, 0, 25]},
        {"x": [1, 0, 2, 1, 4]},
        {"surgery": ["Total", "Partial", "Partial", "Total", "Total"], "x": HEIGHTS},
        {"firm": ["BP", "Total", "Shell", "Eni", "Equinor"], "x": HEIGHTS},
    ],
)
def test_no_false_alarm_of_a_total(columns):
    assert choose(columns).frame["x"].tolist() == columns["x"]


def test_a_possible_total_of_small_counts_is_mentioned():
    assert "Row 5 equals the sum" in choose({"x": [1, 0, 2, 1, 4]}).notes[0]
