"""Recognise, by their derivatives, logits and log rates that are affine in real parameters."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....distributions import safe_log
from ...core import Link, Match, Question, Space, Values
from ...core.tensors import FLOAT, derivative
from ...families.linked import LogLinear, Softmax
from ..probes import FAILURES
from .affine import LOCATION, affine_tables

MOST_CELLS = 600
NOISE = 1e-11
"""A derivative so small beside the largest is the rounding of a 0."""


class LinkRecogniser:
    """It takes only arguments that vary by row. The others are formulas, and keep the compiled pass."""

    def __init__(self, space: Space, points: list[Values], allowed: dict[str, list[Link]]) -> None:
        self.space, self.allowed = space, allowed

    def __call__(self, question: Question) -> Match | None:
        if (
            question.argument not in ("probs", "rate")
            or question.first.shape[2] == 1
            or not self.space.free.any()
        ):
            return None
        sites = [self.space.sites[name] for name in question.parents()]
        sizes = [site.shape.numel() for site in sites]
        if not 0 < sum(sizes) <= MOST_CELLS or not all(LOCATION in self.allowed[site.name] for site in sites):
            return None
        origin, is_rate = (
            torch.zeros(sum(sizes), dtype=FLOAT, requires_grad=True),
            question.argument == "rate",
        )
        try:
            with torch.enable_grad():
                x = question.at(
                    {
                        site.name: x.view(site.shape)
                        for site, x in zip(sites, origin.split(sizes), strict=True)
                    }
                )
                logs = safe_log(x[..., None] if is_rate else _of_all_outcomes(x, question.codes))
                linear = logs if is_rate else logs[..., 1:] - logs[..., :1]
            along = derivative(linear, origin)

            def slopes() -> Iterator[tuple[int, Tensor]]:
                cells = (cell for site in sites for cell in range(site.offset, site.cells.stop))
                for cell, direction in zip(cells, torch.eye(len(origin), dtype=FLOAT), strict=True):
                    slope = along(direction)
                    yield cell, slope.masked_fill_(slope.abs() < NOISE * slope.abs().max(), 0)

            found = affine_tables(linear.shape, slopes(), self.space.size) if linear.numel() else None
        except FAILURES:
            return None
        if not found:
            return None
        offset = logs.detach()
        by_row = {"design": offset.new_zeros(1, offset.shape[2], 0)} | found[1]
        by_row["offset"] = offset[:, :, :1] if (offset == offset[:, :, :1]).all() else offset
        by_row |= {} if question.codes is None else {"codes": question.codes}
        return Match(
            found[0], {site.name: LOCATION for site in sites}, by_row, LogLinear if is_rate else Softmax
        )


def _of_all_outcomes(probs: Tensor, codes: Tensor | None) -> Tensor:
    """A latent's own site gives each state's probability. The others are those of the states beside it."""
    if codes is None or probs.shape[-1] > 1:
        return probs
    codes = codes.flatten().long()
    states, stride = torch.arange(len(codes)), int((codes > 0).nonzero()[0]) if codes.any() else 1
    beside = (states - codes * stride)[:, None] + torch.arange(int(codes.max()) + 1) * stride
    return probs[..., 0].expand(len(codes), -1, -1)[beside].movedim(1, -1)
