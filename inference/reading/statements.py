"""The record of one run of a program."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..core.tensors import broadcast, unbroadcast
from ..families.support import unwrap


@dataclass
class Statement:
    """One `pyro.sample` or `pyro.param` call."""

    name: str
    role: Literal["parameter", "latent", "observed"]
    value: Tensor
    distribution: Any  # None for `pyro.param`
    support: constraints.Constraint
    mask: Any = None
    scale: Any = 1.0
    plates: dict[str, int] = field(default_factory=dict)  # name to axis, outermost first
    enumerated: dict[int, str] = field(default_factory=dict)  # axis to the latent that holds it here
    extent: tuple[int, ...] = ()  # a batch shape that it must fill, beside its own
    turns: tuple[tuple[str, int], ...] = ()  # each sequential plate around it, and how far that has got
    is_markov: bool = False
    shares_axis: bool = False  # for a latent: whether the other turns of its plate use its axis too
    is_conditioned: bool = False  # whether `pyro.condition` gave it its value

    @cached_property
    def batch_shape(self) -> torch.Size:
        shapes = [self.distribution.batch_shape, self.value.shape[: self.value.dim() - self.event_dim]]
        return broadcast(*shapes, getattr(self.mask, "shape", ()), self.extent)

    @property
    def event_dim(self) -> int:
        return len(self.distribution.event_shape)

    @property
    def is_hidden(self) -> bool:
        """Whether the site adds nothing to the joint density: a `pyro.param`, or masked off whole."""
        return self.distribution is None or unwrap(self.distribution, self.mask)[2] is False


@dataclass
class Trace:
    """The statements of one run, in the program's order, and the plates that asked for a subsample."""

    statements: dict[str, Statement]
    subsampled: list[str]
    has_missing: bool = False
    """Whether the program was handed NaN for what an `obs_mask` hides."""
    is_by_row: bool = False
    """Whether it indexes a discrete latent, as in `z[group]`, which Pyro cannot enumerate."""

    @property
    def depth(self) -> int:
        """How many axes belong to plates, in a run with each latent at one value."""
        return max(len(x.batch_shape) for x in self.statements.values() if x.distribution is not None)

    def having(self, role: str) -> list[Statement]:
        """The statements in this role."""
        return [statement for statement in self.statements.values() if statement.role == role]


def fill_plate(statements: dict[str, Statement], plate: str) -> None:
    """A plate declared without a size is as long as its longest site."""
    inside = [site for site in statements.values() if plate in site.plates]
    shapes = [(site.plates[plate], site.batch_shape) for site in inside]
    size = max((shape[axis] for axis, shape in shapes if -axis <= len(shape)), default=1)
    for site in inside:
        extent = broadcast(site.extent, (size, *[1] * (-1 - site.plates[plate])))
        statements[site.name] = dataclasses.replace(site, extent=extent)


def open_mixture(site: Statement) -> list[Statement]:
    """An observed `MixtureSameFamily` as the latent and the observation that it stands for."""
    mixture, extra, mask = unwrap(site.distribution, site.mask)
    if site.role != "observed" or type(mixture) is not dist.MixtureSameFamily or extra or mask is False:
        return [site]
    name, shape, weights = f"{site.name}_component", site.batch_shape, mixture.mixture_distribution
    rows = [axis for axis in range(-len(shape), 0) if shape[axis] > 1 and axis not in site.enumerated]
    plates = site.plates or {f"axis {axis}": axis for axis in rows}
    # The components lie along a new last batch axis, so every other axis moves one to the left.
    observed = dataclasses.replace(
        site,
        value=site.value.unsqueeze(-1 - site.event_dim),
        distribution=mixture.component_distribution,
        mask=None if mask is None else mask[..., None],
        plates={plate: axis - 1 for plate, axis in plates.items()},
        enumerated={axis - 1: latent for axis, latent in site.enumerated.items()} | {-1: name},
        extent=(*shape, weights.param_shape[-1]),
    )
    form = "probs" if "probs" in vars(weights) else "logits"
    argument: dict[str, Any] = {form: unbroadcast(getattr(weights, form), 1)[..., None, :]}
    choice = dist.Categorical(**argument)
    values = torch.arange(weights.param_shape[-1])
    changes: dict[str, Any] = {"role": "latent", "value": values, "distribution": choice, "mask": None}
    latent = dataclasses.replace(observed, name=name, **changes)
    return [latent, observed]
