"""The directions along which the coefficients of logits and log rates could grow for ever at no cost."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.tensors import FLOAT, outer
from ..problem import Problem
from ..updates.newton import Newton

SEPARATED = 1e-4
"""Rows' worth of curvature, below which a direction's probabilities or rates have all but reached 0."""


class Separation(NamedTuple):
    """Every tensor is over the cells of a parameter vector."""

    directions: Tensor  # [direction, cell]
    moving: Tensor  # the cells that take part
    excess: Tensor  # how far the vector has gone along them, from where the logits are least


def find_separation(problem: Problem, vector: Tensor) -> Separation:
    found = Separation(vector[None][:0], torch.zeros(len(vector), dtype=torch.bool), torch.zeros_like(vector))
    if not problem.structure.newton:
        return found
    newton = problem.planned(Newton)
    _, curvature, gram = (x[0] for x in newton.system(vector[None], problem.expect_at(vector)))
    scale = gram.diagonal().clamp(min=1e-300).rsqrt()
    values, axes = torch.linalg.eigh(gram * outer(scale, scale))
    whiten = (axes * values.rsqrt())[:, values > 1e-10]
    shares, turn = torch.linalg.eigh(whiten.T @ (curvature * outer(scale, scale)) @ whiten)
    scaled = (whiten @ turn[:, shares * problem.n_observations < SEPARATED * problem.unit_weight]).T
    own, moves = scaled * scale, scaled.norm(dim=0)
    found.moving[newton.cells] = moves > 0.05 * moves.max()
    found.excess[newton.cells] = own @ gram @ vector[newton.cells] @ own
    directions = torch.zeros(len(own), len(vector), dtype=FLOAT).index_copy_(1, newton.cells, own)
    return found._replace(directions=directions)
