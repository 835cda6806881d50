"""`Latents`: how some latents hang together, and so how they are summed out. The kinds are in `latents/`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ...errors import DataError, ModelError

Mode = Literal["mean", "max", "draw"]
"""Responsibilities are the posterior's probabilities; or all on its most probable assignment, or on one that
is drawn from it by torch's global generator.
"""

Wanted = Literal["logs", "probabilities", "values"]
"""Only the log marginals; or at one point, probabilities [row, value] or most probable values [row]."""

Potentials = dict[str, Tensor]
"""Extra log weights [batch or 1, value, row] on a latent: known labels, or a start's guesses."""

Index = slice | Tensor


class Latent(NamedTuple):
    """A discrete site, or the steps of a `pyro.markov` loop taken together."""

    size: int
    rows: int
    steps: tuple[str, ...] = ()


class Posterior(NamedTuple):
    """What summing out the latents gives."""

    log_marginal: Tensor  # [batch, unit]
    weights: list[Tensor]  # the responsibilities for each factor, [batch, state, row]
    marginals: dict[str, Tensor]  # for each latent, [batch, value, row]


class Totals(NamedTuple):
    """What a pass over the features T adds up."""

    log_likelihood: Tensor  # [batch], without the base measure
    weights: list[Tensor]  # for each factor that no row changes, [batch, state, 1]
    counts: Tensor  # [batch, state]
    sums: Tensor  # [batch, state, feature]
    inexact: Tensor | bool = False  # the starts that the reference pass must do again


@dataclass
class Latents:
    """The latents of one part of a model. Its units are its independent rows, groups or sequences."""

    sites: dict[str, Latent]
    units: int
    compiled: bool = field(default=False, kw_only=True)

    algorithm: ClassVar[str]
    """How they are summed out, in words."""
    has_independent_rows: ClassVar[bool] = False
    has_shared_states: ClassVar[bool] = True
    """Whether every observed factor has the same states."""
    is_sequence: ClassVar[bool] = False
    fewest_compiled_rows: ClassVar[float] = 20_000
    memory: ClassVar[int] = 1
    """How many arrays of responsibilities `infer` holds, as a multiple of a mixture's."""
    unit_factors: ClassVar[int] = 0
    """So many of the first factors have a row for each unit, and not for each of its steps."""

    def infer(
        self, logs: list[Tensor], potentials: Potentials, weights: Tensor | None, mode: Mode
    ) -> Posterior:
        """From each factor's log density [batch, state, row]. Responsibilities carry their unit's weight."""
        raise NotImplementedError

    def kernel(self, varying: list[int]) -> Any:
        """The compiled `infer` for these factors' features, if there is one. See `passes.linear`."""
        return None

    def by_row(self, arrays: Any, logs: list[Tensor], wanted: Wanted) -> tuple[Tensor, Tensor] | None:
        """From the arguments of `kernel`: each unit's log marginal and what is wanted, if a kernel serves."""
        return None

    def kernel_serves(self, mode: Mode, has_labels: bool) -> bool:
        return mode != "draw"

    def free_energy(self, logs: list[Tensor], q: Tensor, weights: Tensor | None) -> Tensor | None:
        """E_q log p + H(q), if q has the shape of a joint distribution over these latents."""
        return None

    def filtered(self, logs: list[Tensor]) -> Tensor:
        """p(state now | observations so far), as [batch, state, step]."""
        raise ModelError(
            "Forecasts and filtered probabilities need a hidden chain: HiddenMarkov, or a HiddenChain or "
            "DiscreteHMM site. Use predict_proba."
        )

    def take(self, units: Index) -> tuple["Latents", Index]:
        """The latents of some of the units, and their rows."""
        raise NotImplementedError

    def windows(self, length: int) -> tuple["Latents", Tensor] | None:
        """The same rows as units of at most this length, and the old unit of each, if it can be cut."""
        return None

    def without_padding(
        self, has_value: dict[int, Tensor], labelled: dict[str, Tensor]
    ) -> tuple["Latents", Index]:
        """Without the latents that lead to no observation or label, and the rows that are left."""
        return self, slice(None)

    @property
    def states(self) -> int:
        return max(latent.size for latent in self.sites.values())

    @property
    def rows(self) -> int:
        return max([self.units, *(latent.rows for latent in self.sites.values())])

    @property
    def work(self) -> float:
        """The multiplications that `infer` takes beyond those of the densities."""
        return 0

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor | int:
        """How many observations each unit counts for in an information criterion."""
        return 1

    def units_with(self, rows: Tensor, factor: int) -> Tensor:
        """Which units own any of these marked rows of a factor."""
        return rows

    def by_unit(self, per_row: Tensor) -> Tensor:
        """Sum [1, row or 1] over each unit's rows."""
        return per_row

    def per_row(self, per_unit: Tensor, latent: str | None = None) -> Tensor:
        """Repeat a value per unit for each of a latent's rows."""
        return per_unit

    def state_axes(self, factor: int) -> list[str]:
        """The latents behind a factor's state axis, slowest first."""
        return list(self.sites)

    def shown(self, latent: str) -> Tensor | slice:
        """Which of a latent's rows are the user's own."""
        return slice(None)


def check_probabilities(q: Tensor | None, shape: tuple[int, ...], name: str) -> Tensor:
    """A user's q as [state, row]."""
    if q is None or q.shape != shape or (q < 0).any() or not ((q.flatten(1).sum(1) - 1).abs() < 1e-6).all():
        raise DataError(f"q for {name} must have shape {shape}, with each row a set of probabilities.")
    return q.flatten(1).T


def normalise(joint: Tensor, mode: Mode) -> tuple[Tensor, Tensor]:
    """Bayes' rule: each row's log marginal and responsibilities, from its log joint [batch, state, row]."""
    if mode == "max":
        peak, state = joint.max(1, keepdim=True)
        return peak[:, 0], joint.new_zeros(joint.shape).scatter_(1, state, 1.0)
    peak = joint.amax(1, keepdim=True)
    # Flushing keeps exp and everything after it clear of denormal numbers, which are slow.
    weights = torch.threshold_((joint - peak).clamp_(min=-500).exp_(), 1e-200, 0.0)
    total = weights.sum(1, keepdim=True)
    return (peak + total.log())[:, 0], weights.div_(total)
