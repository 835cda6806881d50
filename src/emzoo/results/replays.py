"""A fit that is asked the same question about a few new rows, again and again, replays its answer."""

import dis
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inference.core.tensors import own_autograd
from ..inference.replay import Replay, record
from ..models import Model

MOST_CELLS = 2**15
"""With more, the arithmetic takes longer than reading the program does."""
MOST_QUESTIONS, MOST_WAYS = 64, 4
"""Each shape of the data makes another question. Rows with missing cells, say, go another way."""
MOST_REACHED = 500
LIBRARIES = {"abc", "builtins", "emzoo", "functools", "math", "numpy", "operator", "pyro", "torch"}
REACH_FURTHER = {"__import__", "eval", "exec", "globals", "open"}

_PLAIN = str, int, float, type(None), bytes, range, torch.dtype, np.generic
_CODE = types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, np.ufunc, Model


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    names = [name for x in code.co_consts if isinstance(x, types.CodeType) for name in _globals_of(x)]
    for each in dis.get_instructions(code):
        is_global, is_import = each.opname == "LOAD_GLOBAL", each.opname == "IMPORT_NAME"
        if (is_global and each.argval in REACH_FURTHER) or (is_import and not _is_library(each.argval)):
            raise TypeError("it could read anything")
        names += [each.argval] * is_global
    return tuple(dict.fromkeys(names))


def _parts(x: Any) -> Iterable[Any]:
    """What a program could read through `x`. TypeError if that cannot be told."""
    if isinstance(x, Model) and _is_library(type(x).__module__):
        return ()  # it is frozen
    if isinstance(x, dict):
        return *x, *x.values()
    if isinstance(x, list | tuple | set | frozenset):
        return x
    if isinstance(x, types.MethodType):
        return x.__self__, x.__func__
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or ()]  # a decorator's function, for one
        if _is_library(x.__globals__.get("__name__")):
            return cells
        return (
            *cells,
            x.__defaults__,
            x.__kwdefaults__,
            vars(x),
            *map(x.__globals__.get, _globals_of(x.__code__)),
        )
    if isinstance(x, Model) or not isinstance(x, _CODE):
        return type(x), vars(x)
    if isinstance(x, np.ufunc) or _is_library(
        x.__name__ if isinstance(x, types.ModuleType) else x.__module__
    ):
        return ()
    if not isinstance(x, type):
        raise TypeError("it could read anything")
    return *x.__bases__, *(own for name, own in vars(x).items() if callable(own) or not name.startswith("__"))


def state_of(*roots: Any) -> list[Any] | None:
    """All that these reach, by value, since a program may read a global that has changed.

    None if that is too much, or cannot be told.
    """
    found: list[Any] = []
    waiting, seen = list(roots), dict[int, tuple[int, Any]]()
    while waiting and len(found) < MOST_REACHED:
        x = waiting.pop()
        try:
            if isinstance(x, (np.ndarray, Tensor)):
                cells = x if isinstance(x, np.ndarray) else x.numpy(force=True)
                if cells.size > MOST_CELLS or cells.dtype.hasobject:
                    return None
                found.append((cells.dtype, cells.shape, cells.tobytes()))
            elif isinstance(x, _PLAIN):
                found.append((type(x), x))
            elif id(x) in seen:
                found.append(seen[id(x)][0])
            else:
                seen[id(x)] = len(found), x
                waiting += _parts(x)
                found.append((x if isinstance(x, _CODE) else type(x), len(waiting)))
        except (TypeError, ValueError):
            return None
    return None if waiting else found


class Replays:
    """By question, the ways that its answer has gone. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Any, list[Replay | None]]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replays, ()

    def answer(
        self,
        question: Hashable,
        function: Callable[[Sequence[Any]], Tensor],
        args: Sequence[Any],
        *reads: Any,
    ) -> Tensor:
        """`function(args)`, which depends on nothing else but the question and what it `reads`."""
        tensors, others = (
            [x for x in args if isinstance(x, Tensor)],
            [x for x in args if not torch.is_tensor(x)],
        )
        if sum(x.numel() for x in tensors) > MOST_CELLS or (state := state_of(*reads, *others)) is None:
            return function(args)
        key = (
            question,
            torch.get_default_dtype(),
            *[(x.shape, x.dtype) if torch.is_tensor(x) else None for x in args],
        )
        before, ways = self._known.get(key, (None, []))
        if before != state:  # recording is slow, so it waits until the question is asked again
            self._known = (self._known if len(self._known) < MOST_QUESTIONS else {}) | {key: (state, [])}
            return function(args)
        for replay in ways:
            if replay and (found := replay(tensors)) is not None:
                return found
        if len(ways) >= MOST_WAYS or None in ways:
            return function(args)

        def of_tensors(tensors: Sequence[Tensor]) -> Tensor:
            new = iter(tensors)
            return function([next(new) if isinstance(x, Tensor) else x for x in args])

        with own_autograd():
            found, replay = record(of_tensors, tensors)
        ways.append(replay)
        return found
