"""Record what a function of some tensors does with their values, to repeat just that on others.

A question to a fit reads the program, checks the data and factors the covariances, all to do a few dozen
operations on the rows. Only those are recorded; the rest leaves constants. Wherever Python has looked at a
value, a test is recorded too, and a replay that would have gone another way gives no answer.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Replay = Callable[[Sequence[Tensor]], Tensor | None]

_SEES_NO_VALUES = {
    *("__get__", "__hash__", "__len__", "data_ptr", "dim", "is_complex", "is_contiguous"),
    *("is_floating_point", "is_inference", "ndimension", "numel", "size", "stride"),
}


class _Slot(NamedTuple):
    number: int


class _Step(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    outputs: list[int]
    outcome: Any
    """The truth of a test, the shape of a tensor or a list of several."""


def _map(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is not _Slot and isinstance(x, list | tuple) and not isinstance(x, torch.Size):
        return (list if isinstance(x, list) else tuple)(_map(function, each) for each in x)
    if isinstance(x, slice):
        return slice(*_map(function, (x.start, x.stop, x.step)))
    return {key: _map(function, each) for key, each in x.items()} if isinstance(x, dict) else function(x)


def _within(nest: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    _map(lambda x: isinstance(x, kind) and found.append(x), nest)  # type: ignore[func-returns-value]
    return found


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()


def _copy(x: Tensor) -> Tensor:
    """Laid out as `x` is, so that what is computed from it is too."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


class _Recorder(TorchFunctionMode):
    """It follows memory and not tensors, so that a chain of views costs one step, and only if it is used."""

    def __init__(self, args: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = list(args)  # by slot; held, so that no address is used twice
        self.owners = {_memory(x): slot for slot, x in enumerate(args)}
        self.steps: list[_Step] = []
        self.changed: set[int] = set()  # the memory that was written to in place
        self.is_faithful = True

    def varies(self, x: Tensor) -> bool:
        return bool(x.numel()) and _memory(x) in self.owners

    def add(self, function: Any, args: Any, kwargs: Any, result: Any) -> _Slot:
        outputs, first = _within(result, Tensor), len(self.held)
        self.held += outputs
        for slot, x in enumerate(outputs, first):
            self.owners.setdefault(_memory(x), slot)
        shapes = result.shape if isinstance(result, Tensor) else [x.shape for x in outputs] or result
        self.steps.append(_Step(function, args, kwargs, [*range(first, len(self.held))], shapes))
        return _Slot(first)

    def refer(self, x: Any) -> Any:
        """How a step names its argument: by a slot, or as a constant."""
        if not isinstance(x, Tensor) or not self.varies(x):
            return _copy(x) if isinstance(x, Tensor) else x
        slot = _Slot(self.owners[_memory(x)])
        if (owner := self.held[slot.number]).dtype != x.dtype:
            slot = self.add(Tensor.view, (slot, x.dtype), {}, owner.view(x.dtype))
        if _layout(owner) == _layout(x):
            return slot
        return self.add(Tensor.as_strided, (slot, *_layout(x)), {}, x)

    def pin(self, x: Tensor) -> None:
        """From here on, the steps hold only for these very values."""
        self.add(torch.equal, (self.refer(x), x.clone()), {}, True)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, _within((args, kwargs), Tensor) if self.is_faithful else []
        self.is_faithful &= not any(
            x.requires_grad or x.is_inference() or x.layout != torch.strided for x in tensors
        )
        try:
            is_followed = self.is_faithful and any(map(self.varies, tensors))
        except RuntimeError:  # under `vmap` a tensor has no memory
            is_followed = self.is_faithful = False
        return self.follow(function, args, kwargs, tensors) if is_followed else function(*args, **kwargs)

    def follow(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        before = {id(x): _copy(x) for x in tensors if not self.varies(x)}
        versions, random = [x._version for x in tensors], torch.get_rng_state()
        self.is_faithful = False  # and it stays so if the call raises an error, which the program may catch
        result = function(*args, **kwargs)
        self.is_faithful = random.equal(torch.get_rng_state())

        outputs, given = _within(result, Tensor), {_memory(x) for x in tensors if x.numel()}
        changed = [x for x, version in zip(tensors, versions, strict=True) if x._version != version]
        for x in changed:
            self.changed.add(_memory(x))
            if x.numel() and not self.varies(x):
                self.add(_copy, (before[id(x)],), {}, x)
        if changed or isinstance(result, bool) or any(_memory(x) not in given for x in outputs):
            if outputs or changed or getattr(function, "__name__", "") not in _SEES_NO_VALUES:
                self.add(function, _map(self.refer, args), _map(self.refer, kwargs), result)
        elif outputs:  # a view, whose place may have been given by a tensor
            for x in tensors[1:]:
                if self.varies(x) and x.numel() == 1 and not x.is_floating_point():
                    self.pin(x)
        elif getattr(function, "__name__", "") not in _SEES_NO_VALUES:
            for x in filter(self.varies, tensors):
                self.pin(x)
        return result

    def distinct_steps(self, result: Any) -> tuple[list[_Step], Any]:
        """Without those that repeat an earlier one, as every run of the program does its checks."""
        same: dict[int, int] = {}
        seen: dict[Any, _Step] = {}

        def renamed(x: Any) -> Any:
            return _Slot(same.get(x.number, x.number)) if type(x) is _Slot else x

        for place, step in enumerate(self.steps):
            step = step._replace(args=_map(renamed, step.args), kwargs=_map(renamed, step.kwargs))
            slots = [*step.outputs, *(x.number for x in _within(step[1:3], _Slot))]
            is_own = _within(step[1:3], Tensor) or any(_memory(self.held[i]) in self.changed for i in slots)
            first = seen.setdefault(place if is_own else (step.function, repr(step[1:3])), step)
            same.update(zip(step.outputs, first.outputs, strict=True))
        return list(seen.values()), renamed(result)


def _replay(steps: list[_Step], result: Any, n_slots: int) -> Replay:
    def places(step: _Step) -> list[tuple[int, int]] | None:
        """Where the slots are among the arguments, unless some lie deeper."""
        found = [(i, x.number) for i, x in enumerate(step.args) if type(x) is _Slot]
        return found if len(found) == len(_within(step[1:3], _Slot)) else None

    plan = [(*step, places(step)) for step in steps]

    def replay(given: Sequence[Tensor]) -> Tensor | None:
        slots: list[Any] = [*given, *[None] * n_slots]

        def fill(x: Any) -> Any:
            return slots[x.number] if type(x) is _Slot else x

        for function, args, kwargs, outputs, outcome, where in plan:
            if where is None:
                args, kwargs = _map(fill, args), kwargs and _map(fill, kwargs)
            else:
                args = [*args]
                for place, slot in where:
                    args[place] = slots[slot]
            try:
                found = function(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError):  # the function itself will say what is wrong
                return None
            if isinstance(found, Tensor):
                slots[outputs[0]], found = found, found.shape
            elif outputs:
                several = _within(found, Tensor)
                slots[outputs[0] : outputs[0] + len(several)], found = several, [x.shape for x in several]
            if found != outcome:
                return None
        return fill(result) if type(result) is _Slot else result.clone()

    return lambda args: replay([*map(_packed, args)])


def _packed(x: Tensor) -> Tensor:
    """Views are taken by their places in memory, so every argument has to lie there alike."""
    return (
        x if x.is_contiguous() and not x.storage_offset() else x.clone(memory_format=torch.contiguous_format)
    )


def record(
    function: Callable[[Sequence[Tensor]], Tensor], args: Sequence[Tensor]
) -> tuple[Tensor, Replay | None]:
    """The function's answer; and, if it can be repeated, its replay for tensors of these shapes and types."""
    own = [x.clone(memory_format=torch.contiguous_format) for x in args]
    with _Recorder(own) as recorder:
        answer = function(own)
    if not recorder.is_faithful:
        return answer, None
    steps, result = recorder.distinct_steps(recorder.refer(answer))
    replay = _replay(steps, result, len(recorder.held))
    again = replay([x.clone() for x in args])
    is_same = again is not None and again.dtype == answer.dtype and again.allclose(answer, 1e-13, 0, True)
    return answer, replay if is_same else None


def looks_at_values(function: Callable[[], Any], args: Sequence[Any]) -> bool:
    """Whether a call does anything with the tensors among `args` but take their shapes, and views of them."""
    with _Recorder([x for x in args if isinstance(x, Tensor)]) as recorder:
        function()
    return bool(recorder.steps) or not recorder.is_faithful
