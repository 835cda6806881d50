"""The E-step as two matrix products around a normalisation: in torch for small data, compiled for large."""

import dataclasses
import os
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..latents.chain import Chain
from ..latents.mixture import Mixture
from ..parts import Part, Rule, Sums
from ..space import Point
from ..tensors import FLOAT, map_tensors, merge_members
from .features import Features, features_of
from .recipe import EQUALS, PRESENT, PRODUCT, Recipe
from .threads import kernel_threads

FEWEST_COMPILED_ROWS = 20_000
FEWEST_COMPILED_STEPS = 3_000
MOST_STORED_FEATURES = {"cpu": 2**23, "cuda": 2**29}


def is_worth_compiling(part: Part, rows: int) -> bool:
    """Small problems never wait for the compiler. EMZOO_COMPILED=always or never overrides the choice."""
    choice = os.environ.get("EMZOO_COMPILED", "auto")
    fewest = FEWEST_COMPILED_STEPS if isinstance(part.latents, Chain) else FEWEST_COMPILED_ROWS
    if choice == "never" or (choice != "always" and rows < fewest):
        return False
    import numba

    # The kernels are made of intrinsics, which Python cannot run.
    return not numba.config.DISABLE_JIT  # type: ignore[attr-defined]


class Totals(NamedTuple):
    """What each of the ways over the rows returns."""

    log_likelihood: Tensor  # [batch], without the base measure
    weights: list[Tensor]  # per constant factor, [batch, state, row or 1]
    counts: Tensor  # [batch, state]
    sums: Tensor  # [batch, state, feature]
    lossy: Tensor | None = None  # the members that the reference pass must do again


class LinearPass:
    """A part whose log density is natural · T(row) + bias, beside factors that no row changes."""

    def __init__(self, part: Part, features: list[Features], compiled: bool) -> None:
        self.part, self.features, self.compiled = part, features, compiled
        self.constant = [factor for factor in part.factors if not factor.row_tensors()]
        self.sizes = [len(each.kind) for each in features]
        columns = [each.columns for each in features]
        self.columns = (columns[0] if len(columns) == 1 else torch.cat(columns, 1)).contiguous()
        self.log_base = self._total_log_base()

    def _total_log_base(self) -> Tensor:
        """The part of the log likelihood that no parameter changes."""
        part, zero = self.part, self.columns.new_zeros(1, 1)
        first, *others = [getattr(each.factor, "log_base", zero)[0] for each in self.features]
        base = sum(others, first).expand(part.rows)
        if part.weights is None:
            return base.sum()
        if isinstance(part.latents, Chain):
            return (base * part.latents.per_row(part.weights, part.latents.name)).sum()
        return (base * part.weights).sum()

    @classmethod
    def over(cls, part: Part, compiled: bool, prior_tally: Tensor | None) -> "LinearPass | None":
        """None for a part that does not have this form."""
        varying = [factor for factor in part.factors if factor.row_tensors()]
        is_chain = isinstance(part.latents, Chain) and len(varying) == 1 and varying[0] is part.factors[-1]
        if part.is_live or not varying or not (is_chain or isinstance(part.latents, Mixture)):
            return None
        features = [each for factor in varying if (each := features_of(factor, prior_tally))]
        return cls(part, features, compiled) if len(features) == len(varying) else None

    @property
    def work(self) -> float:
        """About how many multiplications a pass takes for one start."""
        return self.part.rows * self.part.states * (20 + sum(self.sizes))

    @cached_property
    def recipe(self) -> Recipe:
        """How to make T from the columns, for all the factors together."""
        pieces, offset = [], 0
        for each in self.features:
            second = each.second.where(each.kind == EQUALS, each.second + offset)
            pieces.append((each.centre.cpu(), each.scale.cpu(), each.kind, each.first + offset, second))
            offset += each.columns.shape[1]
        return Recipe(*(torch.cat(arrays).numpy() for arrays in zip(*pieces, strict=True)))

    @cached_property
    def stored(self) -> Tensor | None:
        """T as [feature, row], if it is small enough to keep."""
        if len(self.columns) * sum(self.sizes) > MOST_STORED_FEATURES[self.columns.device.type]:
            return None
        x = self.columns.T
        arrays = vars(self.recipe).values()
        centre, scale, kind, first, second = (torch.from_numpy(a).to(x.device) for a in arrays)
        v = ((x - centre[:, None]) / scale[:, None]).nan_to_num()
        table = v[first].contiguous()
        table[kind == PRODUCT] *= v[second[kind == PRODUCT]]
        table[kind == PRESENT] = (~x[first[kind == PRESENT]].isnan()).to(FLOAT)
        table[kind == EQUALS] = (x[first[kind == EQUALS]] == second[kind == EQUALS, None]).to(FLOAT)
        return table

    def _has_kernel_for(self, rule: Rule) -> bool:
        """The kernels know no guesses, and along a chain no labels or Viterbi paths."""
        is_too_much = isinstance(self.part.latents, Chain) and (rule.hard or self.part.labels)
        return self.compiled and not (rule.guesses or rule.blind or is_too_much)

    @cached_property
    def _by_label(self) -> tuple["LinearPass", list[Part]]:
        """A pass for the kernel, in which labelled rows weigh 0, and a part that holds just those, if any."""
        part = self.part
        is_labelled = torch.stack([x[0].amin(0) < 0 for x in part.labels.values()]).any(0)
        weights = (~is_labelled).to(FLOAT) * (1 if part.weights is None else part.weights)
        others = type(self)(dataclasses.replace(part, labels={}, weights=weights), self.features, True)
        return others, [part.take(is_labelled.nonzero()[:, 0])] if is_labelled.any() else []

    def sums(self, point: Point, rule: Rule) -> Sums:
        """As `Part.sums`, to which it hands the members whose digits the raw moments would lose."""
        if self._has_kernel_for(rule) and self.part.labels:
            others, labelled = self._by_label
            return reduce(Sums.plus, (x.sums(point, {}, rule) for x in labelled), others.sums(point, rule))
        if not self._has_kernel_for(rule) and self.stored is None:
            return self.part.sums(point, {}, rule)
        sums, lossy = self._by_factor(point, *self._totals(point, rule))
        if not lossy.any():
            return sums
        members = lossy.nonzero()[:, 0]
        rule = rule._replace(guesses=map_tensors(lambda x: x[members % len(x)], rule.guesses))
        return merge_members(sums, members, self.part.sums(point.take(members), {}, rule))

    def _constant_logs(self, point: Point) -> list[Tensor]:
        return [factor.log_density(point, {}) for factor in self.constant]

    def _totals(self, point: Point, rule: Rule) -> tuple[Totals, tuple[Any, ...]]:
        """The sums over the rows, and what each factor's features need to make statistics of them."""
        naturals, biases, kept = zip(*(each.natural(point) for each in self.features), strict=True)
        natural = torch.cat(naturals, 2)
        bias = sum(biases, natural.new_zeros(natural.shape[:2]))
        kernel = self._chain if isinstance(self.part.latents, Chain) else self._mixture
        run = kernel if self._has_kernel_for(rule) else self._torch
        return run(self._constant_logs(point), natural, bias, rule), kept

    def _by_factor(self, point: Point, found: Totals, kept: tuple[Any, ...]) -> tuple[Sums, Tensor]:
        """Each factor's own statistics, and which members lost too many digits on the way."""
        statistics, counts = {}, {}
        lossy = (
            torch.zeros_like(found.log_likelihood, dtype=torch.bool) if found.lossy is None else found.lossy
        )
        for factor, weights in zip(self.constant, found.weights, strict=True):
            statistics[factor.name] = factor.statistics(point, {}, weights)
            counts[factor.name] = weights.sum(2)
        for each, its_kept, sums in zip(self.features, kept, found.sums.split(self.sizes, 2), strict=True):
            statistics[each.factor.name], lost = each.statistics(its_kept, found.counts, sums)
            counts[each.factor.name] = found.counts
            lossy = lossy | lost
        names = [factor.name for factor in self.part.factors]
        log_likelihood = found.log_likelihood + self.log_base
        return Sums(log_likelihood, [statistics[n] for n in names], [counts[n] for n in names], None), lossy

    def _torch(self, logs: list[Tensor], natural: Tensor, bias: Tensor, rule: Rule) -> Totals:
        assert self.stored is not None
        emissions = torch.addmm(bias.view(-1, 1), natural.flatten(0, 1), self.stored).view(*bias.shape, -1)
        posterior = self.part.posterior([*logs, emissions], rule)
        *others, weights = posterior.weights
        counts = weights.sum(2)
        others = [counts[..., None] if each is weights else each for each in others]
        return Totals(self.part.total(posterior.log_marginal), others, counts, weights @ self.stored.T)

    def _arrays(self, natural: Tensor, bias: Tensor) -> tuple[Any, Recipe, Any, Any]:
        return self.columns.numpy(), self.recipe, natural.numpy(), bias.numpy()

    @property
    def _weights(self) -> Any:
        return None if self.part.weights is None else self.part.weights.numpy()

    def _mixture(self, logs: list[Tensor], natural: Tensor, bias: Tensor, rule: Rule) -> Totals:
        from .kernels import mixture_sums

        arrays = self._arrays(natural, sum((x[..., 0] for x in logs), bias))
        found = mixture_sums(*arrays, self._weights, rule.hard, kernel_threads())
        total, counts, sums = map(torch.from_numpy, found)
        return Totals(total, [counts[..., None]] * len(logs), counts, sums)

    def _chain(self, logs: list[Tensor], natural: Tensor, bias: Tensor, rule: Rule) -> Totals:
        from .kernels import chain_sums

        assert isinstance(self.part.latents, Chain)
        start, moves = logs[0][..., 0].numpy(), logs[1].reshape(*bias.shape, -1).numpy()
        lengths, threads = self.part.latents.lengths.numpy(), kernel_threads()
        found = chain_sums(*self._arrays(natural, bias), start, moves, lengths, self._weights, threads)
        total, counts, sums, starts, moved, exact = map(torch.from_numpy, found)
        is_valid = (natural.sum((1, 2)) + bias.sum(1) + logs[1].sum((1, 2))).isfinite()
        weights = [starts[..., None], moved.view(len(moved), -1, 1)]
        return Totals(total, weights, counts, sums, lossy=~exact & is_valid)


def with_compiled_scan(part: Part, compiled: bool) -> Part:
    """The reference pass over a long chain, too, takes its recursion from the compiler."""
    if not isinstance(part.latents, Chain):
        return part
    return dataclasses.replace(part, latents=dataclasses.replace(part.latents, compiled=compiled))
