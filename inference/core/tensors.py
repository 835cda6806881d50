"""Small tensor helpers that the whole engine shares."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor

FLOAT = torch.float64
LOG_2PI = math.log(2 * math.pi)

_ODD_CONSTANT = 0x2545F4914F6CDD1D

Record = TypeVar("Record")


def unbroadcast(x: Tensor, event_dim: int = 0) -> Tensor:
    """Undo `expand` on the batch axes, so that later arithmetic is done once and not once per row."""
    for axis in range(x.dim() - event_dim):
        if x.shape[axis] > 1 and x.stride(axis) == 0:
            x = x.narrow(axis, 0, 1)
    return x


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    """As `torch.broadcast_shapes`, which is slow enough to matter here."""
    longest = max(shapes, key=len, default=())
    if all(longest[len(longest) - len(shape) :] == shape for shape in shapes if shape):
        return torch.Size(longest)
    axes = [set(sizes) - {1} or {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise RuntimeError(f"The shapes {', '.join(str(tuple(x)) for x in shapes if x)} do not broadcast")
    return torch.Size([min(sizes) for sizes in reversed(axes)])


def take_rows(x: Tensor, index: slice | Tensor, axis: int) -> Tensor:
    """Index the row axis, unless the tensor is the same for all rows."""
    return x if x.shape[axis] == 1 else x[(*[slice(None)] * axis, index)]


def pick(table: Tensor, codes: Tensor) -> Tensor:
    """Index the last axis by `codes` [..., 1], broadcasting the axes before it."""
    shape = broadcast(table.shape[:-1], codes.shape[:-1])
    return table.expand(*shape, -1).gather(-1, codes.long().expand(*shape, 1))


def one_hot(codes: Tensor, n_categories: int) -> Tensor:
    """Indicators along the last axis, NaN where the code is."""
    return (codes == torch.arange(n_categories, device=codes.device)) + 0 * codes


def has_nan(x: Tensor) -> bool:
    """Whether any cell is NaN. The sum settles the common case without a mask of the data's size."""
    return x.is_floating_point() and bool(x.sum().isnan()) and bool(x.isnan().any())


def whitener(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """W with Wᵀ W = Σ⁻¹, and log det Σ. The log determinant is NaN unless Σ is positive definite."""
    d = covariance.shape[-1]
    if d == 1:
        return covariance.rsqrt(), 2 * covariance.sqrt().log()[..., 0, 0]
    factor, failed = torch.linalg.cholesky_ex(covariance)
    eye = torch.eye(d, dtype=FLOAT, device=covariance.device)
    log_det = 2 * factor.diagonal(0, -2, -1).log().sum(-1)
    return torch.linalg.solve_triangular(factor, eye, upper=False), log_det.masked_fill(failed > 0, math.nan)


def inverse(covariance: Tensor) -> Tensor:
    """The inverse of a positive-definite matrix."""
    whiten, _ = whitener(covariance)
    return whiten.mT @ whiten


def padded(x: Tensor) -> Tensor:
    """With a zero after the last cell."""
    return torch.constant_pad_nd(x, (0, 1))


def outer(x: Tensor, y: Tensor) -> Tensor:
    """x yᵀ along the last axes."""
    return x.unsqueeze(-1) * y.unsqueeze(-2)


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """top / bottom for a non-negative bottom, with 0 / 0 = 0."""
    return top / bottom.clamp(min=1e-300)


def generator(seed: int) -> torch.Generator:
    """A private source of random numbers, so that the caller's stays as it was."""
    return torch.Generator().manual_seed(seed)


def normal(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=FLOAT, generator=random)


def uniform(random: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, dtype=FLOAT, generator=random)


def distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each distinct key first occurs, in order of occurrence, and each key's number in that list."""
    values, codes = keys.unique(return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    first = torch.full_like(values, len(keys)).scatter_reduce(0, codes, places, "amin")
    first, order = first.sort()
    return first, order.argsort()[codes]


def fingerprints(columns: Iterable[Tensor]) -> Tensor:
    """A 64-bit hash of each row of a table that is given column by column. Equal bits hash equally."""
    hashes = torch.zeros((), dtype=torch.long)
    for column in columns:
        hashes = (hashes + (column.view(torch.long) if column.dtype == FLOAT else column)) * _ODD_CONSTANT
        hashes = hashes ^ ((hashes >> 29) & (2**35 - 1))
    return hashes


def same(x: Tensor, y: Tensor) -> bool:
    """Equal in shape and in every cell, NaN included."""
    if x.shape != y.shape:
        return False
    is_one_view = x.data_ptr() == y.data_ptr() and x.stride() == y.stride()
    return is_one_view or bool(((x == y) | (x.isnan() & y.isnan())).all())


def map_tensors(function: Any, record: Record, *others: Any) -> Record:
    """Apply a function to every tensor in one or more like nests of dataclasses, tuples, lists and dicts."""
    item: Any = record
    if isinstance(item, Tensor):
        item = function(item, *others)
    elif isinstance(item, dict):
        item = {key: map_tensors(function, x, *(other[key] for other in others)) for key, x in item.items()}
    elif isinstance(item, list | tuple):
        values = [map_tensors(function, *xs) for xs in zip(item, *others, strict=True)]
        item = type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
    elif names := _fields(item.__class__):
        nests = [{name: getattr(x, name) for name in names} for x in (item, *others)]
        item = type(item)(**map_tensors(function, *nests))
    return item


@cache
def _fields(kind: type) -> tuple[str, ...]:
    """What a dataclass is made from; nothing for any other type."""
    return tuple(x.name for x in dataclasses.fields(kind) if x.init) if dataclasses.is_dataclass(kind) else ()


def tensors_in(record: Any) -> list[Tensor]:
    """Every tensor of such a nest."""
    if isinstance(record, Tensor):
        return [record]
    if not isinstance(record, list | tuple):
        fields = _fields(record.__class__)
        record = record.values() if isinstance(record, dict) else [getattr(record, x) for x in fields]
    return [x for each in record for x in tensors_in(each)]


def bytes_beside(record: Any, given: Any) -> int:
    """The memory that the tensors of a nest hold, other than what they share with those of another."""

    def storages(nest: Any) -> dict[int, int]:
        return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors_in(nest)}

    shared = storages(given)
    return sum(size for address, size in storages(record).items() if address not in shared)


@contextmanager
def own_autograd() -> Iterator[None]:
    """Record no gradients until asked to, even inside the caller's `torch.inference_mode`."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def weighted_gradient(y: Tensor, weights: Tensor, *inputs: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """Of a weighted sum of y. Given the weights as `grad_outputs`, torch would wait to import SymPy."""
    with torch.enable_grad():
        return torch.autograd.grad((y * weights).sum(), inputs, retain_graph=True, **options)


def derivative(y: Tensor, x: Tensor) -> Callable[[Tensor], Tensor]:
    """The derivative of y along any direction in x, by differentiating the backward pass."""
    with torch.enable_grad():
        weights = torch.zeros_like(y, requires_grad=True)
        (gradient,) = weighted_gradient(y + 0 * x.sum(), weights, x, create_graph=True)
    return lambda direction: weighted_gradient(gradient, direction, weights)[0].nan_to_num(0, 0, 0)


def gumbel(like: Tensor) -> Tensor:
    """Noise which, added to log weights, makes their largest a draw from them. By the global generator."""
    return -(-torch.rand_like(like).log()).log()


def multinomial(probabilities: Tensor, counts: Tensor | None) -> Tensor:
    """How many of each row's `counts`, or of 1, fall on each state of [batch, state, row]."""
    if counts is None:
        states = (probabilities[:, :-1].cumsum(1) <= torch.rand_like(probabilities[:, :1])).sum(1, True)
        return torch.zeros_like(probabilities).scatter_(1, states, 1.0)
    left, drawn = counts.expand_as(probabilities[:, 0]), []
    for share in ratio(probabilities, probabilities.flip(1).cumsum(1).flip(1)).nan_to_num().unbind(1):
        drawn.append(torch.binomial(left, share))
        left = left - drawn[-1]
    return torch.stack(drawn, 1)
