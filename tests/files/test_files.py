"""Each form of a file gives the clean file's numbers, or an error that names the option to pass."""

import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from emzoo.errors import DataError
from emzoo.files import choose_columns, read_table

CLEAN = "height,weight\n182,77.5\n161,58\n170,63.25\n"
SEMICOLONS = "height;weight\n182;77,5\n161;58\n170;63,25\n"
VALUES = [[182, 77.5], [161, 58], [170, 63.25]]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return choose_columns(read_table(path, **options), None, allow_text=False)

    return read


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    book.save(path)
    return path


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": 'height,weight\n182,"77,5"\n161,58\n170,"63,25"\n',
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n161", "\n\n  \n,\n161") + ",\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "title": "Survey of 2024\n\n" + CLEAN,
    "padded title": "Survey, first wave;\n;\n" + SEMICOLONS,
    "separator line": "sep=;\n" + SEMICOLONS,
    "trailing empty columns": CLEAN.replace("\n", ",,\n"),
    "exponents": CLEAN.replace("77.5", "+7.75E+01"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_forms_of_the_same_table(read, form):
    choice = read(FORMS[form])
    assert choice.used == ["height", "weight"]
    assert choice.frame.to_numpy().tolist() == VALUES
    assert choice.left_out == {}


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "año,température °C"),
        ("gbk", "身高,体重"),
        ("shift-jis", "身長の値,体重の値"),
        ("utf-16", "Größe,体重"),
    ],
)
@pytest.mark.slow
def test_another_encoding_needs_no_option_and_is_named(read, tmp_path, encoding, names):
    text = CLEAN.replace("height,weight", names)
    for choice in (read(text), read(text.encode(encoding), encoding=encoding), read(text.encode(encoding))):
        assert choice.used == names.split(",")
        assert choice.frame.to_numpy().tolist() == VALUES
    assert text.encode(encoding).decode(read_table(tmp_path / "data.csv").encoding) == text
    with pytest.raises(DataError, match="--encoding"):
        read(text.encode(encoding), encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "message", "options", "values"),
    [
        ("x;y\n1,234;5\n2,500;7\n", "'1,234'.*row 2.*--decimal", {"decimal": ","}, [[1.234, 5], [2.5, 7]]),
        ("x;y\n1,234;5\n2,500;7\n", "--decimal", {"decimal": "."}, [[1234, 5], [2500, 7]]),
        ("x;y\n1.234;5\n2.500;7\n", "--decimal", {"decimal": ","}, [[1234, 5], [2500, 7]]),
        ('x,y\n"1,234",5\n12,7\n', "--decimal", {"decimal": "."}, [[1234, 5], [12, 7]]),
        ("x\n1,5\n2\n3,25\n", "--decimal", {"decimal": ","}, [[1.5], [2], [3.25]]),
        ("x\n9,172\n850\n", "thousands", {"separator": "tab", "decimal": "."}, [[9172], [850]]),
        ("mass, kg\n1,5\n3,25\n", "--decimal", {"decimal": ","}, [[1.5], [3.25]]),
        ("182,77\n161,58\n", "--decimal", {"decimal": ","}, [[182.77], [161.58]]),
        ("182,77\n161,58\n", "--separator", {"separator": ","}, [[182, 77], [161, 58]]),
        ("h, cm;w, kg\n1,5;2,5\n3,5;4,5\n", "--separator", {"separator": ";"}, [[1.5, 2.5], [3.5, 4.5]]),
        ("x y\n1.5 2\n3  4\n", "--separator", {"separator": "space"}, [[1.5, 2], [3, 4]]),
        ("2019,2020\n1.5,2\n3,4\n", "--header or --no-header", {"header": True}, [[1.5, 2], [3, 4]]),
        ("0,1\n1.5,2\n", "--header or --no-header", {"header": False}, [[0, 1], [1.5, 2]]),
        ("firm,2019,2021\nA,2100,1800\n", "--header", {"header": True}, [[2100, 1800]]),
        ("400\n0.5\n0.7\n0.6\n", "--header", {"header": True}, [[0.5], [0.7], [0.6]]),
        ("x,2020\n1.5,2\n3,4\n", "--header", {"header": True}, [[1.5, 2], [3, 4]]),
        ("Exported,today\n" + CLEAN, "--skip-rows 1", {"skip_rows": 1}, VALUES),
        ("Survey\n\nx\n1.5\n2.5\n", "--skip-rows 2", {"skip_rows": 2}, [[1.5], [2.5]]),
        ("Survey\n182,77.5\n161,58\n170,63.25\n", "--skip-rows 1", {"skip_rows": 1}, VALUES),
    ],
)
@pytest.mark.slow
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, message, options, values):
    with pytest.raises(DataError, match=message):
        read(content)
    assert read(content, **options).frame.to_numpy().tolist() == values


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("x,y\n1.234,5\n2.500,7\n", [[1.234, 5], [2.5, 7]]),
        ("x;y\n1.234;0,5\n1.000.000;−7\n", [[1234, 0.5], [1e6, -7]]),
        ('x,y\n"1,234",0.5\n1 000,7\n', [[1234, 0.5], [1000, 7]]),
        ("x,y\nNA,5\n1.5,\n#N/A,n/a\n", [[np.nan, 5], [1.5, np.nan], [np.nan, np.nan]]),
        ("x\n1.5\n\nNA\n2.5\n", [[1.5], [np.nan], [2.5]]),
        ("1\n1\n0\n1\n0\n0\n", [[1], [1], [0], [1], [0], [0]]),
        ("note,x\nok\0,1.5\nfine,2.5\n" + "good,3.5\n" * 20, [[1.5], [2.5]] + [[3.5]] * 20),
        ("M,182,77.5\nF,161,58\nF,170,63.25\n", VALUES),
    ],
)
def test_values(read, content, values):
    np.testing.assert_array_equal(read(content).frame, values)


def test_decisions_are_reported(read):
    assert "Row 1 was read as data" in read(CLEAN.partition("\n")[2]).notes[0]
    assert "above row 3 were skipped" in read(FORMS["title"]).notes[0]
    assert "1 blank row(s) were left out, the first at row 3" in read("x\n1.5\n\n2.5\n").notes[0]
    assert "1 row(s) have no value" in read(CLEAN + "NA,NA\n").notes[0]
    assert read(CLEAN).notes == ()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        ("\n \n", {}, "no rows"),
        ("height,weight\n", {}, "no rows"),
        (bytes(range(256)), {}, "not a text"),
        (CLEAN + "170\n", {}, "Row 5 has 1 cell"),
        (CLEAN + "170,63,5\n", {}, "Row 5 has 3 cell"),
        (CLEAN + '"170,63\n150,50\n', {"separator": ","}, "Row 5.*quotation"),
        (SEMICOLONS + "170;63.5\n", {}, "mix.*'63.5'.*row 5"),
        ("Survey\n\n" + CLEAN + "\n170,heavy\n", {}, "'weight', row 8: 'heavy'"),
        (CLEAN + "170,inf\n", {}, "row 5: 'inf' is not a finite number"),
        ("yes,no\nno,no\nyes,yes\n", {}, "--no-header"),
        (CLEAN, {"sheet": "a"}, "--sheet does not apply"),
        (CLEAN, {"encoding": "klingon"}, "--encoding klingon is unknown"),
        (CLEAN, {"separator": ";;"}, "--separator must be"),
        (CLEAN, {"decimal": ";"}, "--decimal must be"),
        (CLEAN, {"skip_rows": 9}, "after --skip-rows 9"),
    ],
)
def test_bad_input_is_named(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.xls"])
def test_missing_and_damaged_files(tmp_path, name):
    with pytest.raises(DataError, match="No such file"):
        read_table(tmp_path / name)
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(DataError, match="not a readable|cannot be read"):
        read_table(tmp_path / name)


def test_excel_numbers_need_no_decimal_mark(tmp_path):
    rows = [["Survey"], [], ["x", "y"], [1.234, "0,5"], [], [2.345, None]]
    table = read_table(workbook(tmp_path / "data.xlsx", data=rows))
    frame = choose_columns(table, None, allow_text=False).frame
    np.testing.assert_array_equal(frame, [[1.234, 0.5], [2.345, np.nan]])
    assert (frame.index + table.first_row).tolist() == [4, 6]


def test_excel_sheets(tmp_path):
    path = workbook(tmp_path / "data.xlsx", spring=[["x"], [1]], autumn=[["x"], [2]])
    for sheet in (None, "winter"):
        with pytest.raises(DataError, match="'spring', 'autumn' with --sheet"):
            read_table(path, sheet=sheet)
    for sheet in ("Autumn", 3, "3"):
        assert read_table(path, sheet=sheet).numbers["x"].tolist() == [2]


def test_parquet_file_and_folder(tmp_path):
    frame = pd.DataFrame(VALUES, columns=["height", "weight"], index=[5, 9, 2]).assign(site=["a", "a", "b"])
    frame.to_parquet(tmp_path / "data.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=["site"])
    for name in ("data.parquet", "parts"):
        choice = choose_columns(read_table(tmp_path / name), None, allow_text=False)
        assert choice.frame.to_numpy().tolist() == VALUES
        assert choice.left_out["site"] == "text, such as 'a'"


@pytest.mark.slow
def test_files_and_data_sets_do_not_import_torch():
    code = "import sys, emzoo.files, emzoo.datasets; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
