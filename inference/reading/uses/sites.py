"""A program's sites with the latent cells that each of their rows meets, and the runs that give them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ....errors import ModelError
from ...core import Values
from ...core.tensors import broadcast, unbroadcast
from ...families.support import unwrap
from ...latents.mixture import Mixture
from .. import checks
from ..layout import Layout, Outline
from ..probes import Runner
from ..statements import Statement, Trace
from ..terms import Axes, Term
from ..tracing import Program, run
from .following import MOST_USES, Follower, Use, own_cells


class Met(NamedTuple):
    """One site. Its uses are in the order of its state axes."""

    site: Statement
    uses: list[Use]
    axes: Axes

    @property
    def term(self) -> Term:
        return Term(self.site.distribution, self.site.value, self.site.mask, self.axes, self.site.role)

    def cells(self, use: Use) -> Tensor:
        """For each row."""
        extra = unwrap(self.site.distribution)[1]
        return self.axes.arrange(use.cells[(..., *[None] * extra)], 0)[0, 0].expand(self.axes.counts[2])

    def has_value(self) -> Tensor:
        seen = self.term.has_value() if self.site.role == "observed" else torch.ones(1, dtype=torch.bool)
        return seen.expand(self.axes.counts[2])

    def by_cell(self) -> "Met":
        """With every cell a row of its own."""
        return self._replace(
            axes=replace(self.axes, rows=tuple(sorted(self.axes.rows + self.axes.positions)))
        )


def _with_own_mask(site: Statement) -> Statement:
    """`.mask()` spreads its mask over all the states, and the data would be copied for each."""
    if site.role != "observed" or not isinstance(site.distribution, dist.MaskedDistribution):
        return site
    base, extra, mask = unwrap(site.distribution, site.mask)
    if extra or not isinstance(mask, Tensor):
        return site
    own = unbroadcast(unwrap(site.distribution)[2])
    mask = own & site.mask if isinstance(site.mask, Tensor) else own
    return replace(site, distribution=base, mask=mask, extent=site.batch_shape)


@dataclass(kw_only=True)
class Following(Runner):
    """Runs the program with the latents of `shapes` followed. Its traces leave out the values of `shares`."""

    shapes: dict[str, torch.Size]
    shares: Values = field(default_factory=dict)
    whole: Collection[str] = ()
    """The sites whose rows are declared by `.to_event`, and not by plates."""

    def followed(self, values: Values, seed: int = 0) -> tuple[Trace, dict[int, Use]]:
        follower = Follower(self.shapes, self.layout.depth)
        depth = self.layout.depth + MOST_USES * bool(self.shapes)
        trace = run(follower(self.program), self.args, values | self.shares, depth, seed)
        trace.statements = {name: _with_own_mask(site) for name, site in trace.statements.items()}
        for name in self.whole:
            base, _, mask = unwrap((site := trace.statements[name]).distribution, site.mask)
            trace.statements[name] = replace(site, distribution=base, mask=mask)
        for name in self.shares:
            trace.statements[name] = replace(trace.statements[name], role="latent")
        return trace, follower.uses

    def trace(self, values: Values, seed: int = 0) -> Trace:
        return self.followed(values, seed)[0]


def _met(site: Statement, plain: Trace, depth: int, followed: dict[int, Use], sizes: dict[str, int]) -> Met:
    shape = site.batch_shape
    own = {
        a: Use(n, own_cells(plain.statements[n].batch_shape))
        for a, n in site.enumerated.items()
        if n in sizes
    }
    uses = {
        axis: use
        for axis, use in (followed | own).items()
        if -axis <= len(shape)
        and (
            shape[axis] > 1
            or (axis in own and use.site == site.name)
            or (sizes[use.site] == 1 and -axis == len(site.distribution.batch_shape))
        )
    }
    if math.prod(shape[: max(0, len(shape) - depth)]) != math.prod(sizes[use.site] for use in uses.values()):
        raise ModelError(
            f"'{site.name}' mixes the cells of its latents other than by indexing.", site=site.name
        )
    loose = [
        axis
        for axis in range(-min(depth, len(shape)), 0)
        if shape[axis] > 1 and axis not in site.plates.values()
    ]
    if loose and site.plates and site.role != "parameter":
        raise ModelError(f"'{site.name}' has an axis that no plate declares. Declare it.", site=site.name)
    order = {name: i for i, name in enumerate(plain.statements)}
    axes = sorted(uses, key=lambda axis: (order[uses[axis].site], -axis))
    # A site may have no axis of its own for the cells that it meets, as a bare `pyro.factor` has not.
    extent = broadcast(*(use.cells.shape for use in uses.values()))
    shape = broadcast(shape, extent)
    rows = tuple(len(shape) + axis for axis in range(-len(extent), 0) if extent[axis] > 1)
    cells = (*shape, *site.distribution.event_shape[: unwrap(site.distribution)[1]])
    latents = tuple(len(shape) + axis for axis in axes)
    return Met(
        site, [uses[axis] for axis in axes], Axes(cells, latents, tuple(shape[axis] for axis in axes), rows)
    )


def size_of(site: Statement) -> int:
    """How many values a discrete latent has, or how many corners the simplex of a Dirichlet or a beta."""
    if site.role == "latent":
        return len(site.distribution.enumerate_support(expand=False))
    return site.distribution.event_shape[0] if site.event_dim else 2


def first_run(
    program: Program,
    args: Sequence[Any],
    plain: Trace,
    values: Values,
    followed: Collection[str],
    priors: bool,
) -> tuple[Following, Trace, dict[str, Met]]:
    """The runner, with only the priors in its layout; a trace; and every site that is no parameter."""
    shares = {name: values[name] for name in followed if name in values}
    bare = [x for x in plain.having("observed") if followed and not x.batch_shape and not x.is_hidden]
    whole = {x.name: extra for x in bare if (extra := unwrap(x.distribution)[1])}
    layout = Layout(max([plain.depth, *whole.values()]), [], [])
    shapes = {name: plain.statements[name].batch_shape for name in followed}
    runner = Following(program, args, layout, {}, priors, shapes=shapes, shares=shares, whole=whole)
    trace, uses = runner.followed(values)
    runner.signature = checks.signature(trace)
    if trace.statements.keys() != plain.statements.keys():
        raise ModelError("Mean field needs each latent as a site of its own, and not in a MixtureSameFamily.")
    sizes = {x.name: size_of(x) for x in plain.statements.values() if x.role == "latent" or x.name in shares}
    sites = {
        x.name: _met(x, plain, layout.depth, uses, sizes)
        for x in trace.statements.values()
        if x.role == "latent" or not x.is_hidden
    }
    priors_of = {name: sites.pop(name) for name, met in [*sites.items()] if met.site.role == "parameter"}
    if name := next((name for name, met in priors_of.items() if met.uses), None):
        raise ModelError(f"The continuous site '{name}' depends on a latent.", site=name)
    layout.outlines.append(
        Outline("prior", Mixture({}, 1), {n: [(n, met.axes)] for n, met in priors_of.items()})
    )
    return runner, trace, sites


def without_latents(sites: list[Met]) -> list[Outline]:
    """A part for each of these sites, which meet no latent."""
    found = []
    for met in map(Met.by_cell, sites):
        terms, rows = {met.site.name: [(met.site.name, met.axes)]}, met.axes.counts[2]
        found.append(Outline("data" if met.term.has_data else "extra", Mixture({}, rows), terms))
    return found


def check_against(
    met: Met, concrete: Statement, mixes: Tensor | None = None, states: Tensor | None = None
) -> None:
    """Refuse a site that, in a run with real values for the latents, is not what its enumeration says.

    Those values are each row's joint state, or its `mixes` [state, row] of the corners of a simplex.
    """
    own = met.term
    shape = tuple(1 if i in met.axes.latents else size for i, size in enumerate(met.axes.shape))
    other = Term(
        concrete.distribution, concrete.value, concrete.mask, Axes(shape, (), (), met.axes.rows), "observed"
    )
    if own.family is not None:
        pairs = [(x, other.arguments()[key]) for key, x in replace(own, role="observed").arguments().items()]
    else:
        pairs = [(own.logs()[:, None], other.logs()[:, None])]
    some = torch.arange(met.axes.counts[2])
    some = some[:: max(1, len(some) * max(x[0, :, 0].numel() for x, _ in pairs) // 2**18) | 1]
    for x, real in pairs:
        x, real = (unbroadcast(each)[:, :, some % unbroadcast(each).shape[2]] for each in (x, real))
        if mixes is not None:
            x = torch.einsum("sr,spr...->pr...", mixes[:, some], x.expand(len(mixes), *x.shape[1:]))
        else:
            assert states is not None
            x = x.transpose(1, 2)[states[some] % len(x), torch.arange(len(some))].transpose(0, 1)
        if not torch.isclose(x, real[0], 1e-9, 1e-12, equal_nan=True).all():
            how = "other than by indexing" if mixes is None else "other than as the weights of a mixture"
            raise ModelError(f"'{met.site.name}' depends on '{met.uses[0].site}' {how}.", site=met.site.name)
