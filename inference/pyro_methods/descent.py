"""Adam on a noisy bound: at falling rates, each held until the bound stops rising."""

from collections.abc import Callable

import pyro
import torch
from torch import Tensor

from ..core.tensors import FLOAT
from ..task import Options
from .log import Log

WINDOW = 50
AVERAGED_WINDOWS = 6
MOST_STEPS = 20_000
TOL = 0.01
"""A rise in the ELBO of less than so many nats counts as level."""


class Descent:
    """`step` gives the loss, and leaves its gradient on Pyro's parameters. `centre` is what a path keeps."""

    def __init__(
        self, step: Callable[[], float], centre: Callable[[], Tensor], options: Options, window: int = WINDOW
    ) -> None:
        self.step, self.window, self.log = step, window, Log(options.on_step)
        self.centre = torch.no_grad()(centre) if options.keep_path else None
        self.most_steps = options.max_iter or MOST_STEPS
        self.tol = TOL if options.tol is None else options.tol
        step()  # the parameters come into being on the first call
        self.leaves = [leaf for _, leaf in pyro.get_param_store().named_parameters()]
        self.adam = torch.optim.Adam(self.leaves, betas=(0.9, 0.99))

    def _window(self, rate: float) -> list[Tensor]:
        """Take a window of steps, and return the mean of the iterates."""
        self.adam.param_groups[0]["lr"] = rate
        steps = min(self.window, self.most_steps - self.log.steps)
        means = [torch.zeros_like(leaf) for leaf in self.leaves]
        for _ in range(steps):
            self.adam.zero_grad()
            loss = self.step()
            if all(leaf.grad is None or leaf.grad.isfinite().all() for leaf in self.leaves):
                self.adam.step()
            for mean, leaf in zip(means, self.leaves, strict=True):
                mean += leaf.detach() / steps
            self.log.note(-float(loss))
            self.log.path += [self.centre()] if self.centre else []
        return means

    def _is_level(self, windows: int) -> bool:
        """Whether the later half of the last windows beats the earlier by no more than noise and `tol`."""
        recent = torch.tensor(self.log.history[-windows * self.window :], dtype=FLOAT)
        earlier, later = recent.chunk(2)
        noise = 2 * later.std() / len(recent) ** 0.5
        return self.tol > 0 and bool(later.mean() - earlier.mean() < self.tol + noise)

    def run(self, rates: tuple[float, ...], patience: int) -> bool:
        """Whether the ELBO levelled off, over `patience` windows at each rate, before the cap.

        The parameters are then left at the mean of the last iterates.
        """
        for rate in rates:
            needed = AVERAGED_WINDOWS * patience // 2 if rate == rates[-1] else patience
            means: list[list[Tensor]] = []
            while len(means) < needed or not self._is_level(needed):
                if self.log.steps >= self.most_steps:
                    return False
                means = [*means[1 - needed :], self._window(rate)]
        for leaf, each in zip(self.leaves, zip(*means, strict=True), strict=True):
            leaf.data = torch.stack(each).mean(0)
        return self.log.steps < self.most_steps
