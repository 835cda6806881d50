"""The chain's recursion in log space: slower than the scaled one, but nothing can underflow."""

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
