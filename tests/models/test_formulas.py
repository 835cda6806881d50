"""Formulas: the design that they give, what they keep for new rows, and what they refuse."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix

import emzoo
from emzoo import DataError, ModelError
from emzoo.models import MixedModel


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    found = pd.DataFrame({"g": np.arange(60) // 4, "x": rng.uniform(1, 3, 60), "n": rng.integers(1, 4, 60)})
    return found.assign(site=rng.choice(["east", "north", "west"], 60), y=rng.normal(found["x"] + found["g"]))


def bound(formula, table):
    return MixedModel(formula, "g").bind(table)


@pytest.mark.parametrize(
    "terms",
    [
        "x * site",
        "0 + site + x:site",
        "site / x",
        "(x + n + site)**2 - x:n",
        "C(n) + np.log(x) + I(x**2 + 1)",
        "scale(x) + center(n):site",
        "poly(x, 3)",
        "bs(x, df=5)",
    ],
)
def test_new_rows_get_the_design_that_formulaic_itself_gives(table, terms):
    model, expected = bound(f"y ~ {terms}", table), model_matrix(terms, table)
    np.testing.assert_allclose(model.encode(table)[0], expected, atol=1e-12)
    new = table[table["site"] == "west"][:3]
    np.testing.assert_allclose(model.encode(new)[0], expected.loc[new.index], atol=1e-12)


def test_terms_have_plain_names(table):
    found = bound("y ~ x * site + C(n, reference=3)", table).design().terms
    assert set(found) == {"intercept", "x", "site[north]", "site[west]", "x:site[north]", "x:site[west]"} | {
        f"C(n, reference=3)[{level}]" for level in (1, 2)
    }


def test_r_spellings_and_awkward_names(table):
    odd = table.rename(columns={"x": "Sepal.Length", "n": "dose (mg)", "y": "yield"})
    formula = (
        "abs(yield) ~ I(Sepal.Length^2 + 1) + `dose (mg)` + I(site == 'west') + offset(log(`dose (mg)`))"
    )
    x, y, offset, *_ = bound(formula, odd).encode(odd)
    np.testing.assert_allclose(
        x, np.c_[np.ones(60), table["x"] ** 2 + 1, table["n"], table["site"] == "west"]
    )
    np.testing.assert_allclose(np.c_[y, offset], np.c_[abs(table["y"]), np.log(table["n"])])


def test_a_dot_is_the_other_columns_of_the_table_that_was_fitted(table):
    model = bound("y ~ . - n", table)
    assert model.design().terms == ("intercept", "x", "site[north]", "site[west]")
    assert model.encode(table.assign(more=1).drop(columns="n"))[0].equal(model.encode(table)[0])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ print(x)",
        "y ~ x.mean()",
        "y ~ {x[0]}",
        "y ~ np.load(x)",
        "y ~ I([x for x in n])",
        "y ~ I(lambda: x)",
        "y ~ scale(x, _state=1)",
        "len(y) ~ x",
        "~ x",
        "y + n ~ x",
        "y ~",
        "y ~ x +",
        "y ~ 2 * x",
        "y ~ log(x",
        "y ~ x:offset(n)",
        "y ~ (x + n)^99",
    ],
)
def test_only_the_listed_functions_make_a_formula(formula):
    with pytest.raises(ModelError, match="formula"):
        MixedModel(formula, "g")


def test_bars_point_to_group_and_random():
    with pytest.raises(ModelError, match="group='subject' and random="):
        MixedModel("y ~ x + (1 | g)", "g")


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ age", {}, "formula names the column 'age', but the data have only: g, x"),
        ("y ~ x + n + sum", {"sum": lambda t: t["x"] + t["n"]}, "collinear: 'sum' follows from x, n"),
        ("y ~ x", {"x": 2.0}, "collinear: 'x' follows from intercept"),
        ("y ~ log(x)", {"x": lambda t: t["x"].mask(t.index == 7)}, "covariate 'x' is missing .* row 7"),
        ("y ~ log(x)", {"x": lambda t: t["x"].mask(t.index == 7, 0)}, r"log\(x\) is not a finite .* row 7"),
        ("y ~ log(site)", {}, "'site' holds .* not a number"),
        ("site ~ x", {}, "'site' holds .* not a number"),
        ("y ~ C(site, 'south')", {}, "reference in"),
        ("y ~ x", {"g": lambda t: t["g"].mask(t.index == 5)}, "Row 5 lacks its 'g'"),
        ("y ~ x", {"g": 1}, "Only one 'g' has responses"),
        ("y ~ x", {"y": np.nan}, "response has no values"),
    ],
)
def test_bad_data_are_named(table, formula, change, message):
    with pytest.raises(DataError, match=message):
        bound(formula, table.assign(**change))


def test_an_unseen_level_is_refused_only_where_there_is_a_response(table):
    model, new = bound("y ~ site", table), table.assign(site=table["site"].mask(table.index == 0, "south"))
    with pytest.raises(DataError, match="'site' holds 'south', which the model has not seen"):
        model.encode(new)
    assert model.encode(new.assign(y=new["y"][1:]))[0][1:].equal(model.encode(table)[0][1:])


@pytest.mark.slow
def test_a_saved_fit_keeps_levels_and_transforms_and_checks_its_formula(table, tmp_path):
    fit = emzoo.fit(MixedModel("y ~ poly(x, 2) + bs(g, df=3) + scale(n) + site", "g"), table)
    fit.save(tmp_path / "a")
    np.testing.assert_allclose(emzoo.load(tmp_path / "a").log_prob(table[:4]), fit.log_prob()[:1])
    for place in "formula", "designs":
        with zipfile.ZipFile(tmp_path / "a") as old, zipfile.ZipFile(tmp_path / "b", "w") as new:
            record = json.loads(old.read("fit.json"))
            settings = record["model"]["settings"]
            settings[place] = json.loads(json.dumps(settings[place]).replace("scale(n)", "print(n)"))
            for name in old.namelist():
                new.writestr(name, json.dumps(record) if name == "fit.json" else old.read(name))
        with pytest.raises(DataError, match=r"damaged.*cannot hold print\(n\)"):
            emzoo.load(tmp_path / "b")
