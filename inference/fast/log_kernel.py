"""The chain's recursions in log space: slower than the scaled ones, but nothing can underflow."""

import math

import numpy as np

from .compiling import kernel
from .simd import EXP_FLOOR


@kernel
def fill_messages(
    first: np.ndarray,
    log_transitions: np.ndarray,
    log_emissions: np.ndarray,
    restarts: np.ndarray,
    hard: bool,
    messages: np.ndarray,
) -> None:
    members, steps, states = messages.shape
    for member in range(members):
        for step in range(steps):
            for state in range(states):
                if step == 0 or restarts[step]:
                    messages[member, step, state] = first[member, state] + log_emissions[member, step, state]
                    continue
                peak = -math.inf
                for source in range(states):
                    path = messages[member, step - 1, source] + log_transitions[member, source, state]
                    peak = path if (path > peak) | (path != path) else peak
                if not hard and peak > -math.inf:
                    total = 0.0
                    for source in range(states):
                        path = messages[member, step - 1, source] + log_transitions[member, source, state]
                        if path - peak > EXP_FLOOR:
                            total += math.exp(path - peak)
                    peak += math.log(total)
                messages[member, step, state] = peak + log_emissions[member, step, state]


@kernel
def fill_path(
    messages: np.ndarray, log_transitions: np.ndarray, restarts: np.ndarray, path: np.ndarray
) -> None:
    members, steps, states = messages.shape
    for member in range(members):
        for step in range(steps - 1, -1, -1):
            is_last = step == steps - 1 or restarts[step + 1]
            peak, winner = -math.inf, 0
            for state in range(states):
                onward = 0.0 if is_last else log_transitions[member, state, path[member, step + 1]]
                if messages[member, step, state] + onward > peak:
                    peak, winner = messages[member, step, state] + onward, state
            path[member, step] = winner
