"""Recognise normal sites that are affine in the latents, and find their loadings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ...arguments.affine import Affine
from ...core import Values
from ...core.tensors import FLOAT, distinct, fingerprints, generator, map_tensors, normal, padded, same
from ...families.gaussian.factor import Gaussian
from ...families.gaussian.latent import LatentRegression
from ...families.support import is_real
from ..building import cells_to_positions, is_diagonal, split_diagonal
from ..probes import FAILURES
from ..terms import Axes, Term
from .incidence import Met, is_normal
from .runs import Runs, Sites

STEP = 2.0**300
"""So long that adding the rest of a mean to a loading times it changes no bit."""
MOST_READ_SLOTS = 32
"""A site that meets more latent cells in each row takes the numerical M-step."""


class Normals(NamedTuple):
    """A term with the latents at 0, as [state, position, row, ...]. The loadings end in an axis of slots."""

    value: Tensor
    mean: Tensor
    covariance: Tensor
    loadings: Tensor


def by_state(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat(torch.broadcast_tensors(*pieces)) if len(pieces) > 1 else pieces[0]


def _varies(x: Tensor, axis: int) -> bool:
    return x.shape[axis] > 1 and not same(x, x.narrow(axis, 0, 1).expand_as(x))


@dataclass
class Linear:
    """Runs the program with the latents at 0, and far along each colour in turn."""

    runs: Runs
    terms: dict[str, Met]
    data: set[str]
    """The terms whose values are no latents."""
    diagonal: set[str] = dataclasses.field(default_factory=set)
    constant: dict[tuple[str, int], list[int]] = dataclasses.field(default_factory=dict)
    """For each term and field of `Normals`: the axes along which the program only repeats itself."""

    def cells(self, name: str, value: Tensor) -> Tensor:
        """A vector with independent cells is taken cell by cell."""
        return cells_to_positions(value, value.shape[1]) if name in self.diagonal else value

    def _at(self, name: str, states: list[Sites]) -> tuple[Tensor, Tensor, Tensor]:
        found = []
        for sites in states:
            term = self.terms[name].term(sites)
            arguments = term.arguments()
            arguments = split_diagonal(arguments, term.counts[1]) if name in self.diagonal else arguments
            found.append((self.cells(name, term.cells()[0]), arguments["mean"], arguments["covariance"]))
        values, means, covariances = zip(*found, strict=True)
        return values[0] if name in self.data else by_state(values), by_state(means), by_state(covariances)

    def at_zero(self, values: Values) -> list[Sites]:
        return [
            self.runs(values, torch.zeros(self.runs.size, dtype=FLOAT), s) for s in range(self.runs.states)
        ]

    def normals(
        self, values: Values, names: list[str], origin: list[Sites] | None = None
    ) -> dict[str, Normals]:
        """`origin` saves the runs at 0."""
        origin = origin or self.at_zero(values)
        bases = {name: self._at(name, origin) for name in names}
        changes: dict[tuple[str, int], Tensor] = {}
        for key, cells in {id(x): x for name in names for x in self.terms[name].colours}.items():
            u = torch.zeros(self.runs.size, dtype=FLOAT).index_fill_(0, cells, STEP)
            moved = [self.runs(values, u, state) for state in range(self.runs.states)]
            for name in (name for name in names if key in map(id, self.terms[name].colours)):
                (value, mean, _), (new_value, new_mean, _) = bases[name], self._at(name, moved)
                change = (
                    new_mean - mean
                    if name in self.data
                    else new_mean - mean - (new_value - value).nan_to_num()
                )
                is_repeated = self.terms[name].order is None and 2 in self.constant.get((name, 3), ())
                changes[name, key] = (change[:, :, :1] if is_repeated else change) / STEP
        found = {}
        for name, base in bases.items():
            met = self.terms[name]
            loadings = torch.stack(
                torch.broadcast_tensors(*(changes.pop((name, id(x))) for x in met.colours)), -1
            )
            if met.order is not None:
                loadings = loadings.expand(-1, -1, len(met.order), -1, -1).take_along_dim(
                    met.order[None, None, :, None], -1
                )
            fields = [*base, loadings]
            for field, x in enumerate(fields):
                for axis in self.constant.get((name, field), ()):
                    fields[field] = x = x.narrow(axis, 0, 1)
            found[name] = Normals(*fields)
        return found

    @classmethod
    def recognise(
        cls, runs: Runs, terms: dict[str, Met], sites: Sites, points: list[Values]
    ) -> "Linear | None":
        """None unless the residuals are affine and the covariances constant, near 0 and far from it."""
        linear, names = cls(runs, terms, set()), list(terms)
        are_real = all(is_real(variable.support) for variable in runs.variables.values())
        if not are_real or not all(is_normal(sites[name]) for met in terms.values() for name in met.axes):
            return None
        try:
            origins = [linear.at_zero(values) for values in points]
            linear.diagonal = {
                name
                for name, x in terms.items()
                if all(is_diagonal(x.term(y).arguments()) for each in origins for y in each)
            }
            moved = [runs(points[0], normal(generator(0), runs.size), state) for state in range(runs.states)]
            pairs = {name: (linear._at(name, moved)[0], linear._at(name, origins[0])[0]) for name in names}
            linear.data = {name for name, (x, y) in pairs.items() if same(x, y) and not _varies(x, 0)}
            found = [
                linear.normals(values, names, origin) for values, origin in zip(points, origins, strict=True)
            ]
            for name in names:
                for field, axes in enumerate([(0,), (0, 2), (0, 2), (0, 2)]):
                    linear.constant[name, field] = [
                        a for a in axes if not any(_varies(x[name][field], a) for x in found)
                    ]
            return (
                linear
                if all(linear._holds(points[-1], found[-1], size) for size in (1e-3, 3.0, 1e9))
                else None
            )
        except (*FAILURES, IndexError):
            return None

    def _holds(self, values: Values, normals: dict[str, Normals], size: float) -> bool:
        u = size * normal(generator(1), self.runs.size)
        moved = [self.runs(values, u, state) for state in range(self.runs.states)]
        for name, at_zero in normals.items():
            (value, mean, covariance), z = self._at(name, moved), padded(u)[self.terms[name].index.T]
            terms = at_zero.loadings * z[:, None]
            error = (value - mean) - (at_zero.value - at_zero.mean - terms.sum(-1))
            slack = 1e-10 * (terms.abs().sum(-1) + at_zero.mean.abs() + value.abs() + mean.abs())
            if not (
                (covariance == at_zero.covariance).all() and ((error.abs() <= slack) | value.isnan()).all()
            ):
                return False
        return True


def _term(value: Tensor, mean: Tensor, covariance: Tensor, shape: tuple[int, int, int]) -> Term:
    axes = Axes(shape, (0,), shape[:1], (2,))
    if value.shape[-1] == 1:
        return Term(
            dist.Normal(mean[..., 0], covariance[..., 0, 0].sqrt(), False),
            value[..., 0],
            None,
            axes,
            "observed",
        )
    root = torch.linalg.cholesky_ex(covariance).L
    return Term(
        dist.MultivariateNormal(mean, scale_tril=root, validate_args=False), value, None, axes, "observed"
    )


def pieces_of(name: str, slots: int) -> list[str]:
    return [name, *(f"{name} (loading {slot})" for slot in range(slots))]


def as_terms(name: str, normals: Normals, states: int, rows: int) -> dict[str, Term]:
    """The site at 0, and each slot's loading as the mean of a site of its own, for the usual reader."""
    value, mean, covariance, loadings = normals
    shape, d = (states, value.shape[1], rows), value.shape[-1]
    nothing, full = value.new_zeros(1, 1, 1, d), torch.eye(d, dtype=FLOAT) + 1
    terms = [
        _term(value, mean, covariance, shape),
        *(_term(nothing, x, full, shape) for x in loadings.unbind(-1)),
    ]
    return dict(zip(pieces_of(name, loadings.shape[-1]), terms, strict=True))


def regression(pieces: list[Gaussian], rows: int, is_data: bool) -> LatentRegression:
    """One factor from those that were read of `as_terms`: their designs and coefficients side by side."""
    base, positions = pieces[0], pieces[0].value.shape[1]
    contexts, own = None, [torch.arange(positions)] * len(pieces)
    if any(piece.contexts is not None for piece in pieces):
        plain = torch.arange(positions)[:, None].expand(positions, rows)
        tables = [(plain if piece.contexts is None else piece.contexts).flatten() for piece in pieces]
        first, codes = distinct(fingerprints(tables))
        contexts, own = codes.view(positions, rows), [table[first] for table in tables]
    arguments = [
        map_tensors(lambda x, i=i: x[:, i], piece.arguments) for piece, i in zip(pieces, own, strict=True)
    ]
    means: list[Any] = [each["mean"] for each in arguments]

    # Each piece's columns take only its own cells.
    widths, matrices = [mean.cells.shape[-1] for mean in means], []
    for i, mean in enumerate(means):
        matrices.append(torch.nn.functional.pad(mean.matrix, (sum(widths[:i]), sum(widths[i + 1 :]))))
    cells, offset = (
        torch.cat([mean.cells for mean in means], -1),
        torch.cat([mean.offset for mean in means], 2),
    )
    columns, slots = [] if base.design is None else [base.design], []
    for slot, piece in enumerate(pieces[1:]):
        columns += [base.value.new_ones(1, 1, 1), *([] if piece.design is None else [piece.design])]
        slots += [slot] * means[1 + slot].offset.shape[2]
    length = max(x.shape[1] for x in columns)
    design = torch.cat([x.expand(positions, length, -1) for x in columns], -1)
    own_arguments = arguments[0] | {"mean": Affine(cells, torch.cat(matrices, 2), offset)}
    value = base.value.expand(-1, -1, rows, -1)
    factor = Gaussian(base.name, value, contexts, len(own[0]), is_data, own_arguments, base.log_base, design)
    return LatentRegression(factor, torch.tensor(slots))
