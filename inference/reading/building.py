"""Turn a term and the matches of its arguments into a factor, and test a factor against the program."""

import torch
from torch import Tensor

from ..core import Argument, Factor, Match, Point
from ..core.tensors import FLOAT, distinct, fingerprints, map_tensors, tensors_in
from ..families.family import Arguments, is_normal
from ..families.generic import Generic
from ..families.support import is_discrete, n_categories
from .terms import Term

MOST_CONTEXTS = 20_000
TOLERANCE, ROUNDING = 1e-10, 1e-14


def is_diagonal(arguments: Arguments) -> bool:
    """Whether these are the arguments of a normal vector with independent cells."""
    if not is_normal(arguments) or (covariance := arguments["covariance"]).shape[-1] == 1:
        return False
    return bool((covariance == torch.diag_embed(covariance.diagonal(0, -2, -1))).all())


def cells_to_positions(x: Tensor, positions: int) -> Tensor:
    return x.expand(-1, positions, -1, -1).movedim(3, 2).flatten(1, 2)[..., None]


def split_diagonal(arguments: Arguments, positions: int) -> Arguments:
    """A normal vector with a diagonal covariance, as so many independent normals."""
    arguments = {**arguments, "covariance": arguments["covariance"].diagonal(0, -2, -1)}
    arguments = {name: cells_to_positions(x, positions) for name, x in arguments.items()}
    return {**arguments, "covariance": arguments["covariance"][..., None]}


def generic(name: str, term: Term, logs: Tensor | None = None) -> Generic:
    """The factor that leaves a term to the program; with `logs`, one whose density is a constant."""
    nothing = torch.zeros(1, 1, 1, 1, dtype=FLOAT)
    value, log_base = term.raw() if term.has_data else nothing, nothing[0, 0] if logs is None else logs
    has_density = term.has_data and not is_discrete(term.base)
    factor = Factor(name, value, None, 1, term.has_data, {}, log_base)
    is_constant, categories = logs is not None, n_categories(term.base)
    return Generic(**vars(factor), is_constant=is_constant, has_density=has_density, n_categories=categories)


def context_keys(arguments: list[Argument], positions: int) -> Tensor | None:
    """[position, row]: equal where the cells share their parameters. None if all rows do."""
    varying = [x for x in tensors_in(arguments) if x.shape[2] > 1]
    columns = [column for x in varying for column in x.movedim((1, 2), (-2, -1)).flatten(0, -3)]
    return fingerprints([torch.arange(positions)[:, None], *columns]) if varying else None


def build(name: str, term: Term, matches: dict[str, Match], size: int, diagonal: bool) -> Factor | None:
    """The factor of a term, with one entry in each argument's tables for each context."""
    assert term.family is not None
    (value, log_base), found = term.cells(), {key: match.argument for key, match in matches.items()}
    value = cells_to_positions(value, value.shape[1]) if diagonal else value
    states, positions = term.counts[0], value.shape[1]
    # Where no argument differs between positions, they need not be told apart.
    tells_positions = any(x.shape[1] > 1 and x.shape[2] == 1 for x in tensors_in(found))
    keys = context_keys(list(found.values()), positions if tells_positions else 1)
    contexts, position, row = None, torch.arange(positions), torch.zeros(positions, dtype=torch.long)
    if keys is not None:
        first, codes = distinct(keys.flatten())
        if len(first) > MOST_CONTEXTS:
            return None
        position, row = first // keys.shape[1], first % keys.shape[1]
        contexts = codes.view(keys.shape).expand(positions, -1)
        if torch.equal(contexts, contexts[:, :1].expand_as(contexts)):
            position, row, contexts = position[contexts[:, 0]], row[contexts[:, 0]], None
    arguments = map_tensors(lambda x: x[:, position % x.shape[1], row % x.shape[2]], found)
    arguments = map_tensors(lambda x: x.expand(states, *x.shape[1:]), arguments)
    if "value" in arguments:  # a normal prior: the parameter less its mean is an observation of 0
        arguments["mean"] = arguments.pop("value").minus(arguments["mean"], size)  # type: ignore[attr-defined]
    by_row = {key: x for match in matches.values() for key, x in match.by_row.items()}
    factor = Factor(name, value, contexts, len(position), term.role == "observed", arguments, log_base)
    kind = next((match.factor for match in matches.values() if match.factor), term.family.factor)
    return kind.build(factor, next(iter(term.arguments().values())).shape[-1], by_row)


def mismatches(
    factor: Factor, exposure: Tensor | float, point: Point, arguments: Arguments, is_strict: bool = False
) -> list[str]:
    """The arguments that the factor's tables get wrong at a point.

    Tables that were read on other rows must be strict: far from 0, the least change in a mean can matter.
    """
    if "value" in arguments:
        arguments = {**arguments, "mean": arguments["value"] - arguments["mean"]}
    wrong = []
    for name, (x, scale) in factor.arguments_by_row(point).items():
        slack = (ROUNDING * (name != "mean") if is_strict else TOLERANCE) * scale[0] * exposure
        if not (((arguments[name] - x[0] * exposure).abs() <= slack) | scale[0].isinf()).all():
            wrong.append(name)
    return wrong
