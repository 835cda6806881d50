"""Guess which parameter cell feeds each cell of an argument, from two runs at unrelated generic values.

A guess proves nothing. The reader tries each at further points, and drops those that fail.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..space import LINKS, Link, Site, Space
from ..tensors import FLOAT

Values = dict[str, Tensor]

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


@dataclass
class Match:
    """How one argument comes from the parameters. Fields are [state, position, row, ...], broadcast."""

    fields: dict[str, Tensor]
    links: dict[str, Link]
    by_row: dict[str, Tensor] = field(default_factory=dict)  # a design matrix or an exposure


class _Candidates(NamedTuple):
    """Everything that could feed one kind of argument, sorted by `key`."""

    key: Tensor
    first: Tensor  # the value in the first run
    cells: Tensor  # [candidate, term]: into `Point.natural` for a probability, else the first cell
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


class Matcher:
    """Matches arguments against what the sites held in two `runs`, through their `allowed` links."""

    def __init__(self, space: Space, runs: list[Values], allowed: dict[str, list[Link]]) -> None:
        self.space, self.runs, self.allowed = space, runs, allowed
        self._candidates = cache(self._list_candidates)

    def _list_candidates(self, kind: str, side: int) -> _Candidates:
        size = self.space.size
        nothing = torch.tensor([torch.inf], dtype=FLOAT)
        keys, firsts, indices = [nothing], [nothing], [torch.zeros(1, 1, dtype=torch.long)]
        sources, owners = [("", LINKS["real"][0])], [torch.zeros(1, dtype=torch.long)]
        for name, site in self.space.sites.items():
            for link in self.allowed[name]:
                if link.kind not in _KINDS[kind] or site.side != side:
                    continue
                offers = [_offers(site, link, link.store(run[name]), size) for run in self.runs]
                for (first, index), (second, _) in zip(*offers, strict=True):
                    keys.append(_key(kind, first, second).nan_to_num(torch.inf))
                    firsts.append(first)
                    indices.append(index)
                    owners.append(torch.full_like(index[:, 0], len(sources)))
                sources.append((name, link))
        width = max(index.shape[1] for index in indices)
        indices = [torch.nn.functional.pad(x, (0, width - x.shape[1]), value=2 * size) for x in indices]
        key, order = torch.cat(keys).sort(stable=True)
        return _Candidates(
            key, torch.cat(firsts)[order], torch.cat(indices)[order], torch.cat(owners)[order], sources
        )

    def match(self, kind: str, first: Tensor, second: Tensor) -> Match | None:
        """Match an argument's cells one by one, each to a parameter cell or to a constant."""
        if first.shape != second.shape:
            return None
        head = slice(_FIRST_ROWS)
        if first.shape[2] > _FIRST_ROWS and self.match(kind, first[:, :, head], second[:, :, head]) is None:
            return None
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
        index = index[..., :terms].where(~is_constant[..., None], -1)
        constant = whole.where(is_constant[(..., *[None] * (whole.dim() - first.dim()))], 0)
        return Match({"index": index, "multiplier": multiplier, "constant": constant}, dict(used))
