"""Choosing among models: by a criterion, by cross-validation, or by a bootstrap test."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from zoo_rows import ROWS

import emzoo
from emzoo import DataError, ModelError
from emzoo.api import bootstrap, selection
from emzoo.datasets import load
from emzoo.inference.reading.simulating import observing
from emzoo.inference.task import Options
from emzoo.inputs import prepare
from emzoo.models import DawidSkene, GaussianMixture, HiddenMarkov, LatentClass, PoissonMixture

(COUNTS,) = ROWS["poisson"].data(200)
POISSONS = [PoissonMixture(k) for k in (1, 2, 3)]


@pytest.mark.parametrize("by", ["bic", "aic", "icl"])
@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
        (POISSONS, {"by": "lrt", "method": "vb"}, "method='em'"),
        (POISSONS, {"stars": 4}, "starts"),
    ],
)
@pytest.mark.slow
def test_bad_requests(candidates, options, cause):
    with pytest.raises(ModelError, match=cause):
        emzoo.select(candidates, COUNTS, **options)


@pytest.mark.slow
def test_the_bootstrap_rejects_one_group_for_two():
    test = emzoo.likelihood_ratio_test(*POISSONS[:2], load("london-deaths"), replicates=19, starts=4)
    deaths = load("london-deaths")["deaths"]
    assert test.statistic == pytest.approx(
        2 * (-1989.94586 - stats.poisson.logpmf(deaths, deaths.mean()).sum()), abs=1e-3
    )
    assert test.p_value == 1 / 20 and len(test.simulated) == 19


@pytest.mark.slow
def test_the_bootstrap_finds_chi_squared_where_that_law_holds():
    """Free variances against one shared variance, in three columns, is a regular problem."""
    x = np.random.default_rng(0).normal(size=(200, 3))
    test = emzoo.likelihood_ratio_test(
        GaussianMixture(1, "spherical"), GaussianMixture(1, "diag"), x, replicates=29
    )
    assert test.statistic == pytest.approx(200 * np.log(x.var(0).mean() / x.var(0)).sum())
    assert stats.kstest(test.simulated, stats.chi2(2).cdf).pvalue > 0.01
    assert test.p_value == pytest.approx(stats.chi2(2).sf(test.statistic), abs=0.2)


@pytest.mark.slow
def test_the_bootstrap_draws_every_row_of_a_frequency_table():
    values, counts = np.unique(COUNTS, return_counts=True)
    options = {"replicates": 19, "starts": 2}
    table = emzoo.likelihood_ratio_test(*POISSONS[:2], values, sample_weight=counts, **options)
    rows = emzoo.likelihood_ratio_test(*POISSONS[:2], values.repeat(counts), **options)
    assert table.statistic == pytest.approx(rows.statistic)
    assert table.simulated == pytest.approx(rows.simulated, abs=1e-3)


@pytest.mark.slow
def test_sequential_tests_stop_at_the_first_that_does_not_reject():
    chosen = emzoo.select(POISSONS, COUNTS, by="lrt", replicates=19, starts=2, tol=0.01)
    assert chosen.best.model.k == 2
    assert chosen.table["lrt"][1] <= 0.05 < chosen.table["lrt"][2]


def survey(rows=150):
    """Two classes, each with its own favourite answer to four questions."""
    random, favourite = np.random.default_rng(3), np.arange(rows)[:, None] % 2
    is_usual = random.random((rows, 4)) < 0.9
    return pd.DataFrame(np.where(is_usual == favourite, "tea", "coffee"), columns=list("wxyz"))


def by_cv(candidates, *data, **options):
    return emzoo.select(candidates, *data, by="cv", folds=3, starts=4, **options).table["cv"].to_numpy()


@pytest.mark.slow
def test_a_rare_answer_costs_every_candidate_about_the_same():
    odd, candidates = survey(), [LatentClass(1), LatentClass(2)]
    odd.loc[11, "y"] = "water"
    cost = by_cv(candidates, survey()) - by_cv(candidates, odd)
    # A hundredth of a row among the hundred that train; the folds differ a little too.
    assert cost == pytest.approx([np.log(100 / 0.01)] * 2, abs=5)


def test_a_count_that_the_other_rows_rule_out_is_scored_with_a_trace_of_weight():
    x = np.array([0, 0, 0, 3, 0, 0])
    expected = 5 * -3 / 5 + stats.poisson.logpmf(3, 0.03 / 5.01)
    assert emzoo.select(POISSONS[:1], x, by="cv", folds=6).table["cv"][0] == pytest.approx(expected)


@pytest.mark.slow
def test_a_rare_symbol_or_move_leaves_the_choice_of_states():
    random = np.random.default_rng(0)
    heads = np.repeat([[0.9, 0.1, 0.9]], 15, 1).repeat(6, 0)
    sequences = [list(row) for row in np.where(random.random(heads.shape) < heads, "a", "b")]
    for number, symbol in enumerate("cdefgh"):
        sequences[number][5 * number] = symbol
    one, two = by_cv([HiddenMarkov(k, "categorical") for k in (1, 2)], sequences)
    assert -300 < one < two - 20


@pytest.mark.slow
def test_a_rare_rater_who_errs_once_leaves_a_usable_score():
    table = survey(60).rename_axis("item").melt(var_name="rater", value_name="rating", ignore_index=False)
    rare = pd.DataFrame({"item": [0, 2, 4], "rater": "new", "rating": ["tea", "tea", "milk"]})
    plain = table.reset_index()
    scores = [by_cv([DawidSkene()], each, method="em")[0] for each in (plain, pd.concat([plain, rare]))]
    assert 0 < scores[0] - scores[1] < 30


@pytest.mark.slow
def test_blank_rows_and_the_order_of_rows_and_columns_change_no_fold_or_replicate():
    x = load("faithful")[:80]
    moved = x.reindex(range(95)).sample(frac=1, random_state=0).iloc[:, ::-1]
    candidates = [GaussianMixture(1), GaussianMixture(2)]
    assert by_cv(candidates, moved) == pytest.approx(by_cv(candidates, x))
    pair = GaussianMixture(1, "spherical"), GaussianMixture(1)
    first, second = (emzoo.likelihood_ratio_test(*pair, each, replicates=19) for each in (x, moved))
    assert first.simulated == pytest.approx(second.simulated)


@pytest.mark.parametrize("scale", [1, 1e-3, 700])
@pytest.mark.slow
def test_cross_validation_holds_out_a_sampled_row_whole_at_any_scale(scale):
    x, weights = COUNTS[:6], np.array([1, 2, 3, 1, 4, 1])
    rates = (weights @ x - weights * x) / (weights.sum() - weights)
    options = {"sample_weight": scale * weights, "weight_type": "sampling"}
    found = emzoo.select(POISSONS[:1], x, by="cv", folds=6, **options).table["cv"][0]
    assert found == pytest.approx(weights @ stats.poisson.logpmf(x, rates) / weights.mean())


@pytest.mark.parametrize("options", [{"by": "lrt"}, {"by": "loo", "method": "vb"}])
def test_what_needs_whole_rows_refuses_sampling_weights(options):
    weights = np.resize([1, 3], 200)
    with pytest.raises(ValueError, match="sampling weights"):
        emzoo.select(POISSONS[:2], COUNTS, sample_weight=weights, weight_type="sampling", starts=2, **options)


@pytest.mark.slow
def test_a_fault_of_the_data_is_raised_and_not_left_to_one_component():
    x, candidates = load("faithful").astype(float), [GaussianMixture(1), GaussianMixture(2)]
    with pytest.raises(DataError, match="flag"):
        emzoo.select(candidates, x.assign(flag=np.arange(len(x)) % 2))
    coded = x.copy()
    coded.iloc[::20, 1] = -999
    found = emzoo.select(candidates, coded, missing=[-999], starts=4)
    assert found.best.bic == pytest.approx(emzoo.fit(candidates[1], coded.mask(coded < 0)).bic)


def test_a_winner_for_want_of_a_rival_says_so():
    with pytest.warns(emzoo.FitWarning, match="not-compared.*k=10"):
        chosen = emzoo.select([GaussianMixture(k) for k in (1, 10)], load("exercise-9.3"), starts=8)
    assert chosen.table["findings"][0] == "not-compared"


def with_a_mean(x, *, scale, site="x"):
    with pyro.plate("rows", len(x)):
        pyro.sample(site, dist.Normal(pyro.param("mean", torch.zeros(())), scale), obs=x)


def with_a_mean_and_a_spread(x, *, scale, site="x"):
    spread = pyro.param("spread", torch.ones(()), dist.constraints.positive)
    with_a_mean(x, scale=scale * spread, site=site)


@pytest.mark.slow
def test_keywords_reach_a_users_programs():
    x, pair = np.random.default_rng(0).normal(1, 2, 40), [with_a_mean, with_a_mean_and_a_spread]
    chosen = emzoo.select(pair, x, scale=2.0)
    assert chosen.table["log_likelihood"][0] == pytest.approx(stats.norm.logpdf(x, x.mean(), 2).sum())
    test = emzoo.likelihood_ratio_test(*pair, x, scale=2.0, replicates=19)
    assert test.statistic == pytest.approx(40 * (x.var() / 4 - 1 - np.log(x.var() / 4)), abs=1e-5)


def test_the_bootstrap_refuses_programs_that_name_their_data_differently():
    def renamed(x, scale):
        with_a_mean_and_a_spread(x, scale=scale, site="y")

    with pytest.raises(ModelError, match="same names"):
        emzoo.likelihood_ratio_test(with_a_mean, renamed, np.arange(9.0), scale=2.0)


def test_the_default_method_is_the_models_own():
    table = survey(20).rename_axis("item").melt(var_name="rater", value_name="rating", ignore_index=False)
    table = table.reset_index()
    assert emzoo.select([DawidSkene()], table).best.method == emzoo.fit(DawidSkene(), table).method


@pytest.mark.parametrize("replicates", [18, 0, 99.5])
def test_too_few_replicates_are_refused_before_any_fit(replicates, monkeypatch):
    monkeypatch.delattr(selection, "run")
    monkeypatch.delattr(bootstrap, "run")
    with pytest.raises(ModelError, match="replicates.*19"):
        emzoo.select(POISSONS, COUNTS, by="lrt", replicates=replicates)
    with pytest.raises(ModelError, match="replicates.*19"):
        emzoo.likelihood_ratio_test(*POISSONS[:2], COUNTS, replicates=replicates)


def test_replicates_get_the_search_that_the_data_got(monkeypatch):
    searches = set()

    def record(task, options):
        searches.add((options.starts, options.tol, options.max_iter))
        return 0.0

    monkeypatch.setattr(bootstrap, "maximum_likelihood", record)
    emzoo.select(POISSONS[:2], COUNTS, by="lrt", replicates=19)
    assert searches == {(None, None, None)}


def test_a_failed_replicate_is_drawn_again_and_not_counted_as_no_gain(monkeypatch):
    outcomes = iter([0.0, None, 0.0, 1e4] * 19)

    def fit_or_fail(task, options):
        if (found := next(outcomes, None)) is None:
            raise DataError("A component collapsed.")
        return found

    monkeypatch.setattr(bootstrap, "maximum_likelihood", fit_or_fail)
    with pytest.warns(emzoo.FitWarning, match="19 of"):
        assert emzoo.likelihood_ratio_test(*POISSONS[:2], COUNTS, replicates=19, starts=2).p_value == 1
    with pytest.raises(DataError, match="no test.*collapsed"):
        emzoo.likelihood_ratio_test(*POISSONS[:2], COUNTS, replicates=19, starts=2)


def follows_its_last_value(x):
    """Its tables depend on what it observes."""
    level, slope = pyro.param("level", torch.tensor(0.0)), pyro.param("slope", torch.tensor(0.0))
    with pyro.plate("rows", len(x)):
        first = pyro.sample("first", dist.Normal(level, 1.0), obs=x[:, 0])
        pyro.sample("second", dist.Normal(slope * first, 1.0), obs=x[:, 1])


@pytest.mark.parametrize("model", [GaussianMixture(1), follows_its_last_value])
def test_a_replicate_that_shares_a_reading_fits_as_if_read_anew(model):
    x, other = np.random.default_rng(0).normal(size=(2, 40, 2))
    drawn = {"x": other, "first": other[:, 0], "second": other[:, 1]}
    with prepare(model, [x])[1].read_once() as task:
        bootstrap.maximum_likelihood(task, Options())
        program = observing(task.program, {name: torch.tensor(each) for name, each in drawn.items()})
        found = bootstrap.maximum_likelihood(replace(task, program=program), Options())
    assert found == pytest.approx(emzoo.fit(model, other).log_likelihood, abs=1e-6)
    assert task.reading.last is None
