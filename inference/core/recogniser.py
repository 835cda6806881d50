"""`Recogniser`: whether an argument has a known form. `reading/reader.py` tries the kinds in order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from .argument import Argument
from .factor import Factor
from .space import Link, Space, Values


class Question(NamedTuple):
    """One argument of one site, as the program computed it at two unrelated generic points."""

    site: str
    argument: str  # "probs", "rate", "mean" or "covariance"; "value" for the parameter under a normal prior
    first: Tensor  # [state, position, row, ...], with length 1 on an axis along which it is constant
    second: Tensor
    at: Callable[[Values], Tensor]
    """The same, with some parameters moved from the first point."""
    parents: Callable[[], list[str]]
    """The free parameters that it depends on."""
    codes: Tensor | None = None
    """If the value is the number of one of the `probs`: for a latent, its value in each state."""


@dataclass
class Match:
    """A guess at an argument's form. It proves nothing: the reader tests it at further points."""

    argument: Argument
    links: dict[str, Link] = field(default_factory=dict)  # how each parameter behind it must be stored
    by_row: dict[str, Tensor] = field(default_factory=dict)  # a design matrix or an exposure
    factor: type[Factor] | None = None  # in place of the family's own


class Recogniser(Protocol):
    """Made once for a reading, from the values at the two points and the links that each site may have."""

    def __init__(self, space: Space, points: list[Values], allowed: dict[str, list[Link]]) -> None: ...

    def __call__(self, question: Question) -> Match | None:
        """None if the argument does not have this form."""
