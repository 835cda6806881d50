"""Read a mean that is affine in real parameters, by moving one parameter cell at a time."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..tensors import FLOAT, generator, normal

STEP = 2.0**20
"""A long step keeps the slopes exact beside a large offset, and runs into any clamp on the way."""


def affine_fields(
    offset: Tensor, slopes: Iterable[tuple[int, Tensor]], size: int
) -> tuple[dict[str, Tensor], Tensor | None] | None:
    """The tables of mean = offset + Σ slope · θ[cell], and the design matrix [position, row, column].

    Slopes that vary by row become centred and scaled design columns, each distinct one kept once.
    """
    states, positions, rows, d = offset.shape
    direction = normal(generator(0), rows)
    columns: list[dict[tuple[float, ...], tuple[int, Tensor]]] = [{} for _ in range(positions)]
    slots: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    entries: list[tuple[int, int, int, int, int, float]] = []
    for cell, slope in _with_offset(offset, slopes):
        if slope.shape != offset.shape or not slope.isfinite().all():
            return None
        varies = (slope != slope[:, :, :1]).any(2)
        for s, j, c in (varies | (slope[:, :, 0] != 0)).nonzero().tolist():
            slot = -1 if cell < 0 else slots[s, j].setdefault(cell, len(slots[s, j]))
            values = slope[s, j, :, c].contiguous()
            centre = values.mean() if varies[s, j, c] else values[0]
            entries.append((s, j, 0, c, slot, float(centre)))
            if varies[s, j, c]:
                scale = (values - centre).square().mean().sqrt()
                column = (values - centre) / scale
                key = (float((column * direction).sum()), float(column[0]))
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
    return {"cells": cells, "slope": table[..., :-1], "offset": table[..., -1]}, design if width else None


def _with_offset(offset: Tensor, slopes: Iterable[tuple[int, Tensor]]) -> Iterable[tuple[int, Tensor]]:
    yield -1, offset
    yield from slopes
