"""Turn a term and the matches of its arguments into a factor, and test a factor against the program."""

import math

import torch
from torch import Tensor

from ...distributions import safe_log
from ..families.catalogue import Arguments, n_categories
from ..families.counts import Categorical, Counts, Lookup
from ..families.factor import Factor, Opaque
from ..families.gaussian import Affine, Gaussian, Scaled
from ..space import Point
from ..tensors import FLOAT, distinct, fingerprints
from .matching import Match
from .statements import is_discrete
from .terms import Term

MOST_CONTEXTS = 20_000


def is_diagonal(arguments: Arguments) -> bool:
    """Whether these are the arguments of a normal vector with independent cells."""
    covariance = arguments.get("covariance")
    if covariance is None or covariance.shape[-1] == 1:
        return False
    return bool((covariance == torch.diag_embed(covariance.diagonal(0, -2, -1))).all())


def _cells_to_positions(x: Tensor, positions: int) -> Tensor:
    return x.expand(-1, positions, -1, -1).movedim(3, 2).flatten(1, 2)[..., None]


def split_diagonal(arguments: Arguments, positions: int) -> Arguments:
    """A normal vector with a diagonal covariance, as so many independent normals."""
    arguments = {**arguments, "covariance": arguments["covariance"].diagonal(0, -2, -1)}
    arguments = {kind: _cells_to_positions(x, positions) for kind, x in arguments.items()}
    return {**arguments, "covariance": arguments["covariance"][..., None]}


def opaque(name: str, term: Term, logs: Tensor | None = None) -> Opaque:
    """The factor that leaves a term to the program; with `logs`, one whose density is a constant."""
    observed = term.role == "observed" and term.value.numel() > 0
    value = term.raw() if observed else torch.zeros(1, 1, 1, 1, dtype=FLOAT)
    has_density = observed and not is_discrete(term.base)
    return Opaque(name, value, None, observed, has_density, n_categories(term.base), logs)


def varies_too_much(match: Match) -> bool:
    """Whether the tables would have about as many contexts as there are rows."""
    keys = _context_keys([match], 1)
    return keys is not None and len(keys.unique()) > min(MOST_CONTEXTS, max(64, keys.numel() // 2))


def _context_keys(matches: list[Match], positions: int) -> Tensor | None:
    varying = [x for match in matches for x in match.fields.values() if x.shape[2] > 1]
    if not varying:
        return None
    columns = [column for x in varying for column in x.movedim((1, 2), (-2, -1)).flatten(0, -3)]
    return fingerprints([torch.arange(positions)[:, None], *columns])


def with_exposure(match: Match) -> Match:
    """A rate's multiple may vary freely by row: it then goes into the data as an exposure."""
    multiplier, constant = match.fields["multiplier"], match.fields["constant"]
    exposure = multiplier + constant
    if (exposure == exposure[:, :, :1]).all():
        return match
    fields = {
        **match.fields,
        "multiplier": (multiplier != 0).to(FLOAT),
        "constant": (multiplier == 0).to(FLOAT),
    }
    return Match(fields, match.links, {"exposure": exposure})


def build(name: str, term: Term, matches: dict[str, Match], size: int, diagonal: bool) -> Factor | None:
    """The factor of a term. A Gaussian may lack a match for its mean or for its covariance."""
    assert term.family is not None
    value, log_base = term.cells()
    if diagonal:
        value = _cells_to_positions(value, value.shape[1])
    states, positions = term.counts[0], value.shape[1]
    # Where no argument differs between positions, they need not be told apart.
    keys = _context_keys(list(matches.values()), positions if _tells_positions(matches) else 1)
    contexts, at_position, at_row = None, torch.arange(positions), torch.zeros(positions, dtype=torch.long)
    if keys is not None:
        first, codes = distinct(keys.flatten())
        at_position, at_row = first // keys.shape[1], first % keys.shape[1]
        contexts = codes.view(keys.shape).expand(positions, -1)
        if len(first) > MOST_CONTEXTS:
            return None
        if torch.equal(contexts, contexts[:, :1].expand_as(contexts)):
            at_position, at_row, contexts = at_position[contexts[:, 0]], at_row[contexts[:, 0]], None
    tables = {
        kind: {
            key: x[:, at_position % x.shape[1], at_row % x.shape[2]].expand(states, -1, *x.shape[3:])
            for key, x in match.fields.items()
        }
        for kind, match in matches.items()
    }
    common = (name, value, contexts, term.role == "observed")
    if term.family.form == "codes":
        if log_base.any():  # a value that only some states can produce
            return None
        return Categorical(*common, _probabilities(size, **tables["probs"]))
    if "probs" in tables:
        return Counts(*common, _probabilities(size, **tables["probs"]), log_base, None)
    if "rate" in tables:
        exposure = matches["rate"].by_row.get("exposure")
        if exposure is not None:
            log_base = log_base + (value[..., 0] * safe_log(exposure)).sum(1)
            value = value * torch.stack([torch.ones_like(exposure), exposure], -1)
        rates = _rates(size, **tables["rate"])
        return Counts(name, value, *common[2:], rates, log_base, 0 if is_discrete(term.base) else 1)
    if "covariance" not in tables and contexts is not None:
        return None
    mean = _affine(size, tables["mean"]) if "mean" in tables else None
    if mean is not None and "value" in tables:
        mean = _minus(_affine(size, tables["value"]), mean, size)
    design = matches["mean"].by_row.get("design") if "mean" in tables else None
    covariance = _scaled(size, **tables["covariance"]) if "covariance" in tables else None
    if design is not None:
        design = design.expand(positions, -1, -1)
    return Gaussian(*common, design, mean, covariance, log_base)


def _tells_positions(matches: dict[str, Match]) -> bool:
    return any(
        x.shape[1] > 1 and x.shape[2] == 1 for match in matches.values() for x in match.fields.values()
    )


def _probabilities(size: int, index: Tensor, multiplier: Tensor, constant: Tensor) -> Lookup:
    return Lookup(
        index.where(index >= 0, 2 * size), multiplier.sign(), safe_log(constant + multiplier.sign())
    )


def _rates(size: int, index: Tensor, multiplier: Tensor, constant: Tensor) -> Lookup:
    index = torch.stack([index, index + size], -2).where(index[..., None] >= 0, 2 * size)
    coefficient = torch.stack([multiplier.sign(), multiplier], -1)
    return Lookup(index, coefficient, torch.stack([safe_log(multiplier + constant), -constant], -1))


def _affine(size: int, table: dict[str, Tensor]) -> Affine:
    if "slope" in table:
        return Affine(**table)
    index = table["index"][..., 0]
    slope = torch.diag_embed((index >= 0).to(FLOAT))[:, :, None]
    return Affine(index.where(index >= 0, size), slope, table["constant"][:, :, None])


def _minus(left: Affine, right: Affine, size: int) -> Affine:
    if (right.cells == size).all():
        return left._replace(offset=left.offset - right.offset)
    cells, slope = torch.cat([left.cells, right.cells], -1), torch.cat([left.slope, -right.slope], -1)
    return Affine(cells, slope, left.offset - right.offset)


def _scaled(size: int, index: Tensor, multiplier: Tensor, constant: Tensor) -> Scaled:
    d, first = constant.shape[-1], index[..., None]
    cells = (first + torch.arange(d * d).view(d, d)).where(first >= 0, size)
    return Scaled(cells, multiplier[..., None, None], constant)


def mismatches(factor: Factor, matches: dict[str, Match], point: Point, arguments: Arguments) -> list[str]:
    """The arguments that the factor's tables get wrong at a point."""
    predicted: dict[str, tuple[Tensor, Tensor]] = {}
    if isinstance(factor, Counts | Categorical):
        table = factor.spread(factor.lookup(point))[0]
        if "probs" in matches:
            predicted["probs"] = table.exp(), table.exp() + 1e-5
        else:
            rate = -table[..., 1] * matches["rate"].by_row.get("exposure", 1)
            predicted["rate"] = rate, rate
    if isinstance(factor, Gaussian) and factor.covariance is not None:
        covariance = factor.spread(factor.covariance(point.value))[0]
        spread = covariance.diagonal(0, -2, -1).sqrt()
        predicted["covariance"] = covariance, spread[..., None] * spread[..., None, :]
    if isinstance(factor, Gaussian) and factor.mean is not None:
        absolute = Affine(factor.mean.cells, factor.mean.slope.abs(), factor.mean.offset.abs())
        sizes = absolute(point.value.abs())
        reach = 1.0 if factor.design is None else math.sqrt(factor.design.shape[1])
        size = factor.spread(sizes[..., 0, :] + reach * sizes[..., 1:, :].sum(-2))[0]
        predicted["mean"] = factor.means(point)[0], size
        if "value" in arguments:
            arguments = {**arguments, "mean": arguments["value"] - arguments["mean"]}
    return [
        kind
        for kind, (x, size) in predicted.items()
        if not ((arguments[kind] - x).abs() <= 1e-10 * size).all()
    ]
