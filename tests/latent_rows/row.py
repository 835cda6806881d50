"""A model stated a second time, in SciPy, by its marginal likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from zoo_rows import take_rows

from emzoo import models


@dataclass(frozen=True)
class LatentRow:
    model: models.Model
    truth: dict
    """Every parameter, with signs, rotations and components as a fit reports them."""
    wrong: dict
    """A start far from the truth."""
    simulate: Callable
    """(params, rng, n) to the model's arguments, with n independent units."""
    log_prob: Callable
    """(params, *data) to log p(unit) as [unit], with the latents integrated out."""
    take: Callable | None = take_rows
    """(data, indices) to the data that hold those units, in that order. None if there is only one unit."""
    posterior: Callable | None = None
    """(params, *data) to the mean and standard deviation of the continuous latent `site`."""
    site: str | None = None
    draw: Callable = lambda fit, n, *data: (fit.sample(n),)
    """(fit, n, *data of n units) to the model's arguments, drawn from the fit."""
    is_exact: bool = True
    """False if a fit gives only a lower bound on the likelihood."""
    units: int = 150
    """How many to fit."""

    def __post_init__(self):
        for params in (self.truth, self.wrong):
            params.update({name: np.array(x, dtype=float) for name, x in params.items()})

    def data(self, n=None, seed=0):
        return self.simulate(self.truth, np.random.default_rng(seed), n or self.units)
