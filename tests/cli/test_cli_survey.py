"""One survey file, from the command line to the classes, their covariates, a report and labelled rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from test_cli import run  # noqa: F401
from test_cli_models import predicted
from test_report import Page, check_self_contained

# ruff: noqa: F811  (the fixture's name recurs in every test)
pytestmark = pytest.mark.slow
N = 900
BY_AGE, BY_REGION = np.array([0, 0.05, -0.05]), np.array([0, 1.0, 0])


@pytest.fixture(autouse=True)
def classes(run):
    random = np.random.default_rng(0)
    age, is_south = random.integers(18, 80, N), random.random(N) < 0.5
    shares = softmax(np.outer(age - 50, BY_AGE) + np.outer(is_south, BY_REGION), 1)
    z = (shares.cumsum(1) < random.random((N, 1))).sum(1)
    chances = np.array([[0.1] * 8, [0.5] + [0.9] * 3 + [0.1] * 4, [0.9] * 8])[z]
    answers = pd.DataFrame(np.where(random.random((N, 8)) < chances, "yes", "no")).add_prefix("q")
    others = {"id": [f"p{i}" for i in range(N)], "age": age, "region": np.where(is_south, "south", "north")}
    known = pd.Series(np.array(["against", "torn", "with"])[z], name="stance")[:60]
    table = pd.concat([pd.DataFrame(others), answers.mask(random.random((N, 8)) < 0.05)], axis=1)
    table.to_csv("survey.csv", index=False)
    table.drop(columns=["age", "region"]).join(known).to_csv("coded.csv", index=False)
    return z


def test_from_a_file_to_classes_effects_a_report_and_labelled_rows(run, classes):
    line = "select latent-class survey.csv -k 1..4 --covariates ~age+region --starts 8"
    found = run(f"{line} --save best.emzoo --report report.html --json").json
    assert [row["k"] for row in found["table"] if row["best"]] == [3]
    assert found["table"][2]["relative_entropy"] == found["best"]["goodness"]["relative_entropy"] > 0.85
    effects = pd.DataFrame(found["best"]["coefficients"]).set_index("parameter")
    for j in (1, 2):
        for term, truth in [("age", BY_AGE[j]), ("region[south]", BY_REGION[j])]:
            row = effects.loc[f"membership[{j} vs 0, {term}]"]
            assert abs(np.log(row["ratio"]) - truth) < 3 * row["error"]
    assert effects.loc["membership[1 vs 0, region[south]]", "ratio_low"] > 1

    page = Page(Path("report.html").read_text(encoding="utf-8"))
    check_self_contained(page, 5)  # the criterion, profiles, effects, covariates and convergence
    assert any(text.startswith("survey.csv: Best by BIC") for text in page.texts)
    assert {
        "age",
        "region",
        "odds ratio",
        "SABIC",
        "Average posterior probabilities",
        "Bivariate residuals",
    } <= {*page.texts}

    rows = predicted(run, "best.emzoo survey.csv")
    assert rows["id"].tolist() == [f"p{i}" for i in range(N)]
    assert (rows["component"] == classes).mean() > 0.93


def test_the_terminal_shows_odds_ratios_and_the_bootstrap_test(run):
    assert "odds ratio" in run("fit latent-class survey.csv -k 2 --covariates ~age+region --starts 2").out
    line = "select latent-class survey.csv -k 1..2 --columns q1,q2,q3,q4 --starts 2 --lrt --replicates 19"
    assert run(f"{line} --json").json["table"][1]["lrt"] == 0.05


def test_components_go_by_the_names_of_the_labels(run):
    ran = run("fit latent-class coded.csv -k 3 --labels stance --starts 2 --report report.html")
    texts = Page(Path("report.html").read_text(encoding="utf-8")).texts
    assert "torn" in ran.out and "component 1" not in ran.out
    # A column of the estimates and of their intervals; a row and a column of the average probabilities.
    assert texts.count("torn") == 4 and "component 1" not in texts
