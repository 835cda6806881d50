"""All that a program can read, so that what was learnt of it is used only while it stays the same."""

import dis
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models import Model

MOST_CELLS = 2**15
"""With more numbers than this, reading the program again costs less than comparing or replaying."""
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


def identity_of(program: Any, *more: Any) -> list[Any] | None:
    """As `state_of`, but a zoo model is the same whichever data it was bound to. They set only its priors
    and its sites, which a kept form compares for itself.
    """
    model = getattr(program, "__self__", None)
    if isinstance(model, Model) and _is_library(type(model).__module__):
        given = [x for name, x in model.settings.items() if name not in (model.learnt or ())]
        return state_of(program.__func__, type(model), *given, *more)
    return state_of(program, *more)
