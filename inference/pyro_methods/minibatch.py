"""An unbiased estimate of the log joint from a few random rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import slice_rows
from ..data.independence import rerun_on
from ..problem import Problem
from ..updates.gradient import log_joint


def minibatches(problem: Problem, size: int) -> Callable[[Tensor], Tensor]:
    """As `log_joint`, on a new draw of `size` rows at every call."""
    part, runner = problem.data[0], problem.structure.runner
    units, size = part.latents.units, min(size, part.latents.units)
    is_flat = (
        part.rows == units
        and part.latents.has_independent_rows
        and not runner.layout.local
        and not part.integral
    )
    if not (smaller := is_flat and rerun_on(problem, torch.arange(units)[-size:])):
        raise ModelError.of(
            "Minibatches need independent rows with no continuous latent each. Leave out {option:batch_size}."
        )
    weights = part.unit_weights * units / size

    def estimate(vectors: Tensor) -> Tensor:
        rows = torch.randint(units, (size,))
        # The tables are cut to these rows, and the program runs on them for whatever it must compute.
        on_rows = replace(smaller.structure.runner, args=slice_rows(runner.args, rows, units))
        parts = [part.take(rows, weights[rows]) if each is part else each for each in problem.parts]
        return log_joint(Problem(replace(problem.structure, runner=on_rows), parts, compiled=False), vectors)

    return estimate
