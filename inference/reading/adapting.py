"""Let a program written for float32, or around `torch.nn` modules, run in float64 at the values we choose."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.tensors import FLOAT

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


class _Operands(TorchFunctionMode):
    """Widen the operands of every torch call, and put our values in place of a module's parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.stand_ins: dict[int, Tensor] = {}
        self.changed = False

    def adapt(self, x: Any) -> Any:
        if type(x) in (list, tuple) and not (x and type(x[0]) is float and type(x[-1]) is float):
            return type(x)(map(self.adapt, x))
        if isinstance(x, Tensor) and id(x) in self.stand_ins:
            x = self.stand_ins[id(x)]
        elif isinstance(x, Tensor) and x.dtype in _NARROW:
            x = x.to(FLOAT)
        elif isinstance(x, torch.dtype) and x in _NARROW:
            x = FLOAT
        else:
            return x
        self.changed = True
        return x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ not in ("T", "mT"):
            return function(*args)
        if name == "float":
            function, self.changed = Tensor.double, True
        # What is written in place must stay the tensor that the program holds.
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        kwargs = {key: self.adapt(x) for key, x in (kwargs or {}).items()}
        return function(*args[:kept], *map(self.adapt, args[kept:]), **kwargs)


class _Sites(Messenger):
    def __init__(self, operands: _Operands) -> None:
        super().__init__()
        self.operands = operands

    def _adapt(self, x: Any) -> Any:
        """A distribution may hold a tensor that no torch call has touched."""
        if not isinstance(x, torch.distributions.Distribution):
            return self.operands.adapt(x)
        fields = {key: self._adapt(value) for key, value in vars(x).items()}
        x = copy.copy(x)
        vars(x).update(fields)
        return x

    def _pyro_sample(self, msg: Any) -> None:
        msg["fn"] = self._adapt(msg["fn"])

    def _pyro_post_param(self, msg: Any) -> None:
        # A module goes on using its own tensor, whatever `pyro.param` returns.
        for own in msg["args"][1:]:
            if isinstance(own, torch.nn.Parameter) and own is not msg["value"]:
                self.operands.stand_ins[id(own)], msg["value"] = msg["value"], own
                self.operands.changed = True


@dataclass
class Adapted:
    """The program, run that way. Each call tells whether it made any difference."""

    program: Callable[..., Any]
    is_needed: bool = False

    def __call__(self, *args: Any) -> None:
        with _Operands() as operands, _Sites(operands):
            self.program(*args)
        self.is_needed |= operands.changed
