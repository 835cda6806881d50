"""Independent rows, each with one joint latent state."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from ..core import (
    FeatureMap,
    Index,
    Latents,
    Mode,
    Posterior,
    Potentials,
    Totals,
    check_probabilities,
    normalise,
)
from ..core.latents import Wanted
from ..core.tensors import multinomial


@dataclass
class Mixture(Latents):
    """Every row is a unit, and all of its latents together are one state."""

    sizes: Tensor | None = None  # how many observations each unit counts for, if not 1

    algorithm = "row by row"
    has_independent_rows = True

    def infer(
        self, logs: list[Tensor], potentials: Potentials, weights: Tensor | None, mode: Mode
    ) -> Posterior:
        extra = [potential[:, self._state_values[name]] for name, potential in potentials.items()]
        first, *rest = sorted(logs + extra, key=torch.numel)
        log_marginal, responsibilities = normalise(sum(rest, first).expand(-1, self.states, self.units), mode)
        if mode == "draw":
            responsibilities = multinomial(responsibilities, weights)
        elif weights is not None:
            responsibilities = responsibilities * weights
        marginals = dict.fromkeys(self.sites, responsibilities)
        if len(self.sites) > 1:
            joint = responsibilities.unflatten(1, self._sizes)
            marginals = {n: joint.movedim(i, 1).flatten(2, -2).sum(2) for i, n in enumerate(self.sites, 1)}
        return Posterior(log_marginal, [responsibilities] * len(logs), marginals)

    def kernel(self, varying: list[int]) -> Any:
        return self._compiled

    def _compiled(
        self, arrays: tuple[Any, FeatureMap, Any, Any], logs: list[Tensor], weights: Any, mode: Mode
    ) -> Totals:
        from ..kernels.sums import mixture_sums
        from ..kernels.threads import kernel_threads

        x, features, natural, bias = arrays
        bias = sum((each[..., 0].numpy() for each in logs), bias)
        found = mixture_sums(x, features, natural, bias, weights, mode == "max", kernel_threads())
        total, counts, sums = map(torch.from_numpy, found)
        return Totals(total, [counts[..., None]] * len(logs), counts, sums)

    def by_row(self, arrays: Any, logs: list[Tensor], wanted: Wanted) -> tuple[Tensor, Tensor] | None:
        from ..kernels.sums import mixture_rows
        from ..kernels.threads import kernel_threads

        if len(self.sites) > 1 and wanted != "logs":
            return None
        x, features, natural, bias = arrays
        bias = sum((each[..., 0].numpy() for each in logs), bias)
        log_marginal, found = mixture_rows(x, features, natural, bias, wanted, kernel_threads())
        return torch.from_numpy(log_marginal), torch.from_numpy(found)

    def free_energy(self, logs: list[Tensor], q: Tensor, weights: Tensor | None) -> Tensor:
        q = check_probabilities(q, (self.units, *self._sizes), "the joint latent")
        return ((q * sum(logs[1:], logs[0]) + entr(q)) * (1 if weights is None else weights)).sum()

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor | int:
        return 1 if self.sizes is None else self.sizes

    def take(self, units: Index) -> tuple[Latents, Index]:
        count = len(range(self.units)[units]) if isinstance(units, slice) else len(units)
        sites = {name: latent._replace(rows=count) for name, latent in self.sites.items()}
        return replace(self, sites=sites, units=count), units

    @property
    def _sizes(self) -> list[int]:
        return [latent.size for latent in self.sites.values()]

    @property
    def states(self) -> int:
        return math.prod(self._sizes)

    @cached_property
    def _state_values(self) -> dict[str, Tensor]:
        """The value of each latent in each joint state."""
        values = np.indices(self._sizes).reshape(len(self.sites), -1)  # torch's own way imports SymPy
        return dict(zip(self.sites, torch.from_numpy(values), strict=True))
