"""Outputs keep the input's cells, are never half written, and never replace an input."""

import datetime
import os

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from emzoo.errors import DataError
from emzoo.files import atomic_write, choose_columns, read_table, write_table

PEOPLE = """\
id,country,card,x,=note
007,NA,12345678901234567891,-1.50,=1+1
008,DE,12345678901234567892,NA,@home
010,FR,12345678901234567893,4,-
Total,,,2.5,
"""


def label(source, output):
    table = read_table(source)
    rows = choose_columns(table, ["x"], allow_text=False).frame.index
    write_table(output, table, pd.DataFrame({"component": 1, "p": 0.25}, index=rows))
    return output


@pytest.fixture
def people(tmp_path):
    (tmp_path / "people.csv").write_text(PEOPLE)
    return tmp_path / "people.csv"


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
def test_text_output(people, name, separator):
    assert label(people, people.with_name(name)).read_text().splitlines() == [
        line.replace(",", separator)
        for line in (
            "id,country,card,x,'=note,component,p",
            "007,NA,12345678901234567891,-1.50,'=1+1,1,0.25",
            "008,DE,12345678901234567892,NA,'@home,1,0.25",
            "010,FR,12345678901234567893,4,-,1,0.25",
            "Total,,,2.5,,,",
        )
    ]


def test_excel_output(people):
    page = openpyxl.load_workbook(label(people, people.with_name("out.xlsx"))).active
    rows = list(page.values)
    assert rows[1] == ("007", "NA", "12345678901234567891", -1.5, "=1+1", 1, 0.25)
    assert rows[4] == ("Total", None, None, 2.5, None, None, None)
    assert {cell.data_type for row in page.rows for cell in row} == {"s", "n"}


def test_parquet_output(people):
    written = pyarrow.parquet.read_table(label(people, people.with_name("out.parquet"))).to_pydict()
    assert written["id"] == ["007", "008", "010", "Total"]
    assert written["country"] == ["NA", "DE", "FR", None]
    assert written["card"][0] == "12345678901234567891"
    assert written["x"] == [-1.5, None, 4, 2.5]
    assert written["component"] == [1, 1, 1, None]


def test_semicolons_decimal_commas_blank_rows_and_taken_names(tmp_path):
    (tmp_path / "in.csv").write_text(" X ;p\n-1,5;男\n\n2,5;女\n", encoding="utf-16")
    written = label(tmp_path / "in.csv", tmp_path / "out.csv").read_text(encoding="utf-8")
    assert written == "\ufeff X ;p;component;p_2\n-1,5;男;1;0,25\n;;;\n2,5;女;1;0,25\n"


def test_parquet_types_survive(tmp_path):
    source = pyarrow.table({"key": [2**62 + 1, None], "x": [1.5, 2.5], "code": ["12", "NA"]})
    pyarrow.parquet.write_table(source, tmp_path / "in.parquet")
    written = pyarrow.parquet.read_table(label(tmp_path / "in.parquet", tmp_path / "out.parquet"))
    assert written.select(source.column_names).equals(source)
    assert "4611686018427387905,1.5,12" in label(tmp_path / "in.parquet", tmp_path / "out.csv").read_text()
    page = openpyxl.load_workbook(label(tmp_path / "in.parquet", tmp_path / "out.xlsx")).active
    assert list(page.values)[1] == ("4611686018427387905", 1.5, "12", 1, 0.25)


def test_excel_types_survive(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    book = openpyxl.Workbook()
    for row in (["id", "day", "x", "mixed"], [7, day, 1.5, "a"], [8, None, 2, 3]):
        book.active.append(row)
    book.active["A2"].number_format = book.active["A3"].number_format = "000"
    book.save(tmp_path / "in.xlsx")
    page = openpyxl.load_workbook(label(tmp_path / "in.xlsx", tmp_path / "out.xlsx")).active
    assert list(page.values)[1:] == [("007", day, 1.5, "a", 1, 0.25), ("008", None, 2, 3, 1, 0.25)]
    written = pyarrow.parquet.read_table(label(tmp_path / "in.xlsx", tmp_path / "out.parquet")).to_pydict()
    assert (written["day"], written["x"], written["mixed"]) == ([day, None], [1.5, 2], ["a", "3"])


def test_an_input_is_never_overwritten(people, monkeypatch):
    monkeypatch.chdir(people.parent)
    os.mkdir("sub")
    os.symlink(people, "soft.csv")
    os.link(people, "hard.csv")
    for spelling in ("people.csv", "sub/../people.csv", "soft.csv", "hard.csv"):
        with pytest.raises(DataError, match="would change the input"):
            label(people, spelling)
    with pytest.raises(DataError, match="would change the input"), atomic_write("sub/a", inputs=["sub"]):
        pass
    assert people.read_text() == PEOPLE


@pytest.mark.parametrize(("name", "message"), [("out.txt", "must end in"), ("no/out.csv", "does not exist")])
def test_bad_outputs(people, name, message):
    with pytest.raises(DataError, match=message):
        label(people, people.parent / name)


def test_an_interrupt_leaves_the_old_file_and_nothing_else(people):
    with pytest.raises(KeyboardInterrupt), atomic_write(people) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert list(people.parent.iterdir()) == [people]
    assert people.read_text() == PEOPLE


def test_permissions_are_the_usual_ones_or_the_old_files(people):
    output = label(people, people.with_name("out.csv"))
    assert output.stat().st_mode == people.stat().st_mode
    output.chmod(0o600)
    assert label(people, output).stat().st_mode & 0o777 == 0o600
