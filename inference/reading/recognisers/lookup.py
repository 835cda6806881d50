"""Recognise an argument that looks its entries up, by comparing them with the parameters at two points."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments.affine import Affine
from ...arguments.lookup import Lookup, Product
from ...core import LINKS, Link, Match, Question, Site, Space, Values
from ...core.tensors import FLOAT
from ..building import MOST_CONTEXTS, context_keys

_KINDS = {
    "probs": ("simplex", "probability"),
    "rate": ("rate",),
    "mean": ("location",),
    "covariance": ("covariance",),
}
_BY_RATIO = ("rate", "covariance")
_TOLERANCE = 1e-10
_LONGEST_STICK = 1000
_FIRST_ROWS = 16
"""An argument is tried on so many rows first, since most that fail do so there."""


class _Candidates(NamedTuple):
    """Everything that could feed one kind of argument, sorted by `key`."""

    key: Tensor
    first: Tensor  # the value in the first run
    cells: Tensor  # [candidate, term]: numbered as by `Argument.sources`; of a matrix, the first
    source: Tensor
    sources: list[tuple[str, Link]]


def _key(kind: str, first: Tensor, second: Tensor) -> Tensor:
    """A rate or a covariance may be a constant multiple of its parameter, so those compare by ratio."""
    return (first / second).log() if kind in _BY_RATIO else first


def _nearest(ascending: Tensor, keys: Tensor) -> Tensor:
    above = torch.searchsorted(ascending, keys).clamp(max=len(ascending) - 1)
    below = (above - 1).clamp(min=0)
    return below.where((keys - ascending[below]).abs() < (ascending[above] - keys).abs(), above)


def _offers(site: Site, link: Link, stored: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """Groups of (value, index) that a site offers through a link."""
    cells, flat = torch.arange(size)[site.cells], stored.flatten()
    if link.kind == "covariance":
        return [(flat[:: site.side**2], cells[:: site.side**2, None])]
    if link.kind != "probability":
        return [(flat, cells[:, None])]
    offers = [(flat, cells[:, None]), (1 - flat, size + cells[:, None])]
    if stored.dim() == 1 and 1 < len(flat) <= _LONGEST_STICK:
        # Stick-breaking: what is left of the stick after each break, and the piece broken off next.
        left, steps = (1 - flat).cumprod(0), torch.arange(len(flat))
        broken = (size + cells).where(steps <= steps[:, None], 2 * size)
        offers += [(left[1:], broken[1:]), (flat[1:] * left[:-1], broken.diagonal_scatter(cells)[1:])]
    return offers


class LookupRecogniser:
    """Each entry must be a constant, or a cell of some site under one of its links."""

    def __init__(self, space: Space, points: list[Values], allowed: dict[str, list[Link]]) -> None:
        self.space, self.points, self.allowed = space, points, allowed
        self._candidates = cache(self._list_candidates)

    def _list_candidates(self, kind: str, side: int) -> _Candidates:
        size = self.space.size
        nothing = torch.tensor([torch.inf], dtype=FLOAT)
        keys, firsts, indices = [nothing], [nothing], [torch.zeros(1, 1, dtype=torch.long)]
        sources, owners = [("", LINKS["real"][0])], [torch.zeros(1, dtype=torch.long)]
        for name, site in self.space.sites.items():
            for link in self.allowed[name]:
                if link.kind not in _KINDS.get(kind, ()) or site.side != side:
                    continue
                offers = [_offers(site, link, link.store(run[name]), size) for run in self.points]
                for (first, index), (second, _) in zip(*offers, strict=True):
                    keys.append(_key(kind, first, second).nan_to_num(torch.inf))
                    firsts.append(first)
                    indices.append(index)
                    owners.append(torch.full_like(index[:, 0], len(sources)))
                sources.append((name, link))
        width = max(index.shape[1] for index in indices)
        indices = [torch.nn.functional.pad(x, (0, width - x.shape[1]), value=2 * size) for x in indices]
        key, order = torch.cat(keys).sort(stable=True)
        first, cells, source = (torch.cat(x)[order] for x in (firsts, indices, owners))
        return _Candidates(key, first, cells, source, sources)

    def __call__(self, question: Question) -> Match | None:
        _, kind, first, second, _, parents, _ = question
        kind, head, size = "mean" if kind == "value" else kind, slice(_FIRST_ROWS), self.space.size
        if first.shape != second.shape:
            return None
        if first.shape[2] > _FIRST_ROWS and not self._entries(kind, first[:, :, head], second[:, :, head]):
            return None
        if not (found := self._entries(kind, first, second)):
            return None
        sources, multiplier, constant, links = found
        is_zero = kind in ("probs", "rate") and not links and not first.all()
        if is_zero and self.space.free.any() and parents():
            return None  # no constant: it underflowed to 0 at both points
        cells = (sources % max(1, size)).where(sources < 2 * size, size)
        if kind == "probs":
            return Match(_probabilities(sources, cells, constant, size), links)
        cells, d = cells[..., 0], constant.shape[-1]
        if kind == "covariance":
            cells = (cells[..., None, None] + torch.arange(d * d).view(d, d)).clamp(max=size)
            return Match(Lookup(cells, multiplier[..., None, None], constant), links)
        if kind == "rate":
            return _rates(Lookup(cells, multiplier, constant), links)
        if kind != "mean":  # a constant, since no link leads to it
            return Match(Lookup(cells, multiplier, constant))
        mean = Affine(cells, torch.eye(d, dtype=FLOAT).view(1, 1, 1, 1, d, d), constant[:, :, :, None])
        # With about as many contexts as rows, a design matrix serves better.
        keys = context_keys([mean], 1) if question.argument == "mean" else None
        is_worthwhile = keys is None or len(keys.unique()) <= min(MOST_CONTEXTS, max(64, keys.numel() // 2))
        return Match(mean, links) if is_worthwhile else None

    def _entries(
        self, kind: str, first: Tensor, second: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Link]] | None:
        """Each entry's sources, multiplier and constant; and the links that they need."""
        whole, is_constant, side = first, first == second, 1
        if kind == "covariance":  # a matrix is known by its first cell
            is_constant, side = is_constant.all(-1).all(-1), first.shape[-1]
            first, second = first[..., 0, 0], second[..., 0, 0]
        candidates, key = self._candidates(kind, side), _key(kind, first, second).contiguous()
        nearest = _nearest(candidates.key, key)
        slack = _TOLERANCE * (key.abs() + 1 if kind in _BY_RATIO else key.abs())
        if not (is_constant | ((candidates.key[nearest] - key).abs() <= slack)).all():
            return None
        used = [candidates.sources[i] for i in candidates.source[nearest[~is_constant]].unique().tolist()]
        if len(dict(used)) < len(used):  # one site would need two links
            return None
        multiplier = first / candidates.first[nearest]
        multiplier = multiplier.where((multiplier - 1).abs() > 1e-13, 1).where(~is_constant, 0)
        index = candidates.cells[nearest]
        terms = int((index[~is_constant] != 2 * self.space.size).sum(-1).max()) if used else 1
        index = index[..., :terms].where(~is_constant[..., None], 2 * self.space.size)
        constant = whole.where(is_constant[(..., *[None] * (whole.dim() - first.dim()))], 0)
        return index, multiplier, constant, dict(used)


def _probabilities(sources: Tensor, cells: Tensor, constant: Tensor, size: int) -> Lookup:
    is_complement, is_absent = (sources >= size) & (sources < 2 * size), sources == 2 * size
    multiplier, offset = 1 - 2 * is_complement.to(FLOAT) - is_absent.to(FLOAT), (sources >= size).to(FLOAT)
    offset[..., 0] = constant.where(is_absent[..., 0], offset[..., 0])
    if sources.shape[-1] > 1:
        return Product(cells, multiplier, offset)
    return Lookup(cells[..., 0], multiplier[..., 0], offset[..., 0])


def _rates(lookup: Lookup, links: dict[str, Link]) -> Match:
    """A rate's multiple may vary freely by row: it then goes into the data as an exposure."""
    exposure, is_constant = lookup.multiplier + lookup.constant, (lookup.multiplier == 0).to(FLOAT)
    if (exposure == exposure[:, :, :1]).all():
        return Match(lookup, links)
    return Match(Lookup(lookup.cells, 1 - is_constant, is_constant), links, {"exposure": exposure})
