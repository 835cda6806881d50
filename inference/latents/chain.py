"""Forward-backward in log space, for sequences laid end to end.

The factors are, in order: the start [state, sequence], the transitions [from × to, step] and the
emissions [state, step]. The transition at a sequence's first step is not used. Within this module the
short state axes come first and [step, batch] last, which is what lets torch vectorise.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE, log_matrix_product
from .mixture import Latents, Posterior, Potentials, normalise

SEGMENT = 2**19
"""The most numbers that one stretch of steps holds at a time."""
WIDE = 20_000
"""With this much work per step, a plain loop beats the scan, which does k times more."""


def _reduce(x: Tensor, axis: int, hard: bool) -> Tensor:
    peak = x.amax(axis, keepdim=True)
    total = peak if hard else peak + (x - peak).clamp_(min=-700).exp_().sum(axis, keepdim=True).log_()
    return total.squeeze(axis)


def scan(message: Tensor, steps: Tensor, hard: bool) -> Tensor:
    """From a message [state, 1, batch], the message after each of `steps` [from, to, step, batch]."""
    k, _, n, batch = steps.shape
    messages = steps.new_empty(k, n, batch)
    if n <= 2 or k**3 * batch > WIDE:
        for t in range(n):
            message = messages[:, t : t + 1] = _reduce(message[:, None] + steps[:, :, t : t + 1], 0, hard)
        return messages
    # Join the steps in pairs, solve that half-length chain, and fill in the messages between.
    pairs = _reduce(steps[:, :, None, 0 : n - 1 : 2] + steps[None, :, :, 1::2], 1, hard)
    messages[:, 1::2] = scan(message, pairs, hard)
    before = torch.cat([message, messages[:, 1 : n - 1 : 2]], 1)
    messages[:, ::2] = _reduce(before[:, None] + steps[:, :, ::2], 0, hard)
    return messages


@dataclass
class Chain(Latents):
    """One latent over the steps of several sequences. Each sequence is a unit."""

    lengths: Tensor
    lead_in: bool = False
    """Whether each sequence begins with an unobserved step, as Pyro's `DiscreteHMM` does."""
    compiled: bool = False

    @property
    def name(self) -> str:
        return next(iter(self.latents))

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor:
        return self._count(has_value[2]) if has_value else self.lengths

    def _count(self, steps: Tensor) -> Tensor:
        """How many of the marked steps each sequence has."""
        ends = torch.nn.functional.pad(steps.cumsum(0), (1, 0))[self.lengths.cumsum(0)]
        return ends.diff(prepend=ends.new_zeros(1))

    def units_with(self, rows: Tensor, factor: int) -> Tensor:
        return self._count(rows) > 0

    def without_padding(self, informative: Tensor) -> tuple["Chain", Tensor]:
        """The chain cut after each sequence's last informative step, and the steps that are left."""
        seen = informative.cumsum(0)
        to_come = self.per_row(seen[self.lengths.cumsum(0) - 1], self.name) - seen + informative
        kept = (to_come > 0) | self.restarts
        latents = {self.name: self.latents[self.name]._replace(rows=int(kept.sum()))}
        return replace(self, latents=latents, lengths=self._count(kept)), kept.nonzero()[:, 0]

    @property
    def firsts(self) -> Tensor:
        """The step at which each sequence begins."""
        return self.lengths.cumsum(0) - self.lengths

    @property
    def restarts(self) -> Tensor:
        """For each step, whether a sequence begins there."""
        restarts = self.lengths.new_zeros(self.latents[self.name].rows, dtype=torch.bool)
        return restarts.index_fill_(0, self.firsts, True)

    def state_axes(self, factor: int) -> list[str]:
        return [self.name] * (2 if factor == 1 else 1)

    def shown(self, latent: str) -> Tensor:
        return ~(self.restarts & self.lead_in)

    def per_row(self, per_unit: Tensor, latent: str) -> Tensor:
        return per_unit.repeat_interleave(self.lengths)

    def _arrange(self, logs: list[Tensor], potentials: Potentials) -> tuple[Tensor, Tensor]:
        """Transitions [from, to, step or 1, batch] and emissions [state, step, batch] with the start."""
        (k, steps, _), (start, transitions, emissions) = self.latents[self.name], logs
        emissions = emissions + potentials[self.name] if potentials else emissions
        batch = max(len(start), len(transitions), len(emissions))
        start, transitions, emissions = (
            x.expand(batch, *shape).movedim(0, -1).contiguous()
            for x, shape in ((start, (k, self.units)), (transitions, (k * k, -1)), (emissions, (k, steps)))
        )
        return transitions.unflatten(0, (k, k)), emissions.index_add(1, self.firsts, start)

    def _segments(self, emissions: Tensor) -> list[slice]:
        k, steps, batch = emissions.shape
        size = max(32, SEGMENT // (batch * k * k))
        return [slice(begin, begin + size) for begin in range(0, steps, size)]

    @staticmethod
    def _moves(transitions: Tensor, restarts: Tensor, steps: slice) -> Tensor:
        """The transitions into these steps. A new sequence forgets the state before it."""
        transitions = transitions if transitions.shape[2] == 1 else transitions[:, :, steps]
        return transitions * ~restarts[steps, None]

    def _messages(self, transitions: Tensor, emissions: Tensor, restarts: Tensor, hard: bool) -> Tensor:
        """log p(observations so far, state now), up to a constant per sequence."""
        last = torch.zeros_like(emissions[:, :1])
        if self.compiled and transitions.shape[2] == 1:
            from ..fast.kernels import log_messages

            first, moves = last[:, 0].T, transitions[:, :, 0].permute(2, 0, 1)
            emitted = emissions.transpose(0, 2)
            found = log_messages(first.numpy(), moves.numpy(), emitted.numpy(), restarts.numpy(), hard)
            return torch.from_numpy(found).transpose(0, 2)
        messages = torch.empty_like(emissions)
        for steps in self._segments(emissions):
            moves = self._moves(transitions, restarts, steps)
            messages[:, steps] = scan(last, moves + emissions[:, steps], hard)
            last = messages[:, steps][:, -1:]
        return messages

    def _forward(self, transitions: Tensor, emissions: Tensor, hard: bool) -> tuple[Tensor, Tensor]:
        """The forward messages, and each sequence's log marginal [batch, sequence]."""
        forward = self._messages(transitions, emissions, self.restarts, hard)
        totals = _reduce(forward[:, self.firsts + self.lengths - 1], 0, hard)
        carried = _reduce(forward[:, self.firsts], 0, hard) - _reduce(emissions[:, self.firsts], 0, hard)
        return forward, (totals - carried).T

    def filtered(self, logs: list[Tensor]) -> Tensor:
        """p(state now | observations so far), as [batch, state, step]."""
        return self._forward(*self._arrange(logs, {}), hard=False)[0].softmax(0).movedim(-1, 0)

    def log_marginal(self, logs: list[Tensor], potentials: Potentials) -> Tensor:
        transitions, emissions = self._arrange(logs, potentials)
        steps = (self._moves(transitions, self.restarts, slice(None)) + emissions).permute(3, 2, 0, 1)
        totals = emissions.new_zeros(len(steps), self.units)
        for length in self.lengths.unique().tolist():
            chosen = (self.lengths == length).nonzero()[:, 0]
            rows = self.firsts[chosen, None] + torch.arange(length, device=chosen.device)
            totals = totals.index_copy(1, chosen, log_matrix_product(steps[:, rows])[..., 0, :].logsumexp(-1))
        return totals

    def posterior(
        self, logs: list[Tensor], potentials: Potentials, unit_weights: Tensor | None, hard: bool
    ) -> Posterior:
        transitions, emissions = self._arrange(logs, potentials)
        behind, log_marginal = self._forward(transitions, emissions, hard)
        if self.units > 1 and (log_marginal < IMPOSSIBLE / 2).any():
            # An impossible sequence would swamp the digits of the messages that pass through it.
            is_impossible = self.log_marginal(logs, potentials) < IMPOSSIBLE / 2
            emissions = emissions.masked_fill(is_impossible.T.repeat_interleave(self.lengths, 0), 0.0)
            behind, log_marginal = self._forward(transitions, emissions, hard)
            log_marginal = log_marginal.masked_fill(is_impossible, IMPOSSIBLE)
        restarts, (k, _, batch) = self.restarts, emissions.shape
        if hard:
            behind = ahead = self._best_path(transitions, behind).log()
        else:
            # The backward pass is the forward pass of the reversed chain.
            reverse = transitions.roll(-1, 2).flip(2).transpose(0, 1)
            ahead = self._messages(reverse, emissions.flip(1), restarts.roll(-1).flip(0), False).flip(1)
        weights = None if unit_weights is None else self.per_row(unit_weights, self.name)
        behind = behind.roll(1, 1)
        is_constant = transitions.shape[2] == 1
        singles, pairs = torch.empty_like(emissions), []
        for steps in self._segments(emissions):
            joint = behind[:, None, steps] + self._moves(transitions, restarts, steps) + ahead[:, steps]
            pair = normalise(joint.reshape(1, k * k, -1), hard)[1].view(k, k, -1, batch)
            pair = pair if weights is None else pair.mul_(weights[steps, None])
            singles[:, steps] = pair.sum(0)
            pair.mul_(~restarts[steps, None])
            pairs.append(pair.sum(2, keepdim=True) if is_constant else pair)
        moved = sum(pairs[1:], pairs[0]) if is_constant else torch.cat(pairs, 2)
        singles, moved = singles.movedim(-1, 0).contiguous(), moved.flatten(0, 1).movedim(-1, 0)
        return Posterior(log_marginal, [singles[..., self.firsts], moved, singles], {self.name: singles})

    def _best_path(self, transitions: Tensor, forward: Tensor) -> Tensor:
        """Viterbi's path as indicators [state, step, batch]."""
        if self.compiled and transitions.shape[2] == 1:
            from ..fast.kernels import best_path

            arrays = forward.transpose(0, 2), transitions[:, :, 0].permute(2, 0, 1), self.restarts
            path = torch.from_numpy(best_path(*(x.numpy() for x in arrays))).T
        else:
            path = self._path_by_doubling(transitions, forward)
        return torch.zeros_like(forward).scatter_(0, path[None], 1.0)

    def _path_by_doubling(self, transitions: Tensor, forward: Tensor) -> Tensor:
        """Follow the back-pointers 1, 2, 4, ... steps at a time, for all the steps at once."""
        restarts, before = self.restarts, forward.roll(1, 1)
        arrivals = (
            before[:, None, s] + self._moves(transitions, restarts, s) for s in self._segments(forward)
        )
        pointers, reach = torch.cat([x.max(0).indices for x in arrivals], 1).roll(-1, 1), 1
        while reach < int(self.lengths.max()):
            pointers[:, :-reach] = pointers[:, :-reach].gather(0, pointers[:, reach:])
            reach *= 2
        return pointers[0]
