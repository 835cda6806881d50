"""A variational fit's q, site by site, as torch distributions."""

import dataclasses

import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ..errors import ModelError
from ..inference.algorithms.marginals import distribution
from ..inference.core.tensors import own_autograd
from ..inference.latents.admixture import Admixture
from ..inference.queries import Fixed
from .records import FitRecord


def _of_latents(fit: FitRecord) -> dict[str, Distribution]:
    """The mean-field E-step at the estimates."""
    if fit.task is None:
        raise ModelError("A saved fit does not keep its data, which the q of 'vem' is about. Fit it again.")
    model = Fixed(dataclasses.replace(fit.task, mean_field=True), fit.values)
    model.problem = problem = model.problem.with_mean_field()
    if isinstance(shares := problem.variational, Admixture):
        mean, deviation = model.moments(shares.name)
        return {shares.name: dist.Dirichlet(mean * (mean * (1 - mean) / deviation**2 - 1))}
    found: dict[str, Distribution] = {
        name: dist.Categorical(model.probabilities(name)) for name in problem.latents
    }
    return found | {
        name: dist.Normal(*model.moments(name), validate_args=False) for name in problem.structure.variables
    }


@own_autograd()
def posterior(fit: FitRecord) -> dict[str, Distribution]:
    """See `Fit.posterior`."""
    if fit.method == "vem":
        return {name: dist.Delta(x) for name, x in fit.values.items()} | _of_latents(fit)
    if fit.draws is None:
        raise ModelError.of(
            "'{method}' has no posterior. Fit with {option:method='vb'}, 'vem' or 'svi'.", method=fit.method
        )
    draws = {name: torch.tensor(x).flatten(0, 1) for name, x in fit.draws.items()}
    return {name: distribution(fit.marginals.get(name), x) for name, x in draws.items()}
