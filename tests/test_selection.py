"""Choosing among models: by a criterion, by cross-validation, or by a bootstrap test."""

import numpy as np
import pytest
from scipy import stats
from zoo_rows import ROWS

import emzoo
from emzoo import DataError, ModelError
from emzoo.datasets import load
from emzoo.models import GaussianMixture, HiddenMarkov, PoissonMixture

(COUNTS,) = ROWS["poisson"].data(200)
POISSONS = [PoissonMixture(k) for k in (1, 2, 3)]


@pytest.mark.parametrize("by", ["bic", "aic", "icl"])
def test_each_criterion_follows_its_formula(by):
    chosen = emzoo.select(POISSONS, COUNTS, by=by, starts=8)
    expected = []
    for k, fit in enumerate(chosen.fits, 1):
        joint = ROWS["poisson"].log_joint(fit.params, COUNTS)
        fitness = joint.max(1).sum() if by == "icl" else np.log(np.exp(joint).sum(1)).sum()
        expected.append((2 * k - 1) * (2 if by == "aic" else np.log(200)) - 2 * fitness)
    assert chosen.table[by].tolist() == pytest.approx(expected)
    assert chosen.best.model.k == 2 == np.argmin(expected) + 1
    assert chosen.table["best"].tolist() == [False, True, False]


def test_over_components_and_covariance_types():
    candidates = (GaussianMixture(k, kind) for k in (1, 2, 3) for kind in ("full", "tied", "spherical"))
    chosen = emzoo.select(candidates, load("sheared-blobs")[["x1", "x2"]], starts=8)
    assert (chosen.best.model.k, chosen.best.model.covariance, len(chosen.table)) == (2, "full", 9)
    assert chosen.best.bic == pytest.approx(6850.91, abs=0.01)


def test_icl_counts_overlapping_groups_as_one():
    by_bic, by_icl = (
        emzoo.select(POISSONS[:2], load("london-deaths"), by=by, starts=4) for by in ("bic", "icl")
    )
    assert (by_bic.best.model.k, by_icl.best.model.k) == (2, 1)


def test_leave_one_out_cross_validation_by_hand():
    x = COUNTS[:8]
    expected = stats.poisson.logpmf(x, (x.sum() - x) / 7).sum()
    assert emzoo.select(POISSONS[:1], x, by="cv", folds=8).table["cv"][0] == pytest.approx(expected)


def test_cross_validation_finds_two_groups_in_rows_and_in_a_frequency_table():
    values, counts = np.unique(COUNTS, return_counts=True)
    for data, weights in ((COUNTS, None), (values, counts)):
        chosen = emzoo.select(POISSONS[:2], data, by="cv", sample_weight=weights, starts=4)
        optimism = chosen.table["log_likelihood"] - chosen.table["cv"]
        assert chosen.best.model.k == 2 and optimism.between(0, 15).all()


def test_cross_validation_needs_several_sequences():
    with pytest.raises(DataError, match="sequences.*bic"):
        emzoo.select([HiddenMarkov(2, "poisson")], COUNTS, by="cv", starts=4)


def test_a_candidate_that_cannot_be_fitted_stays_with_its_reason():
    chosen = emzoo.select([GaussianMixture(k) for k in (10, 1)], load("exercise-9.3"), starts=8)
    assert chosen.best.model.k == 1 and chosen.fits[0] is None
    assert "map-em" in chosen.table["reason"][0] and np.isnan(chosen.table["bic"][0])


def test_with_no_candidate_left_the_reason_is_raised():
    with pytest.raises(DataError, match="-1"):
        emzoo.select(POISSONS, [1, -1, 2])


@pytest.mark.parametrize(
    ("candidates", "options", "cause"),
    [
        ([], {}, "models"),
        (POISSONS, {"by": "r2"}, "bic"),
        (POISSONS, {"by": "cv", "folds": 1}, "folds"),
        (POISSONS, {"by": "cv", "folds": 2.5}, "folds"),
        (POISSONS[::-1], {"by": "lrt", "starts": 4}, "smaller to larger"),
    ],
)
def test_bad_requests(candidates, options, cause):
    with pytest.raises(ModelError, match=cause):
        emzoo.select(candidates, COUNTS, **options)


def test_the_bootstrap_rejects_one_group_for_two():
    test = emzoo.likelihood_ratio_test(*POISSONS[:2], load("london-deaths"), replicates=4, starts=4)
    deaths = load("london-deaths")["deaths"]
    assert test.statistic == pytest.approx(
        2 * (-1989.94586 - stats.poisson.logpmf(deaths, deaths.mean()).sum()), abs=1e-3
    )
    assert test.p_value == 1 / 5 and len(test.simulated) == 4


def test_the_bootstrap_finds_chi_squared_where_that_law_holds():
    """Free variances against one shared variance, in three columns, is a regular problem."""
    x = np.random.default_rng(0).normal(size=(200, 3))
    test = emzoo.likelihood_ratio_test(
        GaussianMixture(1, "spherical"), GaussianMixture(1, "diag"), x, replicates=29
    )
    assert test.statistic == pytest.approx(200 * np.log(x.var(0).mean() / x.var(0)).sum())
    assert stats.kstest(test.simulated, stats.chi2(2).cdf).pvalue > 0.01
    assert test.p_value == pytest.approx(stats.chi2(2).sf(test.statistic), abs=0.2)


def test_the_bootstrap_draws_every_row_of_a_frequency_table():
    values, counts = np.unique(COUNTS, return_counts=True)
    options = {"replicates": 2, "starts": 4}
    table = emzoo.likelihood_ratio_test(*POISSONS[:2], values, sample_weight=counts, **options)
    rows = emzoo.likelihood_ratio_test(*POISSONS[:2], values.repeat(counts), **options)
    assert table.statistic == pytest.approx(rows.statistic)
    assert table.simulated == pytest.approx(rows.simulated, abs=1e-3)


def test_sequential_tests_stop_at_the_first_that_does_not_reject():
    chosen = emzoo.select(POISSONS, COUNTS, by="lrt", replicates=19, starts=2, tol=0.01)
    assert chosen.best.model.k == 2
    assert chosen.table["lrt"][1] <= 0.05 < chosen.table["lrt"][2]
