"""Names, ids and missing codes mean on the command line what they say."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson
from test_cli import run  # noqa: F401
from test_cli_models import OWN, QUICK, predicted

import emzoo
from emzoo.models import GaussianMixture

# ruff: noqa: F811  (the fixture's name recurs in every test)


def test_the_line_that_reports_the_file_names_its_encoding(run):
    text = "身高,体重\n182,77.5\n161,58\n170,63.5\n168,70\n"
    for encoding, is_named in (("gbk", True), ("utf-8-sig", False)):
        Path("t.csv").write_text(text, encoding=encoding)
        ran = run("fit gaussian t.csv -k 1 --json")
        assert ran.json["columns"] == ["身高", "体重"]
        assert ("--encoding" in ran.err) == ("GB18030" in ran.err.splitlines()[0]) == is_named


def test_ids_stay_apart_and_roles_are_found_by_name(run):
    truth = {"3.1": "07", "3.10": "7", "99": "07", "099": "7"}
    rows = [(label, "12:00", who, task) for who in ("1", "01", "001") for task, label in truth.items()]
    pd.DataFrame(rows, columns=["Label", "when", "worker_id", "task"]).to_csv("r.csv", index=False)
    ran = run(f"fit dawid-skene r.csv --missing 99 {QUICK}")
    assert (ran.json["n_rows"], np.shape(ran.json["params"]["confusion"])) == (4, (3, 2, 2))
    assert "item is task; rater is worker_id; rating is Label" in ran.err and "when" in ran.json["left_out"]
    lines = [line.split(",") for line in run("predict m.fit r.csv").out.splitlines()[1:]]
    assert [(*line[:4], line[5]) for line in lines] == [(*row, row[0]) for row in rows]
    for name, read in (("out.parquet", pd.read_parquet), ("out.xlsx", lambda x: pd.read_excel(x, dtype=str))):
        Path("new.csv").write_text("Label,worker_id,task\n7,01,3.10\n07,1,3.11\n")
        assert run(f"predict m.fit new.csv -o {name}").status == 0
        assert read(name)["task"].tolist() == ["3.10", "3.11"]


@pytest.mark.parametrize("raters", [["ann", "bo"], ["ann", "bo", "cy", "di"]])
def test_wide_ratings_are_refused_without_python(run, raters):
    table = pd.DataFrame(np.random.default_rng(0).choice(["cat", "dog"], (12, len(raters))), columns=raters)
    table.rename_axis("photo").to_csv("w.csv")
    ran = run("fit dawid-skene w.csv")
    assert ran.status == 1 and "a row for each rating" in ran.err and "melt" not in ran.err


def test_blank_rows_are_steps_of_their_sequence(run):
    Path("s.csv").write_text("who,n\n1.1,0\n,\n1.1,9\n1.1,8\n\n1.10,1\n1.10,0\nNA,NA\n1.10,12\n")
    fixed = '{"start": [0.9, 0.1], "transitions": [[0.7, 0.3], [0.2, 0.8]]}'
    found = run(f"fit hmm s.csv -k 2 --emission poisson --sequence who {QUICK} --fixed", fixed).json
    start, moves, rates = (np.array(found["params"][x]) for x in ("start", "transitions", "rates"))
    total = 0
    for steps in ([0, None, 9, 8], [1, 0, None, 12]):
        state = start
        for n in steps:
            state = (state * (1 if n is None else poisson.pmf(n, rates))) @ moves
        total += np.log(state.sum())
    assert found["log_likelihood"] == pytest.approx(total)
    assert predicted(run, "m.fit s.csv")["component"].isna().tolist() == [at == 4 for at in range(9)]


def test_labels_that_look_like_decimals_are_names(run):
    Path("l.csv").write_text("x,version\n50,2.1\n52,\n57,\n1,2.10\n2,\n6,\n")
    assert run(f"fit gaussian l.csv -k 2 --labels version {QUICK}").status == 0
    names = [line.split(",")[3] for line in run("predict m.fit l.csv").out.splitlines()[1:]]
    assert names == ["2.1"] * 3 + ["2.10"] * 3


@pytest.mark.parametrize(
    "columns", [["Outcome", "dose", "site"], ["site", "dose", "gain"], ["dose", "gain", "site"]]
)
@pytest.mark.slow
def test_a_regression_finds_its_response_and_takes_text_as_categories(run, columns):
    rng = np.random.default_rng(3)
    dose, site = rng.normal(size=30).round(2), np.arange(30) % 3
    y = (2 * dose + site**2 + rng.normal(size=30)).round(2)
    table = pd.DataFrame({"dose": dose, "site": np.array(list("abc"))[site], "Outcome": y, "gain": y})
    table[columns].to_csv("t.csv", index=False)
    variance = np.linalg.lstsq(np.c_[dose, np.eye(3)[site]], y, rcond=None)[1][0] / 30
    found = run(f"fit regression t.csv -k 1 {QUICK}").json
    assert found["log_likelihood"] == pytest.approx(-15 * (np.log(2 * np.pi * variance) + 1))
    assert len(predicted(run, "m.fit t.csv")) == 30


def test_an_order_that_contradicts_the_names_is_asked_about(run):
    Path("t.csv").write_text("y,a,b\n1.5,1,0\n2.5,2,3\n7,4,1\n3,3,3\n")
    assert "--response" in run("fit regression t.csv -k 1 --columns y,a").err.splitlines()[-1]
    assert "y is a" in run("fit regression t.csv -k 1 --columns y,b --response a").err
    Path("own.py").write_text(OWN)
    assert "X is a, b; y is y" in run(f"fit own.py:line t.csv {QUICK}").err


@pytest.mark.parametrize("options", ["", "--trials attempts"])
def test_successes_and_trials_are_found_by_name(run, options):
    Path("b.csv").write_text("attempts,age,hits\n10,31,3\n20,45,5\n12,28,5\n8,52,1\n")
    found = run(f"fit binomial b.csv -k 1 {options} {QUICK}").json
    assert (found["params"]["probs"], list(found["left_out"])) == (pytest.approx([14 / 50]), ["age"])


def test_a_column_with_a_roles_name_is_used_though_its_values_run_on(run):
    Path("b.csv").write_text("trials,successes,count\n4,0,1\n4,1,2\n4,2,4\n4,3,2\n4,4,11\n")
    found = run(f"fit binomial b.csv -k 1 --weights count {QUICK}").json
    assert found["params"]["probs"] == pytest.approx([60 / 80])


@pytest.mark.parametrize(
    ("line", "content", "cause"),
    [
        ("regression", "a,b,zone\n1.5,2,01\n2.5,7,1\n4,1,01\n", "'zone' holds categories.*--response"),
        ("regression", "t,b\n1,2.5\n2,7\n3,1\n4,3\n", r"t \(running numbers\)\.\nError.*--columns"),
        ("dawid-skene", "item,rater,rating\na,p,1\na,q,?\nb,p,2\nb,q,2\n", r"row 3.*--missing '\?'"),
    ],
)
def test_a_doubtful_role_or_cell_is_asked_about(run, line, content, cause):
    Path("t.csv").write_text(content)
    assert re.search(cause, run(f"fit {line} t.csv").err)


@pytest.mark.slow
def test_missing_codes_are_asked_for_applied_and_saved(run):
    x = np.random.default_rng(4).normal([[50, 20]] * 30 + [[70, 40]] * 30).round(1)
    coded, blank = pd.DataFrame(x.copy(), columns=["mass", "age"]), pd.DataFrame(x, columns=["mass", "age"])
    coded.loc[::10, "mass"], blank.loc[::10, "mass"] = 9999, np.nan
    coded.to_csv("t.csv", index=False)
    refusal = run("fit gaussian t.csv -k 1").err
    assert "--missing" in refusal and "9999" in refusal and "missing=" not in refusal
    found = run("fit gaussian t.csv -k 1 --json --missing", "").json
    assert found["params"]["means"][0] == pytest.approx(coded.mean().tolist())
    coded = coded.astype(object)
    coded.loc[5, "age"], blank.loc[5, "age"] = "refused", np.nan
    coded.to_csv("t.csv", index=False)
    blank.to_csv("blank.csv", index=False)
    found = run(f"fit gaussian t.csv -k 1 --covariance diag --missing refused,MASS=9999 {QUICK}").json
    assert found["params"]["means"][0] == pytest.approx(blank.mean().tolist(), rel=1e-5)
    for command in ("compare --methods em", "select", "explain"):
        assert run(f"{command} gaussian t.csv -k 1 --missing 9999 --missing refused").status == 0
    for save in (
        lambda: run(f"fit gaussian t.csv -k 2 --missing refused,MASS=9999 {QUICK}"),
        lambda: emzoo.fit(GaussianMixture(2), coded, missing=[9999, "refused"], starts=2).save("m.fit"),
    ):
        save()
        pd.testing.assert_frame_equal(*(predicted(run, f"m.fit {x}.csv").iloc[:, 2:] for x in ("t", "blank")))


def test_the_weights_type_sets_how_many_rows_there_are(run):
    Path("w.csv").write_text("x,w\n1,300\n4,100\n2,400\n9,200\n")
    for option, rows in (("", 1000), ("--weight-type sampling", 4)):
        found = run(f"fit poisson w.csv -k 1 --weights w {option} {QUICK}").json
        assert (found["n_rows"], found["params"]["rates"]) == (rows, pytest.approx([3.3]))
    assert "--weight-type" in run("fit poisson w.csv -k 1 --weights w --weight-type survey").err
    assert "only with --weights" in run("fit poisson w.csv -k 1 --weight-type sampling").err
