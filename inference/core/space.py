"""The parameters of a program, laid end to end in one vector.

A site is stored as the quantity that its update estimates: a `scale` as a variance, `logits` as
probabilities. Its `Link` converts between the two.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from .tensors import FLOAT, inverse, whitener

Values = dict[str, Tensor]
"""A value for each site, in the site's own shape and coordinates."""
Kind = Literal["location", "probability", "simplex", "rate", "covariance", "other"]


class Link(NamedTuple):
    """`store` takes a site's value to the quantity of this `kind`; `restore` takes it back."""

    kind: Kind
    name: str
    store: Callable[[Tensor], Tensor]
    restore: Callable[[Tensor], Tensor]


def _same(x: Tensor) -> Tensor:
    return x


def _log(x: Tensor) -> Tensor:
    return x.clamp(min=1e-300).log()


PLAIN = Link("other", "identity", _same, _same)

LINKS: dict[str, list[Link]] = {
    "real": [
        Link("location", "identity", _same, _same),
        Link("probability", "sigmoid", torch.sigmoid, lambda p: _log(p) - _log(1 - p)),
        Link("simplex", "softmax", lambda x: x.softmax(-1), _log),
        Link("rate", "exp", torch.exp, _log),
        Link("rate", "exp of minus", lambda x: (-x).exp(), lambda r: -_log(r)),
        Link("covariance", "exp", torch.exp, _log),
        Link("covariance", "exp of twice", lambda x: (2 * x).exp(), lambda v: _log(v) / 2),
        Link("covariance", "exp of minus", lambda x: (-x).exp(), lambda v: -_log(v)),
    ],
    "positive": [
        Link("rate", "identity", _same, _same),
        Link("rate", "inverse", torch.reciprocal, torch.reciprocal),
        Link("covariance", "identity", _same, _same),
        Link("covariance", "square", torch.square, torch.sqrt),
        Link("covariance", "inverse", torch.reciprocal, torch.reciprocal),
    ],
    "unit": [Link("probability", "identity", _same, _same)],
    "simplex": [Link("simplex", "identity", _same, _same)],
    "definite": [
        Link("covariance", "identity", _same, _same),
        Link("covariance", "inverse", inverse, inverse),
    ],
    "cholesky": [Link("covariance", "Cholesky", lambda x: x @ x.mT, lambda v: torch.linalg.cholesky_ex(v).L)],
    "bounded": [],
    "other": [],
}
"""For each domain, the links whose every estimate lies inside it."""


def only_link(domain: str) -> Link:
    """The link that a site has before it is read. Probabilities can be nothing else."""
    return LINKS[domain][0] if domain in ("simplex", "unit") else PLAIN


def domain_of(support: constraints.Constraint) -> str:
    """The key of `LINKS` that describes a constraint."""
    if isinstance(support, type(constraints.positive_definite)):
        return "definite"
    named = {constraints.real: "real", constraints.simplex: "simplex", constraints.lower_cholesky: "cholesky"}
    for constraint, name in named.items():
        if type(support) is type(constraint):  # a copied constraint is another object
            return name
    if support.event_dim:
        return "other"
    lower = torch.as_tensor(getattr(support, "lower_bound", -math.inf))
    upper = torch.as_tensor(getattr(support, "upper_bound", math.inf))
    if (lower == 0).all() and upper.isinf().all():
        return "positive"
    return "unit" if (lower == 0).all() and (upper == 1).all() else "bounded"


@dataclass(frozen=True)
class Site:
    """A parameter: a continuous `pyro.sample` or a `pyro.param`."""

    name: str
    shape: torch.Size
    offset: int
    support: constraints.Constraint
    domain: str
    has_prior: bool
    link: Link = PLAIN

    @cached_property
    def cells(self) -> slice:
        return slice(self.offset, self.offset + self.shape.numel())

    @property
    def side(self) -> int:
        """The side of each matrix in the site; 1 for any other site."""
        return self.shape[-1] if self.domain in ("definite", "cholesky") else 1

    def view(self, vector: Tensor) -> Tensor:
        """The site's cells of a vector, in its own shape. Writing to the view writes to the vector."""
        return vector[..., self.cells].reshape(vector.shape[:-1] + self.shape)

    def matrices(self, vector: Tensor) -> Tensor:
        """As `view`, but shaped [..., matrix, side, side]."""
        return vector[..., self.cells].unflatten(-1, (-1, self.side, self.side))


@dataclass(frozen=True)
class Space:
    """The sites of a program, and which of their cells are fixed."""

    sites: dict[str, Site]
    pinned: Tensor  # the values of `fixed`, NaN where a cell is free

    @cached_property
    def size(self) -> int:
        return len(self.pinned)

    @cached_property
    def free(self) -> Tensor:
        return self.pinned.isnan()

    @cached_property
    def _fixed_sites(self) -> set[str]:
        return {name for name, site in self.sites.items() if not self.free[site.cells].any()}

    def is_fixed(self, name: str) -> bool:
        """Whether the site has no free cell."""
        return name in self._fixed_sites

    def having(self, *kinds: Kind) -> list[Site]:
        """The sites that are stored as one of these kinds."""
        return [site for site in self.sites.values() if site.link.kind in kinds]

    def mask(self, sites: list[Site]) -> Tensor:
        """Which cells belong to these sites."""
        mask = np.zeros(self.size, bool)
        for site in sites:
            mask[site.cells] = True
        return torch.from_numpy(mask)

    @cached_property
    def is_a(self) -> dict[Kind, Tensor]:
        """For each kind, which cells are of it."""
        kinds: list[Kind] = ["location", "probability", "simplex", "rate", "covariance"]
        return {kind: self.mask(self.having(kind)) for kind in kinds}

    @cached_property
    def is_probability(self) -> Tensor:
        """Which cells are probabilities, on their own or in a simplex."""
        return self.is_a["simplex"] | self.is_a["probability"]

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """Site-shaped tensors, with any leading batch axes, as one vector."""
        flat = []
        for name, site in self.sites.items():
            x = values[name]
            batch = x.shape[: x.dim() - len(site.shape)]
            flat.append(x.reshape(*batch, site.shape.numel()))
        return torch.cat(flat, -1) if flat else torch.zeros(0, dtype=FLOAT)

    def store(self, values: Mapping[str, Tensor]) -> Tensor:
        """The vector of these values of the program's own sites."""
        return self.flatten({name: site.link.store(values[name]) for name, site in self.sites.items()})

    def restore(self, vector: Tensor) -> dict[str, Tensor]:
        """The values of the program's own sites."""
        return {name: site.link.restore(site.view(vector)) for name, site in self.sites.items()}

    def is_valid(self, vector: Tensor) -> Tensor:
        """For each start, whether it is finite with positive-definite covariances."""
        valid = vector.isfinite().all(-1)
        for site in self.sites.values():
            if site.link.kind == "covariance" or site.domain == "definite":
                valid &= whitener(site.matrices(vector))[1].isfinite().all(-1)
        return valid

    @cached_property
    def simplex_rows(self) -> Tensor:
        """For each cell, the first cell of the simplex that it belongs to; itself outside any."""
        rows = torch.arange(self.size)
        for site in self.having("simplex"):
            site.view(rows).copy_(site.view(rows)[..., :1].clone())
        return rows

    @cached_property
    def simplex_mass(self) -> Tensor:
        """For each cell, what the fixed cells of its simplex leave to the free ones."""
        rows = self.simplex_rows
        return 1 - torch.zeros_like(self.pinned).index_add_(0, rows, self.pinned.nan_to_num())[rows]

    def pin(self, vector: Tensor) -> Tensor:
        """Put the fixed cells in, and rescale the free cells of each simplex to what those leave."""
        self.pin_in_place(found := vector.numpy().copy())
        return torch.from_numpy(found)

    def pin_in_place(self, vector: np.ndarray) -> None:
        cells, firsts, simplex, mass = self._free_simplices
        own = vector[..., cells]
        with np.errstate(all="ignore"):  # a start that has failed holds NaNs
            vector[..., cells] = (
                own * mass / np.maximum(np.add.reduceat(own, firsts, -1), 1e-300)[..., simplex]
            )
        np.copyto(vector, self.pinned.numpy(), where=~self.free.numpy())

    @cached_property
    def _free_simplices(self) -> tuple[np.ndarray, ...]:
        """Their cells, and where each simplex begins among those; each cell's simplex, and its mass."""
        (cells,) = (self.is_a["simplex"] & self.free).numpy().nonzero()
        _, firsts, simplex = np.unique(
            self.simplex_rows.numpy()[cells], return_index=True, return_inverse=True
        )
        return cells, firsts, simplex, self.simplex_mass.numpy()[cells]
