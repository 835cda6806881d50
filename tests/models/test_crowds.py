"""Dawid-Skene: its pooled default, and the forms that a table of ratings comes in."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from zoo_rows import choose

import emzoo
from emzoo import DataError, ModelError
from emzoo.models import DawidSkene
from emzoo.models.support.crowd import strength_of


def skilled(skills, k):
    skills = np.asarray(skills)[:, None, None]
    return np.where(np.eye(k, dtype=bool), skills, (1 - skills) / (k - 1))


def rated(confusion, items, each, seed=0, activity=None):
    rng = np.random.default_rng(seed)
    truth, item = rng.integers(0, confusion.shape[1], items), np.arange(items).repeat(each)
    rater = np.concatenate([rng.choice(len(confusion), each, False, activity) for _ in truth])
    rating = choose(rng, confusion[rater, truth[item]])
    return pd.DataFrame({"item": item, "rater": rater, "rating": rating}), truth


def vote(table, truth):
    votes = pd.crosstab(table["item"], table["rating"]).to_numpy()
    leads = votes == votes.max(1, keepdims=True)
    return (leads[np.arange(len(truth)), truth] / leads.sum(1)).mean()


def fit(table, model=None, **options):
    return emzoo.fit(model or DawidSkene(), table, starts=8, **options)


TABLE = rated(skilled([0.9, 0.8, 0.7, 0.85], 3), 40, 3)[0]


@pytest.mark.parametrize(("k", "each", "raters"), [(2, 5, 700), (3, 3, 300), (5, 4, 100)])
@pytest.mark.slow
def test_a_sparse_crowd_is_as_good_as_its_vote_for_any_seed(k, each, raters):
    table, truth = rated(skilled(np.linspace(0.6, 0.9, raters), k), 300, each)
    first, second = (emzoo.fit(DawidSkene(), table, seed=seed) for seed in (0, 5))
    assert first.method == "map-em" and first.findings == []
    assert np.mean(first.predict() == truth) > vote(table, truth) - 0.015
    assert_array_equal(first.predict(), second.predict())


def test_a_busy_adversary_keeps_their_own_confusion_among_sparse_raters():
    activity = np.r_[200, np.ones(200)] / 400
    table, truth = rated(skilled([0.1] + [0.85] * 200, 2), 400, 4, activity=activity)
    found = fit(table)
    assert found.params["confusion"][0].diagonal().max() < 0.3
    assert np.mean(found.predict() == truth) > vote(table, truth) + 0.08


@pytest.mark.parametrize("strength", [3, 15])
def test_the_strength_of_a_dirichlet_multinomial_is_recovered(strength):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(strength * np.array([0.6, 0.3, 0.1]), (4000, 1))
    counts = rng.multinomial(rng.integers(1, 30, (4000, 1)), probs)
    assert strength_of(counts, counts) == pytest.approx(strength, rel=0.1)


def test_the_prior_adds_its_worth_in_ratings():
    table, truth = rated(skilled([0.8] * 3, 2), 20, 3)
    crowd = np.array([[0.7, 0.3], [0.4, 0.6]])
    found = fit(table, DawidSkene(crowd_confusion=crowd, crowd_strength=6), labels=truth)
    counts = np.tile(6 * crowd + [[1, 0.1], [0.1, 1]], (3, 1, 1))
    np.add.at(counts, (table["rater"], truth[table["item"]], table["rating"]), 1)
    assert_allclose(found.params["confusion"], counts / counts.sum(2, keepdims=True))
    with pytest.raises(ModelError, match="crowd_strength"):
        DawidSkene(crowd_strength=-1)


def test_a_new_rater_is_an_average_one():
    found = fit(TABLE)
    confusion, average = found.params["confusion"], found.params["confusion"].mean(0)
    new = pd.DataFrame({"item": 0, "rater": [1, 77, 78], "rating": [2, 0, 1]})
    joint = found.params["weights"] * confusion[1, :, 2] * average[:, 0] * average[:, 1]
    assert_allclose(found.predict_proba(new), [softmax(np.log(joint))])


@pytest.mark.parametrize(
    "names",
    [
        ("Task", "WorkerId", "Label"),
        ("subject_id", "Coder", "code"),
        ("question", "subject", "answer"),
        ("slide", "judge", "verdict"),
        ("ImageID", "annotator name", "class"),
    ],
)
@pytest.mark.slow
def test_roles_are_found_by_name(names):
    named = TABLE.set_axis(names, axis=1).iloc[:, [1, 0, 2]]
    assert DawidSkene().bind(named).names == names
    assert_allclose(fit(named).predict_proba(), fit(TABLE).predict_proba())


def test_other_columns_are_no_obstacle_if_the_roles_are_clear():
    table = TABLE.assign(id=range(120), score=1.5, rater_name="a").iloc[:, ::-1]
    assert DawidSkene().bind(table).names == ("item", "rater", "rating")
    unclear = table.rename(columns={"rating": "mood", "score": "seconds"})
    with pytest.raises(DataError, match="which is the rating"):
        DawidSkene().bind(unclear)
    assert DawidSkene(names=("item", "rater", "mood")).bind(unclear).categories == (0, 1, 2)


@pytest.mark.parametrize("index", ["item", ["rater", "item"]])
def test_roles_are_found_in_the_index(index):
    assert_allclose(fit(TABLE.assign(seconds=range(120)).set_index(index)).log_prob(), fit(TABLE).log_prob())


def test_unnamed_columns_go_by_position():
    repeated = pd.concat([TABLE] * 2)
    for table in repeated.to_numpy(), repeated.set_axis(["a", "b", "c"], axis=1):
        assert_allclose(fit(table).predict_proba(), fit(repeated).predict_proba())


@pytest.mark.parametrize("raters", [2, 3, 6])
@pytest.mark.parametrize("form", [lambda x: x, np.asarray, pd.DataFrame.reset_index])
@pytest.mark.slow
def test_a_wide_table_is_refused_with_a_remedy_that_works(raters, form):
    table = rated(skilled([0.8] * raters, 4), 50, raters)[0]
    wide = table.pivot(index="item", columns="rater", values="rating").add_prefix("rater ")
    with pytest.raises(DataError, match="wide.*melt"):
        DawidSkene().bind(form(wide))
    long = wide.melt(ignore_index=False, var_name="rater", value_name="rating").reset_index(names="item")
    assert_allclose(fit(long).predict_proba(), fit(table).predict_proba(), atol=1e-5)


def test_items_come_sorted_whatever_their_dtype():
    backwards = pd.CategoricalDtype(range(45, -1, -1), ordered=True)
    table = TABLE.sample(frac=1, random_state=0).astype({"item": backwards})
    found = fit(table)
    assert found.model.unit_ids(table).tolist() == list(range(40))
    assert_allclose(found.predict_proba(), fit(TABLE).predict_proba(), atol=1e-5)


def test_rows_without_a_rating_count_for_nothing():
    blank = pd.DataFrame({"item": [3, np.nan, 7, 99], "rater": [50, np.nan, np.nan, 1], "rating": np.nan})
    right, found = fit(TABLE), fit(pd.concat([blank, TABLE], ignore_index=True))
    assert_allclose(found.params["confusion"], right.params["confusion"], atol=1e-5)
    assert_allclose([found.bic, found.icl], [right.bic, right.icl], atol=1e-3)
    assert_allclose(found.predict_proba()[-1], found.params["weights"])
