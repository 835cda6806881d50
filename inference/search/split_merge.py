"""Moves out of a local optimum, made on its responsibilities, so that they serve every family."""

import torch
from torch import Tensor

from ..core.tensors import normal, uniform
from .guesses import Neighbourhoods

SHARPEST = 0.3
"""A blurring raises the responsibilities to a power of up to this."""


def _overlaps(responsibilities: Tensor, weights: Tensor) -> Tensor:
    """How far each pair of components claims the same rows, from 0 to 1."""
    gram = (responsibilities * weights) @ responsibilities.T + 1e-12
    return (gram / (gram.diagonal()[:, None] * gram.diagonal()).sqrt()).fill_diagonal_(0)


def _split(r: Tensor, freed: Tensor, sizes: Tensor, near: Neighbourhoods, view: int) -> None:
    """Give each freed component one side of a component drawn by `sizes`, cut between two of its rows."""
    each = torch.arange(len(r))
    split = near.draw(sizes.repeat(len(r), 1).scatter_(1, freed[:, None], 0) ** 2)[:, 0]
    whole = r[each, split]
    first, second = near.distances(view, near.draw(whole * near.weights, 2)).unbind(1)
    r[each, split], r[each, freed] = whole * (first >= second), whole * (first < second)


def _cover(r: Tensor, freed: Tensor, misfit: Tensor | None, near: Neighbourhoods, view: int) -> None:
    """Give it the rows around a random row. With `misfit`, a badly explained row and fewer around it."""
    count, k, rows = r.shape
    seeds = near.draw(near.weights if misfit is None else (misfit - misfit.median()).clamp(min=0) ** 4, count)
    fewest = min(near.views[0].shape[1] + 3, rows // k + 1)
    # From the fewest rows that can hold up a component to an even share, on a log scale.
    exponents = uniform(near.random, count, 1) ** (1 if misfit is None else 2)
    sizes = (fewest * max(1, rows / k / fewest) ** exponents).long().clamp(max=rows)
    nearest = near.distances(view, seeds).topk(int(sizes.max()), largest=False).indices
    patch = r.new_zeros(count, rows).scatter_(1, nearest, (torch.arange(nearest.shape[1]) < sizes).to(r))
    r *= 1 - patch[:, None]
    r[torch.arange(count), freed] = patch


def relocations(responsibilities: Tensor, misfit: Tensor, near: Neighbourhoods, count: int) -> Tensor:
    """Merge one component into its neighbour, and use it to split another or to cover a patch of rows."""
    overlaps, sizes = _overlaps(responsibilities, near.weights), responsibilities @ near.weights
    # A component that covers two clusters explains its rows worse than the others do theirs.
    mean_misfit = responsibilities @ (near.weights * misfit) / sizes.clamp(min=1e-300)
    strain = sizes * (mean_misfit - mean_misfit.median()).clamp(1e-3, 10)
    moved, each = responsibilities.repeat(count, 1, 1), torch.arange(count)
    freed = near.draw(overlaps.amax(1) + 0.1 / len(sizes), count)
    neighbour = overlaps[freed].argmax(1).where(overlaps[freed].any(1), (freed + 1) % len(sizes))
    moved[each, neighbour] += responsibilities[freed]
    moved[each, freed] = 0
    ways = 4 * len(near.views)  # the moves are dealt out among these
    for turn in range(min(count, ways)):
        (view, kind), own = divmod(turn, 4), slice(turn, None, ways)
        if kind % 2:
            _split(moved[own], freed[own], strain if kind == 1 else sizes, near, view)
        else:
            _cover(moved[own], freed[own], misfit if kind == 0 else None, near, view)
    return moved


def blurrings(responsibilities: Tensor, near: Neighbourhoods, count: int) -> Tensor:
    """Let the rows near a border change sides at random, which leads to the optima next door."""
    logs = responsibilities.clamp(min=1e-12).log() * SHARPEST * uniform(near.random, count, 1, 1)
    return (logs + normal(near.random, *logs.shape)).softmax(1)


def mergers(responsibilities: Tensor, near: Neighbourhoods, count: int) -> Tensor:
    """Leave components empty: merge the pairs that overlap most, and put the largest first."""
    overlaps, sizes = _overlaps(responsibilities, near.weights), responsibilities @ near.weights
    in_use = sizes > 1e-2
    overlaps = (overlaps + 1e-9).triu(1) * in_use * in_use[:, None]
    pairs = overlaps.flatten().topk(min(count, int(overlaps.count_nonzero()))).indices.tolist()
    moved = responsibilities.repeat(len(pairs) + 1, 1, 1)
    for r, pair in zip(moved[:-1], pairs, strict=True):  # the last is only put in order
        kept, freed = divmod(pair, len(sizes))
        r[kept] += r[freed]
        r[freed] = 0
    by_size = (moved @ near.weights).argsort(dim=1, descending=True, stable=True)
    return moved.take_along_dim(by_size[..., None], 1)
