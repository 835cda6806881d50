"""Random effects: sites whose cell the data choose, as in `b[group]`, and whose law a free parameter sets."""

import itertools

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Values
from ..core.tensors import generator, uniform
from .probes import FAILURES, mild_probes
from .structure import Structure

MOST_SPREAD_CELLS = 16


class _Probe:
    """The program at a generic point, with the log densities of its observed sites."""

    def __init__(self, structure: Structure) -> None:
        self.runner, self.space = structure.runner, structure.space
        self.values = mild_probes(self.runner, self.space, self.space.restore(structure.typical))[0].values
        self.leaves = {name: x.clone().requires_grad_() for name, x in self.values.items()}
        with torch.enable_grad():
            self.trace = self.runner.trace(self.leaves)
            self.logs = self._logs(self.leaves)

    def _logs(self, values: Values) -> list[Tensor]:
        return [term.logs() for term in self.runner.terms(values).values() if term.role != "parameter"]

    def _gradient(self, total: Tensor) -> Values:
        found = torch.autograd.grad(total, [*self.leaves.values()], retain_graph=True, allow_unused=True)
        return {name: x.nan_to_num() for name, x in zip(self.leaves, found, strict=True) if x is not None}

    def _scores(self, seed: int) -> Values:
        """The gradient of a randomly weighted sum of the log densities."""
        with torch.enable_grad():
            weighted = [(x * uniform(generator(seed), *x.shape)).sum() for x in self.logs]
            return self._gradient(torch.stack(weighted).sum())

    def parents(self, name: str) -> list[str]:
        """The other sites that a site's prior depends on."""
        site = self.trace.statements[name]
        with torch.enable_grad():
            logs = site.distribution.log_prob(site.value.detach())
            return list(self._gradient(logs.sum())) if logs.requires_grad else []

    def is_chosen_by_data(self, name: str) -> bool:
        """Whether two of its cells serve different rows, or its plate holds observations, under any state."""
        used = self._scores(0).get(name, torch.zeros(1)).flatten().nonzero()[:, 0].tolist()
        plates = self.trace.statements[name].plates.keys()
        has_plate = any(plates & site.plates.keys() for site in self.trace.having("observed"))
        served = []
        for cell in dict.fromkeys(used[:2] + used[len(used) // 2 :][:1] + used[-2:]):
            moved = self.values[name].clone()
            moved.view(-1)[cell] *= 0.9
            changes = [
                x != y for x, y in zip(self.logs, self._logs(self.values | {name: moved}), strict=True)
            ]
            if not all(x.any(0).equal(x.all(0)) for x in changes):
                return False  # a latent chooses it
            served.append(torch.cat([x.any(0) for x in changes]))
        is_apart = any(not (x & y).any() for x, y in itertools.combinations(served, 2))
        return len(served) > 1 and (has_plate or is_apart)

    def multiplier(self, name: str, others: list[str]) -> str | None:
        """A smaller site that can do to every density what rescaling this one does."""
        size = self.values[name].numel()
        scores = [self._scores(seed) for seed in range(min(size // 2, MOST_SPREAD_CELLS) + 2)]
        rescaling = torch.stack([(each[name] * self.values[name]).sum() for each in scores])[:, None]
        for other in others:
            if other in scores[0] and self.values[other].numel() <= len(scores) - 2:
                slopes = torch.stack([each[other].flatten() for each in scores])
                left = rescaling - slopes @ torch.linalg.pinv(slopes) @ rescaling
                if left.norm() < 1e-8 * rescaling.norm():
                    return other
        return None


def random_effects(structure: Structure) -> dict[str, str]:
    """Each random effect, with a parameter that sets its law."""
    space, gradient = structure.space, structure.gradient
    free = [name for name in space.sites if not space.is_fixed(name)]
    only_in_priors = [name for name in free if name not in structure.used]
    suspects = [
        name
        for name in free
        if name in structure.used and space.sites[name].has_prior and space.sites[name].shape.numel() > 1
        if only_in_priors or (name in gradient and len(gradient) > 1 and space.sites[name].side == 1)
    ]
    found: dict[str, str] = {}
    try:
        probe = _Probe(structure) if suspects else None
        for name in suspects:
            assert probe is not None
            if probe.is_chosen_by_data(name):
                parents = [other for other in probe.parents(name) if other in only_in_priors]
                parent = parents[-1] if parents else probe.multiplier(name, [x for x in free if x != name])
                found |= {name: parent} if parent else {}
    except FAILURES:  # a program that cannot be probed there
        pass
    return found


def check_no_effects(structure: Structure) -> None:
    """Maximising over a random effect, in place of integrating it out, says nothing true of its spread."""
    for name, parent in random_effects(structure).items():
        raise ModelError.of(
            "'{site}' is a random effect: the data choose its cell, and '{parent}' sets its law. It "
            "must be integrated out, which this method cannot do. Use {option:method='svi'} or "
            "'nuts', or hold '{parent}' with fixed=.",
            site=name,
            parent=parent,
        )
