"""Recognise a mean that is affine in real parameters, by moving one parameter cell at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...arguments.affine import Affine
from ...core import LINKS, Link, Match, Question, Space, Values
from ...core.tensors import FLOAT, generator, normal
from ..probes import FAILURES

MOST_CELLS = 2000
STEP = 2.0**20
"""A long step keeps the slopes exact beside a large offset, and runs into any clamp on the way."""
ROUNDING = 1e-14
LOCATION = LINKS["real"][0]


class AffineRecogniser:
    """mean = offset + Σ slope · θ[cell]."""

    def __init__(self, space: Space, points: list[Values], allowed: dict[str, list[Link]]) -> None:
        self.space, self.allowed = space, allowed

    def __call__(self, question: Question) -> Match | None:
        if question.argument != "mean" or not self.space.free.any():
            return None
        sites = [self.space.sites[name] for name in question.parents()]
        are_locations = all(LOCATION in self.allowed[site.name] for site in sites)
        if not are_locations or sum(site.shape.numel() for site in sites) > MOST_CELLS:
            return None
        origin = {site.name: torch.zeros(site.shape, dtype=FLOAT) for site in sites}

        def slopes(offset: Tensor) -> Iterator[tuple[int, Tensor]]:
            yield -1, offset
            for site in sites:
                for cell, step in enumerate(torch.eye(site.shape.numel(), dtype=FLOAT) * STEP):
                    moved = question.at(origin | {site.name: step.view(site.shape)})
                    yield site.offset + cell, (moved - offset) / STEP

        try:
            offset = question.at(origin)
            found = affine_tables(offset.shape, slopes(offset), self.space.size)
        except FAILURES:
            return None
        return found and Match(found[0], dict.fromkeys(origin, LOCATION), found[1])


def affine_tables(
    shape: torch.Size, slopes: Iterable[tuple[int, Tensor]], size: int
) -> tuple[Affine, dict[str, Tensor]] | None:
    """Slopes that vary by row become the centred and scaled columns of a design, each distinct one once."""
    states, positions, rows, d = shape
    direction = normal(generator(0), rows)
    columns: list[dict[str, tuple[int, Tensor]]] = [{} for _ in range(positions)]
    slots: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    entries: list[tuple[int, int, int, int, int, float]] = []
    for cell, slope in slopes:  # the offset is cell -1, and takes the last slot
        if slope.shape != shape or not slope.isfinite().all():
            return None
        varies = ((slope - slope[:, :, :1]).abs() > ROUNDING * slope[:, :, :1].abs()).any(2)
        for s, j, c in (varies | (slope[:, :, 0] != 0)).nonzero().tolist():
            slot = -1 if cell < 0 else slots[s, j].setdefault(cell, len(slots[s, j]))
            values = slope[s, j, :, c].contiguous()
            centre = values.mean() if varies[s, j, c] else values[0]
            entries.append((s, j, 0, c, slot, float(centre)))
            if varies[s, j, c]:
                scale = (values - centre).square().mean().sqrt()
                scale = scale * ((values - centre) @ direction).sign()  # a column and its negative are one
                column = (values - centre) / scale
                key = f"{float(column @ direction):.10e}"
                number = columns[j].setdefault(key, (len(columns[j]), column))[0]
                entries.append((s, j, 1 + number, c, slot, float(scale)))

    width, n_slots = max(map(len, columns)), max(map(len, slots.values()), default=1)
    table = torch.zeros(states, positions, 1, 1 + width, d, n_slots + 1, dtype=FLOAT)
    for s, j, m, c, slot, value in entries:
        table[s, j, 0, m, c, slot] = value
    cells = torch.full((states, positions, 1, n_slots), size)
    for (s, j), taken in slots.items():
        cells[s, j, 0, : len(taken)] = torch.tensor(list(taken))
    design = torch.zeros(positions, rows, width, dtype=FLOAT)
    for j, found in enumerate(columns):
        for number, column in found.values():
            design[j, :, number] = column
    return Affine(cells, table[..., :-1], table[..., -1]), {"design": design} if width else {}
