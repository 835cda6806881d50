"""Rows as a message names them: by the user's own numbers, even where only a sample is at hand."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Problem

MOST_LISTED_ROWS = 8


class Rows(NamedTuple):
    """Some row numbers. A merged or sampled row stands for others, whose numbers were not kept."""

    numbers: Tensor
    stand_for_more: bool

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.numbers[:MOST_LISTED_ROWS].tolist()))
        words = f"row {shown}" if len(self.numbers) == 1 else f"rows {shown}"
        if self.stand_for_more:
            return f"{words} and others like {'it' if len(self.numbers) == 1 else 'them'}"
        unlisted = len(self.numbers) - MOST_LISTED_ROWS
        return f"{words} and {unlisted} more" if unlisted > 0 else words


def named(problem: Problem, rows: Tensor, among: int) -> Rows:
    """Some of a site's `among` rows. A sample numbers only its units, so a group's rows go by the group."""
    part = problem.data[0]
    if part.numbers is None:
        return Rows(problem.first_row + rows, False)
    units = torch.arange(part.latents.units)
    latent = next((name for name, each in part.latents.sites.items() if each.rows == among), None)
    owners = part.latents.per_row(units, latent) if latent else units.repeat_interleave(among // len(units))
    units = owners[rows].unique()
    stand_for_more = part.weights is not None and bool((part.weights[units] > 1).any())
    return Rows(problem.first_row + part.numbers[units], stand_for_more)
