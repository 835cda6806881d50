"""Record the torch calls that lead from the parameters to some results, to repeat them without Pyro."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS_VALUES = {"item", "tolist", "numpy", "array", "bool", "float", "int", "index", "equal", "allclose"}
_IN_PLACE = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ipow__",
    "__iand__",
    "__ior__",
}
_EXPANDS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors"}
_NESTS = (list, tuple)


class _Slot(NamedTuple):
    number: int


class _Call(NamedTuple):
    function: Any
    args: Any
    kwargs: Any
    inputs: list[int]
    outputs: list[int]
    in_place: bool


def _map(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_map(function, each) for each in x])
    return {key: _map(function, each) for key, each in x.items()} if type(x) is dict else function(x)


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)]


class _Recorder(TorchFunctionMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.held, self.slots = [source], {id(source): 0}  # held, so that no id is used twice
        self.calls: list[_Call] = []
        self.is_faithful = True
        self.repeats: dict[int, int] = {}  # for a tensor that only repeats another, that one's slot

    def shortened(self, call: _Call, name: str, args: Any) -> _Call:
        """What was expanded and is cut back comes from its source, or its gradient would span the rows."""
        is_cut = name == "narrow" and len(args) == 4 and args[0].stride(args[1]) == 0
        if not (is_cut or name in _EXPANDS):
            return call
        for source, output in zip(call.args, call.outputs, strict=False):
            if type(source) is _Slot and (not is_cut or source.number in self.repeats):
                self.repeats[output] = first = self.repeats.get(source.number, source.number)
                if is_cut and (x := self.held[output]).numel() == self.held[first].numel():
                    return _Call(torch.reshape, (_Slot(first), x.shape), {}, [first], [output], False)
        return call

    def refer(self, x: Any, inputs: list[int]) -> Any:
        if not isinstance(x, Tensor) or id(x) not in self.slots:
            return x
        inputs.append(self.slots[id(x)])
        return _Slot(inputs[-1])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = getattr(function, "__name__", ""), []  # type: ignore[var-annotated]
        recorded, keywords = _map(lambda x: self.refer(x, inputs), (args, kwargs or {}))
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if inputs and in_place and isinstance(recorded[0], Tensor):
            recorded = (recorded[0].clone(), *recorded[1:])
        result = function(*args, **(kwargs or {}))
        outputs = [args[0]] if in_place and inputs else _tensors(result)
        if inputs and (not torch.is_grad_enabled() if outputs else name.strip("_") in _READS_VALUES):
            self.is_faithful = False  # Python has seen a value, or the program has a gradient of its own
        if inputs and outputs and (in_place or any(id(x) not in self.slots for x in outputs)):
            numbers = list(range(len(self.held), len(self.held) + len(outputs)))
            self.held += outputs
            self.slots.update(zip(map(id, outputs), numbers, strict=True))
            call = _Call(function, recorded, keywords, inputs, numbers, in_place)
            self.calls.append(self.shortened(call, name, args))
        return result


def record(function: Callable[[Tensor], Any], source: Tensor) -> Callable[[Tensor], Any] | None:
    """The function as just the calls that its results need. None if it may take another path elsewhere."""
    with torch.enable_grad(), _Recorder(source) as recorder:
        results = function(source)
    needed: list[int] = []
    results = _map(lambda x: recorder.refer(x, needed), results)
    wanted, plan = set(needed), []
    for call in reversed(recorder.calls):
        if wanted.intersection(call.outputs):
            plan.append((call, set(call.inputs) - wanted))  # with the slots that it is the last to use
            wanted.update(call.inputs)

    def replay(source: Tensor) -> Any:
        slots = {0: source}

        def fill(x: Any) -> Any:
            return slots[x.number] if type(x) is _Slot else x

        for (function, args, kwargs, _, outputs, in_place), spent in reversed(plan):
            args = [
                slots[x.number] if type(x) is _Slot else _map(fill, x) if type(x) in _NESTS else x
                for x in args
            ]
            args = (args[0].clone(), *args[1:]) if in_place else args
            result = function(*args, **(kwargs and _map(fill, kwargs)))
            slots.update(zip(outputs, [args[0]] if in_place else _tensors(result), strict=True))
            for number in spent:
                del slots[number]
        return _map(fill, results)

    return replay if recorder.is_faithful else None
