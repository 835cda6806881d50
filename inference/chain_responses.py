"""What a hidden Markov chain says of its own steps: where it settles, what comes next, what fits badly."""

import dataclasses
import math
from functools import cached_property

import torch
from torch import Tensor

from ..distributions import forward_messages
from ..errors import ModelError
from .core.tensors import FLOAT
from .latents.chain import EMISSIONS, Chain
from .predictive import Piece, Predictive
from .queries import Fixed
from .reading.terms import Term

ENDLESS = 1e-12


def _varies_by_step(term: Term) -> bool:
    """By the shapes of its distribution's arguments."""
    base = term.base
    given = [x for name, x in vars(getattr(base, "base_dist", base)).items() if name in base.arg_constraints]
    batch = len(base.batch_shape)
    first = [x[(..., *[0] * (x.dim() - batch))] for x in given]
    return any(term.axes.arrange(x, 0).shape[2] > 1 for x in first)


class HiddenStates:
    """One chain of a model at known parameters."""

    def __init__(self, model: Fixed, site: str | None) -> None:
        chains = {name: x for x in model.problem.parts if x.latents.is_sequence for name in x.latents.sites}
        if not chains:
            raise ModelError(
                "This needs a hidden Markov chain: HiddenMarkov, or a HiddenChain or DiscreteHMM site."
            )
        self.part, self.name = model.part_of(site or (next(iter(chains)) if len(chains) == 1 else None))
        if not isinstance(self.part.latents, Chain):
            raise ModelError(f"'{site}' is no hidden Markov chain. Choose {', '.join(chains)}.")
        self.model, self.chain = model, self.part.latents
        self.logs = [x[0] for x in self.part.logs(model.problem.computed_at(model.point))]
        self.terms = [model.traced.terms[x.name] for x in self.part.factors[EMISSIONS:]]
        self.lengths = self.chain.lengths - int(self.chain.lead_in)

    @cached_property
    def transitions(self) -> Tensor:
        """[from, to], if they are the same at every step."""
        moves = self.logs[1].exp()
        if not moves.allclose(moves[:, :1], rtol=0, atol=ENDLESS):
            raise ModelError(
                "The transitions change from step to step, as with covariates, so the chain has no one "
                "long-run behaviour. For the shares in these data, average predict_proba() over the steps."
            )
        return moves[:, 0].view(self.chain.states, -1)

    def stationary_shares(self) -> Tensor:
        """The one distribution that a move leaves as it is."""
        eye = torch.eye(self.chain.states, dtype=FLOAT)
        equations = eye - self.transitions.T + 1
        if torch.linalg.svdvals(equations)[-1] < ENDLESS:
            raise ModelError(
                "The states fall into sets that never reach each other, so the long-run shares depend on the "
                "start. For the shares in these data, average predict_proba() over the steps."
            )
        return torch.linalg.solve(equations, eye.sum(1)).clamp(min=0)

    def dwell_times(self) -> Tensor:
        """A stay is geometric."""
        return 1 / (self.transitions.sum(1) - self.transitions.diagonal())

    def under(self, weights: Tensor) -> list[Predictive]:
        """The emissions, under weights [state, step]."""
        return [Predictive.of(self.name, Piece(term, weights)) for term in self.terms]

    @cached_property
    def shares(self) -> Tensor:
        """[state, step], given the whole sequence."""
        return self.chain.infer([x[None] for x in self.logs], {}, None, "mean").weights[-1][0]

    def moves(self, rows: slice) -> list[Tensor]:
        """The transitions [from, to] into each of these steps."""
        k = self.chain.states
        return [*self.logs[1].expand(-1, self.chain.rows)[:, rows].exp().T.reshape(-1, k, k)]

    def left_out(self) -> list[Predictive]:
        """Each step's emission, given every step but itself."""
        chain, (start, moves, *each), k = self.chain, self.logs, self.chain.states
        emissions = torch.stack([x.expand(k, chain.rows) for x in each]).sum(0)
        starts = chain.per_row(torch.arange(chain.units))
        moves = start.expand(k, chain.units)[:, starts].where(chain.restarts, moves.view(k, k, -1))
        steps, nothing = moves + emissions, moves.new_zeros(k, 1)
        behind, ahead = (
            torch.cat([nothing, forward_messages(nothing, x, torch.logsumexp)[:, :-1]], 1)
            for x in (steps, steps.flip(2).transpose(0, 1))
        )
        return self.under(((behind[:, None] + moves).logsumexp(0) + ahead.flip(1)).softmax(0))

    def ahead(self, steps: int) -> list[Predictive] | None:
        """The emissions of so many steps after each sequence; None if the model changes with the step."""
        if self.logs[1].shape[1] > 1 or any(_varies_by_step(term) for term in self.terms):
            return None
        weights, found = self.model.forecast(steps, self.name).flatten(0, 1).T, []
        for term in self.terms:
            sizes = dict.fromkeys(term.axes.rows, 1) | {term.axes.rows[-1]: weights.shape[1]}
            shape = tuple(sizes.get(axis, size) for axis, size in enumerate(term.axes.shape))
            axes = dataclasses.replace(term.axes, shape=shape, lead_in=False)
            blank = torch.full(term.base.event_shape, math.nan, dtype=FLOAT)
            found.append(
                Predictive.of(self.name, Piece(Term(term.base, blank, None, axes, "observed"), weights))
            )
        return found
