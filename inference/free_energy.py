"""F(q, θ) = E_q log p(x, z | θ) + H(q), for any q over the latents."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.special import entr

from ..distributions import IMPOSSIBLE, safe_log
from .core import Part, check_probabilities
from .core.tensors import own_autograd
from .labelling import choose_latent
from .queries import Fixed


def _independent(part: Part, logs: list[Tensor], q: Mapping[str, Tensor]) -> Tensor:
    guesses, entropies = {}, []
    for name, (size, rows, steps) in part.latents.sites.items():
        own = q.get(name)
        if steps and own is not None and own.dim() == 3:  # [row, step, value], and a loop's rows go by step
            own = own.transpose(0, 1).flatten(0, 1)
        own = check_probabilities(own, (rows, size), f"'{name}'")
        guesses[name] = safe_log(own)[None]
        entropies.append((entr(own) * part.latents.per_row(part.unit_weights, name)).sum())
    # With the model's own densities left out, the posterior is q itself.
    flat = [torch.zeros_like(x) for x in logs]
    weights = part.latents.infer(flat, guesses, part.weights, "mean").weights
    return torch.stack(entropies + [(x * w).sum() for x, w in zip(logs, weights, strict=True)]).sum()


@own_autograd()
def free_energy_of(model: Fixed, q: Tensor | Mapping[str, Tensor]) -> float:
    """The sum over the model's parts. `emzoo.free_energy` gives the shapes that q may have."""
    total, latents = 0.0, model.problem.latents
    for part in model.problem.parts:
        logs, found = part.logs(model.point), None
        if isinstance(q, Tensor) and part.latents.sites == latents:
            found = part.latents.free_energy(logs, q, part.weights)
        if found is None:
            by_site = q if isinstance(q, Mapping) else {choose_latent(latents, None, "a dict as q"): q}
            found = _independent(part, logs, by_site)
        total += float(found)
    return total if total > IMPOSSIBLE / 1e20 else -float("inf")
