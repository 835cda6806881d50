"""Forward-backward in log space, for sequences laid end to end.

The factors are, in order: the start [state, sequence], the transitions [from × to, step] and one or more
emissions [state, step]. The transition at a sequence's first step is not used. Within this module the
short state axes come first and [step, batch] last, which is what lets torch vectorise.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor
from torch.special import entr

from ...distributions import IMPOSSIBLE, forward_messages
from ...errors import DataError
from ..core import (
    FeatureMap,
    Index,
    Latents,
    Mode,
    Posterior,
    Potentials,
    Totals,
    check_probabilities,
    normalise,
)
from ..core.latents import Wanted
from ..core.tensors import gumbel

SEGMENT = 2**19
"""The most numbers that one segment of steps holds at a time."""
EMISSIONS = 2


def _logsumexp(x: Tensor, axis: int) -> Tensor:
    """Quicker than torch's, and clear of denormal numbers."""
    peak = x.amax(axis, keepdim=True)
    return (peak + (x - peak).clamp_(min=-700).exp_().sum(axis, keepdim=True).log_()).squeeze(axis)


_REDUCE: dict[Mode, Any] = {"mean": _logsumexp, "max": torch.amax, "draw": _logsumexp}


def _places_within(lengths: Tensor) -> Tensor:
    """0, 1, 2, ... along each of several sequences, end to end."""
    return torch.arange(int(lengths.sum())) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


@dataclass
class Chain(Latents):
    """One latent over the steps of several sequences. Each sequence is a unit."""

    lengths: Tensor
    lead_in: bool = False
    """Whether each sequence begins with an unobserved step, as Pyro's `DiscreteHMM` does."""

    algorithm = "by forward-backward"
    is_sequence = True
    fewest_compiled_rows = 500
    unit_factors = 1

    def infer(
        self, logs: list[Tensor], potentials: Potentials, weights: Tensor | None, mode: Mode
    ) -> Posterior:
        transitions, emissions = self._arrange(logs, potentials)
        behind, log_marginal, emissions = self._forward_of_possible(transitions, emissions, mode)
        restarts, (k, _, batch) = self.restarts, emissions.shape
        if mode == "max":
            behind = ahead = self._best_path(transitions, behind).log()
        elif mode == "draw":  # forward filtering, backward sampling: the best way back under Gumbel noise
            behind = ahead = self._best_path(transitions, behind + gumbel(behind)).log()
        else:  # the backward pass is the forward pass of the reversed chain
            reverse = transitions.roll(-1, 2).flip(2).transpose(0, 1)
            ahead = self._messages(reverse, emissions.flip(1), restarts.roll(-1).flip(0), mode).flip(1)
        weights = None if weights is None else self.per_row(weights)
        behind, is_constant = behind.roll(1, 1), transitions.shape[2] == 1
        singles, pairs = torch.empty_like(emissions), []
        for steps in self._segments(emissions):
            joint = behind[:, None, steps] + self._moves(transitions, restarts, steps) + ahead[:, steps]
            pair = normalise(joint.reshape(1, k * k, -1), mode)[1].view(k, k, -1, batch)
            pair = pair if weights is None else pair.mul_(weights[steps, None])
            singles[:, steps] = pair.sum(0)
            pair.mul_(~restarts[steps, None])
            pairs.append(pair.sum(2, keepdim=True) if is_constant else pair)
        moved = sum(pairs[1:], pairs[0]) if is_constant else torch.cat(pairs, 2)
        singles, moved = singles.movedim(-1, 0).contiguous(), moved.flatten(0, 1).movedim(-1, 0)
        by_factor = [singles[..., self.firsts], moved, *[singles] * len(logs[EMISSIONS:])]
        return Posterior(log_marginal, by_factor, {self.name: singles})

    def filtered(self, logs: list[Tensor]) -> Tensor:
        return self._forward_of_possible(*self._arrange(logs, {}), "mean")[0].softmax(0).movedim(-1, 0)

    def _arrange(self, logs: list[Tensor], potentials: Potentials) -> tuple[Tensor, Tensor]:
        """Transitions [from, to, step or 1, batch] and emissions [state, step, batch] with the start."""
        k, (start, transitions), emissions = (
            self.states,
            logs[:EMISSIONS],
            reduce(torch.add, logs[EMISSIONS:]),
        )
        emissions = emissions + potentials[self.name] if potentials else emissions
        batch = max(len(start), len(transitions), len(emissions))
        shapes = (start, (k, self.units)), (transitions, (k * k, -1)), (emissions, (k, self.rows))
        start, transitions, emissions = (x.expand(batch, *s).movedim(0, -1).contiguous() for x, s in shapes)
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

    def _messages(self, transitions: Tensor, emissions: Tensor, restarts: Tensor, mode: Mode) -> Tensor:
        """log p(observations so far, state now), up to a constant per sequence."""
        if self.compiled and transitions.shape[2] == 1:
            from ..kernels.sums import log_messages

            moves, emitted = transitions[:, :, 0].permute(2, 0, 1).numpy(), emissions.transpose(0, 2).numpy()
            found = log_messages(moves, emitted, restarts.numpy(), mode == "max")
            return torch.from_numpy(found).transpose(0, 2)
        messages, last = torch.empty_like(emissions), torch.zeros_like(emissions[:, :1])
        for steps in self._segments(emissions):
            joint = self._moves(transitions, restarts, steps) + emissions[:, steps]
            messages[:, steps] = forward_messages(last, joint, _REDUCE[mode])
            last = messages[:, steps][:, -1:]
        return messages

    def _forward(self, transitions: Tensor, emissions: Tensor, mode: Mode) -> tuple[Tensor, Tensor]:
        """The forward messages, and each sequence's log marginal [batch, sequence]."""
        forward, total = self._messages(transitions, emissions, self.restarts, mode), _REDUCE[mode]
        carried = total(forward[:, self.firsts], 0) - total(emissions[:, self.firsts], 0)
        return forward, (total(forward[:, self.firsts + self.lengths - 1], 0) - carried).T

    def _forward_of_possible(
        self, transitions: Tensor, emissions: Tensor, mode: Mode
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`_forward`, and the emissions that it used: none for a sequence of probability 0, since its huge
        negative log would be carried along and swamp the digits of the others."""
        forward, log_marginal = self._forward(transitions, emissions, mode)
        if self.units == 1 or not (log_marginal < IMPOSSIBLE / 2).any():
            return forward, log_marginal, emissions
        no_move, no_emission = (-(x < IMPOSSIBLE / 2).to(x.dtype) for x in (transitions, emissions))
        is_impossible = self._forward(no_move, no_emission, "max")[1] < 0  # even its best path meets a zero
        emissions = emissions.masked_fill(is_impossible.T.repeat_interleave(self.lengths, 0), 0.0)
        forward, log_marginal = self._forward(transitions, emissions, mode)
        return forward, log_marginal.masked_fill(is_impossible, IMPOSSIBLE), emissions

    def _best_path(self, transitions: Tensor, forward: Tensor) -> Tensor:
        """Viterbi's path as indicators [state, step, batch]."""
        if self.compiled and transitions.shape[2] == 1:
            from ..kernels.sums import best_path

            arrays = forward.transpose(0, 2), transitions[:, :, 0].permute(2, 0, 1), self.restarts
            path = torch.from_numpy(best_path(*(x.numpy() for x in arrays))).T
        else:  # follow the back-pointers 1, 2, 4, ... steps at a time, for all the steps at once
            before = forward.roll(1, 1)
            moves = ((s, self._moves(transitions, self.restarts, s)) for s in self._segments(forward))
            arrivals = (before[:, None, steps] + move for steps, move in moves)
            pointers, reach = torch.cat([x.max(0).indices for x in arrivals], 1).roll(-1, 1), 1
            while reach < int(self.lengths.max()):
                pointers[:, :-reach] = pointers[:, :-reach].gather(0, pointers[:, reach:])
                reach *= 2
            path = pointers[0]
        return torch.zeros_like(forward).scatter_(0, path[None], 1.0)

    def kernel(self, varying: list[int]) -> Any:
        return self._compiled if varying[:1] == [EMISSIONS] else None

    def kernel_serves(self, mode: Mode, has_labels: bool) -> bool:
        return mode == "mean" and not has_labels

    def _compiled(
        self, arrays: tuple[Any, FeatureMap, Any, Any], logs: list[Tensor], weights: Any, mode: Mode
    ) -> Totals:
        from ..kernels.sums import chain_sums
        from ..kernels.threads import kernel_threads

        *_, natural, bias = arrays
        start, moves = logs[0][..., 0].numpy(), logs[1].unflatten(1, (self.states, -1))[..., 0].numpy()
        found = chain_sums(*arrays, start, moves, self.lengths.numpy(), weights, kernel_threads())
        total, counts, sums, starts, moved, is_exact = map(torch.from_numpy, found)
        is_valid = (torch.from_numpy(natural.sum((1, 2)) + bias.sum(1)) + logs[1].sum((1, 2))).isfinite()
        weights = [starts[..., None], moved.view(len(moved), -1, 1)]
        return Totals(total, weights, counts, sums, ~is_exact & is_valid)

    def by_row(self, arrays: Any, logs: list[Tensor], wanted: Wanted) -> tuple[Tensor, Tensor] | None:
        from ..kernels.sums import chain_rows

        x, features, natural, bias = arrays
        if self.states > 256 or not self.lengths.all():
            return None
        start, moves, lengths = (
            logs[0].transpose(1, 2),
            logs[1].unflatten(1, (self.states, -1))[..., 0],
            self.lengths,
        )
        each = zip(natural[:, None], bias[:, None], torch.cat([moves, start], 1).numpy(), strict=True)
        found = [
            chain_rows(x, features, own, its_bias, steps, lengths.numpy(), wanted)
            for own, its_bias, steps in each
        ]
        return torch.cat([torch.from_numpy(total) for total, _ in found]), torch.from_numpy(found[0][1])

    def free_energy(self, logs: list[Tensor], q: Tensor, weights: Tensor | None) -> Tensor | None:
        """A Markov q, from the joint of each step with the one before. A first step needs only its margin."""
        if q.dim() != 3:
            return None
        k, start, moves, emissions = self.states, logs[0][0], logs[1][0], sum(x[0] for x in logs[EMISSIONS:])
        pairs = check_probabilities(q, (self.rows, k, k), f"'{self.name}'")
        before, now = pairs.unflatten(0, (k, k)).sum(1), pairs.unflatten(0, (k, k)).sum(0)
        if not (self.restarts | ((before - now.roll(1, 1)).abs() < 1e-6).all(0)).all():
            raise DataError(
                "The pairs in q disagree on the state of a step that they share. Give one chain's pairs."
            )
        terms = (pairs * moves + entr(pairs)).sum(0) - entr(before).sum(0)
        terms[self.firsts] = (now[:, self.firsts] * start + entr(now[:, self.firsts])).sum(0)
        return ((terms + (now * emissions).sum(0)) * (1 if weights is None else self.per_row(weights))).sum()

    @property
    def name(self) -> str:
        return next(iter(self.sites))

    @cached_property
    def firsts(self) -> Tensor:
        """The step at which each sequence begins."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def restarts(self) -> Tensor:
        """For each step, whether a sequence begins there."""
        return self.lengths.new_zeros(self.rows, dtype=torch.bool).index_fill_(0, self.firsts, True)

    @property
    def work(self) -> float:
        return 40 * self.rows * self.states**2 * min(self.states, 5)

    def _of_lengths(self, lengths: Tensor) -> "Chain":
        sites = {self.name: self.sites[self.name]._replace(rows=int(lengths.sum()))}
        return replace(self, sites=sites, units=len(lengths), lengths=lengths)

    def _count(self, steps: Tensor) -> Tensor:
        """How many of the marked steps each sequence has."""
        ends = steps.cumsum(0)[self.firsts + self.lengths - 1]
        return ends.diff(prepend=ends.new_zeros(1))

    def take(self, units: Index) -> tuple[Latents, Index]:
        lengths = self.lengths[units]
        rows = self.firsts[units].repeat_interleave(lengths) + _places_within(lengths)
        return self._of_lengths(lengths), rows

    def windows(self, length: int) -> tuple[Latents, Tensor]:
        counts = -(-self.lengths // length)
        sequence = torch.repeat_interleave(counts)
        left = self.lengths[sequence] - _places_within(counts) * length
        return self._of_lengths(left.clamp(max=length)), sequence

    def without_padding(
        self, has_value: dict[int, Tensor], labelled: dict[str, Tensor]
    ) -> tuple[Latents, Index]:
        counts = reduce(torch.logical_or, [*labelled.values(), *has_value.values()])
        so_far = counts.cumsum(0)
        kept = (self.per_row(so_far[self.firsts + self.lengths - 1]) > so_far) | counts | self.restarts
        if kept.all():
            return self, slice(None)
        return self._of_lengths(self._count(kept)), kept.nonzero()[:, 0]

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor:
        return self._count(reduce(torch.logical_or, has_value.values())) if has_value else self.lengths

    def units_with(self, rows: Tensor, factor: int) -> Tensor:
        return self._count(rows) > 0

    def by_unit(self, per_row: Tensor) -> Tensor:
        return torch.segment_reduce(per_row[0].expand(self.rows), "sum", lengths=self.lengths)[None]

    def per_row(self, per_unit: Tensor, latent: str | None = None) -> Tensor:
        return per_unit.repeat_interleave(self.lengths)

    def state_axes(self, factor: int) -> list[str]:
        return [self.name] * (2 if factor == 1 else 1)

    def shown(self, latent: str) -> Tensor | slice:
        return ~self.restarts if self.lead_in else slice(None)
