"""F(q, θ) = E_q log p(x, z | θ) + H(q), for any q over the latents."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.special import entr

from ..distributions import IMPOSSIBLE, safe_log
from ..errors import DataError
from .latents.chain import Chain
from .latents.mixture import Mixture
from .parts import Part
from .posing import choose_latent
from .queries import Fixed
from .tensors import own_autograd


def _holds_probabilities(q: Tensor) -> bool:
    return bool((q >= 0).all() and ((q.flatten(1).sum(1) - 1).abs() < 1e-6).all())


def _checked(q: Tensor | None, shape: tuple[int, ...], name: str) -> Tensor:
    """q as [state, row]."""
    if q is None or q.shape != shape or not _holds_probabilities(q):
        raise DataError(f"q for {name} must have shape {shape}, with each row a set of probabilities.")
    return q.flatten(1).T


def _row_weights(part: Part, latent: str) -> Tensor | float:
    return 1.0 if part.weights is None else part.latents.per_row(part.weights, latent)


def _independent(part: Part, logs: list[Tensor], q: Mapping[str, Tensor]) -> Tensor:
    guesses, entropies = {}, []
    for name, (size, rows, steps) in part.latents.latents.items():
        own = q.get(name)
        if steps and own is not None and own.dim() == 3:  # [row, step, value], and a loop's rows go by step
            own = own.transpose(0, 1).flatten(0, 1)
        own = _checked(own, (rows, size), f"'{name}'")
        guesses[name] = safe_log(own)[None]
        entropies.append((entr(own) * _row_weights(part, name)).sum())
    # With the model's own densities left out, the posterior is q itself.
    flat = [torch.zeros_like(x) for x in logs]
    weights = part.latents.posterior(flat, guesses, part.weights, hard=False).weights
    return torch.stack(entropies + [(x * w).sum() for x, w in zip(logs, weights, strict=True)]).sum()


def _joint(part: Part, logs: list[Tensor], q: Tensor) -> Tensor:
    own = _checked(q, (part.rows, *(x.size for x in part.latents.latents.values())), "the joint latent")
    return part.total((own * sum(logs[1:], logs[0]) + entr(own)).sum(1))[0]


def _markov(part: Part, chain: Chain, logs: list[Tensor], q: Tensor) -> Tensor:
    """A Markov q, from the joint of each step with the one before. A first step needs only its margin."""
    k, (start, moves, emissions) = part.states, (x[0] for x in logs)
    pairs = _checked(q, (part.rows, k, k), f"'{chain.name}'")
    before, now = pairs.unflatten(0, (k, k)).sum(1), pairs.unflatten(0, (k, k)).sum(0)
    if not (chain.restarts | ((before - now.roll(1, 1)).abs() < 1e-6).all(0)).all():
        raise DataError(
            "The pairs in q disagree on the state of a step that they share. Give one chain's pairs."
        )
    terms = (pairs * moves + entr(pairs)).sum(0) - entr(before).sum(0)
    terms[chain.firsts] = (now[:, chain.firsts] * start + entr(now[:, chain.firsts])).sum(0)
    return ((terms + (now * emissions).sum(0)) * _row_weights(part, chain.name)).sum()


@own_autograd()
def free_energy_of(model: Fixed, q: Tensor | Mapping[str, Tensor]) -> float:
    """The sum over the model's parts. `emzoo.free_energy` gives the shapes that q may have."""
    total, latents = 0.0, model.problem.latents
    for part in model.problem.parts:
        logs, own = part.logs(model.point, {}), part.latents
        is_whole = isinstance(q, Tensor) and own.latents == latents
        if isinstance(q, Tensor) and is_whole and isinstance(own, Mixture):
            total += float(_joint(part, logs, q))
        elif isinstance(q, Tensor) and is_whole and isinstance(own, Chain) and q.dim() == 3:
            total += float(_markov(part, own, logs, q))
        else:
            by_site = q if isinstance(q, Mapping) else {choose_latent(latents, None, "a dict as q"): q}
            total += float(_independent(part, logs, by_site))
    return total if total > IMPOSSIBLE / 1e20 else -float("inf")
