"""Past its first rows, a text file is split by Arrow."""

import pytest

from emzoo.errors import DataError
from emzoo.files import read_table


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        ('"2,5","a ""b""\nc"\n\n,\n', ["2,5", 'a "b"\nc']),
        ("\n7,z", ["7", "z"]),
        ("7,z,\n", ["7", "z"]),
        ("7,z,8\n", "Row 1502 has 3 cell"),
        ("7\n", "Row 1502 has 1 cell"),
        ('"7"x,z\n', "Row 1502 cannot be split"),
        ('7,"z\n', "Row 1502 cannot be split"),
    ],
)
def test_the_end_of_a_long_file_is_read_as_strictly_as_its_start(tmp_path, last, outcome):
    path = tmp_path / "long.csv"
    path.write_text("x,name\n" + "".join(f"{i}.5,n{i % 3}\n" for i in range(1500)) + last, newline="")
    if isinstance(outcome, str):
        with pytest.raises(DataError, match=outcome):
            read_table(path, decimal=".")
        return
    table = read_table(path, decimal=".")
    assert table.numbers["x"][:1500].tolist() == [i + 0.5 for i in range(1500)]
    assert table.cells.iloc[-1].tolist() == outcome
    assert len(table.cells) == 1501 + last.startswith("\n")
