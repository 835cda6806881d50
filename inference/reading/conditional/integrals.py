"""Choose the kind of `Integral` for a program, and build it."""

from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ....errors import ModelError
from ...core import Factor, Integral, Space, Values, sum_by
from ...core.space import domain_of
from ...core.tensors import FLOAT, generator, has_nan, normal, padded
from ...families.gaussian.latent import LatentRegression
from ...families.support import unwrap
from ...integrals.conjugate import SHAPES, Conjugate
from ...integrals.linear_gaussian import LinearGaussian
from ...integrals.precision import plan_precision
from ...integrals.quadrature import NODES, Quadrature
from ...integrals.shared_grid import SharedGrid
from ...integrals.sites import Site
from ...kernels.choice import is_compiled
from ..evaluator import Batched
from ..probes import FAILURES
from .incidence import NONE, Incidence, Met, cell_logs, signals
from .linear import Linear
from .runs import Runs, Sites
from .tabulation import tabulated

FEWEST_COMPILED_CELLS = 20_000
MOST_PAIRS = 2**25
"""Of latent cells that rows join, over all the rows that are in hand."""


class Found(Protocol):
    """What has been found of the program."""

    runner: Any
    runs: Runs
    incidence: Incidence
    sites: Sites
    home: Tensor
    is_linear: bool
    loadings: list[str]
    generic: Values


def refusal(site: str, cause: str) -> ModelError:
    return ModelError.of(
        "The continuous latent '{site}' cannot be integrated out: {cause}. Use {option:method='vem'} if its "
        "prior is conjugate, or 'svi' or 'nuts'; or name the sites that are latents with "
        "{option:integrate=}.",
        site=site,
        cause=cause,
    )


def _meeting(found: Found) -> dict[str, Met]:
    return {name: met for name, met in found.incidence.terms.items() if len(met.index)}


def _precision(found: Found, compiled: bool) -> Any:
    size, runs = found.runs.size, found.runs
    indices = [met.index.where(met.index != NONE, size) for met in _meeting(found).values()]
    return plan_precision(found.incidence.blocks, indices, compiled, "' and '".join(runs.variables))


def check_size(found: Found) -> None:
    """Refuse latents that are past a limit."""
    blocks, variables = found.incidence.blocks, found.runs.variables
    if not variables:
        return
    if not _meeting(found):
        raise refusal(next(iter(variables)), "no density depends on it")
    largest = blocks.bincount()
    names = "' and '".join(
        name for name, x in variables.items() if (blocks[x.cells] == largest.argmax()).any()
    )
    if not found.is_linear and largest.max() > max(NODES):
        raise refusal(
            names,
            f"the model is not linear and normal in it, and {int(largest.max()):,} of its cells hang "
            f"together, where quadrature takes {max(NODES)}",
        )
    if any(
        len(met.index) > 16 and len(met.index) * met.index.numel() > MOST_PAIRS
        for met in _meeting(found).values()
    ):
        raise refusal(names, f"its rows join over {MOST_PAIRS:,} pairs of cells")
    is_chain = any(met.order is not None for met in _meeting(found).values()) and len(variables) == 1
    if found.is_linear and largest.max() > 1000 and not is_chain:
        _precision(found, False)


def feeding(runs: Runs, terms: dict[str, Met], values: Values, fixed: Values, home: Tensor) -> dict[str, str]:
    """The free parameters that these terms depend on, each with the reason why it has no closed form."""
    leaves = {
        n: x.clone().requires_grad_() for n, x in values.items() if n not in fixed or fixed[n].isnan().any()
    }
    found: dict[str, str] = {}
    with torch.enable_grad():
        for sites in (runs(values | leaves, home, state) for state in range(runs.states) if leaves and terms):
            for name, met in terms.items():
                if (total := signals({site: sites[site] for site in met.axes}).sum()).requires_grad:
                    gradients = torch.autograd.grad(
                        total, [*leaves.values()], retain_graph=True, allow_unused=True
                    )
                    family = type(unwrap(sites[next(iter(met.axes))].distribution)[0]).__name__
                    reason = f"it feeds the {family} site '{name}', which is not linear and normal"
                    found |= {
                        site: reason for site, x in zip(leaves, gradients, strict=True) if x is not None
                    }
    return found


def _arrays(linear: Linear, names: list[str], space: Space, vector: Tensor) -> dict[Any, Tensor]:
    found: dict[Any, Tensor] = {}
    for name, (value, mean, covariance, loadings) in linear.normals(space.restore(vector), names).items():
        residual = (value.nan_to_num() - mean).expand(-1, -1, linear.terms[name].index.shape[1], -1)
        found |= {
            (name, "residual"): residual,
            (name, "loadings"): loadings,
            (name, "covariance"): covariance,
        }
    return found


def _scores(found: Found) -> Tensor:
    """The rows' principal components, as a guess at the latents that free loadings multiply."""
    total, count = torch.zeros(2, found.runs.size + 1, dtype=FLOAT)
    for name in found.runner.linear.data if found.loadings else ():
        met = found.incidence.terms[name]
        x = met.term(found.sites).raw()[0].transpose(0, 1).flatten(1)
        x = x - x.nanmean(0)
        x = (x / x.square().nanmean(0).sqrt()).nan_to_num(0, 0, 0)
        axes = torch.linalg.svd(x[:: max(1, len(x) // 5000)], full_matrices=False).Vh[: len(met.index)]
        scores = axes.where(axes.sum(1, keepdim=True) >= 0, -axes) @ x.T
        scores = torch.cat([scores, normal(generator(0), len(met.index) - len(scores), len(x))])
        scores = scores / scores.square().mean(1, keepdim=True).sqrt().clamp(min=1e-8)
        total.index_put_((met.index,), scores, accumulate=True)
        count.index_put_((met.index,), torch.ones_like(scores), accumulate=True)
    return (total / count.clamp(min=1))[:-1]


def _log_joint(
    found: Found, space: Space, is_met: Tensor, complete: set[str], state: int, inputs: Tensor
) -> Any:
    vector, u = inputs.tensor_split([space.size])
    sites, blocks = found.runs(space.restore(vector), u, state), found.incidence.blocks
    total = torch.zeros(len(found.incidence.block_units), dtype=FLOAT).index_add(
        0, blocks, found.runs.log_jacobian(u) * is_met
    )
    for met in _meeting(found).values():
        logs = [axes.table(cell_logs(sites[n], n in complete)).sum(0) for n, axes in met.axes.items()]
        total = total.index_add(0, met.blocks, torch.cat(logs))
    return {"logs": total}


def build(
    found: Found,
    factor: Factor,
    grouped: list[tuple[Factor, Tensor]],
    regressions: dict[str, LatentRegression],
    space: Space,
    typical: Tensor,
) -> Integral:
    runs, incidence, meeting = found.runs, found.incidence, _meeting(found)
    terms = {name: met.term(found.sites) for name, met in meeting.items()}
    is_met, factorisation = torch.zeros(runs.size + 1, dtype=torch.bool), torch.arange(runs.size)
    for name, met in meeting.items():
        is_met[met.index[:, terms[name].has_value().expand(met.index.shape[1])]] = True
    for x in runs.variables.values():
        factorisation[x.cells] = x.offset + torch.arange(sum(x.sizes)) // x.event
    rows = sum(term.counts[1] * term.counts[2] * term.base.event_shape.numel() for term in terms.values())
    common: dict[str, Any] = vars(factor) | {
        "states": runs.states,
        "cell_units": incidence.block_units[incidence.blocks],
        "grouped": grouped,
    }
    if not meeting:
        return Integral(**common, numbers=sum(x.cost * len(units) for x, units in grouped))
    if not found.is_linear:
        return _by_nodes(found, common | {"rows": rows}, space, typical, is_met[:-1], factorisation)

    # With components, there are many starts.
    compiled = is_compiled(rows * (1 if runs.states == 1 else 24 * runs.states) >= FEWEST_COMPILED_CELLS)
    linear, sites, precision = found.runner.linear, {}, _precision(found, compiled)
    for name, met in meeting.items():
        value, log_base = terms[name].cells()
        seen = ~linear.cells(name, value)[0].isnan() if has_nan(value) else None
        assert met.units is not None
        index = met.index.where(met.index != NONE, runs.size)
        sites[name] = Site(
            index,
            precision.places(index[:, None], index),
            met.units,
            sum_by(met.units, log_base, incidence.units),
            seen,
            name in linear.data,
            regressions.get(name),
        )
    numerical = [name for name in meeting if name not in regressions]
    return LinearGaussian(
        **common,
        numbers=precision.size + 3 * rows * (2 + max(len(met.index) for met in meeting.values())),
        sites=sites,
        precision=precision,
        compute=Batched(partial(_arrays, linear, numerical, space), typical, space.is_valid),
        is_idle=~is_met[:-1],
        factorisation=factorisation,
        scores=_scores(found),
        compiled=compiled,
    )


def _by_nodes(
    found: Found, common: dict[str, Any], space: Space, typical: Tensor, is_met: Tensor, factorisation: Tensor
) -> Integral:
    runs, blocks = found.runs, found.incidence.blocks
    counts, order = blocks.bincount(), blocks.argsort(stable=True)
    width, slots = int(counts.max()), torch.empty_like(order)
    slots[order] = torch.arange(runs.size) - (counts.cumsum(0) - counts)[blocks[order]]
    places = (blocks * width + slots).where(is_met, len(counts) * width)
    cells = (
        torch.full((len(counts) * width + 1,), runs.size)
        .scatter_(0, places, torch.arange(runs.size))[:-1]
        .view(-1, width)
    )
    complete = {name for name, site in found.sites.items() if not has_nan(site.value)}
    functions = [
        Batched(
            partial(_log_joint, found, space, is_met, complete, state),
            torch.cat([typical, found.home]),
            lambda x: space.is_valid(x[:, : space.size]),
        )
        for state in range(runs.states)
    ]
    common |= {
        "cells": cells,
        "places": places,
        "block_units": found.incidence.block_units,
        "home": padded(found.home)[cells],
    }
    common |= {"log_joints": functions, "constrain": runs.constrain}
    domains = {domain_of(x.support) for x in runs.variables.values()}
    points = typical, space.store(found.generic)
    for shape in (shape for shape in SHAPES if width == 1 and domains == {shape.domain}):
        conjugate = Conjugate(**common, numbers=3 * common["rows"], shape=shape)
        if all(conjugate.holds(partial(conjugate.log_joint, x[None])) for x in points):
            return conjugate
    widest = cells[counts.argmax()]
    common |= {
        "numbers": NODES[width][0] ** width * common["rows"],
        "factorisation": padded(factorisation)[widest],
    }
    if fields := tabulated(runs, found.sites, _meeting(found), space, typical):
        shared = SharedGrid(**common | fields)
        with suppress(*FAILURES):  # the program may insist on its number of rows
            if all(map(shared.holds, points)):
                return shared
    return Quadrature(**common)
