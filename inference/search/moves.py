"""Moves out of a local optimum, made on its responsibilities, so that they serve every family."""

from torch import Tensor

from ..tensors import uniform
from .guesses import Neighbourhoods


def _overlaps(responsibilities: Tensor, weights: Tensor) -> Tensor:
    """How far each pair of components claims the same rows, from 0 to 1."""
    gram = (responsibilities * weights) @ responsibilities.T + 1e-12
    return (gram / (gram.diagonal()[:, None] * gram.diagonal()).sqrt()).fill_diagonal_(0)


def relocations(responsibilities: Tensor, misfit: Tensor, near: Neighbourhoods, count: int) -> Tensor:
    """Merge one component into its neighbour, and use it to split another or to cover a patch of rows."""
    (k, rows), random = responsibilities.shape, near.random
    overlaps, sizes = _overlaps(responsibilities, near.weights), responsibilities @ near.weights
    moved = responsibilities.repeat(count, 1, 1)
    for turn, r in enumerate(moved):
        freed = near.draw(overlaps.amax(1) + 0.02)[0]
        r[overlaps[freed].argmax() if overlaps[freed].any() else (freed + 1) % k] += r[freed]
        r[freed] = 0
        view = turn // 4
        if turn % 2:
            split = near.draw(sizes.index_fill(0, freed, 0) ** 2)[0]
            first, second = near.distances(view, near.draw(r[split] * near.weights, 2))
            r[freed] = r[split] * (first < second)
            r[split] -= r[freed]
        else:
            is_aimed = turn % 4 == 0
            seed = near.draw((misfit - misfit.median()).clamp(min=0) ** 4 if is_aimed else near.weights)
            fewest = min(near.views[0].shape[1] + 3, rows // k + 1)
            size = int(fewest * max(1, rows / k / fewest) ** float(uniform(random, 1)) ** (1 + is_aimed))
            patch = near.distances(view, seed)[0].topk(min(size, rows), largest=False).indices
            r[:, patch] = 0
            r[freed, patch] = 1
    return moved


def mergers(responsibilities: Tensor, near: Neighbourhoods, count: int) -> Tensor:
    """Leave components empty: merge the pairs that overlap most, and put the largest first."""
    overlaps, sizes = _overlaps(responsibilities, near.weights), responsibilities @ near.weights
    in_use = sizes > 1e-2
    overlaps = (overlaps + 1e-9).triu(1) * in_use * in_use[:, None]
    pairs = overlaps.flatten().topk(min(count, int(overlaps.count_nonzero()))).indices.tolist()
    moved = responsibilities.repeat(len(pairs) + 1, 1, 1)
    for r, (kept, freed) in zip(moved, (divmod(pair, len(sizes)) for pair in pairs), strict=False):
        r[kept] += r[freed]
        r[freed] = 0
    return moved.take_along_dim(
        (moved @ near.weights).argsort(dim=1, descending=True, stable=True)[..., None], 1
    )
