"""Compiled E-steps for any model with log p(row, state) = bias[state] + natural[state] . T(row).

Parameters come as a batch of B starts, for K states and F features. These functions arrange the arrays and
share out the work. The kernels hold no lock and no state, so any threads may call them at once.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ..core.features import PRODUCT, FeatureMap
from .blocks import ONE, RESTART, Layout, aligned_zeros, lay_out, new_block
from .log_kernel import fill_messages, fill_path
from .mixture_kernel import sum_rows
from .products import BLOCK
from .row_kernel import fill_rows, fill_smoothed
from .segments import Chain, sum_chain
from .simd import EXP_FLOOR, LANES
from .threads import map_in_threads, split
from .viterbi import best_states

# Work is counted in features, for one row and one state. Less than this does not repay starting a thread.
_WORK_PER_THREAD = 2_000_000
_WORK_OF_NORMALISING = 20
_WORK_OF_RECURSIONS = 100


class MixtureSums(NamedTuple):
    log_likelihood: np.ndarray  # [B]
    counts: np.ndarray  # [B, K]
    sums: np.ndarray  # [B, K, F]


class ChainSums(NamedTuple):
    log_likelihood: np.ndarray  # [B]
    counts: np.ndarray  # [B, K]
    sums: np.ndarray  # [B, K, F]
    start_counts: np.ndarray  # [B, K]
    transition_counts: np.ndarray  # [B, K, K]
    exact: np.ndarray  # [B]; where False, scaling may have lost mass and the other values are not to be used.


def mixture_sums(
    columns: np.ndarray,
    feature_map: FeatureMap,
    natural: np.ndarray,
    bias: np.ndarray,
    weights: np.ndarray | None,
    hard: bool,
    threads: int,
    bounds: np.ndarray | None = None,
) -> MixtureSums:
    """The weighted sums, over independent rows, of the log likelihood, responsibilities, and those times T.

    With `hard`, each row belongs wholly to its first most probable state. With `bounds`, which rise from 0 to
    the number of rows, each run of rows between two of them is for its own equal share of the starts.
    """
    starts, states, features = natural.shape
    _check_shapes(columns, feature_map, features)
    if weights is not None and weights.shape != (len(columns),):
        raise ValueError(f"Expected a weight for each of {len(columns)} rows, not shape {weights.shape}.")
    data, weights = _read_only(columns), _weight_column(weights)
    bounds = np.array([0, len(data)]) if bounds is None else bounds
    layout = lay_out(feature_map, extra=(ONE,))
    coefficients = _coefficients(layout, natural, bias)

    # All the calls are ready before any starts, so that no thread waits for the interpreter.
    work = len(data) * (starts // (len(bounds) - 1)) * states * (features + _WORK_OF_NORMALISING)
    calls, results = [], []
    for rows in split(len(data), _useful_threads(threads, work), multiple=BLOCK):
        results.append((aligned_zeros(starts, LANES), aligned_zeros(*coefficients.shape)))
        own = data, weights, bounds.clip(rows.start, rows.stop)
        calls.append((*own, layout, coefficients, bool(hard), new_block(layout, states), *results[-1]))
    map_in_threads(lambda call: sum_rows(*call), calls)
    lanes, sums = (reduce(np.add, each) for each in zip(*results, strict=True))
    return MixtureSums(lanes.sum(axis=1), sums[:, features].copy(), sums[:, :features].swapaxes(1, 2).copy())


def chain_sums(
    columns: np.ndarray,
    feature_map: FeatureMap,
    natural: np.ndarray,
    bias: np.ndarray,
    log_start: np.ndarray,
    log_transitions: np.ndarray,
    lengths: np.ndarray,
    weights: np.ndarray | None,
    threads: int,
) -> ChainSums:
    """The same sums by forward-backward, over sequences of the given `lengths` and `weights` laid end to end.

    `log_transitions` is indexed [start, from, to]. Neither it nor `log_start` need be normalised.
    """
    starts, states, features = natural.shape
    steps = len(columns)
    _check_shapes(columns, feature_map, features)
    if lengths.sum() != steps:
        raise ValueError(f"The sequences' lengths add up to {lengths.sum()}, but there are {steps} rows.")
    step_weights = _weight_column(None if weights is None else np.repeat(weights, lengths))
    layout = lay_out(feature_map, extra=(ONE, RESTART))
    chain = Chain(_read_only(columns), step_weights, _restarts(lengths), layout)
    coefficients = _coefficients(layout, natural, bias, log_start)
    transitions = np.exp(np.where(log_transitions < EXP_FLOOR, -np.inf, log_transitions), dtype=np.float64)
    transitions = np.broadcast_to(transitions, (starts, states, states)).copy()

    threads = _useful_threads(threads, steps * starts * states * (features + _WORK_OF_RECURSIONS))
    log_likelihood, sums, transition_counts, exact = sum_chain(chain, coefficients, transitions, threads)
    counts, start_counts = sums[:, features].copy(), sums[:, features + 1].copy()
    sums = sums[:, :features].swapaxes(1, 2).copy()
    return ChainSums(log_likelihood, counts, sums, start_counts, transition_counts, exact)


def mixture_rows(
    columns: np.ndarray,
    feature_map: FeatureMap,
    natural: np.ndarray,
    bias: np.ndarray,
    wanted: str,
    threads: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Log marginals [B, row]; and for one start, "probabilities" [row, K] or most probable "values"."""
    (starts, states, features), data = natural.shape, _read_only(columns)
    _check_shapes(columns, feature_map, features)
    layout = lay_out(feature_map, extra=(ONE,))
    probabilities = np.empty((len(data) * (wanted == "probabilities"), states))
    values = np.empty(len(data) * (wanted == "values"), dtype=np.int64)
    coefficients, found = (
        _coefficients(layout, natural, bias),
        (np.empty((starts, len(data))), probabilities, values),
    )
    work = len(data) * starts * states * (features + _WORK_OF_NORMALISING)
    calls = [
        (
            data[: rows.stop],
            _weight_column(None),
            rows.start,
            layout,
            coefficients,
            new_block(layout, states),
            *found,
        )
        for rows in split(len(data), _useful_threads(threads, work), multiple=BLOCK)
    ]
    map_in_threads(lambda call: fill_rows(*call), calls)
    return found[0], values if len(values) else probabilities


def chain_rows(
    columns: np.ndarray,
    feature_map: FeatureMap,
    natural: np.ndarray,
    bias: np.ndarray,
    log_moves: np.ndarray,
    lengths: np.ndarray,
    wanted: str,
) -> tuple[np.ndarray, np.ndarray]:
    """As `mixture_rows`, for one start, and by sequence. The last row of `log_moves` is the first step's.

    The "values" are Viterbi's path. They come with the log probability of its least likely step alone.
    """
    (_, states, features), steps = natural.shape, len(columns)
    _check_shapes(columns, feature_map, features)
    layout, data = lay_out(feature_map, extra=(ONE,)), (_read_only(columns), _weight_column(None))
    coefficients = _coefficients(layout, natural, bias)[0]
    if wanted == "values":
        chain = Chain(*data, _restarts(lengths), layout)
        lowest, path = best_states(chain, coefficients, _read_only(log_moves))
        return np.array([[lowest]]), path
    logs, found = np.full(len(lengths), np.nan), np.empty((steps * (wanted == "probabilities"), states))
    moves = log_moves[-1].copy(), np.exp(log_moves[:-1])
    scratch = new_block(layout, states), aligned_zeros(2, states)
    fill_smoothed(*data, lengths.cumsum(), layout, coefficients, *moves, *scratch, logs, found)
    return logs[None], found


def log_messages(
    log_transitions: np.ndarray, log_emissions: np.ndarray, restarts: np.ndarray, hard: bool
) -> np.ndarray:
    """Forward messages [B, steps, K] in log space; with `hard`, Viterbi's.

    m[t, j] is log_emissions[t, j], and unless restarts[t] or t = 0, also
    logsumexp_i(m[t-1, i] + log_transitions[i, j]).
    """
    starts, steps, states = log_emissions.shape
    messages = np.empty((starts, steps, states))
    fill_messages(
        _read_only(np.broadcast_to(log_transitions, (starts, states, states))),
        _read_only(log_emissions),
        _read_only(np.broadcast_to(restarts, steps), dtype=np.bool_),
        bool(hard),
        messages,
    )
    return messages


def best_path(messages: np.ndarray, log_transitions: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """The states [B, steps] that Viterbi's messages lead back through; of equals, the lowest."""
    starts, steps, states = messages.shape
    path = np.empty((starts, steps), dtype=np.int64)
    transitions = _read_only(np.broadcast_to(log_transitions, (starts, states, states)))
    fill_path(_read_only(messages), transitions, _read_only(np.broadcast_to(restarts, steps), np.bool_), path)
    return path


def _check_shapes(columns: np.ndarray, feature_map: FeatureMap, features: int) -> None:
    """The kernels check no index, so a mismatch has to be caught here."""
    if len(feature_map.kind) != features:
        raise ValueError(
            f"The feature map has {len(feature_map.kind)} features, but the parameters have {features}."
        )
    used = np.concatenate([feature_map.first, feature_map.second[feature_map.kind == PRODUCT]])
    if columns.ndim != 2 or (used < 0).any() or (used >= columns.shape[1]).any():
        raise ValueError(f"The feature map reads columns that data of shape {columns.shape} do not have.")


def _restarts(lengths: np.ndarray) -> np.ndarray:
    """1 at each sequence's first step, and at one past the end."""
    restarts = np.zeros((lengths.sum() + 1, 1), dtype=np.uint8)
    restarts[0] = restarts[lengths.cumsum()] = 1
    return restarts


def _read_only(array: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """To numba, writable and read-only arrays are different types, each of which it would compile for."""
    view: np.ndarray = np.ascontiguousarray(array, dtype=dtype).view()
    view.flags.writeable = False
    return view


def _weight_column(weights: np.ndarray | None) -> np.ndarray:
    """A single 1 will do for no weights, because the kernels take a single weight to stand for all."""
    return _read_only(np.ones(1) if weights is None else weights).reshape(-1, 1)


def _coefficients(layout: Layout, natural: np.ndarray, *extra: np.ndarray) -> np.ndarray:
    """[B, the layout's features, K]. The sums that come back for the extra features are their counts."""
    starts, states, features = natural.shape
    coefficients = np.zeros((starts, len(layout.pairs), states))
    coefficients[:, :features] = natural.swapaxes(1, 2)
    for feature, values in enumerate(extra, start=features):
        coefficients[:, feature] = values
    return coefficients


def _useful_threads(threads: int, work: int) -> int:
    return max(1, min(threads, work // _WORK_PER_THREAD))
