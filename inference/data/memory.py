"""Long data in memory are cut into blocks too, where reading them whole would take many times their size."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..core import Answer, Partition, count_rows, slice_rows
from ..core.tensors import bytes_beside, map_tensors, tensors_in
from ..labelling import make_problem
from ..problem import Problem
from ..reading.structure import Structure
from ..reading.traced import Traced
from .opening import SPARE_BYTES, stream

WHOLE_BYTES = 150_000_000
"""Data are read whole if that should take no more than this."""
BLOCK_BYTES = 50_000_000
FEWEST_ROWS = 5_000
HEAD_ROWS, READING_ROWS = 500, 40_000
"""The evenly spaced rows by which the cost is judged, and at most those on which the program is then read."""

# Measured: the bytes that a fit takes at its peak, for each row or each number that varies by row.
PER_ROW = 32
PER_DISCRETE_ROW = 80  # repeats are found by sorting
PER_ARGUMENT = 150  # every probe keeps its own
PER_GENERIC_CELL = 280  # autograd keeps every step of the density
PER_LABELLED_STATE = 24
PER_STORED_BYTE = 7


@dataclass
class Blocks:
    """Views of data that are in memory."""

    whole: Partition
    size: int

    @property
    def lengths(self) -> list[int]:
        """Each a little shorter than the last, or glibc could not reuse the aligned memory that it freed."""
        rows = count_rows(self.whole.args)
        count = -(-rows // self.size)
        taper = min(64, rows // count**2 // 4)
        return [rows // count + (i < rows % count) + taper * (count - 1 - 2 * i) for i in range(count)]

    def map(self, function: Callable[[Partition], Answer]) -> Iterable[Answer]:
        first, rows = 0, count_rows(self.whole.args)
        for length in self.lengths:
            own = slice(first, first + length)
            weights, labels = map_tensors(lambda x, own=own: x[own], (self.whole.weights, self.whole.labels))
            yield function(Partition(slice_rows(self.whole.args, own, rows), weights, labels, first))
            first += length


def _spaced(args: Sequence[Any], count: int) -> list[Any]:
    rows = count_rows(args)
    return slice_rows(args, slice(None, None, max(1, rows // count)), rows)


def _argument_bytes(head: Traced) -> int:
    """What probing takes for the arguments that vary by row."""
    arguments = [x for term in head.terms.values() if term.family for x in term.arguments().values()]
    return PER_ARGUMENT * sum(x.numel() for x in arguments if x.shape[2] > 1)


def _may_be_costly(head: Traced, rows: int) -> bool:
    """False where the rows would about fit even if the program had to evaluate them. It needs no probing."""
    observed = [term for term in head.terms.values() if term.role == "observed"]
    if_generic = PER_GENERIC_CELL * sum(term.counts[0] * term.raw().numel() for term in observed)
    return (if_generic / 2 + _argument_bytes(head)) * rows / count_rows(head.runner.args) > WHOLE_BYTES


def _can_be_cut(structure: Structure, whole: Partition) -> bool:
    """Whether the arguments' rows are the model's independent units, with one weight and label each."""
    data = [part for part in structure.parts if part.role == "data"]
    if [part.latents.units for part in data] != [count_rows(structure.runner.args)]:
        return False
    shapes = {x.shape for x in tensors_in((whole.weights, whole.labels))}
    has_kernel = data[0].latents.is_sequence and not data[0].needs_rows
    return not has_kernel and shapes <= {(count_rows(whole.args),)}


def _bytes_per_row(head: Traced, structure: Structure, is_labelled: bool) -> float:
    (part,), args = make_problem(structure).data, head.runner.args
    total = _argument_bytes(head)
    total += PER_STORED_BYTE * bytes_beside([factor.row_tensors() for factor in part.factors], args)
    if not part.splits:
        total += PER_GENERIC_CELL * part.cost
    per_row = PER_ROW if any(factor.is_continuous for factor in part.factors) else PER_DISCRETE_ROW
    return per_row + PER_LABELLED_STATE * part.states * is_labelled + total / count_rows(args)


def spaced_head(traced_on: Callable[[Sequence[Any]], Traced], whole: Partition) -> Traced | None:
    """The program on a few evenly spaced rows, if it runs on them."""
    widest = max(
        (x[0].numel() for x in whole.args if isinstance(x, Tensor) and x.dim() and len(x)), default=0
    )
    try:
        return traced_on(_spaced(whole.args, max(HEAD_ROWS, min(8 * widest, 4 * HEAD_ROWS))))
    except Exception:  # a program may raise anything on rows that it was not written for
        return None  # if the fault lies in the data, reading the whole will name it


def in_blocks(
    head: Traced,
    traced_on: Callable[[Sequence[Any]], Traced],
    read: Callable[[Traced], Structure],
    whole: Partition,
    seed: int,
) -> Problem | None:
    """None where the data are better read whole, or cannot be cut without changing the answer."""
    rows = count_rows(whole.args)
    try:
        if not _may_be_costly(head, rows) or not _can_be_cut(structure := read(head), whole):
            return None
        per_row = _bytes_per_row(head, structure, whole.labels is not None)
        if rows * per_row <= WHOLE_BYTES:
            return None
        size = max(HEAD_ROWS, int(BLOCK_BYTES / per_row))
        structure = read(traced_on(_spaced(whole.args, min(size, READING_ROWS))))
        room = SPARE_BYTES + sum(x.nbytes for x in whole.args if isinstance(x, Tensor))
        return stream(structure, Blocks(whole, size), seed, room)
    except Exception:  # as in `spaced_head`
        return None
