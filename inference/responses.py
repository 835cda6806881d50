"""What a model at known parameters expects of its observations: missing cells, responses, steps to come."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..errors import DataError, ModelError
from .core import Part, Point
from .core.tensors import FLOAT, has_nan, padded
from .families import family_of
from .families.densities import hide, log_density
from .families.support import is_discrete, stand_in, unwrap
from .integrals.linear_gaussian import LinearGaussian
from .integrals.nodes import ByNodes
from .integrals.quadrature import NODES, Quadrature
from .predictive import Piece, Predictive
from .queries import Fixed
from .reading.conditional.integrated import Integrated
from .reading.probes import FAILURES
from .reading.terms import Term
from .reading.tracing import Program, precise, run
from .task import Task

FAINT = 1e-30
FIRST_TAG = 2**30


class _Faint(dist.TorchDistribution):
    """Its missing cells count for next to nothing, so that the engine still sees which latents they meet."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, faint: Any, is_missing: Tensor) -> None:
        self.faint, self.is_missing = faint, is_missing
        super().__init__(torch.broadcast_shapes(faint.batch_shape, is_missing.shape), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return log_density(self.faint, value, complete=True) * torch.where(self.is_missing, FAINT, 1.0)


class _Observations(Messenger):
    def __init__(self, parameters: Collection[str], are_hidden: bool) -> None:
        super().__init__()
        self.parameters, self.are_hidden, self.has_integral = parameters, are_hidden, False

    def _pyro_sample(self, msg: Any) -> None:
        name, (base, extra, mask) = msg["name"], unwrap(msg["fn"], msg["mask"])
        if name in self.parameters or msg["infer"].get("_deterministic") or mask is False:
            return
        if not msg["is_observed"]:
            is_site = isinstance(base, torch.distributions.Distribution) and not name.endswith("_unobserved")
            self.has_integral |= is_site and not is_discrete(base) and type(base) is not dist.Delta
            return
        value = torch.as_tensor(msg["value"])
        if self.are_hidden and not value.numel() and msg["cond_indep_stack"]:
            raise ModelError(
                f"The pyro.factor '{name}' changes the law of the rows, so their mean is unknown. Write it "
                "into a distribution that has a mean.",
                site=name,
            )
        if self.are_hidden:
            value = msg["value"] = torch.full(value.shape, math.nan, dtype=FLOAT)
        is_normal = (family := family_of(base)) is not None and getattr(family.factor, "is_normal", False)
        is_lost = self.has_integral and not is_normal and not base.event_shape and value.numel()
        if is_lost and (is_missing := hide(value, mask, 0).isnan()).any():
            filled = value.to(FLOAT).where(~is_missing, stand_in(base))
            msg.update(fn=_Faint(base, is_missing).to_event(extra), value=filled, mask=None)


@dataclass
class _Prepared:
    """It takes one more argument, a NaN, which tells the engine to expect missing cells."""

    program: Program
    parameters: Collection[str]
    are_hidden: bool

    def __call__(self, *args: Any) -> None:
        with _Observations(self.parameters, self.are_hidden):
            self.program(*args[:-1])


def _split(term: Term, weights: Tensor) -> list[Piece]:
    """The sites of a loop, one by one. `weights` are [state, row or 1]."""
    terms = getattr(term, "terms", [term])
    each = weights.expand(-1, term.counts[2]).split([x.counts[2] for x in terms], 1)
    return [*map(Piece, terms, each)]


class Responses(Fixed):
    """With `are_hidden`, nothing is observed, so the latents keep their priors."""

    def __init__(self, task: Task, params: Mapping[str, Any], are_hidden: bool = False) -> None:
        self.task, args = task, (*task.args, torch.tensor(math.nan, dtype=FLOAT))
        program = _Prepared(task.program, params.keys(), are_hidden)
        super().__init__(dataclasses.replace(task, program=program, args=args), params)
        self.point = self.problem.computed_at(self.point)
        if not are_hidden and len(impossible := self.log_prob().isinf().nonzero()):
            raise DataError.of(
                "Row {row} has probability 0 under the model. Correct it, or leave it out.",
                row=int(impossible[0]),
            )

    def _observed(self, args: Any) -> dict[str, Tensor]:
        runner = self.traced.runner
        trace = run(runner.program, (*args, runner.args[-1]), self.traced.values, None)
        return {x.name: x.value for x in trace.having("observed") if x.value.numel() and not x.is_hidden}

    @cached_property
    def observed(self) -> dict[str, Tensor]:
        """Each observed site's value."""
        return self._observed(self.task.args)

    @cached_property
    def predictives(self) -> list[Predictive]:
        """Given all that is observed. A site of mixed columns has one for each."""
        found = self._integrated() if isinstance(self.traced, Integrated) else self._enumerated()
        return [x for x in found if x.site in self.observed]

    def _responsibilities(self, part: Part) -> list[Tensor]:
        """Without the units' weights, which are 0 for a blank one."""
        return part.latents.infer(part.logs(self.point), {}, None, "mean").weights

    def _enumerated(self) -> Iterator[Predictive]:
        outlines = self.traced.runner.layout.outlines
        sites = {key: [n for n, _ in own] for outline in outlines for key, own in outline.terms.items()}
        for part in self.problem.data:
            for factor, weights in zip(part.factors, self._responsibilities(part), strict=True):
                if (term := self.traced.terms[factor.name]).has_data:
                    names = sites[factor.name] or part.latents.sites
                    for name, piece in zip(names, _split(term, weights[0]), strict=True):
                        yield Predictive.of(name, piece)

    def _integrated(self) -> Iterator[Predictive]:
        """A piece for each state and node. Normal latents need only their means, as one node."""
        found, part, point = self.traced, self.problem.parts[0], Point(self.point.value)
        integral = part.integral
        assert isinstance(found, Integrated) and integral is not None
        shares = self._responsibilities(part)[-1][0].expand(-1, integral.units)
        if isinstance(integral, ByNodes):
            cells, weights = _nodes(integral, point)
        else:
            cells, weights = integral.given_states(self.point).moments()[0][0, :, None].nan_to_num(), None
            cells = cells.expand(integral.states, 1, found.runs.size)
        normal = integral.covariances(point) if isinstance(integral, LinearGaussian) else {}
        only = [found.runs(found.values, u[0], state) for state, u in enumerate(cells)]

        def pieces(key: str, index: int) -> Iterator[Piece]:
            met = found.incidence.terms[key]
            has_nodes = weights is not None and len(met.index)
            for state, own in enumerate(cells[: 1 if met.units is None else None]):
                for node in range(len(own) if has_nodes else 1):
                    sites = found.runs(found.values, own[node], state) if node else only[state]
                    share = torch.ones(1, dtype=FLOAT) if met.units is None else shares[state, met.units]
                    share = (
                        share * weights[state, node, met.blocks]
                        if weights is not None and has_nodes
                        else share
                    )
                    piece = _split(met.term(sites), share[None])[index]
                    yield piece._replace(variance=variances[key][index][state]) if key in variances else piece

        variances = {}
        for key, own in found.runner.linear.normals(found.values, [*normal]).items() if normal else ():
            covariance, met = normal[key].movedim(-1, 1)[:, None], found.incidence.terms[key]
            added = ((own.loadings @ covariance) * own.loadings).sum(-1).transpose(1, 2)
            each = added.split([axes.counts[2] for axes in met.axes.values()], 1)
            variances[key] = [
                x.reshape(*x.shape[:2], axes.counts[1], -1).transpose(1, 2)
                for x, axes in zip(each, met.axes.values(), strict=True)
            ]
        for key, met in found.incidence.terms.items():
            for index, name in enumerate(met.axes):
                if (name := name.removesuffix(" (emissions)")) in self.observed:
                    yield Predictive(name, partial(pieces, key, index), next(pieces(key, index)))

    def by_site(self, answer: Callable[[Predictive], Tensor]) -> dict[str, Tensor]:
        """An answer for every cell, shaped like each site's value. Several for a cell make a last axis."""
        found = {}
        for name, value in self.observed.items():
            if not (columns := [each for each in self.predictives if each.site == name]):
                raise ModelError(f"The site '{name}' has no distribution for each of its cells.", site=name)
            rows = value.shape[:-1] if len(columns) > 1 else value.shape
            with precise():
                x = torch.cat(
                    [each.in_program_order(answer(each)).reshape(*rows, -1) for each in columns], -1
                )
            found[name] = x.squeeze(-1)
        return found

    def by_argument(self, by_site: dict[str, Tensor]) -> list[Any]:
        """The arguments, with each missing cell that a site observes as it is filled from `by_site`.

        Each gets a number of its own, by which it is known when it turns up at a site.
        """
        args = list(self.task.args)
        holes = {i: x.isnan() for i, x in enumerate(args) if isinstance(x, Tensor) and has_nan(x)}
        sizes = [int(x.sum()) for x in holes.values()]
        tags = FIRST_TAG + 7 * torch.arange(sum(sizes), dtype=FLOAT)

        def filled(cells: Tensor) -> list[Any]:
            pairs = zip(holes.items(), cells.split(sizes), strict=True) if holes else ()
            new = {i: args[i].to(FLOAT).masked_scatter(hole, x) for (i, hole), x in pairs}
            return [new.get(i, x) for i, x in enumerate(args)]

        try:
            tagged = self._observed(filled(tags))
        except (*FAILURES, IndexError):  # the program looks something up by them
            tagged = {}
        found = torch.full_like(tags, math.nan)
        for name, value in tagged.items():
            if value.shape == by_site[name].shape and (is_tag := torch.isin(value.to(FLOAT), tags)).any():
                found[(value[is_tag].long() - FIRST_TAG) // 7] = by_site[name][is_tag]
        return filled(found)


def _nodes(integral: ByNodes, point: Point) -> tuple[Tensor, Tensor]:
    """The latents' cells [state, node, cell] and the weights [state, node, block].

    A grid that settles the likelihood may be too coarse for a mean, and a conjugate rule is for logs alone.
    """
    width = integral.cells.shape[1]
    fields = {x.name: getattr(integral, x.name) for x in dataclasses.fields(ByNodes) if x.init}
    level = max(getattr(integral, "level", len(NODES[width]) - 1), 2)
    finer = Quadrature(**fields, factorisation=torch.zeros(width), level=level)
    nodes, weights, *_ = finer.rule(partial(finer.log_joint, point.value), (1, finer.states))
    return padded(nodes[0].flatten(-2))[..., finer.places], weights[0]
