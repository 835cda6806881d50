"""The search's effort follows the problem, and the optimum does not suffer."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import emzoo
from emzoo.inference.em import EM
from emzoo.inference.search import starts
from emzoo.inference.search.judging import keep_promising
from emzoo.inference.search.runs import Limits, Runs
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture


@pytest.fixture
def drawn(monkeypatch):
    """How many starts each batch had."""
    counts, fresh = [], starts.Starts.fresh
    monkeypatch.setattr(starts.Starts, "fresh", lambda self, n: counts.append(n) or fresh(self, n))
    return counts


def groups(rows, columns, k):
    random, labels = np.random.default_rng(0), np.arange(rows) % k
    return 30 * random.normal(size=(k, columns))[labels] + random.normal(size=(rows, columns)), labels


def test_clear_groups_take_only_the_pilot(drawn):
    x, labels = groups(300, 3, 3)
    assert adjusted_rand_score(labels, emzoo.fit(GaussianMixture(3), x).predict()) == 1
    assert sum(drawn) <= 64


def test_too_many_components_take_all_the_starts(drawn):
    emzoo.fit(GaussianMixture(4), groups(300, 3, 2)[0])
    assert sum(drawn) >= starts.MOST_STARTS


def test_the_starts_that_are_asked_for_are_all_drawn(drawn):
    emzoo.fit(GaussianMixture(3), groups(300, 3, 3)[0], starts=100)
    assert drawn == [100]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_few_dear_starts_find_many_groups(seed, drawn, monkeypatch):
    monkeypatch.setattr(starts, "WORK", 1)
    x, labels = groups(3000, 8, 30)
    assert adjusted_rand_score(labels, emzoo.fit(GaussianMixture(30, "diag"), x, seed=seed).predict()) > 0.999
    assert drawn == [starts.FEWEST_DEAR_STARTS]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_few_dear_starts_find_groups_that_noise_brings_near_each_other(seed, monkeypatch):
    """Rows of two groups are only twice as far apart, in squares, as rows of one: seeding misses groups."""
    monkeypatch.setattr(starts, "WORK", 1)
    random, labels = np.random.default_rng(seed), np.arange(3000) % 30
    x = random.normal(size=(30, 40))[labels] + random.normal(size=(3000, 40))
    assert adjusted_rand_score(labels, emzoo.fit(GaussianMixture(30, "diag"), x, seed=seed).predict()) > 0.99


@pytest.mark.slow
def test_tied_values_do_not_draw_every_finalist_to_a_spike():
    """Many of the geyser's durations were written down as 2 or 4."""
    fit = emzoo.fit(GaussianMixture(5), emzoo.datasets.load("geyser"), seed=1)
    assert fit.converged and np.linalg.eigvalsh(fit.params["covariances"]).min() > 1e-4


def test_nothing_is_searched_for_when_every_parameter_is_fixed(drawn):
    x, given = (
        groups(40, 1, 2)[0],
        {"weights": 1 / 60, "means": np.arange(60.0)[::-1, None], "covariances": 1.0},
    )
    fit = emzoo.fit(GaussianMixture(60), x, fixed=given)
    assert drawn == [1]
    assert fit.log_likelihood == pytest.approx(np.log(stats.norm.pdf(x, np.arange(60)).mean(1)).sum())
    assert (fit.params["means"] == given["means"]).all()


@pytest.mark.parametrize(("has_ended", "kept"), [(False, [-10, -13]), (True, [-10, -11])])
def test_a_race_keeps_the_highest_and_the_fastest_rising(has_ended, kept):
    """After eight more steps like its last, the third run would lead; unless it has no more to take."""
    problem = prepare(GaussianMixture(2), (groups(40, 1, 2)[0],))[1].problem(priors=False)
    runs = Runs(EM(problem), starts.Starts(EM(problem), seed=0).fresh(4), Limits())
    runs.now.objective, runs.now.converged[2] = np.array([-10.0, -11, -13, -12]), has_ended
    runs.objectives = [runs.now.objective - [0, 0, 1, 0.1], runs.now.objective]
    assert keep_promising(runs, 2).objective.tolist() == kept
