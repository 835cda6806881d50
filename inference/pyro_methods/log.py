"""The record that one of Pyro's engines keeps of its steps."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Log:
    """The objective after each step, and when that step ended."""

    on_step: Callable[[], None]
    history: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    path: list[Tensor] = field(default_factory=list)
    """The parameter vector after each step, if that was asked for."""

    @property
    def steps(self) -> int:
        return len(self.history)

    def note(self, objective: float) -> None:
        """Record one more step, and report it."""
        self.history.append(objective)
        self.times.append(time.perf_counter())
        self.on_step()
