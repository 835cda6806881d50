"""Three of the zoo's models, as a Pyro user might write them."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch.distributions import constraints


def users_mixture(k: int, columns: int) -> Callable[[torch.Tensor], None]:
    """A Gaussian mixture as a Pyro user might write it: other names, `pyro.param`, a Cholesky factor."""

    def model(data: torch.Tensor) -> None:
        shares = pyro.param("shares", torch.ones(k) / k, constraint=constraints.simplex)
        centres = pyro.param("centres", torch.zeros(k, columns))
        roots = pyro.param("roots", torch.eye(columns).repeat(k, 1, 1), constraint=constraints.lower_cholesky)
        with pyro.plate("data", len(data)):
            group = pyro.sample("group", dist.Categorical(shares))
            pyro.sample("obs", dist.MultivariateNormal(centres[group], scale_tril=roots[group]), obs=data)

    return model


def users_zero_inflated(x: torch.Tensor, y: torch.Tensor) -> None:
    zeros, counts = (pyro.param(name, torch.zeros(x.shape[1])) for name in ("zeros", "counts"))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=x @ zeros))
        pyro.sample("y", dist.Poisson((1 - z) * (x @ counts).exp()), obs=y)


def users_latent_class(x: torch.Tensor, answers: torch.Tensor) -> None:
    membership = pyro.param("membership", torch.zeros(x.shape[1], 2))
    probs = pyro.param("probs", torch.ones(3, answers.shape[1], 4) / 4, constraint=constraints.simplex)
    with pyro.plate("rows", len(answers)):
        z = pyro.sample("z", dist.Categorical(logits=torch.nn.functional.pad(x @ membership, (1, 0))))
        pyro.sample("answers", dist.Categorical(probs[z]).to_event(1), obs=answers)
