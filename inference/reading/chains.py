"""Open up a `HiddenChain` or `DiscreteHMM` site into its start, its transitions and its emissions."""

import math

import pyro.distributions as dist
import torch

from ...distributions import Columns, HiddenChain
from ..core import Latent
from ..families.support import unwrap
from ..latents.chain import Chain
from .statements import Statement
from .terms import Axes, Term


def is_chain(statement: Statement) -> bool:
    """Whether the site observes a whole hidden chain."""
    if statement.role != "observed":
        return False
    return type(unwrap(statement.distribution)[0]) in (HiddenChain, dist.DiscreteHMM)


def chain_terms(statement: Statement) -> dict[str, Term]:
    """Its start, its transitions and its emissions, of which `Columns` gives one term for each column."""
    chain, extra, mask = unwrap(statement.distribution, statement.mask)
    lead_in = not isinstance(chain, HiddenChain)
    if lead_in:
        emission = chain.observation_dist
        start, moves = chain.initial_logits.softmax(-1), chain.transition_logits.softmax(-1)
    else:
        emission, start, moves = chain.emission, chain.start, chain.moves
    batch = (*statement.batch_shape, *statement.distribution.event_shape[:extra])
    k, n, steps = start.shape[-1], len(batch), statement.value.shape[-1 - emission.event_dim]
    states, rows = torch.arange(k), tuple(range(n + 1))
    first = Axes((*batch, k), (n,), (k,), rows[:-1])
    between = Axes((*batch, steps, k, k), (n + 1, n + 2), (k, k), rows, lead_in)
    terms = {
        key: Term(dist.Categorical(probs[..., None, :], validate_args=False), states, None, axes, "latent")
        for key, probs, axes in (("start", start, first), ("transitions", moves, between))
    }
    value, mask = (
        statement.value.unsqueeze(-1 - emission.event_dim),
        None if mask is None else mask[..., None, None],
    )
    emitted = {"emissions": (emission, value)}
    if isinstance(emission, Columns):
        emitted = {f"column {i}": piece for i, piece in enumerate(emission.pieces(value))}
    for key, (each, cells) in emitted.items():
        axes = Axes((*batch, steps, k, *each.event_shape[: unwrap(each)[1]]), (n + 1,), (k,), rows, lead_in)
        terms[key] = Term(each, cells, mask, axes, "observed")
    return {f"{statement.name} ({key})": term for key, term in terms.items()}


def chain_latents(statement: Statement) -> Chain:
    """The chain's hidden state, with the length of every sequence."""
    chain, axes = unwrap(statement.distribution)[0], [*chain_terms(statement).values()][-1].axes
    *batch, steps = axes.extent(axes.rows)
    lengths = (torch.tensor([steps + 1]) if axes.lead_in else chain.lengths).repeat(math.prod(batch))
    latent = Latent(axes.sizes[0], int(lengths.sum()))
    return Chain({statement.name: latent}, len(lengths), lengths, axes.lead_in)
