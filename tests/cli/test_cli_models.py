"""How columns become each model's arguments, for fitting and again for predicting."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson
from test_cli import run  # noqa: F401

import emzoo

# ruff: noqa: F811  (the fixture's name recurs in every test)
QUICK = "--starts 2 --max-iter 20 --json --save m.fit"
OWN = """
import pyro, pyro.distributions as dist, torch
from emzoo.models import PoissonMixture

print("loading")
ready = PoissonMixture(2)

def counts(x, k, mask=None):
    weights = pyro.param("weights", torch.ones(k) / k, constraint=dist.constraints.simplex)
    rates = pyro.param("rates", torch.arange(1.0, k + 1), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Poisson(rates[z]), obs=x)

def line(X, y=None, noise=1.0):
    slopes = pyro.param("slopes", torch.zeros(X.shape[1]))
    with pyro.plate("rows", len(X)):
        pyro.sample("y", dist.Normal(X.double() @ slopes, noise), obs=y)

def named(tuned, stretchratio):
    line(stretchratio[:, None], tuned)

def broken(x):
    return undefined
"""


def predicted(run, line):
    ran = run(f"predict {line}")
    assert ran.status == 0, ran.err
    return pd.read_csv(io.StringIO(ran.out))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("three-coin saxony --columns boys --tosses 12", "ThreeCoin(tosses=12)"),
        ("gaussian-mixture airquality -k 2 --covariance diag", "GaussianMixture(k=2, covariance='diag')"),
        ("dirichlet-process faithful -k 3 --method vb", "DirichletProcessMixture(max_components=3)"),
        ("student faithful", "StudentMixture(k=2)"),
        ("binomial saxony -k 2", "BinomialMixture(k=2)"),
        ("poisson earthquakes -k 2 --set concentration=3", "PoissonMixture(k=2, concentration=3)"),
        ("zero-inflated-poisson biochemists", "ZeroInflatedPoisson()"),
        (
            "latent-class crabs -k 2 --columns sp,sex,fl --types FL=normal",
            "LatentClass(k=2, columns=(('fl', 'normal'),))",
        ),
        ("regression tone -k 2", "RegressionMixture(k=2)"),
        ("hidden-markov earthquakes -k 2 --emission poisson", "HiddenMarkov(k=2, emission='poisson')"),
        ("hmm crabs -k 2 --emission categorical --columns sex", "HiddenMarkov(k=2, emission='categorical')"),
    ],
)
@pytest.mark.slow
def test_zoo_models_fit_and_predict(run, line, name):
    assert run(f"fit {line} {QUICK}").json["model"] == name
    fit, data = emzoo.load("m.fit"), emzoo.datasets.load(line.split()[1])
    labelled = predicted(run, f"m.fit {line.split()[1]}")
    pd.testing.assert_frame_equal(labelled[data.columns], data)
    assert labelled["component"].tolist() == fit.predict(data).tolist()
    np.testing.assert_allclose(labelled.filter(like="probability_"), fit.predict_proba(data), atol=1e-12)


def test_ratings_get_their_items_class_by_name(run):
    truth = {"z9": "cat", "a1": "dog", "m5": "cat", "b2": "dog"}
    rows = [(item, rater, rating) for rater in "pqr" for item, rating in truth.items()]
    ratings = pd.DataFrame(rows, columns=["item_id", "who", "says"])
    ratings.to_csv("r.csv", index=False)
    assert run(f"fit dawid-skene r.csv {QUICK}").json["n_rows"] == 4
    assert predicted(run, "m.fit r.csv")["component_label"].tolist() == ratings["says"].tolist()
    ratings.assign(n=[3, 1, 3, 1] * 3, gold=[None, "dog"] + [None] * 10).to_csv("r.csv", index=False)
    found = run(f"fit dawid-skene r.csv --method em --weights n --labels gold {QUICK}").json
    assert found["params"]["weights"] == pytest.approx([0.75, 0.25], abs=1e-3)
    ratings.assign(n=[1] * 11 + [2]).to_csv("r.csv", index=False)
    assert "row 13: the weight differs" in run("fit dawid-skene r.csv --weights n").err


def test_interleaved_sequences_are_told_apart_and_remembered(run):
    steps = {"b": [0, 1, 0, 1, 30, 28], "a": [1, 0, 31, 29, 33, 30]}
    table = pd.DataFrame(steps).stack().rename("n").rename_axis([None, "unit"]).reset_index("unit")
    table.to_csv("s.csv", index=False)
    params = run(f"fit hmm s.csv -k 2 --emission poisson --sequence unit {QUICK}").json["params"]
    low = int(np.argmin(params["rates"]))
    assert params["transitions"][low][low] == pytest.approx(4 / 6, abs=1e-4)
    assert "Sequence: unit" in run("predict m.fit s.csv").err
    assert (predicted(run, "m.fit s.csv")["component"] == low).tolist() == (table["n"] < 5).tolist()


@pytest.mark.parametrize("trials", ["10", "N"])
def test_trials_are_a_number_or_a_column(run, trials):
    table = pd.DataFrame({"n": 10, "hits": [3, 5, 5, 1, 2]})
    table[["hits"] if trials == "10" else ["n", "hits"]].to_csv("b.csv", index=False)
    found = run(f"fit binomial b.csv -k 1 --trials {trials} {QUICK}").json
    assert found["params"]["probs"] == pytest.approx([16 / 50])
    assert predicted(run, "m.fit b.csv")["component"].tolist() == [0] * 5


def test_the_response_can_be_any_column(run):
    tone = emzoo.datasets.load("tone")
    params = run(f"fit regression tone -k 1 --response stretchratio {QUICK}").json["params"]
    line = np.polyfit(tone["tuned"], tone["stretchratio"], 1)
    assert [params["slopes"][0][0], params["intercepts"][0]] == pytest.approx(line)


def test_weights_are_frequencies(run):
    Path("f.csv").write_text("deaths,days\n0,16\n1,27\n2,27\n3,18\n4,11\n")
    found = run(f"fit poisson f.csv -k 1 --weights days {QUICK}").json
    assert (found["n_rows"], found["params"]["rates"]) == (99, pytest.approx([179 / 99]))


@pytest.mark.parametrize(("high", "low"), [("0", "1"), ("big", "small")])
def test_partial_labels_pin_the_components(run, high, low):
    Path("l.csv").write_text(f"x,kind\n50,{high}\n52,\n57,NA\n1,{low}\n2,\n6,\n")
    found = run(f"fit gaussian l.csv -k 2 --labels kind {QUICK}").json
    assert np.ravel(found["params"]["means"]) == pytest.approx([53, 3])
    labelled = predicted(run, "m.fit l.csv")
    assert labelled["component"].tolist() == [0, 0, 0, 1, 1, 1]
    assert high.isdigit() or labelled["component_label"].tolist() == [high] * 3 + [low] * 3


def test_predict_takes_other_names_and_an_empty_column(run):
    run(f"fit gaussian faithful -k 2 {QUICK}")
    Path("new.csv").write_text("gap,length\n50,\n85,\n")
    assert "no column 'eruptions'" in run("predict m.fit new.csv").err
    assert predicted(run, "m.fit new.csv --columns length,gap")["component"].tolist() == [0, 1]


def test_predict_says_which_columns_the_fit_does_not_use(run):
    run(f"fit gaussian faithful --columns waiting -k 2 {QUICK}")
    assert "Left out: eruptions (not used by the fit)" in run("predict m.fit faithful").err


def test_a_function_from_a_file_takes_k(run):
    Path("own.py").write_text(OWN)
    found = run("select own.py:counts earthquakes -k 1..2 --starts 2 --json --save m.fit").json
    counts = emzoo.datasets.load("earthquakes")["count"]
    assert [row["k"] for row in found["table"]] == [1, 2]
    assert found["table"][0]["log_likelihood"] == pytest.approx(poisson.logpmf(counts, counts.mean()).sum())
    params = found["best"]["params"]
    joint = poisson.pmf(counts.to_numpy()[:, None], params["rates"]) * params["weights"]
    labelled = predicted(run, "m.fit earthquakes --model own.py:counts -k 2")
    assert labelled["component"].tolist() == joint.argmax(1).tolist()
    assert "with --model" in run("predict m.fit earthquakes").err
    assert "does not match" in run("predict m.fit earthquakes --model own.py:counts -k 3").err
    assert run(f"fit own.py:ready earthquakes -k 3 {QUICK}").json["model"] == "PoissonMixture(k=3)"


@pytest.mark.parametrize(
    ("line", "x", "y"),
    [
        ("line airquality --columns wind,temp,ozone --set noise=2", ["wind", "temp"], "ozone"),
        ("line tone", ["stretchratio"], "tuned"),
        ("named tone", ["stretchratio"], "tuned"),
    ],
)
def test_columns_become_a_functions_arguments(run, line, x, y):
    Path("own.py").write_text(OWN)
    data = emzoo.datasets.load(line.split()[1]).dropna(subset=y)
    slopes = run(f"fit own.py:{line} {QUICK}").json["params"]["slopes"]
    assert slopes == pytest.approx(np.linalg.lstsq(data[x], data[y], rcond=None)[0], rel=1e-4)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("own.py:broken faithful", "own.py, line 24: NameError"),
        ("own.py:absent faithful", "It defines: counts, line, named, broken"),
        ("own.py faithful", "own.py:model"),
        ("other.py:model faithful", "no file other.py"),
        ("typo.py:model faithful", "typo.py, line 1"),
        ("own.py:line galaxies", "takes X, y"),
        ("own.py:line tone -k 2", "-k does not apply"),
        ("own.py:line tone --save own.py", "would change the input"),
    ],
)
def test_a_fault_in_the_users_file_is_one_message(run, line, cause):
    Path("own.py").write_text(OWN)
    Path("typo.py").write_text("def model(:\n")
    ran = run(f"fit {line}")
    assert (ran.status, ran.out) == (1, "")
    assert cause in ran.err.splitlines()[-1]
