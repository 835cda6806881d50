"""The E-step over a part as the textbook has it: densities, responsibilities, statistics. In torch."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from torch import Tensor

from ..core import Entry, Mode, Part, Point, Posterior, Rule
from ..core.latents import Wanted

BLOCK_CELLS = 2**19
"""How many numbers the widest array of a block holds, so that a block stays in cache."""
FEWEST_BLOCK_ROWS = 128


class Sums(NamedTuple):
    """What a pass over some rows adds up."""

    log_likelihood: Tensor  # [batch]
    entries: list[Entry]
    beliefs: Tensor | None = None

    def plus(self, other: "Sums") -> "Sums":
        entries = list(map(Entry.plus, self.entries, other.entries))
        return Sums(self.log_likelihood + other.log_likelihood, entries)


def blocks(part: Part, batch: int) -> Iterator[tuple[slice, Part]]:
    """The part in blocks of rows that fit in cache; whole, if it is small or does not split."""
    width = max(x.cost for x in part.factors)
    # To add up two blocks' scatters costs as much as a few hundred rows of a wide one.
    size = max(
        FEWEST_BLOCK_ROWS, min(width, 4 * FEWEST_BLOCK_ROWS), BLOCK_CELLS // (batch * part.states * width)
    )
    if not part.splits or part.latents.units <= 4 * size:
        yield slice(None), part
        return
    for start in range(0, part.latents.units, size):
        yield slice(start, start + size), part.take(slice(start, start + size))


class ReferencePass:
    """No array of rows by states outlives its block."""

    is_linear = False

    def __init__(self, part: Part) -> None:
        self.part = part

    def __call__(self, point: Point, rule: Rule) -> Sums:
        found = (self._sums(block, point, rule, rows) for rows, block in blocks(self.part, len(point)))
        return reduce(Sums.plus, found)

    def _sums(self, block: Part, point: Point, rule: Rule, rows: slice) -> Sums:
        is_blind = rule.blind and block.splits
        logs = [x.log_support(point) for x in block.factors] if is_blind else block.logs(point)
        log_marginal, responsibilities, _ = block.infer(logs, rule, rows)
        counts = {id(x): x for x in responsibilities}  # a mixture's factors share one tensor, summed once
        counts = {key: x.sum(2) for key, x in counts.items()}
        entries = [
            Entry(whole, factor.statistics(point, x), counts[id(x)], x if factor.needs_rows else None)
            for whole, factor, x in zip(self.part.factors, block.factors, responsibilities, strict=True)
        ]
        return Sums(block.total(log_marginal), entries)

    def answers(self, point: Point, mode: Mode) -> Iterator[Posterior]:
        """Block by block, each unit's log marginal and each latent's posterior, with no row weights."""
        for _, block in blocks(self.part, len(point)):
            yield block.latents.infer(block.logs(point), block.labels, None, mode)._replace(weights=[])

    def by_row(self, point: Point, wanted: Wanted) -> tuple[Tensor, Tensor] | None:
        """A quicker way than `answers` to the log marginals and what is wanted, if the pass has one."""
        return None

    @property
    def work(self) -> float:
        """About how many multiplications it takes for one start, by rough measured costs."""
        return 30 * self.part.cost + self.part.latents.work
