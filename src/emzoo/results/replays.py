"""A fit that is asked the same question about a few new rows, again and again, replays its answer."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..inference.core.tensors import own_autograd
from ..inference.replay import Replay, record
from ..inputs.state import MOST_CELLS, state_of

MOST_QUESTIONS, MOST_WAYS = 64, 4
"""Each shape of the data makes another question. Rows with missing cells, say, go another way."""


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
