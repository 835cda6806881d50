"""The E-step as two matrix products around a normalisation: in torch for small data, compiled for large."""

from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import EQUALS, PRESENT, PRODUCT, Entry, FeatureMap, Features, Part, Point, Rule, Totals
from ..core.latents import Wanted
from ..core.part import only_impossible
from ..core.tensors import FLOAT, map_tensors
from .dense import MOST_FEATURES, DenseRows
from .reference import ReferencePass, Sums

MOST_STORED_FEATURES = {"cpu": 2**23, "cuda": 2**29}


class LinearPass(ReferencePass):
    """For a part whose log density is natural · T(row) + bias, beside factors that no row changes."""

    is_linear = True

    def __init__(self, part: Part, features: list[Features]) -> None:
        self.part, self.features, self.sizes = part, features, [len(each.kind) for each in features]
        self.constant = [x for x in part.factors if not any(x is each.factor for each in features)]
        self.kernel = part.latents.kernel([i for i, x in enumerate(part.factors) if x.row_tensors()])
        self.has_links = any(factor.row_tensors() for factor in self.constant)  # which no kernel takes
        self.needs_patterns = any(each.needs_patterns for each in features)
        columns = [each.columns for each in features]
        self.columns = (columns[0] if len(columns) == 1 else torch.cat(columns, 1)).contiguous()
        log_base = reduce(torch.add, (each.factor.log_base[0] for each in features)).expand(part.rows)
        weights = map_tensors(part.latents.per_row, part.weights)
        self.log_base = (log_base if weights is None else log_base * weights).sum()

    def __call__(self, point: Point, rule: Rule) -> Sums:
        """The reference pass takes over the starts whose digits the raw moments would lose."""
        part = self.part
        has_kernel = part.latents.kernel_serves(rule.mode, bool(part.labels))
        is_plain = has_kernel and not (rule.guesses or self.has_links or (rule.blind and self.needs_patterns))
        compiled = part.latents.compiled and is_plain
        if compiled and part.labels:
            return reduce(Sums.plus, (each(point, rule) for each in self._by_label))
        if not compiled and self.stored is None:
            return super().__call__(point, rule)

        found, kept = self._totals(point, rule, compiled)
        entries, inexact = {}, found.inexact
        for factor, weights in zip(self.constant, found.weights, strict=True):
            entries[factor.name] = Entry(factor, factor.statistics(point, weights), weights.sum(2), None)
        for each, its_kept, sums in zip(self.features, kept, found.sums.split(self.sizes, 2), strict=True):
            statistics, lost = each.statistics(its_kept, found.counts, sums)
            entries[each.factor.name] = Entry(each.factor, statistics, found.counts, None)
            inexact = inexact | lost
        sums = Sums(found.log_likelihood + self.log_base, [entries[factor.name] for factor in part.factors])
        if inexact is False or not (starts := torch.as_tensor(inexact).nonzero()[:, 0]).numel():
            return sums

        def merge(old: Tensor, new: Tensor) -> Tensor:
            return old.index_copy(0, starts, new)

        guesses = map_tensors(lambda x: x[starts % len(x)], rule.guesses)
        exact = super().__call__(point.take(starts), rule._replace(guesses=guesses))
        merged = [old.map(merge, new) for old, new in zip(sums.entries, exact.entries, strict=True)]
        return Sums(merge(sums.log_likelihood, exact.log_likelihood), merged)

    def by_row(self, point: Point, wanted: Wanted) -> tuple[Tensor, Tensor] | None:
        if not self.part.latents.compiled or self.has_links or self.needs_patterns or self.part.labels:
            return None
        logs, natural, bias, kept = self._natural(point)
        for each, its_kept, sums in zip(self.features, kept, (0 * natural).split(self.sizes, 2), strict=True):
            if torch.as_tensor(each.statistics(its_kept, 0 * bias, sums)[1]).any():  # too far from the centre
                return None
        arrays = self.columns.numpy(), self.feature_map, natural.numpy(), bias.numpy()
        if found := self.part.latents.by_row(arrays, logs, wanted):
            for each in self.features if wanted == "logs" else ():
                found[0].add_(self.part.latents.by_unit(each.factor.log_base))
        return found

    def _natural(self, point: Point) -> tuple[list[Tensor], Tensor, Tensor, tuple[Any, ...]]:
        """The constant factors' log densities; the natural parameters and the bias; and what is kept."""
        naturals, biases, kept = zip(*(each.natural(point) for each in self.features), strict=True)
        natural = torch.cat(naturals, 2)
        bias = sum(biases, natural.new_zeros(natural.shape[:2]))
        return [factor.log_density(point) for factor in self.constant], natural, bias, kept

    def _totals(self, point: Point, rule: Rule, compiled: bool) -> tuple[Totals, tuple[Any, ...]]:
        """The sums over the rows, and what each factor's features need to make statistics of them."""
        part, (logs, natural, bias, kept) = self.part, self._natural(point)
        if rule.blind:
            logs, natural, bias = map_tensors(only_impossible, (logs, natural, bias))
        if compiled:
            weights = None if part.weights is None else part.weights.numpy()
            arrays = self.columns.numpy(), self.feature_map, natural.numpy(), bias.numpy()
            return self.kernel(arrays, logs, weights, rule.mode), kept
        if self.dense and rule.mode == "mean" and (not rule.guesses or len(part.latents.sites) == 1):
            guesses = [
                x.expand(len(point), -1, -1)
                for name, x in (rule.guesses or {}).items()
                if name in part.latents.sites
            ]
            table = torch.cat([sum(logs, bias[..., None]), natural], 2).numpy().T
            with np.errstate(all="ignore"):  # a start that has failed holds NaNs
                total, sums = (
                    torch.from_numpy(x.T) for x in self.dense(table, *(x.numpy() for x in guesses))
                )
            return Totals(total, [sums[..., :1]] * len(logs), sums[..., 0], sums[..., 1:]), kept
        assert self.stored is not None
        emissions = torch.addmm(bias.view(-1, 1), natural.flatten(0, 1), self.stored).view(*bias.shape, -1)
        log_marginal, (*others, own), _ = part.infer([*logs, emissions], rule)
        counts = own.sum(2)
        others = [counts[..., None] if each is own and not self.has_links else each for each in others]
        return Totals(part.total(log_marginal), others, counts, own @ self.stored.T), kept

    @cached_property
    def dense(self) -> DenseRows | None:
        """For independent rows on the CPU, in the calls that no kernel takes."""
        part = self.part
        is_plain = part.latents.has_independent_rows and not (part.labels or self.has_links)
        if not is_plain or not self.columns.is_cpu or self.stored is None:
            return None
        return DenseRows(self.stored, part.unit_weights) if self.stored.numel() <= MOST_FEATURES else None

    @property
    def work(self) -> float:
        latents = self.part.latents
        return latents.rows * latents.states * (20 + sum(self.sizes)) + latents.work * (not latents.compiled)

    @cached_property
    def feature_map(self) -> FeatureMap:
        """How to make T from the columns, for all the factors together."""
        pieces, offset = [], 0
        for each in self.features:
            second = each.second.where(each.kind == EQUALS, each.second + offset)
            pieces.append((each.centre.cpu(), each.scale.cpu(), each.kind, each.first + offset, second))
            offset += each.columns.shape[1]
        return FeatureMap(*(torch.cat(arrays).numpy() for arrays in zip(*pieces, strict=True)))

    @cached_property
    def stored(self) -> Tensor | None:
        """T as [feature, row], if it is small enough to keep."""
        if len(self.columns) * sum(self.sizes) > MOST_STORED_FEATURES[self.columns.device.type]:
            return None
        x = self.columns.T.contiguous()
        arrays = vars(self.feature_map).values()
        centre, scale, kind, first, second = (torch.from_numpy(array).to(x.device) for array in arrays)
        v = ((x - centre[:, None]) / scale[:, None]).nan_to_num()
        table = v.index_select(0, first)
        kinds = set(self.feature_map.kind.tolist())
        if PRODUCT in kinds:
            table[kind == PRODUCT] *= v[second[kind == PRODUCT]]
        if PRESENT in kinds:
            table[kind == PRESENT] = (~x[first[kind == PRESENT]].isnan()).to(FLOAT)
        if EQUALS in kinds:
            table[kind == EQUALS] = (x[first[kind == EQUALS]] == second[kind == EQUALS, None]).to(FLOAT)
        return table

    @cached_property
    def _by_label(self) -> list[ReferencePass]:
        """The kernel knows no labels. So labelled rows weigh 0 there, and take the reference pass."""
        part = self.part
        is_labelled = reduce(torch.logical_or, part.labelled_rows().values())
        weights = (~is_labelled).to(FLOAT) * (1 if part.weights is None else part.weights)
        others = type(self)(replace(part, labels={}, weights=weights), self.features)
        rows = is_labelled.nonzero()[:, 0]
        return [others, ReferencePass(part.take(rows))] if len(rows) else [others]
