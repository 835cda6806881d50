"""Whole default calls with continuous latents, against their peers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from timing import heading, row, timed

import emzoo
from emzoo import models


def groups(count: int) -> pd.DataFrame:
    """So many of 20 rows, each with an intercept and a slope of its own."""
    random, group = np.random.default_rng(0), np.arange(count).repeat(20)
    x, effects = random.normal(size=len(group)), random.normal(size=(count, 2)) @ [[1, 0.3], [0, 0.5]]
    y = 1 + effects[group, 0] + (2 + effects[group, 1]) * x + random.normal(size=len(group))
    return pd.DataFrame({"y": y, "x": x, "group": group})


def factors(rows: int) -> np.ndarray:
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 50))
    x *= random.uniform(0.5, 2, 50)
    x += random.normal(size=(rows, 5)) @ random.normal(size=(5, 50))
    return x


def level(steps: int) -> np.ndarray:
    random = np.random.default_rng(0)
    return 0.3 * random.normal(size=steps).cumsum() + random.normal(size=steps)


def against(
    name: str,
    target: int,
    ours: Callable[[], Any],
    peer: str,
    theirs: Callable[[], Any],
    height: Callable[[Any], float],
) -> None:
    """`height` is the log likelihood of the peer's result."""
    (seconds, fit), (other, result) = timed(ours), timed(theirs, 1)
    gain = fit.log_likelihood - height(result)
    row(name, f"{seconds:.2f} s", f"{peer} {other:.2f} s", f"{other / seconds:.1f}", target, f"{gain:z.3f}")


def continuous() -> None:
    from sklearn.decomposition import FactorAnalysis
    from statsmodels.formula.api import mixedlm
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    heading("whole default call", "emzoo", "peer", "faster by", "target", "our log likelihood less theirs")
    table, x, y = groups(2000), factors(200_000), level(200_000)
    against(
        "MixedModel, 2,000 groups of 20, random slopes",
        10,
        lambda: emzoo.fit(models.MixedModel("y ~ x", "group", "~ x"), table),
        "statsmodels",
        lambda: mixedlm("y ~ x", table, groups="group", re_formula="~ x").fit(reml=False),
        lambda peer: peer.llf,
    )
    against(
        "FactorAnalysis, 200,000 × 50, 5 factors",
        10,
        lambda: emzoo.fit(models.FactorAnalysis(5), x),
        "scikit-learn",
        lambda: FactorAnalysis(5).fit(x),
        lambda peer: peer.score(x) * len(x),
    )

    def kalman() -> Any:
        peer = UnobservedComponents(y, "local level", loglikelihood_burn=0)
        peer.initialize_known(np.zeros(1), 1e6 * np.eye(1))
        return peer.fit(disp=False)

    against(
        "LocalLevel, 200,000 steps",
        5,
        lambda: emzoo.fit(models.LocalLevel(0.0, 1e6), y),
        "statsmodels",
        kalman,
        lambda peer: peer.llf_obs.sum(),
    )
