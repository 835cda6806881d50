"""Whole default calls with covariates: the zoo's model, a user's own program, and a peer."""

from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from timing import heading, row, timed
from torch.distributions import constraints

import emzoo
from emzoo.models import LatentClass, ZeroInflatedPoisson


def own_zero_inflated(x: torch.Tensor, y: torch.Tensor) -> None:
    zeros, counts = (pyro.param(name, torch.zeros(x.shape[1])) for name in ("zeros", "counts"))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=x @ zeros))
        pyro.sample("y", dist.Poisson((1 - z) * (x @ counts).exp()), obs=y)


def own_latent_class(x: torch.Tensor, answers: torch.Tensor) -> None:
    membership = pyro.param("membership", torch.zeros(x.shape[1], 2))
    probs = pyro.param("probs", torch.ones(3, answers.shape[1], 4) / 4, constraint=constraints.simplex)
    with pyro.plate("rows", len(answers)):
        z = pyro.sample("z", dist.Categorical(logits=torch.nn.functional.pad(x @ membership, (1, 0))))
        pyro.sample("answers", dist.Categorical(probs[z]).to_event(1), obs=answers)


def three_ways(name: str, zoo: tuple[Any, ...], own: tuple[Any, ...], peer: str, theirs: Any) -> None:
    """`theirs` fits the peer, and returns a function that gives its log likelihood."""
    (ours, fit), (users, same) = timed(lambda: emzoo.fit(*zoo)), timed(lambda: emzoo.fit(*own))
    other, height = timed(theirs, 2)
    assert abs(fit.log_likelihood - same.log_likelihood) < 0.01
    ratios = f"{other / ours:.1f}", 2, f"{fit.log_likelihood - height():z.3f}", f"{users / ours:.2f}"
    row(name, f"{ours:.2f} s", f"{peer} {other:.2f} s", *ratios)


def covariates() -> None:
    from statsmodels.discrete.count_model import ZeroInflatedPoisson as Statsmodels
    from stepmix.stepmix import StepMix

    ratios = "faster by", "target", "our log likelihood less theirs", "a user's program over the zoo's"
    heading("whole default call", "emzoo", "peer", *ratios)
    random, rows = np.random.default_rng(0), 200_000
    x = np.c_[np.ones(rows), random.normal(size=(rows, 4))]
    is_count = random.logistic(size=rows) > x @ [-0.7, 0.5, 0, 0.4, 0]
    y = random.poisson(np.exp(x @ [0.7, 0.3, -0.2, 0.1, 0])) * is_count
    table = pd.DataFrame(x[:, 1:], columns=list("abcd")).assign(y=y)

    def statsmodels() -> Any:
        peer = Statsmodels.from_formula("y ~ a + b + c + d", table, exog_infl=x).fit(disp=False)
        return lambda: peer.llf

    zoo = ZeroInflatedPoisson("y ~ .", covariates="~ ."), table
    three_ways(
        "zero-inflated regression, 200,000 rows", zoo, (own_zero_inflated, x, y), "statsmodels", statsmodels
    )

    voters = emzoo.datasets.load("election-party")
    party = voters[["party"]].to_numpy(float)
    codes = (
        voters.drop(columns="party").apply(lambda item: pd.factorize(item)[0]).replace(-1, np.nan).to_numpy()
    )

    def stepmix() -> Any:
        newton = {"method": "newton-raphson", "intercept": True, "lr": 1, "max_iter": 1}
        settings = {"structural": "covariate", "structural_params": newton, "progress_bar": 0}
        peer = StepMix(3, measurement="categorical_nan", n_init=10, random_state=0, **settings).fit(
            codes, party
        )
        return lambda: peer.score(codes, party) * len(codes)

    zoo, own = (
        (LatentClass(3, covariates="~ party"), voters),
        (own_latent_class, np.c_[party**0, party], codes),
    )
    three_ways("election with party, 3 classes", zoo, own, "StepMix, ten starts,", stepmix)
