"""Formulas, groups and continuous latents on the command line."""

import numpy as np
import pytest
from test_cli import run  # noqa: F401
from test_cli_models import predicted

import emzoo

# ruff: noqa: F811  (the fixture's name recurs in every test)
pytestmark = pytest.mark.slow
SLEEP = emzoo.datasets.load("sleepstudy")
MIXED = "mixed sleep.csv --formula reaction~days --group subject"


@pytest.fixture(autouse=True)
def sleep(run):
    table = SLEEP.assign(subject="0" + SLEEP["subject"].astype(str), note="x").sample(frac=1, random_state=0)
    table.to_csv("sleep.csv", index=False)
    return table


def test_a_mixed_model_is_fitted_and_gives_each_row_its_groups_effects(run, sleep):
    found = run(f"fit {MIXED} --random ~days --json --save m.fit").json
    assert found["log_likelihood"] == pytest.approx(-875.96967, abs=1e-4)
    rows = predicted(run, "m.fit sleep.csv")
    # lme4's conditional modes
    np.testing.assert_allclose(rows[rows["subject"] == 309].iloc[:, 4:6], [[-40.048, -8.644]] * 10, atol=0.01)


def test_select_a_growth_mixture_and_label_the_rows(run):
    line = "growth-mixture sleep.csv -k 1..2 --formula reaction~days --group subject --json --save m.fit"
    assert run(f"select {line} --report m.html").json["best"]["log_likelihood"] == pytest.approx(
        -881.301, abs=1e-3
    )
    assert (predicted(run, "m.fit sleep.csv").groupby("subject")["component"].nunique() == 1).all()


def test_a_dot_trials_and_text_columns(run, sleep):
    table = sleep.assign(
        slow=(sleep["reaction"] // 130).astype(int), n=4, half=np.where(sleep["days"] > 4, "b", "a")
    )
    table[["subject", "slow", "n", "half"]].to_csv("b.csv", index=False)
    line = "fit mixed b.csv --formula slow~. --group subject --family binomial --json --save m.fit --trials"
    by_column, by_number = run(f"{line} n").json, run(f"{line} 4 --columns half").json
    assert by_column["n_params"] == 3
    assert by_column["log_likelihood"] == pytest.approx(by_number["log_likelihood"])
    assert len(predicted(run, "m.fit b.csv")) == len(table)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mixed sleep.csv", "mixed needs --formula and --group"),
        (f"{MIXED} --random ~age", "no column 'age'"),
        (f"{MIXED} --trials 3", "--trials applies only with --family binomial"),
        (f"{MIXED} --random ~log(days)", "log(days) is not a finite number in row {row}"),
        (f"{MIXED} --random days|subject", "--group subject"),
        (f"{MIXED} --integrate nothing", "nothing"),
        ("gaussian sleep.csv --formula reaction~days", "--formula does not apply"),
    ],
)
def test_errors_speak_of_options_and_of_the_files_rows(run, sleep, line, message):
    ran = run(f"fit {line}")
    assert ran.status == 1
    assert message.format(row=sleep["days"].to_numpy().argmin() + 2) in ran.err


@pytest.mark.parametrize(
    ("line", "name", "score"),
    [
        ("factor-analysis iris -k 2 --noise spherical", "FactorAnalysis(k=2, noise='spherical')", "_1"),
        ("factor-mixture iris -k 2 --factors 2", "FactorMixture(k=2, factors=2)", "_1"),
        ("item-response lsat6 --kind 1pl", "ItemResponse(kind='1pl')", ""),
        ("local-level nile --initial-mean 1000", "LocalLevel(initial_mean=1000.0)", ""),
        ("state-space nile -k 1", "StateSpace(k=1)", ""),
    ],
)
def test_options_reach_the_settings_and_predict_writes_scores(run, line, name, score):
    assert run(f"fit {line} --starts 2 --max-iter 20 --json --save m.fit").json["model"] == name
    data = line.split()[1]
    expected = emzoo.load("m.fit").augment(emzoo.datasets.load(data)).filter(regex=f"{score}(_sd)?$")
    np.testing.assert_allclose(predicted(run, f"m.fit {data}")[expected.columns], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("line", "best"),
    [
        ("latent-class election-party -k 3 --covariates ~party", -20609.2728),
        ("zip biochemists-full --formula articles~. --covariates ~.", -1604.7729),
        ("regression tribolium --formula remaining~species --family binomial --trials total", -80.5675),
        ("hmm speed --covariates ~pacc --sequence series", -38.1219),
    ],
)
def test_covariates_reach_the_reference_and_label_the_rows(run, line, best):
    assert run(f"fit {line} --json --save m.fit").json["log_likelihood"] == pytest.approx(best, abs=0.01)
    data = line.split()[1]
    assert predicted(run, f"m.fit {data}")["component"].notna().sum() == len(emzoo.datasets.load(data))


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--lags 1", {"lags": 1}),
        ("--emission rt=gaussian,corr=categorical", {"emission": {"rt": "gaussian", "corr": "categorical"}}),
    ],
)
def test_a_shuffled_long_table_gets_its_states_row_by_row(run, options, settings):
    table = emzoo.datasets.load("speed").assign(trial=lambda t: t.groupby("series").cumcount())
    table = table.sample(frac=1, random_state=0, ignore_index=True)
    table.to_csv("long.csv", index=False)
    line = "fit hmm long.csv --covariates ~pacc --sequence series --starts 4 --json"
    found = run(f"{line} --time trial {options} --save m.fit").json
    model = emzoo.models.HiddenMarkov(2, covariates="~pacc", sequence="series", time="trial", **settings)
    fit = emzoo.fit(model, table.drop(columns=["corr"] * model.lags), init=found["params"])
    assert found["log_likelihood"] == pytest.approx(fit.log_likelihood, abs=1e-3)
    expected = fit.augment()["probability_1"].reindex(table.index)
    np.testing.assert_allclose(predicted(run, "m.fit long.csv")["probability_1"], expected, atol=1e-3)
    assert "repeats the time" in run(f"{line} --time pacc --columns rt").err


def test_text_covariates_noise_and_test_rows(run):
    line = "gaussian iris --covariates ~species --noise true -k 2 --starts 2 --max-iter 9 --json"
    assert np.shape(run(f"fit {line}").json["params"]["membership"]) == (2, 3)
    (row,) = run(f"compare {line} --methods em --test iris").json["table"]
    assert row["held_out"] * 150 == pytest.approx(row["log_likelihood"])
