"""Generalised least squares for every mean and regression coefficient at once.

Cells that share a Gaussian factor's mean form a group, and each group is one small linear system.
The system is for the change from the present values, so it stays exact beside a large offset.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..arguments.affine import Affine
from ..core.tensors import FLOAT, inverse, outer, ratio
from ..families.gaussian.factor import Gaussian
from ..families.gaussian.moments import Moments


class Regressions:
    """The groups of a problem's location cells, and their update.

    `cells` [group, slot] lists each group's cells, padded with `size`; `slots` gives each cell's slot.
    For each factor, `active` marks the entries of its mean that may move, and `groups` holds the group
    of each state and context. With `is_plain`, every mean is a weighted average of its rows.
    """

    def __init__(self, factors: list[Gaussian], movable: Tensor) -> None:
        self.factors, self.size = factors, len(movable) - 1
        self.means: list[Affine] = [factor.closed_form("mean") for factor in factors]
        self.active = [movable[mean.cells] & (mean.matrix != 0).any(2).any(2) for mean in self.means]
        self._find_groups()
        self._find_owners()

    def _components(self, leaders: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The cells that move, and a number for each that the cells of one group share."""
        none = torch.zeros(0, dtype=torch.long)
        heads, tails = [none], [none]
        for leader, mean, active in zip(leaders, self.means, self.active, strict=True):
            heads.append(leader[..., None].expand(active.shape)[active])
            tails.append(mean.cells[active])
        edges = torch.cat(heads).numpy(), torch.cat(tails).numpy()
        graph = coo_array((np.ones(len(edges[0])), edges), shape=(self.size, self.size))
        component = torch.from_numpy(connected_components(graph, directed=False)[1]).long()
        cells = torch.from_numpy(edges[1]).unique()
        return cells, component[cells]

    def _find_groups(self) -> None:
        """Link the cells of each mean to the first of them. A group is then a connected component."""
        pairs = zip(self.means, self.active, strict=True)
        leaders = [mean.cells.where(active, self.size).amin(-1) for mean, active in pairs]
        cells, component = self._components(leaders)
        _, group, self.sizes = component.unique(return_inverse=True, return_counts=True)
        group, order = group.sort(stable=True)
        cells, self.n_groups = cells[order], len(self.sizes)
        firsts = self.sizes.cumsum(0) - self.sizes
        self.slots, group_of = torch.zeros(2, self.size + 1, dtype=torch.long)
        self.slots[cells] = torch.arange(len(cells)) - firsts[group]
        group_of[cells] = group
        self.cells = torch.full((self.n_groups, int(self.sizes.max()) if len(cells) else 0), self.size)
        self.cells[group, self.slots[cells]] = cells
        self.groups = [group_of[leader] for leader in leaders]

    def _are_copies(self, mean: Affine, active: Tensor, groups: Tensor) -> Tensor:
        """Of a factor's means that move: which are just the cells of their group, in order."""
        used, d = active.any(-1), mean.matrix.shape[3]
        if mean.matrix.shape[2:] != (1, d, d):
            return torch.zeros_like(groups, dtype=torch.bool)
        is_identity = (mean.matrix[used] == torch.eye(d)).flatten(1).all(1)
        is_in_order = (active[used] & (self.slots[mean.cells[used]] == torch.arange(d))).all(1)
        return is_identity & is_in_order & (self.sizes[groups] == d)

    def _find_owners(self) -> None:
        """`owner`: the covariance that a group always goes with, if it separates from it; else `size`."""
        lowest = torch.full((self.n_groups,), self.size)
        highest, uses = torch.zeros(2, self.n_groups, dtype=torch.long)
        is_tangled, is_vector = torch.zeros(2, self.n_groups, dtype=torch.bool)
        are_all_copies = True
        each = zip(self.factors, self.means, self.active, self.groups, strict=True)
        for factor, mean, active, groups in each:
            used = active.any(-1)
            groups = groups[used]
            owners = torch.full_like(groups, self.size)
            if covariance := factor.closed_form("covariance"):
                owners = covariance.cells[..., 0, 0][used]
            lowest.scatter_reduce_(0, groups, owners, "amin")
            highest.scatter_reduce_(0, groups, owners, "amax")
            uses.index_add_(0, groups, torch.ones_like(groups))
            is_copy = self._are_copies(mean, active, groups)
            are_all_copies &= bool(is_copy.all())
            if mean.matrix.shape[3] > 1:
                is_vector[groups] = True
                is_tangled[groups[~is_copy]] = True
        self.owner = lowest.where((lowest == highest) & ~is_tangled, self.size)
        meets_several_covariances = is_vector & (uses != 1) & (self.owner == self.size)
        self.is_plain = are_all_copies and not meets_several_covariances.any()

    @cached_property
    def moving(self) -> list[Tensor | None]:
        """Each factor's cells end to end, with `size` for those that stay; None if all do."""
        pairs = zip(self.means, self.active, strict=True)
        return [m.cells.where(active, self.size).flatten() if active.any() else None for m, active in pairs]

    @cached_property
    def _in_slots(self) -> list[Tensor]:
        """Each factor's slope, with its last axis laid out as the slots of the group."""
        slopes = []
        for mean, active in zip(self.means, self.active, strict=True):
            slope = mean.matrix * active[:, :, None, None]
            slots = self.slots[mean.cells][:, :, None, None].expand(slope.shape)
            by_slot = slope.new_zeros(*slope.shape[:-1], self.cells.shape[1])
            slopes.append(by_slot.scatter_add_(-1, slots, slope))
        return slopes

    @cached_property
    def basis(self) -> Tensor:
        """Per group, directions in which the slopes are orthonormal, and zeros for any without effect."""
        return self._orthonormal(self._in_slots)

    def basis_within(self, moments: list[Moments]) -> Tensor:
        """As `basis`, for the design as each component sees it, however far off that lies."""
        slopes = []
        for slope, each in zip(self._in_slots, moments, strict=True):
            columns = slope.shape[2] - 1
            variances = ratio(each.scatter[0].diagonal(0, -2, -1), each.count[0, ..., None])
            spread = variances[..., :columns].sqrt()
            varies = spread > 1e-7
            mean, spread = each.mean[0, ..., :columns] * varies, spread.where(varies, 1)
            height = slope[:, :, :1] + (mean[..., None, None] * slope[:, :, 1:]).sum(2, keepdim=True)
            slopes.append(torch.cat([height, spread[..., None, None] * slope[:, :, 1:]], 2))
        return self._orthonormal(slopes)

    def _orthonormal(self, slopes: list[Tensor]) -> Tensor:
        basis = torch.diag_embed((self.cells < self.size).to(FLOAT))
        if self.is_plain:
            return basis
        weighted = [slope / _known_spread(factor) for slope, factor in zip(slopes, self.factors, strict=True)]
        for group in (self.sizes > 1).nonzero()[:, 0].tolist():
            size = int(self.sizes[group])
            pairs = zip(weighted, self.groups, strict=True)
            rows = torch.cat([slope[groups == group].flatten(0, -2)[:, :size] for slope, groups in pairs])
            norms = rows.norm(dim=0)
            _, lengths, directions = torch.linalg.svd(rows / norms, full_matrices=False)
            basis[group] = 0
            inverses = lengths.reciprocal().where(lengths > 1e-13 * lengths[0], 0)
            basis[group, :size, : len(lengths)] = directions.T * inverses / norms[:, None]
        return basis

    @cached_property
    def designs(self) -> list[Tensor]:
        """Each factor's slope [state, context, 1 + design column, cell, direction]."""
        pairs = zip(self._in_slots, self.groups, strict=True)
        return [(slope.flatten(2, 3) @ self.basis[groups]).view(slope.shape) for slope, groups in pairs]

    def system(self, moments: list[Moments], covariances: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The precision [batch, group, direction, direction], and the gradient at the old values."""
        batch, width = len(moments[0].count), self.cells.shape[1]
        precision = torch.zeros(batch, self.n_groups, width, width, dtype=FLOAT)
        gradient = torch.zeros(batch, self.n_groups, width, dtype=FLOAT)
        factors = zip(self.designs, self.groups, moments, covariances, strict=True)
        for slope, groups, each, covariance in factors:
            gram, cross = each.normal_equations()
            weights = inverse(covariance)[:, :, :, None]
            weighted = weights * slope if slope.shape[3] == 1 else weights @ slope
            mixed = (gram @ weighted.flatten(-2)).unflatten(-1, slope.shape[-2:]).flatten(3, 4)
            precision.index_add_(1, groups.flatten(), (slope.flatten(2, 3).mT @ mixed).flatten(1, 2))
            gradient.index_add_(1, groups.flatten(), (weighted * cross[..., None]).sum((3, 4)).flatten(1, 2))
        return precision, gradient

    def least_squares(self, moments: list[Moments], is_drawn: bool = False) -> Tensor:
        """[batch, cell]: the change that solves the normal equations of every group; or a draw about it."""
        precision, gradient = self.system(moments, [each.covariance for each in moments])
        step = solve(precision, gradient)
        if is_drawn:
            root = torch.linalg.cholesky_ex(invert(precision)).L
            step = step + (root @ torch.randn_like(gradient)[..., None])[..., 0]
        change = gradient.new_zeros(len(gradient), self.size + 1)
        change[:, self.cells] = torch.einsum("gcd,bgd->bgc", self.basis, step)
        return change[:, :-1]


def _known_spread(factor: Gaussian) -> Tensor | float:
    """The part of each cell's standard deviation that no parameter sets."""
    if not (covariance := factor.closed_form("covariance")):
        return 1.0
    return (covariance.multiplier + covariance.constant).diagonal(0, -2, -1).sqrt()[:, :, None, :, None]


def _balanced(precision: Tensor) -> tuple[Tensor, Tensor]:
    """With a unit diagonal, and the scales that gave it one. A direction with no information gets 1."""
    diagonal = precision.diagonal(0, -2, -1)
    scale = diagonal.where(diagonal > 0, 1).rsqrt()
    balanced = precision * outer(scale, scale)
    balanced.diagonal(0, -2, -1).add_(torch.full_like(diagonal, 1e-14).where(diagonal > 0, 1))
    return balanced, scale


def invert(precision: Tensor) -> Tensor:
    """The inverse, whatever the scales of the rows."""
    balanced, scale = _balanced(precision)
    return inverse(balanced) * outer(scale, scale)


def solve(precision: Tensor, gradient: Tensor) -> Tensor:
    """The inverse times a vector, for a seventh of the inverse's work."""
    balanced, scale = _balanced(precision)
    root = torch.linalg.cholesky_ex(balanced).L
    return torch.cholesky_solve((gradient * scale)[..., None], root)[..., 0] * scale
