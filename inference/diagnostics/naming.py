"""Rows as a message names them: by the user's own numbers, even where only a sample is at hand."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import Message
from ..problem import Problem

MOST_LISTED_ROWS = 8


class Rows(NamedTuple):
    """Some row numbers. A merged or sampled row stands for others, whose numbers were not kept."""

    numbers: Tensor
    stand_for_more: bool

    @property
    def words(self) -> Message:
        """Each number is a field of its own, so that a front can renumber it."""
        count = len(self.numbers)
        shown = {f"r{i}": Message("{row}", row=int(x)) for i, x in enumerate(self.numbers[:MOST_LISTED_ROWS])}
        template = ("row " if count == 1 else "rows ") + ", ".join(f"{{{name}}}" for name in shown)
        if self.stand_for_more:
            template += f" and others like {'it' if count == 1 else 'them'}"
        elif count > len(shown):
            template += f" and {count - len(shown)} more"
        return Message(template, **shown)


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
