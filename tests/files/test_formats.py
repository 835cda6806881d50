"""What workbooks, Parquet folders and survey tools add to a plain table."""

import datetime
import re
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from test_files import workbook

from emzoo.errors import DataError
from emzoo.files import choose_columns, read_table, write_table


def frame_of(path, requested=None, allow_text=False, **options):
    return choose_columns(read_table(path), requested, allow_text=allow_text, **options).frame


def with_formulas(folder, stored, is_put_off):
    """A workbook whose column `net` is formulas, which hold these values; None is no value."""
    rows = [["gross", "net"], *([gross, f"=A{row}-2.5"] for row, gross in enumerate([2.5, 9, 4], start=2))]
    values = iter(stored)

    def cell(found):
        value = next(values)
        kind = b' t="str"' if value == "" else b""
        return b"<c %s%s>%s<v>%s</v>" % (
            found[1],
            kind,
            found[2],
            b"" if value is None else str(value).encode(),
        )

    path = folder / "book.xlsx"
    with (
        zipfile.ZipFile(workbook(folder / "draft.xlsx", data=rows)) as draft,
        zipfile.ZipFile(path, "w") as book,
    ):
        for name in draft.namelist():
            part = re.sub(rb'<c (r="\w+")>(<f>[^<]*</f>)<v ?(?:/>|></v>)', cell, draft.read(name))
            book.writestr(name, part if is_put_off else part.replace(b'fullCalcOnLoad="1"', b""))
    return path


@pytest.mark.parametrize(
    ("stored", "is_put_off"), [([0, 6.5, 1.5], True), ([0, 0, 0], False), (["", 6.5, 1.5], False)]
)
def test_calculated_formulas_are_read(tmp_path, stored, is_put_off):
    net = frame_of(with_formulas(tmp_path, stored, is_put_off))["net"]
    np.testing.assert_array_equal(net, [np.nan if each == "" else each for each in stored])


@pytest.mark.parametrize(
    ("stored", "is_put_off"), [([0, 0, 0], True), ([None] * 3, False), ([0, 6.5, None], False)]
)
@pytest.mark.parametrize("allow_text", [False, True])
@pytest.mark.slow
def test_uncalculated_formulas_are_refused_where_they_are_used(tmp_path, stored, is_put_off, allow_text):
    path = with_formulas(tmp_path, stored, is_put_off)
    with pytest.raises(DataError, match="'net', row .*-2.5' is a formula"):
        frame_of(path, allow_text=allow_text)
    assert frame_of(path, ["gross"])["gross"].tolist() == [2.5, 9, 4]


def test_an_uncalculated_total_and_text_that_starts_like_a_formula_do_no_harm(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[["who", "x"], ["a", 1.5], ["b", 4], ["Total", "=SUM(B2:B3)"]])
    assert frame_of(path)["x"].tolist() == [1.5, 4]
    assert choose_columns(pd.DataFrame({"op": ["=", "<", "="]}), None, allow_text=True).used == ["op"]


def test_excel_errors_and_durations(tmp_path):
    waits = [datetime.timedelta(hours=30), datetime.timedelta(seconds=75), None]
    path = workbook(tmp_path / "t.xlsx", data=[["t", "x"], *zip(waits, [1.5, "#REF!", "#N/A"], strict=True)])
    with pytest.raises(DataError, match="row 3: '#REF!'.*--missing"):
        frame_of(path)
    found = frame_of(path, missing={"x": ["#REF!"]})
    np.testing.assert_array_equal(found, [[108_000, 1.5], [75, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize(
    "pattern", ["chunk-{}.parquet", "day={}/0.parquet", "year=2024/week={}/data.parquet"]
)
def test_parts_come_in_the_order_of_their_numbers(tmp_path, pattern):
    for number in range(1, 13):
        (path := tmp_path / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"x": [number**2 if number < 3 else number**2 + 0.0]}).to_parquet(path)
    (tmp_path / "_SUCCESS").touch()
    assert frame_of(tmp_path, ["x"])["x"].tolist() == [number**2 for number in range(1, 13)]


def test_a_folder_names_its_rows_in_text(tmp_path):
    pd.DataFrame({"site": ["007", "7", "a/b"], "x": 1.5}).to_parquet(tmp_path, partition_cols=["site"])
    assert sorted(read_table(tmp_path).text["site"]) == ["007", "7", "a/b"]


@pytest.mark.slow
def test_arrow_types(tmp_path):
    sizes = pd.Categorical(["small", None, "large"], ["small", "medium", "large"], ordered=True)
    columns = {
        "view": pyarrow.array(["a", None, "a"], pyarrow.string_view()),
        "large": pyarrow.array(["b", "c", "b"], pyarrow.large_string()),
        "size": pyarrow.array(sizes),
        "price": pyarrow.array([Decimal("1.10"), None, Decimal("20.25")]),
        "wait": pyarrow.array([1500, None, 60_000], pyarrow.duration("ms")),
        "half": pyarrow.array(np.array([0.5, 1.5, 4], np.float16)),
        "flag": pyarrow.array([True, None, False]),
        "tags": pyarrow.array([[1], [], [2, 3]]),
        "day": pyarrow.array([datetime.date(2024, 2, 1)] * 3),
        "nothing": pyarrow.nulls(3),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "t.parquet")
    found = frame_of(path, allow_text=True, mixed=True)
    assert list(found) == list(columns)[:7]
    assert found["size"].dtype.ordered and found["size"].dropna().sort_values().tolist() == ["small", "large"]
    assert (found["view"].dropna().tolist(), found["large"].tolist()) == (["a", "a"], ["b", "c", "b"])
    numbers = frame_of(path, ["price", "wait", "half", "flag"])
    np.testing.assert_array_equal(
        numbers, [[1.1, 1.5, 0.5, 1], [np.nan, np.nan, 1.5, np.nan], [20.25, 60, 4, 0]]
    )
    for name in ("out.csv", "out.xlsx", "out.parquet"):
        write_table(tmp_path / name, read_table(path), numbers[["half"]])
        np.testing.assert_array_equal(frame_of(tmp_path / name, list(numbers)), numbers)


def test_numbers_that_pandas_saved_as_categories_stay_such(tmp_path):
    pd.DataFrame({"region": pd.Categorical([3, 1, 3])}).to_parquet(tmp_path / "t.parquet")
    region = frame_of(tmp_path / "t.parquet", allow_text=True, mixed=True)["region"]
    assert isinstance(region.dtype, pd.CategoricalDtype) and region.tolist() == [3, 1, 3]


NAMES = ["q1", "q2", "q3"]
QUESTIONS = ["I like my work", "Would you stay?", "Age"]
HEADERS = {
    "three rows": [NAMES, QUESTIONS, [f'{{"ImportId":"QID{j}"}}' for j in range(3)]],
    "two rows": [NAMES, QUESTIONS],
    "subheadings": [NAMES, ["Response", "Response", "Open-Ended Response"]],
    "one row": [NAMES],
}


def saved(path, rows):
    if path.suffix == ".xlsx":
        return workbook(path, data=rows)
    pd.DataFrame(rows).to_csv(path, header=False, index=False)
    return path


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("scale", [[1, 2, 3], ["never", "now and then", "I do so all the time"]])
@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.slow
def test_a_surveys_further_header_rows_are_no_respondents(tmp_path, header, scale, name):
    answers = np.random.default_rng(5).choice(scale, (30, 3)).tolist()
    table = read_table(saved(tmp_path / name, HEADERS[header] + answers))
    frame = choose_columns(table, None, allow_text=True).frame
    assert (list(frame), frame.to_numpy().tolist()) == (NAMES, answers)
    assert table.first_row == len(HEADERS[header]) + 1


def test_a_question_that_spans_columns_takes_its_parts_names(tmp_path):
    rows = [["Respondent ID", "Stay?", "Rate these", "", ""], ["", "Response", "pay", "hours", "boss"]]
    rows += [[11_000_000_000 + 7 * j, "yes", 1 + j % 2, 3, j % 3] for j in range(12)]
    frame = frame_of(saved(tmp_path / "t.csv", rows), allow_text=True)
    assert (list(frame), len(frame)) == (["Stay?", "Rate these", "hours", "boss"], 12)


def test_a_column_named_response_below_a_title_is_no_subheading(tmp_path):
    rows = [["Trial", "2024", ""], ["dose", "age", "Response"], [1.5, 30, 4], [2.5, 41, 7], [0.5, 35, 1]]
    assert list(frame_of(saved(tmp_path / "t.csv", rows))) == rows[1]


def test_a_survey_tools_own_columns_are_left_out(tmp_path):
    rows = [["StartDate", "Status", "Progress", "Duration (in seconds)", "ResponseId", "q1"]]
    rows += [["Start Date", "Response Type", "Progress", "Duration (in seconds)", "Response ID", "Age"]]
    rows += [["2024-02-01 10:00:00", 0, 100, 60 + j * j, f"R_{j}", 20 + j % 4] for j in range(9)]
    assert frame_of(saved(tmp_path / "t.csv", rows)).to_dict("list") == {"q1": [20 + j % 4 for j in range(9)]}


def test_a_second_row_that_may_be_data_is_asked_about(tmp_path):
    path = saved(tmp_path / "t.csv", [["size", "mass"], ["cm", "kg"], [1.5, 4], [2.5, 7], [3.5, 1]])
    with pytest.raises(DataError, match="Row 2.*--header-rows 2"):
        read_table(path)
    assert read_table(path, header_rows=2).numbers.to_dict("list") == {
        "size": [1.5, 2.5, 3.5],
        "mass": [4, 7, 1],
    }
    assert len(read_table(path, header_rows=1).cells) == 4


@pytest.mark.parametrize("first", [["refused"] * 3, ["?", "?", "?"], ["what?", "yes", "no"]])
def test_an_odd_first_respondent_stays(tmp_path, first):
    answers = [first, *np.random.default_rng(6).choice(["yes", "no"], (30, 3)).tolist()]
    assert (
        frame_of(saved(tmp_path / "t.csv", [NAMES, *answers]), allow_text=True).to_numpy().tolist() == answers
    )
