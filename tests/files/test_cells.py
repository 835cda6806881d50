"""A cell is read as what it is: an amount, a duration, a label or a missing value."""

import numpy as np
import pandas as pd
import pytest

from emzoo.errors import DataError
from emzoo.files import choose_columns, read_table, write_table

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    """Read the cells as a column of a CSV file, beside a measurement."""

    def read(cells, name="v", requested=None, allow_text=False, **options):
        table = pd.DataFrame({"other": np.arange(len(cells)) % 2 + 7, name: cells})
        table.to_csv(tmp_path / "t.csv", index=False)
        return choose_columns(read_table(tmp_path / "t.csv"), requested, allow_text=allow_text, **options)

    return read


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (
            ["$1,200.50", "($3.25)", "-$4", "$-5", "$ (6.00)", " $ -  ", "7"],
            [1200.5, -3.25, -4, -5, -6, 0, 7],
        ),
        (["$1,200", "$980", "", "$12,000"], [1200, 980, NAN, 12000]),
        (["1.200,50 €", "3,25 €", "-4,00\u00a0€"], [1200.5, 3.25, -4]),
        (["£3", "£1", "£2", "£4", "£5"], [3, 1, 2, 4, 5]),
        (["¥1,200", "¥300"], [1200, 300]),
        (["USD 12.5", "13 USD", "USD14"], [12.5, 13, 14]),
        (["R$ 10,50", "R$ 1.000,00"], [10.5, 1000]),
        (["₹1,23,456", "₹950"], [123456, 950]),
        (["€1,200", "€300"], [1200, 300]),
        (["1200 sq ft", "950 sq ft"], [1200, 950]),
        (["12元", "30.5元"], [12, 30.5]),
        (["CHF 1'200.50", "CHF 80.00"], [1200.5, 80]),
        (["12.5%", "100 %", "-3%", "0"], [0.125, 1, -0.03, 0]),
        (["(12.5)", "3", "(4)"], [-12.5, 3, -4]),
        (["77.5 kg", "58kg", "NA"], [77.5, 58, NAN]),
        (["1 year", "12 years", "3 years"], [1, 12, 3]),
        (["21.5°C", "-3°C"], [21.5, -3]),
        (["2:05:33", "3:41:00", "2:59:59.5"], [7533, 13260, 10799.5]),
        (["27:00:00", "9:30:00"], [97200, 34200]),
        (["0 days 00:01:30", "1 days 02:00:00.500000"], [90, 93600.5]),
        (["1h 30min", "45 min", "2 h", "PT1M5S"], [5400, 2700, 7200, 65]),
        (["58:10", "1:02:03", "41:00"], [3490, 3723, 2460]),
    ],
)
@pytest.mark.slow
def test_amounts_and_durations_are_numbers(read, cells, values):
    choice = read(cells)
    np.testing.assert_allclose(choice.frame["v"], values)
    assert choice.left_out == {}
    pd.testing.assert_frame_equal(read(cells, allow_text=True, mixed=True).frame, choice.frame)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "$6", "€7"], r"mixes.*'\$5' \(row 2\) and '€7' \(row 4\)"),
        (["5 USD", "6 EUR", "7 GBP"], "mixes"),
        (["$500K", "$1.2M", "$700K"], "mixes"),
        (["1,234 kg", "12 kg"], "--decimal"),
        (["5%", "0.07", "6%"], "mixes"),
        (["70 kg", "154 lb", "81 kg"], "mixes"),
        (["$5", "free", "$6"], "row 3: 'free'.*--missing"),
        (["<0.5", "<0.5", "<0.5", "1.7"], "'<0.5'"),
        (["?"] * 9 + ["1.5", "2.5", "4"], r"--missing '\?'"),
        (["5'11\"", "6'0\"", "5'4\""], "not a finite number"),
        (["#DIV/0!", "#DIV/0!", "1.5"], "formula's error"),
    ],
)
def test_a_doubtful_measurement_is_refused_and_not_left_out(read, cells, message):
    with pytest.raises(DataError, match=message):
        read(cells)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("class", ["1st", "2nd", "3rd", "1st"], "text"),
        ("view", ["1 agree", "2 neutral", "1 agree"], "text"),
        ("age", ["18-24", "65+", "25-34", "65+"], "text"),
        ("seat", ["12A", "14B", "3C", "9D", "1E", "12F", "7A"], "text"),
        ("class", ["7A", "7B", "8A", "8B"], "text"),
        ("film", ["2D", "3D", "2D"], "text"),
        ("era", ["1980s", "1990s", "2000s"], "text"),
        ("opens", ["9 AM", "10 AM", "1 PM"], "text"),
        ("street", ["12 High Street", "3 Elm Road"], "text"),
        ("phone", ["(555) 123-4567", "(555) 987-6543"], "text"),
        ("sku", ["AB123", "AB124", "AB200"], "text"),
        ("time", ["08:15:00", "17:40:10", "12:00:30"], "times of day"),
        ("time", ["00:00:00", "00:00:10", "00:00:20"], "times of day"),
        ("start", ["1:15:00", "0:40:10", "2:00:30"], "times of day"),
        ("smoker", ["Yes", "no", "No"], "yes or no"),
    ],
)
def test_what_only_looks_like_an_amount_is_left_out(read, name, cells, reason):
    assert read(cells, name).left_out[name].startswith(reason)


def test_an_ambiguity_in_a_column_that_is_not_used_does_no_harm(read):
    assert read(["1,234 kg", "12 kg"], requested=["other"]).used == ["other"]


@pytest.mark.parametrize("above", ["", "Sales\n\nnet,rate\n", "net,$10\n"])
def test_amounts_are_told_from_the_names_above_them(tmp_path, above):
    (tmp_path / "t.csv").write_text(above + "$4.50,3%\n$2.75,4%\n$9.10,1%\n")
    frame = choose_columns(read_table(tmp_path / "t.csv"), None, allow_text=False).frame
    np.testing.assert_allclose(frame, [[4.5, 0.03], [2.75, 0.04], [9.1, 0.01]])


def test_a_clock_reading_is_a_duration_by_name_or_by_request(read):
    cells = ["08:15:00", "17:40:10"]
    assert read(cells, "duration").frame["duration"].tolist() == [29700, 63610]
    assert read(cells, "time", ["time"]).frame["time"].tolist() == [29700, 63610]
    assert "in seconds" in read(cells, "duration").notes[0]


def test_yes_and_no_are_the_data_where_nothing_else_is():
    table = pd.DataFrame({"id": [4, 9, 2], "heads": ["yes", "No", None]})
    np.testing.assert_array_equal(choose_columns(table, None, allow_text=False).frame, [[1], [0], [NAN]])


def test_a_total_of_money_is_a_total_and_the_cells_are_written_back(tmp_path):
    (tmp_path / "t.csv").write_text('spend\n$10.50\n$990.00\n$25.25\n"$1,025.75"\n')
    table = read_table(tmp_path / "t.csv")
    frame = choose_columns(table, None, allow_text=False).frame
    assert frame["spend"].tolist() == [10.5, 990, 25.25]
    write_table(tmp_path / "out.parquet", table, frame.add_prefix("n_"))
    assert pd.read_parquet(tmp_path / "out.parquet")["spend"][0] == "$10.50"


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["2.1", "2.10", "2.2", "2.1"], None),
        (["2.10", "2.11", "2.10"], None),
        (["007", "7", "07", "7"], None),
        (["1e3", "1000", "1000"], None),
        (["3", "3.0", "3.1"], None),
        (["12345678901234567891", "12345678901234567892"] * 2, None),
        (["<18", "19", "20", "21 or more", "19"], None),
        (["0", "1", "2-4", "0"], None),
        (["1", "1.0", "2.0", "2"], [1, 1, 2, 2]),
        (["1", "1.0", "5+"], ["1", "1", "5+"]),
        (["0.5", "1.0", "1.5", "0.5"], [0.5, 1, 1.5, 0.5]),
    ],
)
def test_labels_differ_where_the_cells_do(read, cells, labels):
    assert read(cells, allow_text=True).frame["v"].tolist() == (labels or cells)


def test_missing_codes_are_numbers_or_words(read):
    choice = read(["1.5", "-99.0", "refused", "2 "], missing={"V": [-99, "refused"]})
    np.testing.assert_array_equal(choice.frame["v"], [1.5, NAN, NAN, 2])
    np.testing.assert_array_equal(read(["70 kg", "999"], missing={"v": [999]}).frame["v"], [70, NAN])


@pytest.mark.parametrize(
    ("content", "sequence", "steps"),
    [
        ("x\n1.5\n\n\n2.5\n4.5\n\n", None, [1.5, NAN, NAN, 2.5, 4.5]),
        ('x\n""\n1.5\n2.5\n', None, [NAN, 1.5, 2.5]),
        ("x\n\n1.5\n\n2.5\n\n7.5\n", None, [1.5, 2.5, 7.5]),
        ("x,who\n1.5,a\n,\n2.5,a\n\n3.5,b\n0.5,b\n", "who", [1.5, NAN, 2.5, 3.5, 0.5]),
    ],
)
def test_a_blank_row_within_a_sequence_is_a_missing_step(tmp_path, content, sequence, steps):
    (tmp_path / "t.csv").write_text(content)
    options = {"reserved": [sequence] if sequence else [], "sequence": sequence, "steps": True}
    choice = choose_columns(read_table(tmp_path / "t.csv"), None, allow_text=False, **options)
    np.testing.assert_array_equal(choice.frame["x"], steps)
