"""The hidden Markov model against a sum over all its paths."""

import numpy as np
import pytest
from hmmlearn import hmm
from scipy import stats
from scipy.special import logsumexp, softmax
from zoo_rows import ROWS, all_paths, assert_same_params

import emzoo
from emzoo.models import HiddenMarkov

pytestmark = pytest.mark.usefixtures("both_passes")
MODEL = HiddenMarkov(3, "poisson")
PARAMS = {
    "start": np.array([0.5, 0.2, 0.3]),
    "transitions": np.array([[0.6, 0.35, 0.05], [0.05, 0.6, 0.35], [0.45, 0.05, 0.5]]),
    "rates": np.array([1.0, 3.0, 6.0]),
}
SEQUENCES = [np.array(x, dtype=float) for x in ([0, 4, 2, 9, 1, 3, 2], [5], [2, np.nan, 7, np.nan], [3, 0])]
ONE_STEP = {"init": PARAMS, "max_iter": 1, "tol": 0, "accelerate": False}


def paths_of(x):
    """A missing step says nothing of its state."""
    return all_paths(PARAMS, np.nan_to_num(stats.poisson.logpmf(x[:, None], PARAMS["rates"])))


def smoothed(x):
    paths, logs = paths_of(x)
    return np.einsum("p,ptk->tk", softmax(logs), np.eye(3)[paths])


@pytest.fixture
def fit():
    return emzoo.fit(MODEL, SEQUENCES, fixed=PARAMS)


def test_each_sequence_has_the_probability_of_all_its_paths(fit):
    expected = [logsumexp(paths_of(x)[1]) for x in SEQUENCES]
    assert fit.log_prob(SEQUENCES) == pytest.approx(expected, abs=1e-10)
    assert fit.log_likelihood == pytest.approx(sum(expected), abs=1e-10)


def test_predict_is_the_best_path_not_the_best_states(fit):
    sequences = SEQUENCES + list(np.random.default_rng(0).poisson(3, (10, 6)))
    best = np.concatenate([paths[logs.argmax()] for paths, logs in map(paths_of, sequences)])
    assert (best != np.concatenate([smoothed(x).argmax(1) for x in sequences])).any()
    np.testing.assert_array_equal(fit.predict(sequences), best)


def test_smoothed_probabilities(fit):
    expected = np.concatenate([smoothed(x) for x in SEQUENCES])
    np.testing.assert_allclose(fit.predict_proba(SEQUENCES), expected, atol=1e-10)


def test_filtered_probabilities_use_the_past_alone(fit):
    expected = [smoothed(x[: t + 1])[-1] for x in SEQUENCES for t in range(len(x))]
    np.testing.assert_allclose(fit.predict_proba(SEQUENCES, filtered=True), expected, atol=1e-10)


def test_a_forecast_is_the_posterior_of_steps_not_yet_seen(fit):
    expected = [smoothed(np.append(x, [np.nan] * 2))[-2:] for x in SEQUENCES]
    np.testing.assert_allclose(fit.forecast(2), expected, atol=1e-10)
    np.testing.assert_allclose(fit.forecast(2, SEQUENCES[2]), expected[2], atol=1e-10)


def test_one_step_of_baum_welch_with_missing_steps_weights_and_labels():
    weights = [1, 2.5, 3, 0.5]
    labels = [np.array(x) for x in ([-1, 2, -1, -1, -1, 0, -1], [-1], [-1, 1, -1, -1], [-1, -1])]
    start, moves, totals, visits = np.zeros(3), np.zeros((3, 3)), np.zeros(3), np.zeros(3)
    for x, weight, known in zip(SEQUENCES, weights, labels, strict=True):
        paths, logs = paths_of(x)
        shares = weight * softmax(np.where(((paths == known) | (known < 0)).all(1), logs, -np.inf))
        states = np.eye(3)[paths]
        start += shares @ states[:, 0]
        end = np.flatnonzero(~np.isnan(x))[-1]  # padding counts for nothing
        moves += np.einsum("p,pti,ptj->ij", shares, states[:, :end], states[:, 1 : end + 1])
        totals += np.einsum("p,ptk,t->k", shares, states, np.nan_to_num(x))
        visits += np.einsum("p,ptk,t->k", shares, states, ~np.isnan(x))
    fit = emzoo.fit(MODEL, SEQUENCES, sample_weight=weights, labels=np.concatenate(labels), **ONE_STEP)
    expected = {"start": start / sum(weights), "transitions": moves / moves.sum(1)[:, None]}
    assert_same_params(fit.params, expected | {"rates": totals / visits}, rtol=1e-9)


def test_a_long_chain_with_a_wild_step_does_not_underflow(fit):
    x = np.random.default_rng(1).poisson(3, (50_000, 1))
    x[777] = 2000
    peer = hmm.PoissonHMM(3)
    peer.startprob_, peer.transmat_ = PARAMS["start"], PARAMS["transitions"]
    peer.lambdas_ = PARAMS["rates"][:, None]
    assert fit.log_prob(x) == pytest.approx([peer.score(x)], rel=1e-10)
    np.testing.assert_allclose(fit.predict_proba(x), peer.predict_proba(x), atol=1e-7)


def test_a_left_to_right_chain_survives_evidence_against_its_only_path():
    """The outlier favours the second state by thousands of nats, but there is no way back from it."""
    params = {"start": np.array([1.0, 0]), "transitions": np.array([[0.9, 0.1], [0, 1]])}
    x, means = np.array([0, 100, 0, 0, 0, 100.0]), np.array([0, 100.0])
    with np.errstate(divide="ignore"):
        paths, logs = all_paths(params, stats.norm.logpdf(x[:, None], means))
    known = params | {"means": means[:, None], "covariances": np.ones((2, 1, 1))}
    fit = emzoo.fit(HiddenMarkov(2), x, fixed=known)
    assert fit.log_likelihood == pytest.approx(logsumexp(logs), abs=1e-6)
    np.testing.assert_array_equal(fit.predict(x), paths[logs.argmax()])
    np.testing.assert_allclose(fit.predict_proba(x)[:, 1], softmax(logs) @ paths, atol=1e-9)


def test_symbols_may_be_text():
    row = ROWS["hmm-categorical"]
    (codes,), options = row.data(30), ONE_STEP | {"init": row.wrong}
    words = [np.array(["dry", "mist", "rain"])[x] for x in codes]
    by_code, by_word = (emzoo.fit(row.model, sequences, **options) for sequences in (codes, words))
    assert_same_params(by_word.params, by_code.params)
    assert set(by_word.sample(200)) == {"dry", "mist", "rain"}
