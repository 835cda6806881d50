import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import entr
from torch.distributions import constraints

import emzoo
from emzoo.models import BlockModel, GaussianMixture, HiddenMarkov, ItemResponse, LatentClass

RANDOM = np.random.default_rng(3)
SIZES = (2, 3, 2, 2)
CLASSES = RANDOM.random(500) < 0.4
ANSWERS = pd.DataFrame(
    {name: RANDOM.binomial(size - 1, 0.2 + 0.6 * CLASSES) for name, size in zip("abcd", SIZES, strict=True)}
)
CARCINOMA = emzoo.datasets.load("carcinoma")


def expected_shares(fit):
    """The whole table of answer patterns, by brute force."""
    probs = [fit.params[f"{name}_probs"] for name in "abcd"]
    return np.einsum("z,za,zb,zc,zd->abcd", fit.params["weights"], *probs)


def counts_of(table):
    counts = np.zeros(SIZES)
    np.add.at(counts, tuple(table.dropna().to_numpy(int).T), 1)
    return counts


def two_classes(y, x=None):
    logit, slope = (
        pyro.param("logit", torch.zeros(())),
        0 if x is None else pyro.param("slope", torch.zeros(())),
    )
    probs = pyro.param("probs", torch.full((2, y.shape[1]), 0.5), constraint=constraints.unit_interval)
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=logit + slope * (0 if x is None else x))).long()
        pyro.sample("y", dist.Bernoulli(probs[z]).to_event(1), obs=y)


@pytest.mark.parametrize("holes", [0, 0.1])
def test_the_statistics_are_those_of_the_table_of_complete_rows(holes):
    table = ANSWERS.mask(np.random.default_rng(0).random(ANSWERS.shape) < holes)
    table.loc[len(table)] = np.nan
    fit = emzoo.fit(LatentClass(2), table, starts=4)
    observed, n, k = counts_of(table), table.notna().any(axis=1).sum(), 11
    expected, seen = observed.sum() * expected_shares(fit), observed > 0
    probs = fit.predict_proba(table.dropna(how="all"))
    assert fit.goodness() == pytest.approx(
        {
            "aic": 2 * k - 2 * fit.log_likelihood,
            "bic": k * np.log(n) - 2 * fit.log_likelihood,
            "sabic": k * np.log((n + 2) / 24) - 2 * fit.log_likelihood,
            "caic": k * (np.log(n) + 1) - 2 * fit.log_likelihood,
            "icl": fit.bic - 2 * np.log(probs.max(1)).sum(),
            "relative_entropy": 1 - entr(probs).sum() / (n * np.log(2)),
            "smallest_class": probs.mean(0).min(),
            "g_squared": 2 * (observed[seen] * np.log(observed[seen] / expected[seen])).sum(),
            "chi_square": ((observed - expected) ** 2 / expected).sum(),
            "residual_df": 24 - 1 - k,
        }
    )


def test_a_table_of_frequencies_gives_what_its_rows_give():
    counted = ANSWERS.value_counts().reset_index()
    rows = emzoo.fit(LatentClass(2), ANSWERS, starts=4)
    table = emzoo.fit(LatentClass(2), counted[list("abcd")], sample_weight=counted["count"], starts=4)
    assert table.goodness() == pytest.approx(rows.goodness(), rel=1e-3)
    pd.testing.assert_frame_equal(table.average_posteriors(), rows.average_posteriors(), atol=1e-3)
    pd.testing.assert_frame_equal(table.bivariate_residuals(), rows.bivariate_residuals(), atol=1e-2)


@pytest.mark.slow
def test_long_data_have_the_statistics_of_their_table_and_a_long_chain_of_its_steps():
    few, many = (emzoo.fit(LatentClass(2), pd.concat([ANSWERS] * n), starts=4).goodness() for n in (1, 12))
    assert many["g_squared"] == pytest.approx(12 * few["g_squared"], rel=1e-4)
    assert many["relative_entropy"] == pytest.approx(few["relative_entropy"], rel=1e-3)
    chain = emzoo.fit(HiddenMarkov(2, "poisson"), RANDOM.poisson(2 + 3 * CLASSES.repeat(12)), starts=1)
    entropy = entr(chain.predict_proba()).sum() / (6000 * np.log(2))
    assert chain.goodness()["relative_entropy"] == pytest.approx(1 - entropy)


@pytest.mark.slow
def test_a_network_has_classes_of_nodes_but_no_table():
    sides = np.arange(20) < 8
    fit = emzoo.fit(BlockModel(2), (sides == sides[:, None]) - np.eye(20), starts=4)
    assert sorted(fit.average_posteriors()["rows"]) == [8, 12] and "g_squared" not in fit.goodness()
    with pytest.raises(emzoo.ModelError, match="each row's class"):
        fit.bivariate_residuals()


def test_bivariate_residuals_are_pearsons_statistic_of_each_margin():
    fit = emzoo.fit(LatentClass(2), ANSWERS, starts=4, tol=1e-12)
    found = fit.bivariate_residuals().set_index(["first", "second"])
    for pair in itertools.combinations(range(4), 2):
        rest = tuple({0, 1, 2, 3} - {*pair})
        observed, expected = counts_of(ANSWERS).sum(rest), 500 * expected_shares(fit).sum(rest)
        residual = ((observed - expected) ** 2 / expected).sum() / np.prod(np.array(observed.shape) - 1)
        assert found["residual"][tuple("abcd"[j] for j in pair)] == pytest.approx(residual, abs=1e-4)


def test_a_dependent_pair_has_the_largest_residual_despite_missing_cells():
    random = np.random.default_rng(1)
    table = pd.DataFrame(random.random((500, 8)) < 0.1 + 0.8 * CLASSES[:, None]).add_prefix("q").astype(float)
    table["q5"] = table["q2"].where(random.random(500) < 0.8, table["q5"])
    found = emzoo.fit(LatentClass(2), table.mask(random.random(table.shape) < 0.3), starts=4)
    first, second = found.bivariate_residuals()[:2].itertuples()
    assert (first.first, first.second) == ("q2", "q5") and first.residual > 3 * second.residual


@pytest.mark.slow
def test_published_statistics():
    """Agresti (2002), Table 13.2; and Bock and Lieberman's LSAT section 6, in Bock and Aitkin (1981)."""
    found = emzoo.select([LatentClass(k) for k in (1, 2, 3)], CARCINOMA).table
    assert found["g_squared"].tolist() == pytest.approx([476.8, 62.4, 15.3], abs=0.05)
    assert found["residual_df"].tolist() == [120, 112, 104] and np.isnan(found["relative_entropy"][0])
    items = emzoo.fit(ItemResponse(), emzoo.datasets.load("lsat6")).goodness()
    assert (items["g_squared"], items["residual_df"]) == pytest.approx((21.2, 21), abs=0.1)


@pytest.mark.slow
def test_a_users_program_has_a_table_unless_it_has_covariates():
    own, zoo = emzoo.fit(two_classes, CARCINOMA - 1, starts=4), emzoo.fit(LatentClass(2), CARCINOMA, starts=4)
    assert own.goodness() == pytest.approx(zoo.goodness(), rel=1e-3)
    pd.testing.assert_frame_equal(own.bivariate_residuals()[:3], zoo.bivariate_residuals()[:3], atol=1e-2)
    x = CARCINOMA.sum(axis=1) + np.random.default_rng(0).normal(0, 4, len(CARCINOMA))
    assert "g_squared" not in emzoo.fit(two_classes, CARCINOMA - 1, x, starts=4).goodness()


def test_the_steps_of_a_chain_have_their_sequences_weight():
    random = np.random.default_rng(0)
    sequences = [random.poisson(np.repeat([2, 7], n)) for n in (8, 15, 11)]
    fit = emzoo.fit(HiddenMarkov(2, "poisson"), sequences, sample_weight=[1, 3, 2], starts=2)
    probs, weights = fit.predict_proba(), np.repeat([1, 3, 2], [16, 30, 22])
    table = fit.average_posteriors()
    for j in range(2):
        own = probs.argmax(1) == j
        assert table["rows"][j] == pytest.approx(weights[own].sum())
        assert table.iloc[j, 2:].tolist() == pytest.approx(np.average(probs[own], 0, weights[own]))


@pytest.mark.slow
def test_data_read_in_parts_give_the_same():
    array = pytest.importorskip("dask.array")
    x = np.random.default_rng(0).normal(3 * CLASSES)[:, None]
    whole, parts = (emzoo.fit(GaussianMixture(2), d, starts=2) for d in (x, array.from_array(x, (200, 1))))
    assert parts.goodness() == pytest.approx(whole.goodness(), rel=1e-3)
    with pytest.raises(emzoo.ModelError, match="two categorical"):
        whole.bivariate_residuals()


@pytest.mark.slow
def test_select_puts_the_bootstrap_test_beside_a_criterion():
    found = emzoo.select(
        [LatentClass(k) for k in (1, 2)], ANSWERS, by="sabic", lrt=True, replicates=19, starts=2
    )
    assert found.table["lrt"][1] == 0.05 and found.best.model.k == 2
    assert all(name in found.summary() for name in ("SABIC", "entropy", "G²", "0.050"))
