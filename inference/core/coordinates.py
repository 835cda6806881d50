"""Unconstrained coordinates for the free cells of the parameters: one number per degree of freedom."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import biject_to

from ...distributions import LogCholeskyTransform
from ...errors import ModelError
from .space import Site, Space
from .tensors import FLOAT

LARGEST_LOG = 700
"""Stands in for the infinite coordinate of a value on a boundary. Its exponential is still finite."""


class Chart(Protocol):
    """The coordinates of one site. All tensors have a leading batch axis."""

    size: int

    def value(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The site's value, and the log Jacobian determinant."""

    def locate(self, value: Tensor) -> Tensor:
        """The coordinates of a value."""


def _scatter(u: Tensor, where: Tensor, rest: Tensor) -> Tensor:
    cells = where.flatten().nonzero()[:, 0]
    return rest.flatten().expand(len(u), -1).index_copy(1, cells, u).reshape(len(u), *where.shape)


def _total(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1).sum(1)


class CellChart:
    """Cells that are constrained one by one: real, positive, in an interval, or a Cholesky factor."""

    def __init__(self, site: Site, pinned: Tensor) -> None:
        self.logged = torch.tensor(False)
        self.transform = torch.distributions.transforms.identity_transform
        if site.domain == "cholesky":
            self.logged = torch.eye(site.side, dtype=torch.bool)
            pinned = pinned.tril()
        else:
            self.transform = biject_to(site.support)
        self.pinned, self.free = pinned, pinned.isnan()
        self.size = int(self.free.sum())

    def value(self, u: Tensor) -> tuple[Tensor, Tensor]:
        x = _scatter(u, self.free, torch.zeros_like(self.pinned))
        y, logs = self.transform(x), x.where(self.logged, 0)
        log_jacobian = self.transform.log_abs_det_jacobian(x, y) + logs
        value = logs.exp().where(self.logged, y).where(self.free, self.pinned)
        return value, _total(log_jacobian * self.free)

    def locate(self, value: Tensor) -> Tensor:
        x = value.log().where(self.logged, self.transform.inv(value))
        return x[:, self.free].nan_to_num(math.nan, posinf=LARGEST_LOG, neginf=-LARGEST_LOG)


class SimplexChart:
    """Log ratios to a reference cell, the largest of its row in `anchor`."""

    def __init__(self, pinned: Tensor, anchor: Tensor) -> None:
        self.free, self.pinned = pinned.isnan(), pinned.nan_to_num()
        self.reference = anchor.where(self.free, -1).argmax(-1, keepdim=True)
        self.moving = self.free.scatter(-1, self.reference, False)
        self.mass = (1 - self.pinned.sum(-1, keepdim=True)).clamp(min=1e-300)
        self.size = int(self.moving.sum())

    def value(self, u: Tensor) -> tuple[Tensor, Tensor]:
        logs = _scatter(u, self.moving, torch.zeros_like(self.pinned).where(self.free, -1e30)).log_softmax(-1)
        log_jacobian = logs.where(self.free, 0) + self.mass.log() * self.moving
        return (self.mass * logs.exp()).where(self.free, self.pinned), _total(log_jacobian)

    def locate(self, value: Tensor) -> Tensor:
        logs = value.clamp(min=1e-300).log()
        return (logs - logs.take_along_dim(self.reference[None], -1))[:, self.moving]


class TransformChart:
    """A whole site under one bijection."""

    def __init__(self, site: Site) -> None:
        self.transform = LogCholeskyTransform() if site.domain == "definite" else biject_to(site.support)
        self.shape = torch.Size(self.transform.inverse_shape(site.shape))
        self.size = self.shape.numel()

    def value(self, u: Tensor) -> tuple[Tensor, Tensor]:
        x = u.reshape(len(u), *self.shape)
        y = self.transform(x)
        return y, _total(self.transform.log_abs_det_jacobian(x, y))

    def locate(self, value: Tensor) -> Tensor:
        return self.transform.inv(value).reshape(len(value), -1)


class PartlyFixedMatrixChart:
    """Covariance matrices with some cells fixed: fill in the Cholesky factor cell by cell."""

    def __init__(self, pinned: Tensor) -> None:
        self.pinned, self.free = pinned, pinned.isnan()
        self.moving = self.free.tril()
        self.size = int(self.moving.sum())

    def value(self, u: Tensor) -> tuple[Tensor, Tensor]:
        x, known = _scatter(u, self.moving, torch.zeros_like(self.pinned)), self.pinned.nan_to_num(1.0)
        rows: list[list[Tensor]] = []
        log_jacobian = zero = torch.zeros_like(x[..., 0, 0])
        for i in range(x.shape[-1]):
            rows.append([])
            capped, room = ~self.free[..., i, i], known[..., i, i] + zero
            for j in range(i):
                # A fixed variance caps the length of its row, so a free cell takes a share of the room left.
                share, width = x[..., i, j].tanh(), room.where(capped, 1).sqrt()
                slope = rows[j][j] * (width * (1 - share**2)).where(capped, 1)
                forced = (known[..., i, j] - sum(rows[i][k] * rows[j][k] for k in range(j))) / rows[j][j]
                chosen = (width * share).where(capped, x[..., i, j])
                rows[i].append(chosen.where(self.free[..., i, j], forced))
                log_jacobian = log_jacobian + slope.log().where(self.free[..., i, j], 0)
                room = room - rows[i][j] ** 2
            rows[i].append(room.where(capped, 1).sqrt().where(capped, x[..., i, i].exp()))
            log_jacobian = log_jacobian + (math.log(2) + 2 * x[..., i, i]).where(~capped, 0)
        factor = torch.stack([torch.stack(row + [zero] * (len(rows) - len(row)), -1) for row in rows], -2)
        return factor @ factor.mT, _total(log_jacobian)

    def locate(self, value: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(value).L
        room = factor.square().flip(-1).cumsum(-1).flip(-1)
        x = factor.where(self.free.diagonal(0, -2, -1)[..., None], (factor / room.sqrt()).atanh())
        return x.diagonal_scatter(factor.diagonal(0, -2, -1).log(), 0, -2, -1)[:, self.moving]


def _chart(site: Site, pinned: Tensor, anchor: Tensor) -> Chart:
    if site.link.name == "softmax":
        return SimplexChart(pinned, site.link.store(anchor))
    if site.domain == "simplex":
        return SimplexChart(pinned, anchor)
    if site.domain not in ("definite", "other"):
        return CellChart(site, pinned)
    if pinned.isnan().all():
        return TransformChart(site)
    if site.domain == "definite":
        return PartlyFixedMatrixChart(pinned)
    raise ModelError(
        f"The cells of '{site.name}' are bound together ({site.support}). Fix all of them or none.",
        site=site.name,
    )


class Coordinates:
    """Coordinates for the named sites, by default all. Other sites keep the values they are handed."""

    def __init__(self, space: Space, anchor: Tensor, names: Iterable[str] | None = None) -> None:
        self.space, self.anchor = space, anchor
        values = space.restore(anchor)
        names = space.sites if names is None else names
        sites = [space.sites[name] for name in names if not space.is_fixed(name)]
        self.charts = {x.name: _chart(x, x.view(space.pinned), values[x.name]) for x in sites}
        self.sizes = [chart.size for chart in self.charts.values()]
        self.size = sum(self.sizes)

    @cached_property
    def has_units(self) -> Tensor:
        """Which coordinates are in the data's units. In the others, logs and logits, 1 is a long step."""
        marks = [torch.zeros(0, dtype=torch.bool)]
        for name, chart in self.charts.items():
            site = self.space.sites[name]
            is_plain = site.domain == "real" and site.link.kind in ("location", "other")
            mark = torch.full((chart.size,), is_plain)
            if isinstance(chart, TransformChart) and site.domain == "definite":
                mark = (torch.arange(chart.shape[-1]) >= site.side).expand(chart.shape).flatten()
            elif isinstance(chart, CellChart) and site.domain == "cholesky":
                mark = ~chart.logged.expand(site.shape)[chart.free]
            marks.append(mark)
        return torch.cat(marks)

    @cached_property
    def places(self) -> Tensor:
        """For each location cell, the coordinate that it is; -1 for any other cell."""
        places, space, start = torch.full((self.space.size,), -1), self.space, 0
        for name, size in zip(self.charts, self.sizes, strict=True):
            site = space.sites[name]
            if site.link.kind == "location":
                places[site.cells][space.free[site.cells]] = start + torch.arange(size)
            start += size
        return places

    @cached_property
    def labels(self) -> list[str]:
        """What each coordinate belongs to, in quotes: a cell, or a site whose cells are bound together."""
        found = []
        for name, chart in self.charts.items():
            is_cellwise = isinstance(chart, CellChart) and self.space.sites[name].side == 1
            cells = chart.free.nonzero().tolist() if is_cellwise else [[]] * chart.size  # type: ignore[attr-defined]
            found += [f"'{name}{cell or ''}'" for cell in cells]
        return found

    def names(self, axes: Tensor) -> list[str]:
        return list(dict.fromkeys(self.labels[axis] for axis in axes))

    def unpack(self, u: Tensor, rest: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The parameter vectors at coordinates `u`, and the log Jacobian of the map to the sites' values."""
        rest = (self.anchor if rest is None else rest).expand(len(u), -1)
        stored = {name: site.view(rest) for name, site in self.space.sites.items()}
        log_jacobian = torch.zeros(len(u), dtype=FLOAT)
        for (name, chart), piece in zip(self.charts.items(), u.split(self.sizes, -1), strict=True):
            value, log_det = chart.value(piece)
            link = self.space.sites[name].link
            stored[name] = value if link.name == "softmax" else link.store(value)
            log_jacobian = log_jacobian + log_det
        return (self.space.flatten(stored) if self.charts else rest), log_jacobian

    def vector(self, u: Tensor, rest: Tensor | None = None) -> Tensor:
        """The parameter vectors at coordinates `u`. The other sites come from `rest`, or the anchor."""
        return self.unpack(u, rest)[0]

    def locate(self, vector: Tensor) -> Tensor:
        """The coordinates of a batch of parameter vectors."""
        pieces = [vector.new_zeros(len(vector), 0)]
        for name, chart in self.charts.items():
            site = self.space.sites[name]
            stored = site.view(vector)
            pieces.append(chart.locate(stored if site.link.name == "softmax" else site.link.restore(stored)))
        return torch.cat(pieces, -1)
