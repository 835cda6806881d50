"""The chain's recursions in log space: slower than the scaled ones, but nothing can underflow."""

import math

import numpy as np

from .compiling import kernel
from .simd import EXP_FLOOR


@kernel
def fill_messages(
    log_transitions: np.ndarray,
    log_emissions: np.ndarray,
    restarts: np.ndarray,
    hard: bool,
    messages: np.ndarray,
) -> None:
    starts, steps, states = messages.shape
    for start in range(starts):
        for step in range(steps):
            for state in range(states):
                if step == 0 or restarts[step]:
                    messages[start, step, state] = log_emissions[start, step, state]
                    continue
                peak = -math.inf
                for source in range(states):
                    path = messages[start, step - 1, source] + log_transitions[start, source, state]
                    peak = path if (path > peak) | (path != path) else peak
                if not hard and peak > -math.inf:
                    total = 0.0
                    for source in range(states):
                        path = messages[start, step - 1, source] + log_transitions[start, source, state]
                        if path - peak > EXP_FLOOR:
                            total += math.exp(path - peak)
                    peak += math.log(total)
                messages[start, step, state] = peak + log_emissions[start, step, state]


@kernel
def fill_path(
    messages: np.ndarray, log_transitions: np.ndarray, restarts: np.ndarray, path: np.ndarray
) -> None:
    starts, steps, states = messages.shape
    for start in range(starts):
        for step in range(steps - 1, -1, -1):
            is_last = step == steps - 1 or restarts[step + 1]
            peak, winner = -math.inf, 0
            for state in range(states):
                onward = 0.0 if is_last else log_transitions[start, state, path[start, step + 1]]
                if messages[start, step, state] + onward > peak:
                    peak, winner = messages[start, step, state] + onward, state
            path[start, step] = winner
