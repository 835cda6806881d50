"""Forward-backward in log space, for sequences laid end to end.

The factors are, in order: the start [state, sequence], the transitions [from × to, step] and the
emissions [state, step]. The transition at a sequence's first step is not used.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...distributions import log_matrix_product
from .mixture import Latents, Posterior, Potentials, normalise

SEGMENT = 2**21
"""The most numbers that one stretch of the scan holds at a time."""


def _reduce(x: Tensor, axis: int, hard: bool) -> Tensor:
    return x.amax(axis) if hard else x.logsumexp(axis)


def scan(message: Tensor, steps: Tensor, hard: bool) -> Tensor:
    """The message [batch, state] after each of `steps` [batch, step, from, to], in logarithmic depth."""
    n = steps.shape[1]
    if n == 1:
        return _reduce(message[:, None, :, None] + steps, 2, hard)
    pairs = _reduce(steps[:, 0 : n - 1 : 2, :, :, None] + steps[:, 1::2, None], 3, hard)
    messages = steps.new_empty(steps.shape[:3])
    messages[:, 1::2] = scan(message, pairs, hard)
    before = torch.cat([message[:, None], messages[:, 1 : n - 1 : 2]], 1)
    messages[:, ::2] = _reduce(before[..., None] + steps[:, ::2], 2, hard)
    return messages


@dataclass
class Chain(Latents):
    lengths: Tensor
    lead_in: bool = False
    """Whether each sequence begins with an unobserved step, as Pyro's `DiscreteHMM` does."""
    compiled: bool = False

    @property
    def name(self) -> str:
        return next(iter(self.latents))

    @property
    def unit_sizes(self) -> Tensor:
        return self.lengths - int(self.lead_in)

    @property
    def firsts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @property
    def restarts(self) -> Tensor:
        restarts = self.lengths.new_zeros(self.latents[self.name].rows, dtype=torch.bool)
        return restarts.index_fill_(0, self.firsts, True)

    def state_axes(self, factor: int) -> list[str]:
        return [self.name] * (2 if factor == 1 else 1)

    def shown(self, latent: str) -> Tensor:
        return ~(self.restarts & self.lead_in)

    def per_row(self, per_unit: Tensor, latent: str) -> Tensor:
        return per_unit.repeat_interleave(self.lengths)

    def _arrange(self, logs: list[Tensor], potentials: Potentials) -> tuple[Tensor, Tensor]:
        """Transitions [batch, step or 1, from, to] and emissions [batch, step, state], the start folded in."""
        (k, steps, _), (start, transitions, emissions) = self.latents[self.name], logs
        emissions = emissions + potentials.get(self.name, 0)
        batch = max(len(start), len(transitions), len(emissions))
        emissions = emissions.expand(batch, k, steps).index_add(
            2, self.firsts, start.expand(batch, k, self.units)
        )
        return transitions.expand(batch, k * k, -1).mT.unflatten(2, (k, k)), emissions.mT

    def _segments(self, emissions: Tensor) -> list[slice]:
        batch, steps, k = emissions.shape
        size = max(64, SEGMENT // (batch * k**3))
        return [slice(begin, begin + size) for begin in range(0, steps, size)]

    @staticmethod
    def _moves(transitions: Tensor, restarts: Tensor, steps: slice) -> Tensor:
        """The transitions into these steps. A new sequence forgets the state before it."""
        transitions = transitions if transitions.shape[1] == 1 else transitions[:, steps]
        return transitions.where(~restarts[steps, None, None], 0)

    def _messages(self, transitions: Tensor, emissions: Tensor, restarts: Tensor, hard: bool) -> Tensor:
        """log p(observations so far, state now), up to a constant per sequence."""
        if self.compiled and transitions.shape[1] == 1:
            from ..fast.kernels import log_messages

            arrays = (torch.zeros_like(emissions[:, 0]), transitions[:, 0], emissions, restarts)
            first, moves, emitted, starts = (x.contiguous().numpy() for x in arrays)
            return torch.from_numpy(log_messages(first, moves, emitted, starts, hard))
        messages, last = torch.empty_like(emissions), torch.zeros_like(emissions[:, 0])
        for steps in self._segments(emissions):
            messages[:, steps] = scan(
                last, self._moves(transitions, restarts, steps) + emissions[:, steps, None], hard
            )
            last = messages[:, steps][:, -1]
        return messages

    def _forward(self, transitions: Tensor, emissions: Tensor, hard: bool) -> tuple[Tensor, Tensor]:
        """The forward messages, and each sequence's log marginal."""
        forward = self._messages(transitions, emissions, self.restarts, hard)
        totals = _reduce(forward[:, self.firsts + self.lengths - 1], 2, hard)
        carried = _reduce(forward[:, self.firsts], 2, hard) - _reduce(emissions[:, self.firsts], 2, hard)
        return forward, totals - carried

    def filtered(self, logs: list[Tensor]) -> Tensor:
        """p(state now | observations so far), as [batch, state, step]."""
        return self._forward(*self._arrange(logs, {}), hard=False)[0].softmax(2).mT

    def log_marginal(self, logs: list[Tensor], potentials: Potentials) -> Tensor:
        transitions, emissions = self._arrange(logs, potentials)
        steps = self._moves(transitions, self.restarts, slice(None)) + emissions[:, :, None]
        totals = emissions.new_zeros(len(emissions), self.units)
        for length in self.lengths.unique().tolist():
            chosen = (self.lengths == length).nonzero()[:, 0]
            rows = self.firsts[chosen, None] + torch.arange(length, device=chosen.device)
            totals = totals.index_copy(1, chosen, log_matrix_product(steps[:, rows])[..., 0, :].logsumexp(-1))
        return totals

    def posterior(
        self, logs: list[Tensor], potentials: Potentials, unit_weights: Tensor | None, hard: bool
    ) -> Posterior:
        transitions, emissions = self._arrange(logs, potentials)
        forward, log_marginal = self._forward(transitions, emissions, hard)
        restarts = self.restarts
        if hard:
            singles = self._best_path(transitions, forward)
            behind = ahead = singles.log().mT
        else:
            # The backward pass is the forward pass of the reversed chain.
            reverse = transitions.roll(-1, 1).flip(1).mT
            ahead = self._messages(reverse, emissions.flip(1), restarts.roll(-1).flip(0), False).flip(1)
            behind, singles = forward, torch.empty_like(forward.mT)
        weights = forward.new_ones(len(restarts)) if unit_weights is None else self.per_row(unit_weights, "")
        behind, pairs = behind.roll(1, 1), []
        for steps in self._segments(emissions):
            joint = (
                behind[:, steps, :, None] + self._moves(transitions, restarts, steps) + ahead[:, steps, None]
            )
            pair = normalise(joint.flatten(2).mT, hard)[1] * weights[steps]
            singles[..., steps] = pair.unflatten(1, joint.shape[2:]).sum(1)
            pair = pair * ~restarts[steps]
            pairs.append(pair.sum(2, keepdim=True) if transitions.shape[1] == 1 else pair)
        moved = sum(pairs[1:], pairs[0]) if transitions.shape[1] == 1 else torch.cat(pairs, 2)
        return Posterior(log_marginal, [singles[..., self.firsts], moved, singles], {self.name: singles})

    def _best_path(self, transitions: Tensor, forward: Tensor) -> Tensor:
        """Viterbi's path as indicators [batch, state, step], following the back-pointers by doubling."""
        restarts, before = self.restarts, forward.roll(1, 1)
        pointers = torch.cat(
            [
                (before[:, steps, :, None] + self._moves(transitions, restarts, steps)).max(2).indices
                for steps in self._segments(forward)
            ],
            1,
        ).roll(-1, 1)
        reach = 1
        while reach < int(self.lengths.max()):
            pointers[:, :-reach] = pointers[:, :-reach].gather(2, pointers[:, reach:])
            reach *= 2
        return torch.zeros_like(forward).scatter_(2, pointers[..., :1], 1.0).mT
