import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import emzoo
from emzoo.models import GaussianMixture, GrowthMixture, HiddenMarkov, LatentClass

SLOPES, MEANS = np.array([0, 1, -1]), np.array([0, 1, 2.5])


def survey(n, seed=0):
    """Answers, and the other variables."""
    random = np.random.default_rng(seed)
    age = random.normal(size=n)
    z = (softmax(age[:, None] * SLOPES, 1).cumsum(1) < random.random((n, 1))).sum(1)
    probs = np.array([[0.85] * 6, [0.85] * 3 + [0.15] * 3, [0.15] * 6])[z]
    others = {
        "age": age,
        "income": random.normal(MEANS[z]),
        "vote": random.binomial(2, 0.2 + 0.3 * z),
        "z": z,
    }
    return pd.DataFrame((random.random((n, 6)) < probs).astype(int), columns=list("abcdef")), pd.DataFrame(
        others
    )


ANSWERS, OTHERS = survey(900)


@pytest.fixture(scope="module")
def fit():
    return emzoo.fit(LatentClass(3), ANSWERS, starts=8, tol=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("correction", ["ML", "BCH", None])
@pytest.mark.parametrize("column", ["age", "income", "vote"])
def test_estimates_agree_with_stepmix(fit, correction, column):
    stepmix = pytest.importorskip("stepmix.stepmix")
    kind = {"age": "covariate", "income": "gaussian_diag", "vote": "categorical"}[column]
    settings = {"max_iter": 30, "lr": 1} if column == "age" else {}
    quiet = {"verbose": 0, "progress_bar": 0, "random_state": 0, "abs_tol": 1e-12, "max_iter": 3000}
    peer = stepmix.StepMix(
        3,
        n_steps=3,
        measurement="binary",
        structural=kind,
        structural_params=settings,
        correction=correction,
        **quiet,
    ).fit(ANSWERS, OTHERS[[column]])
    order = (fit.predict_proba().T @ peer.predict_proba_class(ANSWERS)).argmax(1)
    theirs = peer.get_parameters()["structural"]
    if column == "age":
        found = fit.three_step(OTHERS, "~ age", correction=correction).coefficients
        expected = theirs["beta"][order[1:]] - theirs["beta"][order[0]]
    else:
        kinds = {column: "normal" if column == "income" else "categorical"}
        found = fit.three_step(OTHERS, outcomes=kinds, correction=correction).outcomes
        expected = theirs["means" if column == "income" else "pis"][order]
    assert found["estimate"].tolist() == pytest.approx(expected.ravel(), abs=1e-3)


@pytest.mark.slow
def test_uncorrected_errors_and_tests_are_those_of_a_multinomial_logit(fit):
    sm = pytest.importorskip("statsmodels.api")
    peer = sm.MNLogit((fit.predict() - 2) % 3, sm.add_constant(OTHERS["age"].to_numpy()))
    peer = peer.fit(disp=False, cov_type="HC0")
    found = fit.three_step(OTHERS, "~ age", correction=None, reference=2)
    assert found.coefficients["estimate"].tolist() == pytest.approx(peer.params.T.ravel(), rel=1e-5)
    assert found.coefficients["error"].tolist() == pytest.approx(peer.bse.T.ravel(), rel=1e-5)
    slopes, covariance = peer.params[1], np.asarray(peer.cov_params())[1::2, 1::2]
    assert found.tests["wald"][0] == pytest.approx(slopes @ np.linalg.solve(covariance, slopes), rel=1e-5)
    assert "class 0 vs class 2" in found.summary()


def test_a_categorical_covariate_is_tested_whole(fit):
    tests = [fit.three_step(OTHERS, f"~ age + C(vote, {j})").tests for j in (0, 2)]
    assert tests[0]["df"].tolist() == [2, 4]
    assert tests[0]["wald"].tolist() == pytest.approx(tests[1]["wald"].tolist(), rel=1e-5)


def test_rows_are_paired_by_index_and_missing_outcomes_are_left_out(fit):
    others = OTHERS.assign(income=OTHERS["income"].where(OTHERS.index % 3 > 0))
    found = fit.three_step(others.sample(frac=1, random_state=0), outcomes="income", correction=None).outcomes
    groups = others["income"].groupby(fit.predict())
    assert found["estimate"].tolist() == pytest.approx(groups.mean().tolist())
    assert found["error"].tolist() == pytest.approx(groups.sem(ddof=0).tolist())


@pytest.mark.slow
def test_frequencies_are_copies_and_sampling_weights_have_no_scale():
    counts = 1 + OTHERS.index % 3
    rows = OTHERS.index.repeat(counts)

    def table(rows, **options):
        fit = emzoo.fit(LatentClass(3), ANSWERS.loc[rows], starts=8, tol=1e-12, **options)
        return fit.three_step(OTHERS, "~ age").coefficients

    pd.testing.assert_frame_equal(table(OTHERS.index, sample_weight=counts), table(rows), atol=1e-3)
    pd.testing.assert_frame_equal(
        table(OTHERS.index, sample_weight=np.full(900, 7.5)), table(OTHERS.index), atol=1e-3
    )


@pytest.mark.slow
def test_a_groups_variables_may_repeat_in_a_long_table():
    table = emzoo.datasets.load("sleepstudy")
    table["first"] = table.groupby("subject")["reaction"].transform("first")
    fit = emzoo.fit(GrowthMixture(2, "reaction ~ days", "subject"), table, starts=4)
    expected = table.groupby("subject")["first"].first().groupby(fit.augment()["label"]).mean()
    found = fit.three_step(table, outcomes="first", correction=None).outcomes
    assert found["estimate"].tolist() == pytest.approx(expected.tolist())
    with pytest.raises(emzoo.DataError, match="'days' varies within a 'subject'"):
        fit.three_step(table, "~ days")


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (OTHERS, {"covariates": "~ height"}, "no column 'height'"),
        (OTHERS, {"covariates": "~ age + I(2 * age)"}, "collinear"),
        (OTHERS.mask(OTHERS > 3), {"covariates": "~ income"}, "missing"),
        (OTHERS[:100], {"outcomes": "income"}, "index is not the fit's"),
        (OTHERS.to_numpy(), {"outcomes": "income"}, "DataFrame"),
        (OTHERS, {}, "Give covariates"),
        (OTHERS, {"outcomes": {"income": "categorical"}}, "900 categories"),
        (OTHERS, {"outcomes": "income", "correction": "best"}, "'ml', 'bch'"),
        (OTHERS, {"covariates": "~ age", "reference": 3}, "from 0 to 2"),
    ],
)
def test_bad_input_is_named(fit, data, options, cause):
    with pytest.raises((emzoo.DataError, emzoo.ModelError), match=cause):
        fit.three_step(data, **options)


@pytest.mark.parametrize("correction", ["ml", "bch", None])
def test_a_covariate_that_separates_the_classes_is_named(fit, correction):
    with pytest.raises(emzoo.DataError, match="no finite estimate"):
        fit.three_step(OTHERS.assign(label=fit.predict() == 1), "~ label", correction=correction)


def test_it_needs_classes_of_independent_units():
    for model, cause in [(HiddenMarkov(2), "independent unit"), (GaussianMixture(1), "two classes")]:
        with pytest.raises(emzoo.ModelError, match=cause):
            emzoo.fit(model, OTHERS["income"][:50], starts=1).three_step(OTHERS[:50], "~ age")


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["ml", "bch"])
def test_errors_are_the_infinitesimal_jackknifes_of_all_three_steps(correction):
    """Each distinct row's weight is nudged, and everything is fitted again."""
    random = np.random.default_rng(2)
    z = random.random(3000) < 0.4
    rows = pd.DataFrame(random.random((3000, 4)) < 0.2 + 0.6 * z[:, None], columns=list("abcy")).astype(int)
    table = rows.value_counts().reset_index()
    counts = table["count"].to_numpy(float)

    def estimated(weights, **options):
        options |= {"sample_weight": weights, "weight_type": "frequency", "tol": 1e-14}
        fit = emzoo.fit(LatentClass(2), table[list("abc")], **options)
        return fit, fit.three_step(table, "~ y", correction=correction).coefficients

    fit, found = estimated(counts, starts=4)
    nudged = [estimated(counts + 0.1 * row, init=fit.params)[1]["estimate"] for row in np.eye(len(counts))]
    slopes = (np.array(nudged) - found["estimate"].to_numpy()) / 0.1
    assert found["error"].tolist() == pytest.approx(np.sqrt(counts @ slopes**2), rel=0.01)
