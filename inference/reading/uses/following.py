"""Follow a latent through indexing, so that `z[i]` and `z[j]` are each enumerated along an axis of their own.

Shares are followed as the corners of their simplex, so that `theta[doc] @ topics` reads as `topics[z]`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ....errors import ModelError

MOST_USES = 6
_CASTS = {"long", "int", "float", "double", "to", "type", "type_as", "contiguous", "clone", "one_hot"}
_SHAPES = {"reshape", "view", "expand"}
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_ALL = slice(None)


class Use(NamedTuple):
    """The cells of a site, laid out as the program uses them."""

    site: str
    cells: Tensor


class Followed(Tensor):
    """It stands for `table[value of the site][cells]`, until a call needs it enumerated."""

    follower: "Follower"
    use: Use
    table: Tensor  # [value, *event]
    is_transposed: bool

    @classmethod
    def of(cls, follower: "Follower", use: Use, table: Tensor, is_transposed: bool = False) -> "Followed":
        found = torch.empty(0).as_subclass(cls)
        vars(found).update(follower=follower, use=use, table=table, is_transposed=is_transposed)
        return found

    def but(self, cells: Tensor | None = None, table: Tensor | None = None, flip: bool = False) -> "Followed":
        use = self.use if cells is None else Use(self.use.site, cells)
        return self.of(self.follower, use, self.table if table is None else table, self.is_transposed != flip)

    def enumerated(self) -> Tensor:
        if self.is_transposed:
            raise ModelError(f"A transposed '{self.use.site}' can only be the last factor of a product.")
        axis = self.follower.axis_of(self.use)
        return self.table.reshape(len(self.table), *[1] * (-1 - axis), *self.table.shape[1:])

    def _paired(self, other: "Followed", table: Tensor) -> Tensor:
        """table[own value, other's value], with the own cells down and the other's across."""
        down = self.but(self.use.cells[:, None], torch.arange(table.shape[0]))
        return table[down.enumerated(), other.but(table=torch.arange(table.shape[1])).enumerated()]

    def _indexed(self, key: Any) -> Tensor | None:
        keys, (_, cells), events = key if isinstance(key, tuple) else (key,), self.use, self.table.dim() - 1
        if isinstance(last := keys[-1], Followed) and keys[:-1] == (_ALL,) and events == cells.dim() == 1:
            return self._paired(last, self.table[:, last.table])
        if any(isinstance(x, Followed) for x in keys):
            return None
        over = sum(x is not None for x in keys) - cells.dim()
        if keys[-1] is not ...:
            over = events if any(x is ... for x in keys) else max(0, over)
            if not all(isinstance(x, slice) and x == _ALL for x in keys[len(keys) - over :]):
                return None
            keys = keys[: len(keys) - over]
        return self.but(cells[keys])

    def _lazily(self, name: str, function: Any, rest: Any, keywords: Any) -> Any:
        """The result of a call on it, if that needs no enumeration; otherwise None."""
        cells, events = self.use.cells, self.table.dim() - 1
        other = rest[0] if rest else None
        if name in _CASTS and not isinstance(other, Followed):
            return self.but(table=function(self.table, *rest, **keywords))
        if name in ("T", "mT", "t", "transpose") and cells.dim() + events == 2:
            return self.but(flip=True) if events else self.but(cells.T)
        if self.is_transposed or keywords:
            return None
        if name == "__len__":
            return len(cells)
        if name == "__getitem__":
            return self._indexed(other)
        if name in ("unsqueeze", "squeeze") and isinstance(other, int) and not -events <= other < 0:
            axis = other + events * (other < 0)
            return self.but(function(cells, axis)) if axis < cells.dim() + (name == "unsqueeze") else None
        if (
            name in _SHAPES
            and not events
            and len(other if isinstance(other, tuple | list) else rest) <= self.follower.depth
        ):
            return self.but(function(cells, *rest))
        if name in _PRODUCTS and events == 1 and isinstance(other, Followed):
            return (
                self._paired(other.but(flip=True), self.table @ other.table.T)
                if other.is_transposed
                else None
            )
        if name in _PRODUCTS and events == 1 and isinstance(other, Tensor) and other.dim() <= 2:
            return self.but(table=self.table @ other)
        return None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (first, *rest) = getattr(function, "__name__", ""), args or [None]
        name = function.__self__.__name__ if name == "__get__" else name
        if isinstance(first, Followed):
            if (found := first._lazily(name, function, rest, kwargs or {})) is not None:
                return found
        elif name == "__getitem__" and isinstance(index := rest[0], Followed) and index.table.dim() == 1:
            return index.but(table=first[index.table])
        return function(*_enumerated(args), **{key: _enumerated(x) for key, x in (kwargs or {}).items()})


def _enumerated(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_enumerated, x))
    return x.enumerated() if isinstance(x, Followed) else x


def own_cells(shape: torch.Size) -> Tensor:
    return torch.arange(shape.numel(), dtype=torch.int).view(shape)


class Follower(Messenger):
    """Hands the program these sites as `Followed`. Their uses take the `MOST_USES` axes left of `depth`."""

    def __init__(self, shapes: Mapping[str, torch.Size], depth: int) -> None:
        super().__init__()
        self.shapes, self.depth = shapes, depth
        self.uses: dict[int, Use] = {}
        self.own: dict[int, Use] = {}  # the axes that Pyro gave

    def axis_of(self, use: Use) -> int:
        if use.cells.dim() > self.depth:
            raise ModelError(
                f"'{use.site}' is indexed by a latent, or has more axes than the plates declare."
            )
        for axis, known in (self.own | self.uses).items():
            if known.site == use.site and known.cells.equal(use.cells):
                return axis
        if len(self.uses) == MOST_USES:
            raise ModelError(
                f"The latents are indexed in over {MOST_USES} ways. Index with tensors, not in a loop."
            )
        self.uses[axis := -1 - self.depth - len(self.uses)] = use
        return axis

    def _pyro_post_sample(self, msg: Any) -> None:
        if (name := msg["name"]) not in self.shapes:
            return
        use, event = Use(name, own_cells(self.shapes[name])), msg["fn"].event_shape
        if "_enumerate_dim" in msg["infer"]:
            self.own[msg["infer"]["_enumerate_dim"]] = use
            table = msg["value"].reshape(-1, *event)
        else:
            table = torch.eye(event[0]) if event else torch.tensor([0.0, 1.0])
        msg["value"] = Followed.of(self, use, table)
