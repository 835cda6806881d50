"""The compiled answers for each row, against SciPy and the textbook."""

import numpy as np
import pytest
from scipy import special, stats

import emzoo
from emzoo.errors import DataError
from emzoo.inference.kernels import sums
from emzoo.models import GaussianMixture, HiddenMarkov, PoissonMixture

pytestmark = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    """The kernels that have run."""
    monkeypatch.setenv("EMZOO_COMPILED", "always")
    found = []
    for name in "fill_rows", "best_states", "fill_smoothed":
        kernel = getattr(sums, name)
        monkeypatch.setattr(sums, name, lambda *args, kernel=kernel: found.append(kernel) or kernel(*args))
    return found


@pytest.mark.parametrize(("k", "apart", "is_compiled"), [(3, 1, True), (13, 1, True), (3, 1e7, False)])
def test_a_mixture(calls, k, apart, is_compiled):
    random = np.random.default_rng(0)
    means, weights = 1e3 + apart * random.normal(size=(k, 2)), random.dirichlet(np.ones(k))
    x, covariance = means[random.integers(k, size=700)] + random.normal(size=(700, 2)), [[1, 0.3], [0.3, 2]]
    given = {"weights": weights, "means": means, "covariances": np.tile(covariance, (k, 1, 1))}
    fit = emzoo.fit(GaussianMixture(k), x, fixed=given)
    logs = np.log(weights) + np.stack([stats.multivariate_normal(m, covariance).logpdf(x) for m in means], 1)
    assert np.allclose(fit.predict_proba(x), special.softmax(logs, 1), 1e-8, 1e-12)
    assert np.allclose(fit.log_prob(x), special.logsumexp(logs, 1), 1e-9)
    assert (fit.predict(x) == logs.argmax(1)).all()
    assert len(calls) == 3 * is_compiled


def test_counts_keep_their_base_measure_and_an_impossible_row_is_named(calls):
    x = np.r_[np.arange(300) % 7, np.nan]
    fit = emzoo.fit(PoissonMixture(2), x, fixed={"weights": [0.4, 0.6], "rates": [1, 4]})
    assert np.allclose(np.exp(fit.log_prob(x)), [*stats.poisson.pmf(x[:-1, None], [1, 4]) @ [0.4, 0.6], 1])
    assert calls
    fit.params["rates"][:] = 0
    with pytest.raises(DataError, match="Row 1 has probability 0"):
        fit.predict(x)


def viterbi(start, transitions, logs):
    paths, scores = [[state] for state in range(len(start))], np.log(start) + logs[0]
    for emitted in logs[1:]:
        arrivals = scores[:, None] + np.log(transitions)
        paths = [[*paths[source], state] for state, source in enumerate(arrivals.argmax(0))]
        scores = arrivals.max(0) + emitted
    return paths[scores.argmax()]


@pytest.mark.parametrize("k", [2, 3, 11])
def test_viterbi_on_several_sequences(calls, k):
    random = np.random.default_rng(0)
    sequences = [random.normal(k / 2, k / 2, (length, 1)) for length in (300, 1, 211, 2, 90)]
    start, moves = random.dirichlet(np.ones(k)), random.dirichlet(np.ones(k) / 2, k)
    means, spreads = np.arange(k), random.uniform(0.5, 2, k)
    given = {"means": means[:, None], "covariances": spreads[:, None, None] ** 2}
    fit = emzoo.fit(HiddenMarkov(k), sequences, fixed=given | {"start": start, "transitions": moves})
    expected = [viterbi(start, moves, stats.norm.logpdf(x, means, spreads)) for x in sequences]
    assert (fit.predict(sequences) == np.concatenate(expected)).all()
    assert calls


@pytest.mark.parametrize("leaving", [0.3, 1e-3, 1e-40], ids=["forgetful", "slow", "never forgets"])
@pytest.mark.parametrize("lengths", [[6000], [2047, 1, 3000, 952], [3] * 700], ids=["one", "few", "many"])
def test_viterbi_across_the_seams_of_a_long_chain(calls, leaving, lengths):
    random, k = np.random.default_rng(1), 5
    sequences = [random.normal(size=(length, 1)) for length in lengths]
    start, means = random.dirichlet(np.ones(k)), np.linspace(-0.2, 0.2, k)
    moves = (1 - leaving) * np.eye(k) + leaving * random.dirichlet(np.ones(k), k)
    given = {"means": means[:, None], "covariances": np.ones((k, 1, 1))}
    fit = emzoo.fit(HiddenMarkov(k), sequences, fixed=given | {"start": start, "transitions": moves})
    expected = [viterbi(start, moves, stats.norm.logpdf(x, means)) for x in sequences]
    calls.clear()
    assert (fit.predict(sequences) == np.concatenate(expected)).all()
    assert len(calls) == 1


@pytest.mark.parametrize("step", [0, 1700, 2999])
def test_viterbi_refuses_an_impossible_step_in_any_segment(calls, step):
    given = {"start": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.2, 0.8]], "rates": [0.0, 0.0]}
    fit = emzoo.fit(HiddenMarkov(2, "poisson"), np.zeros(50), fixed=given)
    with pytest.raises(DataError, match="probability 0"):
        fit.predict(1.0 * (np.arange(3000) == step))


@pytest.mark.parametrize("leaving", [0.2, 0.0], ids=["scaled", "handed back"])
def test_forward_backward_on_several_sequences(calls, leaving):
    random, rates, start = np.random.default_rng(0), np.array([1.0, 9.0, 4.0]), np.array([0.7, 0.3, 0])
    moves = (1 - leaving) * np.eye(3) + leaving * random.dirichlet(np.ones(3), 3)
    sequences = [random.poisson(4, length) for length in (256, 1, 300, 2, 90)]
    given = {"start": start, "transitions": moves, "rates": rates}
    fit = emzoo.fit(HiddenMarkov(3, "poisson"), sequences, fixed=given)
    totals, smoothed = [], []
    with np.errstate(divide="ignore"):
        for x in sequences:
            logs, steps = stats.poisson.logpmf(x[:, None], rates), np.log(moves)
            forward, backward = [np.log(start) + logs[0]], [np.zeros(3)]
            for ahead, behind in zip(logs[1:], logs[:0:-1], strict=True):
                forward.append(special.logsumexp(forward[-1][:, None] + steps, 0) + ahead)
                backward.append(special.logsumexp(steps + behind + backward[-1], 1))
            totals.append(special.logsumexp(forward[-1]))
            smoothed.append(special.softmax(np.add(forward, backward[::-1]), 1))
    calls.clear()
    assert np.allclose(fit.log_prob(sequences), totals, 1e-11)
    assert np.allclose(fit.predict_proba(sequences), np.concatenate(smoothed), 1e-9, 1e-12)
    assert len(calls) == 2
