"""Lay out a program in which each document has shares, which are the weights of its tokens' mixture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ....errors import ModelError
from ...core import Latent, Values
from ...core.tensors import FLOAT, generator, unbroadcast, uniform
from ...families import family_of
from ...families.support import unwrap
from ...latents.admixture import Admixture, Source
from ..layout import Layout, Outline
from ..probes import mild_probes
from ..sites import find_sites, pin
from ..statements import Statement, Trace
from ..terms import Term
from ..tracing import Program, run
from .sites import Following, Met, check_against, first_run, size_of, without_latents


def could_be_shares(site: Statement) -> bool:
    """Whether it is a Dirichlet or a beta, in a plate."""
    return type(site.distribution) in (dist.Dirichlet, dist.Beta) and bool(site.plates)


class Concentrations(Term):
    """The shares' own site. Its log density is linear in (log shares, 1), and `logs` are the coefficients."""

    def logs(self, complete: bool = False) -> Tensor:
        base = self.base
        is_beta = isinstance(base, dist.Beta)
        alpha = torch.stack([base.concentration0, base.concentration1], -1) if is_beta else base.concentration
        alpha = self.axes.arrange(unbroadcast(alpha, 1).to(FLOAT), 1)[0, 0].T
        return torch.cat([alpha - 1, alpha.sum(0, keepdim=True).lgamma() - alpha.lgamma().sum(0)])


@dataclass
class _Layout(Layout):
    def terms(self, trace: Trace, priors: bool) -> dict[str, Term]:
        terms, (name,) = super().terms(trace, priors), self.outlines[0].latents.sites
        x = terms[name]
        return terms | {name: Concentrations(x.distribution, x.value, x.mask, x.axes, x.role)}


def _unfit(name: str, shares: str) -> ModelError:
    return ModelError(
        f"'{name}' does not fit a mixture whose weights are '{shares}': each discrete latent must be drawn "
        "from those weights, and each observation must depend on one such latent and have its shape, or "
        "have probabilities that are linear in the weights.",
        site=name,
    )


def _is_drawn_from_the_shares(met: Met, shares: str, size: int) -> bool:
    if [use.site for use in met.uses] != [shares, met.site.name] or met.axes.sizes != (size, size):
        return False
    probs = met.term.arguments()["probs"] if met.term.family and met.term.family.takes_codes else None
    return probs is not None and bool((unbroadcast(probs) == torch.eye(size).view(-1, 1, 1, 1)).all())


def _sources(sites: dict[str, Met], shares: str, size: int) -> tuple[list[Source], dict[str, Met]]:
    """With the sites of their factors, the first of which is the shares' own."""
    sources, factors = [], {shares: sites[shares].by_cell()}
    for name, met in sites.items():
        if met.site.role == "latent" and name != shares:
            own = {n: x for n, x in sites.items() if [use.site for use in x.uses] == [name]}
            if not own or not _is_drawn_from_the_shares(met, shares, size):
                raise _unfit(name, shares)
            latent, shape = name, tuple(met.uses[1].cells.shape)
        elif [use.site for use in met.uses] == [shares] and name != shares:
            met, family = met.by_cell(), family_of(unwrap(met.site.distribution)[0])
            if family is None or met.term.arguments().keys() != {"probs"}:
                raise _unfit(name, shares)
            own, latent, shape = {name: met}, None, ()
        else:
            continue
        has_value = torch.stack([x.has_value() for x in own.values()]).any(0)
        numbers = list(range(len(factors), len(factors) + len(own)))
        sources.append(Source(latent, shape, numbers, met.cells(met.uses[0]), has_value))
        factors |= own
    drawn = {source.latent for source in sources}
    stray = [name for name, met in sites.items() if met.uses and name not in factors and name not in drawn]
    if stray or not sources or sites[shares].uses:
        raise _unfit([*stray, shares][0], shares)
    return sources, factors


def _check(runner: Following, trace: Trace, sites: dict[str, Met], values: Values, shares: str) -> None:
    """Against a run with random shares."""
    own = {name: x for name, x in values.items() if name != shares}
    generic = mild_probes(runner, pin(find_sites(trace), {}), own)[0].values
    site = replace(trace.statements[shares], role="parameter")
    mixes = (3 * uniform(generator(0), site.batch_shape.numel(), size_of(site))).softmax(1)
    drawn = (mixes if site.event_dim else mixes[:, 1]).reshape(site.value.shape)
    enumerated, real = (
        runner.trace(generic),
        run(runner.program, runner.args, generic | {shares: drawn}, None),
    )
    for name, met in sites.items():
        if met.uses and met.uses[0].site == shares:
            # A token's own value is no part of its probabilities, and rows with the same cell are alike.
            ((_, cells), *_), axes = met.uses, met.axes
            axes = replace(
                axes, shape=tuple(1 if i in axes.latents[1:] else n for i, n in enumerate(axes.shape))
            )
            rows = (
                axes.rows
                if met.site.role != "latent"
                else tuple(
                    i
                    for i in axes.rows
                    if len(axes.shape) - i <= cells.dim() and cells.shape[i - len(axes.shape)] > 1
                )
            )
            axes = replace(axes, latents=axes.latents[:1], sizes=axes.sizes[:1], rows=rows)
            met = Met(enumerated.statements[name], met.uses[:1], axes)
            check_against(met, real.statements[name], mixes=mixes[met.cells(met.uses[0])].T)


def lay_out_shares(
    program: Program, args: Sequence[Any], plain: Trace, values: Values, priors: bool, shares: str
) -> tuple[Following, Trace, bool]:
    """Last, whether the program uses the shares in their own plates, and not through an index."""
    runner, trace, sites = first_run(program, args, plain, values, [shares], priors)
    site = plain.statements[shares]
    size, documents = size_of(site), site.batch_shape.numel()
    sources, factors = _sources(sites, shares, size)
    seen = torch.zeros(documents, dtype=torch.bool)
    for source in sources:
        seen.numpy()[source.documents.numpy()[source.has_value.numpy()]] = True
    latents = Admixture(
        {shares: Latent(size, documents)},
        documents,
        axes=[[shares] * (name != shares) for name in factors],
        sizes=seen.long(),
        shape=tuple(site.value.shape),
        sources=sources,
    )
    outline = Outline("data", latents, {name: [(name, met.axes)] for name, met in factors.items()})
    rest = without_latents([met for name, met in sites.items() if not met.uses and name != shares])
    runner.layout = _Layout(runner.layout.depth, [outline, *rest, *runner.layout.outlines], [])
    _check(runner, trace, sites, values, shares)
    is_nested = all(site.plates.keys() <= met.site.plates.keys() for met in factors.values())
    return runner, trace, is_nested
