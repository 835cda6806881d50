"""A gamma, inverse-gamma or beta latent whose posterior is of its own family, as beside Poisson counts.

In its unconstrained coordinate u, the log joint is then c + a S(u) + b T(u). Three nodes give a, b and c,
and weights that match E S and E T make every expectation of the M-step exact. Some are negative.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..core.tensors import FLOAT
from .nodes import ByNodes, LogJoint, Nodes

Pair = tuple[Tensor, Tensor]


class Shape(NamedTuple):
    """A density exp(a S(u) + b T(u)). It may take u relative to a `centre`, which keeps the digits."""

    name: str
    domain: str
    statistics: Callable[[Tensor, Tensor], Pair]  # of u and the centre
    log_normaliser: Callable[[Tensor, Tensor], Tensor]
    expectations: Callable[[Tensor, Tensor], Pair]  # of S and T
    mode: Callable[[Tensor, Tensor, Tensor], Pair]  # of a, b and the centre: the mode of u, and its spread
    moments: Callable[[Tensor, Tensor, Tensor], Pair]  # likewise: the latent's own mean and variance


def _gamma(name: str, sign: int, moments: Callable[[Tensor, Tensor, Tensor], Pair]) -> Shape:
    return Shape(
        name,
        "positive",
        lambda u, centre: (sign * (u - centre), -(sign * (u - centre)).expm1()),
        lambda a, b: a.lgamma() - a * b.log() + b,
        lambda a, b: (a.digamma() - b.log(), 1 - a / b),
        lambda a, b, centre: (centre + sign * (a / b).log(), a.rsqrt()),
        moments,
    )


def _inverse_moments(a: Tensor, b: Tensor, centre: Tensor) -> Pair:
    mean = b * centre.exp() / (a - 1).clamp(min=0)
    return mean, mean.square() / (a - 2).clamp(min=0)


SHAPES = [
    _gamma("gamma", 1, lambda a, b, centre: (a / b * centre.exp(), a * (centre.exp() / b).square())),
    _gamma("inverse gamma", -1, _inverse_moments),
    Shape(
        "beta",
        "unit",
        lambda u, _: (logsigmoid(u), logsigmoid(-u)),
        lambda a, b: a.lgamma() + b.lgamma() - (a + b).lgamma(),
        lambda a, b: (a.digamma() - (a + b).digamma(), b.digamma() - (a + b).digamma()),
        lambda a, b, _: ((a / b).log(), (1 / a + 1 / b).sqrt()),
        lambda a, b, _: (a / (a + b), a * b / (a + b).square() / (a + b + 1)),
    ),
]


@dataclass(kw_only=True)
class Conjugate(ByNodes):
    """Every block is one cell."""

    shape: Shape

    @property
    def algorithm(self) -> str:
        return f"exactly, by its conjugate {self.shape.name} posterior"

    def _fit(
        self, log_joint: LogJoint, centre: Tensor, spread: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Three nodes; (1, S, T) at each, as [..., block, node, 3]; the values there; and (c, a, b)."""
        nodes = centre[:, :, None] + spread[:, :, None] * torch.tensor([-1.0, 0, 1], dtype=FLOAT)[:, None]
        design = torch.stack([torch.ones_like(nodes), *self.shape.statistics(nodes, centre[:, :, None])], -1)
        values = log_joint(nodes[..., None]).mT
        return nodes, design.movedim(2, 3), values, torch.linalg.solve_ex(design.movedim(2, 3), values).result

    def holds(self, log_joint: LogJoint) -> bool:
        """Whether the same c, a and b give the log joint near the prior's centre and far from it."""
        centre = self.home[:, 0].expand(1, self.states, -1)
        coefficients = self._fit(log_joint, centre, torch.ones_like(centre))[3]
        nodes = centre[:, :, None] + torch.tensor([-9.0, -2.5, 0.3, 3, 9], dtype=FLOAT)[:, None]
        terms = torch.stack([torch.ones_like(nodes), *self.shape.statistics(nodes, centre[:, :, None])], -1)
        terms = terms * coefficients[:, :, None]
        slack = 1e-7 * (1 + terms.abs().sum(-1))
        return bool(((log_joint(nodes[..., None]) - terms.sum(-1)).abs() < slack).all())

    def rule(self, log_joint: LogJoint, batch: tuple[int, int]) -> Nodes:
        centre = self.home[:, 0].expand(*batch, -1)
        _, a, b = self._fit(log_joint, centre, torch.ones_like(centre))[3].unbind(-1)
        # Once more about the mode, from where nothing has to be extrapolated.
        centre, spread = self.shape.mode(a.clamp(min=1e-2), b.clamp(min=1e-300), centre)
        centre = centre.clamp(-12, 12) if self.shape.domain == "unit" else centre
        nodes, design, values, coefficients = self._fit(log_joint, centre, spread.clamp(0.1, 1))
        c, a, b = coefficients.unbind(-1)
        log_integral = (c + self.shape.log_normaliser(a, b)).where((a > 0) & (b > 0), torch.nan)
        expected = torch.stack([torch.ones_like(a), *self.shape.expectations(a, b)], -1)
        weights = torch.linalg.solve_ex(design.mT, expected).result

        def moments() -> Pair:
            mean, variance = self.shape.moments(a, b, centre)
            return mean[..., None], variance[..., None]

        return Nodes(
            nodes[..., None], weights.mT, log_integral, log_integral - (weights * values).sum(-1), moments
        )
