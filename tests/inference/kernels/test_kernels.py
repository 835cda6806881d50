"""The compiled kernels against plain NumPy."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from emzoo.inference.core.features import EQUALS, PRESENT, PRODUCT, VALUE, FeatureMap
from emzoo.inference.kernels import simd, sums
from emzoo.inference.kernels.chain_kernel import sum_segments
from emzoo.inference.kernels.compiling import kernel
from emzoo.inference.kernels.mixture_kernel import sum_rows
from emzoo.inference.kernels.sums import best_path, chain_sums, log_messages, mixture_sums

IMPOSSIBLE = -1e30


@pytest.fixture(autouse=True)
def threads_even_for_small_problems(monkeypatch):
    monkeypatch.setattr(sums, "_WORK_PER_THREAD", 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_problem(rng, rows, states, features, batch=2):
    """Two real columns and a categorical one, with missing cells, and features of every kind."""
    columns = np.column_stack([rng.normal(3, 2, (rows, 2)), rng.integers(3, size=rows)])
    columns[rng.random(columns.shape) < 0.1] = np.nan
    kind = rng.permutation(np.arange(features) % 4)
    first = np.where(kind == EQUALS, 2, rng.integers(3, size=features))
    feature_map = FeatureMap(
        rng.normal(2, 1, 3), rng.uniform(1, 3, 3), kind, first, rng.integers(3, size=features)
    )
    return columns, feature_map, rng.normal(size=(batch, states, features)), rng.normal(size=(batch, states))


def random_dynamics(rng, states, batch=2):
    """Start and transition probabilities that do not sum to 1."""
    return -rng.exponential(size=(batch, states)), -rng.exponential(size=(batch, states, states))


def features_of(columns, feature_map):
    values = np.nan_to_num((columns - feature_map.centre) / feature_map.scale)
    build = {
        PRESENT: lambda first, second: ~np.isnan(columns[:, first]),
        VALUE: lambda first, second: values[:, first],
        PRODUCT: lambda first, second: values[:, first] * values[:, second],
        EQUALS: lambda first, second: columns[:, first] == second,
    }
    features = np.zeros((len(columns), len(feature_map.kind)))
    for index, kind in enumerate(feature_map.kind):
        features[:, index] = build[kind](feature_map.first[index], feature_map.second[index])
    return features


def scores_of(columns, feature_map, natural, bias):
    return features_of(columns, feature_map) @ natural.swapaxes(1, 2) + bias[:, None]


def plain_mixture_sums(columns, feature_map, natural, bias, weights=None, hard=False):
    weights = np.ones(len(columns)) if weights is None else weights
    scores = scores_of(columns, feature_map, natural, bias)
    per_row = scores.max(axis=2) if hard else logsumexp(scores, axis=2)
    shares = np.eye(bias.shape[1])[scores.argmax(axis=2)] if hard else np.exp(scores - per_row[..., None])
    shares = shares * weights[:, None]
    return per_row @ weights, shares.sum(axis=1), shares.swapaxes(1, 2) @ features_of(columns, feature_map)


def plain_chain_sums(columns, feature_map, natural, bias, log_start, log_transitions, lengths, weights=None):
    weights = np.ones(len(lengths)) if weights is None else weights
    scores = scores_of(columns, feature_map, natural, bias).swapaxes(0, 1)
    log_likelihood, starts, flows, shares = 0, 0, 0, []
    for emissions, weight in zip(np.split(scores, np.cumsum(lengths)[:-1]), weights, strict=True):
        forward, backward = np.zeros_like(emissions), np.zeros_like(emissions)
        forward[0] = log_start + emissions[0]
        for step in range(1, len(emissions)):
            paths = forward[step - 1, :, :, None] + log_transitions
            forward[step] = np.logaddexp.reduce(paths, axis=1) + emissions[step]
            paths = log_transitions + (emissions[-step] + backward[-step])[:, None]
            backward[-step - 1] = np.logaddexp.reduce(paths, axis=2)
        total = logsumexp(forward[-1], axis=1)
        shares.append(weight * np.exp(forward + backward - total[:, None]))
        pairs = forward[:-1, :, :, None] + log_transitions + (emissions + backward)[1:, :, None]
        flows = flows + weight * np.exp(pairs - total[:, None, None]).sum(axis=0)
        starts = starts + shares[-1][0]
        log_likelihood = log_likelihood + weight * total
    shares = np.concatenate(shares).transpose(1, 2, 0)
    return log_likelihood, shares.sum(axis=2), shares @ features_of(columns, feature_map), starts, flows


def assert_all_close(found, expected, tolerance=1e-10):
    for actual, desired in zip(found, expected, strict=True):
        assert actual.shape == desired.shape
        assert_allclose(actual, desired, rtol=tolerance, atol=tolerance)


def assert_chain_matches(problem, weights=None, threads=1):
    *found, exact = chain_sums(*problem, weights, threads)
    assert exact.all()
    assert_all_close(found, plain_chain_sums(*problem, weights), tolerance=1e-8)


def apply(function, x):
    @njit
    def apply_in_place(row):
        for at in range(0, row.shape[1], simd.LANES):
            simd.store(row, 0, at, function(simd.load(row, 0, at)))

    row = np.array([x])
    apply_in_place(row)
    return row[0]


def test_exp_is_accurate_and_flushes_to_zero(rng):
    x = np.concatenate([rng.uniform(-650, 0, 4000), rng.uniform(-2, 0, 4000)])
    edges = [0, -651, -720, -1e5, IMPOSSIBLE, -1e300, -np.inf, np.nan]
    exp = njit(lambda x: simd.exp_scale(x) * simd.small_exp(simd.exp_remainder(x)), inline="always")
    found = apply(exp, [*x, *edges])
    assert_allclose(found[:-8], np.exp(x), rtol=1e-15)
    assert_array_equal(found[-8:], [1, 0, 0, 0, 0, 0, 0, np.nan])


def test_log_is_accurate(rng):
    x = np.concatenate(
        [np.exp(rng.uniform(-700, 700, 4000)), rng.uniform(0.5, 2, 3997), [1, 1 + 1e-15, np.nan]]
    )
    assert_allclose(apply(simd.log, x), np.log(x), rtol=1e-15)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(
    ("rows", "states", "features"),
    [(0, 2, 3), (1, 2, 4), (7, 1, 5), (256, 3, 0), (257, 16, 9), (1001, 23, 30)]
    + [(45, states, 8) for states in range(4, 12)],
)
def test_mixture_matches_numpy(rng, rows, states, features, hard):
    problem = random_problem(rng, rows, states, features)
    for weights, threads in (None, 1), (rng.poisson(2, rows) / 2, 3):
        found = mixture_sums(*problem, weights, hard, threads)
        assert_all_close(found, plain_mixture_sums(*problem, weights, hard))


def test_hard_ties_go_to_the_first_state(rng):
    columns, feature_map, natural, bias = random_problem(rng, 100, 1, 8)
    natural, bias = natural.repeat(13, axis=1), bias.repeat(13, axis=1)
    bias[:, 0] -= 1
    counts = mixture_sums(columns, feature_map, natural, bias, None, True, 1).counts
    assert_array_equal(counts, 100 * np.eye(13)[[1, 1]])


def test_impossible_states_get_exactly_nothing():
    columns = np.array([[0.0], [1.0], [1.0]])
    feature_map = FeatureMap(
        np.zeros(1), np.ones(1), np.full(2, EQUALS), np.zeros(2, dtype=int), np.arange(2)
    )
    natural = np.array([[[-1, IMPOSSIBLE], [IMPOSSIBLE, -2], [0, 0]]])
    found = mixture_sums(columns, feature_map, natural, np.array([[0, 0, IMPOSSIBLE]]), None, False, 1)
    assert_array_equal(found.log_likelihood, [-5])
    assert_array_equal(found.sums, [[[1, 0], [0, 2], [0, 0]]])


@pytest.mark.parametrize("hard", [False, True])
def test_a_row_that_no_state_allows_counts_only_if_it_has_weight(hard):
    columns = np.array([[1.0], [0.0], [np.nan]])
    feature_map = FeatureMap(
        np.zeros(1), np.ones(1), np.full(2, EQUALS), np.zeros(2, dtype=int), np.arange(2)
    )
    problem = columns, feature_map, np.array([[[-1, IMPOSSIBLE], [-2, IMPOSSIBLE]]]), np.array([[-1.0, -3.0]])
    found = mixture_sums(*problem, np.array([0.0, 1, 1]), hard, 1)
    assert_all_close(found, plain_mixture_sums(columns[1:], *problem[1:], hard=hard))
    found = mixture_sums(*problem, None, hard, 1)
    assert_allclose(found.log_likelihood, IMPOSSIBLE)
    assert_allclose(found.counts.sum(), 3)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("state", range(3))
def test_nan_stays_in_its_start_of_a_mixture(rng, hard, state):
    problem = *_, natural, _ = random_problem(rng, 300, 3, 6, batch=3)
    expected = plain_mixture_sums(*problem, hard=hard)
    natural[1, state, 2] = np.nan
    found = mixture_sums(*problem, None, hard, 2)
    assert np.isnan(found.log_likelihood[1])
    assert_all_close([array[::2] for array in found], [array[::2] for array in expected])


@pytest.mark.parametrize(
    ("lengths", "states", "features", "batch"),
    [
        ([1], 2, 3, 1),
        ([33], 1, 4, 2),
        ([100], 3, 0, 2),
        ([1500], 5, 6, 1),
        ([5, 1, 1, 700, 61, 256, 2], 4, 7, 3),
        ([32] * 24, 2, 5, 1),
        ([401], 11, 8, 2),
    ],
)
def test_chain_matches_numpy(rng, lengths, states, features, batch):
    emissions = random_problem(rng, sum(lengths), states, features, batch)
    problem = *emissions, *random_dynamics(rng, states, batch), np.array(lengths)
    assert_chain_matches(problem)
    assert_chain_matches(problem, weights=rng.uniform(0, 3, len(lengths)), threads=4)


@pytest.mark.parametrize("threads", [1, 2, 6])
def test_chain_is_right_however_slowly_it_forgets(rng, threads):
    columns, feature_map, natural, bias = random_problem(rng, 3000, 3, 4, batch=3)
    leaving = np.array([0.3, 0.03, 1e-9])[:, None, None]
    log_transitions = np.log(np.where(np.eye(3), 1 - 2 * leaving, leaving))
    problem = columns, feature_map, natural / 100, bias / 1000, bias, log_transitions, np.array([3000])
    assert_chain_matches(problem, threads=threads)


def test_chain_with_impossible_emissions_and_weightless_sequences(rng):
    columns, feature_map, natural, bias = random_problem(rng, 900, 3, 8)
    natural[:, 0, feature_map.kind == EQUALS] = IMPOSSIBLE
    log_start, log_transitions = random_dynamics(rng, 3)
    log_start[0, 1] = log_transitions[1, 0, 2] = IMPOSSIBLE
    problem = columns, feature_map, natural, bias, log_start, log_transitions, np.array([300, 1, 500, 99])
    assert_chain_matches(problem, weights=np.array([0, 2, 0.5, 0]))


def test_an_empty_chain_sums_to_nothing(rng):
    problem = *random_problem(rng, 0, 3, 4), *random_dynamics(rng, 3), np.zeros(0, dtype=int)
    *found, exact = chain_sums(*problem, np.zeros(0), 2)
    assert exact.all()
    assert_all_close(found, map(np.zeros, [2, (2, 3), (2, 3, 4), (2, 3), (2, 3, 3)]), tolerance=0)


def test_thread_count_changes_nothing_but_rounding(rng):
    problem = random_problem(rng, 20_000, 4, 8, batch=3)
    dynamics = *random_dynamics(rng, 4, batch=3), np.array([15_000, 5000])
    for function, rest in (mixture_sums, [None, False]), (chain_sums, [*dynamics, None]):
        for threads in 2, 3, 7:
            assert_all_close(function(*problem, *rest, threads), function(*problem, *rest, 1), 1e-11)


def test_chain_may_start_in_a_state_that_explains_the_first_step_badly(rng):
    columns, feature_map, natural, _ = random_problem(rng, 5, 2, 0, batch=1)
    bias, log_start = np.array([[-2000.0, 0]]), np.array([[0, IMPOSSIBLE]])
    assert_chain_matches((columns, feature_map, natural, bias, log_start, np.zeros((1, 2, 2)), np.array([5])))


@pytest.mark.parametrize("half", [2, 500])
def test_chain_reports_underflow(half):
    """The second half can only come from the state that the first half all but ruled out."""
    columns = np.repeat([[-1.0], [2.0]], half, axis=0)
    feature_map = FeatureMap(np.zeros(1), np.ones(1), np.array([VALUE]), np.array([0]), np.array([0]))
    natural, zeros = np.tile([[0.0], [800.0]], (2, 1, 1)), np.zeros((2, 2))
    log_transitions = np.array([np.where(np.eye(2), 0, IMPOSSIBLE), zeros])
    found = chain_sums(
        columns, feature_map, natural, zeros, zeros, log_transitions, np.array([2 * half]), None, 1
    )
    assert_array_equal(found.exact, [False, True])
    assert_allclose(found.log_likelihood[1], 1600 * half)


@pytest.mark.parametrize("argument", [2, 3, 4, 5])
def test_nan_stays_in_its_start_of_a_chain(rng, argument):
    problem = *random_problem(rng, 400, 3, 5), *random_dynamics(rng, 3), np.array([400])
    expected = plain_chain_sums(*problem)
    problem[argument].flat[0] = np.nan
    found = chain_sums(*problem, None, 1)
    assert np.isnan(found.log_likelihood[0])
    assert_all_close([array[1] for array in found[:5]], [array[1] for array in expected], tolerance=1e-8)


@pytest.mark.parametrize(("hard", "reduce"), [(False, logsumexp), (True, np.max)])
def test_log_messages_match_enumeration(rng, hard, reduce):
    first, log_transitions = random_dynamics(rng, 3)
    log_transitions[0, 1, 0], log_transitions[1, :, 2] = IMPOSSIBLE, -np.inf
    log_emissions = rng.normal(size=(2, 6, 3)) * np.array([1, 1000])[:, None, None]
    restarts = np.arange(6) % 4 == 0
    found = log_messages(log_transitions, log_emissions + first[:, None] * restarts[:, None], restarts, hard)
    for start, step in itertools.product(range(2), range(6)):
        steps = np.arange(step - step % 4, step + 1)
        paths = np.array(list(itertools.product(range(3), repeat=len(steps))))
        scores = first[start, paths[:, 0]] + log_emissions[start, steps, paths].sum(axis=1)
        scores += log_transitions[start, paths[:, :-1], paths[:, 1:]].sum(axis=1)
        assert_allclose(found[start, step], reduce(scores.reshape(-1, 3), axis=0), rtol=1e-13)


def test_best_path_matches_enumeration(rng):
    first, log_transitions = random_dynamics(rng, 3)
    log_transitions[0, 1, 0], log_transitions[1, :, 2] = IMPOSSIBLE, -np.inf
    log_emissions, restarts = rng.normal(size=(2, 11, 3)), np.arange(11) % 5 == 0
    messages = log_messages(
        log_transitions, log_emissions + first[:, None] * restarts[:, None], restarts, True
    )
    found = best_path(messages, log_transitions, restarts)
    for start, steps in itertools.product(range(2), np.split(np.arange(11), [5, 10])):
        paths = np.array(list(itertools.product(range(3), repeat=len(steps))))
        scores = first[start, paths[:, 0]] + log_emissions[start, steps, paths].sum(axis=1)
        scores += log_transitions[start, paths[:, :-1], paths[:, 1:]].sum(axis=1)
        assert found[start, steps].tolist() == paths[scores.argmax()].tolist()


def test_mismatched_shapes_are_refused(rng):
    columns, feature_map, natural, bias = random_problem(rng, 10, 2, 4)
    with pytest.raises(ValueError, match="features"):
        mixture_sums(columns, feature_map, natural[..., :3], bias, None, False, 1)
    with pytest.raises(ValueError, match="columns"):
        mixture_sums(columns[:, :2], feature_map, natural, bias, None, False, 1)
    with pytest.raises(ValueError, match="weight"):
        mixture_sums(columns, feature_map, natural, bias, np.ones(9), False, 1)
    with pytest.raises(ValueError, match="lengths"):
        chain_sums(columns, feature_map, natural, bias, *random_dynamics(rng, 2), np.array([9]), None, 1)


def test_memory_mapped_data_need_no_second_compilation(rng, tmp_path):
    columns, *parameters = random_problem(rng, 300, 2, 4)
    np.save(tmp_path / "columns.npy", columns)
    mapped = np.load(tmp_path / "columns.npy", mmap_mode="r")
    for function, rest in (
        (mixture_sums, [None, False]),
        (chain_sums, [*random_dynamics(rng, 2), np.array([300]), None]),
    ):
        assert_all_close(function(mapped, *parameters, *rest, 2), function(columns, *parameters, *rest, 2), 0)
    assert len(sum_rows.signatures) == len(sum_segments.signatures) == 1


def test_callers_in_several_threads_do_not_disturb_each_other(rng):
    problems = [random_problem(rng, 20_000, 4, 8) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda problem: mixture_sums(*problem, None, False, 2), problems)
    for problem, found in zip(problems, results, strict=True):
        assert_all_close(found, mixture_sums(*problem, None, False, 2), tolerance=0)


def test_a_kernel_with_nowhere_to_be_cached_still_runs():
    namespace = {}
    exec("def set_first(array): array[0] = 1", namespace)  # Numba finds no cache folder without a file.
    array = np.zeros(1)
    kernel(namespace["set_first"])(array)
    assert array[0] == 1


RUN_EVERY_KERNEL = """
import numpy as np
from emzoo.inference.kernels import chain_kernel, log_kernel, mixture_kernel, sums
from emzoo.inference.core.features import FeatureMap
vector, matrix, cube, lengths = np.ones(1), np.ones((1, 1)), np.ones((1, 1, 1)), np.ones(1, dtype=int)
problem = matrix, FeatureMap(vector, vector, *np.zeros((3, 1), dtype=int)), cube, matrix
sums.mixture_sums(*problem, None, False, 1)
sums.chain_sums(*problem, matrix, cube, lengths, None, 1)
sums.log_messages(cube, cube, lengths == 1, False)
sums.best_path(cube, cube, lengths == 1)
compiled = mixture_kernel.sum_rows, chain_kernel.sum_segments, log_kernel.fill_messages, log_kernel.fill_path
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing():
    exec(RUN_EVERY_KERNEL, {})
    check = "assert not any(kernel.stats.cache_misses for kernel in compiled)"
    subprocess.run([sys.executable, "-c", RUN_EVERY_KERNEL + check], check=True)
