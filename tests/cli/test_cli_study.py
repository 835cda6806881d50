"""`emzoo study`."""

import json

import pytest
from typer.testing import CliRunner

import emzoo
from emzoo.cli.commands import app

pytestmark = pytest.mark.slow
TRUTH = '{"weights":[0.5,0.5],"rates":[1,20]}'


def study(words):
    return CliRunner().invoke(app, ["study", *words.split()])


def test_a_given_truth_needs_no_data(tmp_path):
    options = f"--replicates 2 --methods em:wald,vb:posterior --json --report {tmp_path / 'a.html'}"
    found = json.loads(study(f"poisson -k 2 --truth {TRUTH} -n 400 {options}").stdout)
    assert [row["method"] for row in found["table"]] == ["em (wald)", "vb (posterior)"]
    assert all(row["rmse"] < 4 * (20 / 200) ** 0.5 for row in found["parameters"])
    assert "2 replicates of 400 rows" in (tmp_path / "a.html").read_text()


def test_the_fit_to_the_data_is_the_truth():
    found = json.loads(study("gaussian exercise-9.3 -k 1 --replicates 2 --methods em:wald --json").stdout)
    y = emzoo.datasets.load("exercise-9.3").to_numpy()
    assert [row["truth"] for row in found["parameters"]] == pytest.approx([y.mean(), y.var()])


def test_with_neither_it_says_what_to_give():
    ended = study("poisson -k 2 -n 10")
    assert ended.exit_code == 1 and "--truth and -n" in ended.output
