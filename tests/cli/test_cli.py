import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, norm

import emzoo
from emzoo.cli import main
from emzoo.cli.terms import reworded
from emzoo.errors import Message
from emzoo.models import ZOO


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more):
        with pytest.raises(SystemExit) as ending:
            main([*line.split(), *more])
        return Ran(ending.value.code, *capsys.readouterr())

    return run


@pytest.mark.slow
def test_help_and_the_data_sets_need_no_torch():
    script = """
import contextlib, sys
from emzoo.cli import main
for args in (["--help"], ["fit", "--help"], ["datasets"]):
    with contextlib.suppress(SystemExit):
        main(args)
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("compare", "skip-rows", "exercise-9.3"))


@pytest.mark.slow
def test_fits_with_integrals_and_derived_values_load_neither_sympy_nor_torchs_compiler():
    script = """
import contextlib, sys
from emzoo.cli import main
for line in ("item-response lsat6", "mixed sleepstudy --formula reaction~days --group subject"):
    with contextlib.suppress(SystemExit):
        main(["fit", *line.split()])
sys.exit(" ".join({"sympy", "torch._dynamo"} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("ItemResponse", "MixedModel"))


def test_the_listings_are_whole(run):
    options = {each["name"]: each["options"] for each in run("models --json").json}
    assert (set(options), options["hmm"]) == (
        set(ZOO),
        ["-k", "--emission", "--lags", "--covariates", "--time", "--covariance", "--sequence"],
    )
    assert [each["name"] for each in run("datasets --json").json] == emzoo.datasets.names()


def test_fit_prints_one_json_object(run):
    ran = run("fit gaussian exercise-9.3 -k 1 --json")
    y = emzoo.datasets.load("exercise-9.3")["y"].to_numpy()
    assert ran.json["log_likelihood"] == pytest.approx(norm.logpdf(y, y.mean(), y.std()).sum())
    assert ran.json["params"]["means"] == [[pytest.approx(y.mean())]]
    assert (ran.json["n_rows"], ran.json["findings"], ran.json["columns"]) == (15, [], ["y"])


def test_findings_go_to_stderr_and_nan_is_null(run):
    ran = run("fit three-coin three-coin --json --init", '{"pi": 0.4, "p": 0.6, "q": 0.7}')
    assert ran.json["params"] == pytest.approx(
        {"pi": 0.4064, "p": 0.5368, "q": 0.6432}, abs=1e-4
    )  # the book's
    assert [each["code"] for each in ran.json["findings"]] == ["not-identifiable"]
    assert ran.json["standard_errors"]["pi"] is None
    assert "not-identifiable" in ran.err


@pytest.mark.parametrize(
    ("name", "label"), [("iris", "species"), ("sheared-blobs", "group"), ("height-weight", "sex")]
)
def test_a_bundled_label_column_stays_out(run, name, label):
    ran = run(f"fit gaussian {name} -k 1 --json")
    assert ran.json["columns"] == list(emzoo.datasets.load(name).columns.drop(label))
    assert f"Left out: {label}" in ran.err


def test_ids_text_and_totals_are_left_out_aloud(run):
    Path("t.csv").write_text("id,name,[b]x\n1,a,10.5\n2,b,12\n3,c,17\n4,d,8.5\n,Total,48\n")
    ran = run("fit gaussian t.csv -k 1 --json")
    assert (ran.json["n_rows"], ran.json["params"]["means"]) == (4, [[pytest.approx(12)]])
    assert all(words in ran.err for words in ("used: [b]x", "id (an identifier", "name (text", "Row 6"))


@pytest.mark.slow
def test_compare_scores_the_test_rows(run):
    Path("new.csv").write_text("Y,note\n20.5,a\n-3,b\n")
    table = run("compare gaussian exercise-9.3 -k 1 --methods em,mle --test new.csv --json").json["table"]
    y = emzoo.datasets.load("exercise-9.3")["y"].to_numpy()
    assert [row["method"] for row in table] == ["em", "mle"]
    for row in table:
        assert row["held_out"] == pytest.approx(norm.logpdf([20.5, -3], y.mean(), y.std()).mean(), abs=1e-4)
    assert (
        "em and mle agree" in run("compare gaussian exercise-9.3 -k 1 --methods em,mle --report c.html").out
    )
    assert "mle" in Path("c.html").read_text(encoding="utf-8")


def test_select_keeps_a_refused_candidate_with_a_reason(run):
    found = run("select gaussian exercise-9.3 -k 2,10 --by aic --starts 8 --json").json
    assert [row["best"] for row in found["table"]] == [True, False]
    assert "--method map-em" in found["table"][1]["reason"]
    assert run("fit gaussian exercise-9.3 -k 10 --method map-em --starts 2").status == 0


def test_slow_standard_errors_are_computed_on_request(run, monkeypatch):
    for module in ("emzoo.cli.jobs", "emzoo.display.estimates"):
        monkeypatch.setattr(f"{module}.is_quick", lambda fit, name, work: name in fit.remembered)
    ran = run("fit poisson earthquakes -k 1 --json")
    assert ran.json["standard_errors"] is None and "--standard-errors" in ran.err
    errors = run("fit poisson earthquakes -k 1 --json --standard-errors").json["standard_errors"]
    counts = emzoo.datasets.load("earthquakes")["count"]
    assert errors["rates"] == pytest.approx([np.sqrt(counts.mean() / len(counts))], rel=1e-3)


def test_explain(run):
    assert run("explain student faithful -k 2 --json").json["updates"]["degrees_of_freedom"] == "gradient"
    assert "closed-form" in run("explain three-coin three-coin").out


@pytest.mark.slow
def test_from_a_semicolon_file_to_a_model_labelled_rows_and_a_report(run):
    people = emzoo.datasets.load("height-weight").rename(columns={"height": "<script>"})
    people["<script>"] /= 100
    people.insert(0, "id", [f"{i:04}" for i in range(200)])
    people.to_csv("people.csv", sep=";", decimal=",", index=False)
    chosen = run(
        "select gaussian people.csv -k 1..3 --covariance full,tied --starts 8 "
        "--save best.fit --report r.html --json"
    ).json
    assert chosen["columns"] == ["<script>", "weight"] and len(chosen["table"]) == 6
    assert chosen["best"]["bic"] == min(row["bic"] or np.inf for row in chosen["table"])
    assert run("predict best.fit people.csv -o out.csv").status == 0
    before, after = (Path(name).read_text().splitlines() for name in ("people.csv", "out.csv"))
    assert all(new.startswith(old + ";") for old, new in zip(before, after, strict=True))
    params, x = chosen["best"]["params"], people[["<script>", "weight"]]
    covariances = np.broadcast_to(params["covariances"], (len(params["weights"]), 2, 2))
    joint = (
        np.c_[*(multivariate_normal(*each).pdf(x) for each in zip(params["means"], covariances, strict=True))]
        * params["weights"]
    )
    labelled = pd.read_csv("out.csv", sep=";", decimal=",")
    np.testing.assert_allclose(labelled.filter(like="probability_"), joint / joint.sum(1)[:, None], atol=1e-9)
    assert labelled["component"].tolist() == joint.argmax(1).tolist()
    page = Path("r.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script>" not in page


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit gauss faithful", "There is no model 'gauss'"),
        ("fit gaussian faithless -k 2", "no file or data set 'faithless'"),
        ("fit gaussian absent.csv -k 2", "No such file"),
        ("fit gaussian faithful -k 0", "at least 1"),
        ("fit gaussian faithful -k two", "whole number"),
        ("fit gaussian faithful -k 1..3", "'emzoo select' tries several"),
        ("select gaussian faithful -k 1..999999999", "at most 500"),
        ("select gaussian faithful --folds 3", "only with --by cv"),
        ("fit zip biochemists -k 2", "-k does not apply to zip"),
        ("fit poisson earthquakes -k 2 --covariance tied", "--covariance does not apply"),
        ("fit gaussian faithful -k 2 --sequence waiting", "--sequence does not apply"),
        ("fit gaussian faithful -k 2 --set colour=red", "Its settings are: k, covariance"),
        ("fit gaussian faithful -k 2 --set concentration=high", "concentration is"),
        ("fit gaussian faithful -k 2 --encoding gbk", "bundled data set"),
        ("fit gaussian faithful -k 2 --method best", "no method 'best'"),
        ("fit gaussian faithful -k 2 --max-iter 0", "--max-iter is 0"),
        ("fit gaussian faithful -k 2 --init [1]", "--init must be a JSON object"),
        ("fit gaussian faithful -k 2 --columns height", "no column 'height'"),
        ("fit binomial galaxies -k 2", "with --columns and --trials"),
        ("fit poisson faithful -k 2", "with --columns"),
        ("fit gaussian t.csv -k 1 --columns word", "row 3: 'tall'"),
        ("fit gaussian t.csv -k 1 --columns x --weights w", "row 4: the weight is -1"),
        ("fit three-coin t.csv --columns x", "Row 5 of 'heads' holds 2"),
        ("fit gaussian t.csv -k 1 --save ./t.csv", "would change the input"),
        ("fit gaussian t.csv -k 1 --report nowhere/r.html", "does not exist"),
        ("fit gaussian t.csv -k 1 --report same --save ./same", "the same file"),
        ("predict t.csv faithful -o out.csv", "not a fit saved by emzoo"),
        ("predict any.fit t.csv -o t.csv", "would change the input"),
        ("predict any.fit t.csv -o out.txt", "must end in"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(run, line, cause):
    content = "x,word,w\n1,1.5,1\n0,tall,2\n1,2.5,-1\n2,3.5,1\n0,1.5,7\n"
    Path("t.csv").write_text(content)
    ran = run(line)
    assert (ran.status, ran.out, ran.err.count("Error: ")) == (1, "", 1)
    assert cause in ran.err.splitlines()[-1]
    assert [path.read_text() for path in Path().iterdir()] == [content]


def test_rewording_leaves_a_columns_name_alone():
    template = "Column '{column}' in row {row}. Raise {option:max_iter}, or use {option:covariance='diag'}."
    assert reworded(Message(template, column="max_iter {row} 1", row=1), [7, 9]) == (
        "Column 'max_iter {row} 1' in row 9. Raise --max-iter, or use --covariance diag."
    )


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.slow
def test_ctrl_c_exits_cleanly(tmp_path):
    line = "-m emzoo fit gaussian iris -k 3 --method nuts --max-iter 100000 --save out.fit"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            assert "Columns used" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
            rest = process.stderr.read()
        finally:
            process.kill()
    assert rest.endswith("Interrupted.\n") and "Traceback" not in rest
    assert not list(tmp_path.iterdir())
