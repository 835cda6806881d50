"""Which parameters are regression coefficients, and the ratios that they are the logarithms of."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from ..inference.core.tensors import own_autograd
from ..inference.families.linked import Linked, LogLinear
from ..inference.task import Task
from ..models import Model
from .fitted import Fitted

OF_COVARIATES = ("membership", "zero_coefficients", "transition_coefficients")
"""The zoo's sites that hold logits of the discrete latent, against its first value."""
RATIOS = {"poisson": "rate", "negative-binomial": "rate", "binomial": "odds"}


@own_autograd()
def _linked_sites(fit: Fitted, task: Task) -> dict[str, str]:
    structure, found = task.given(fit.values).traced(priors=False).read(), {}
    factors = [x for part in structure.parts for each in part.factors for x in each.factors]
    for name in structure.newton:
        own = structure.space.sites[name].cells
        kinds = {
            "rate" if isinstance(x, LogLinear) else "odds"
            for x in factors
            if isinstance(x, Linked) and ((x.affine.cells >= own.start) & (x.affine.cells < own.stop)).any()
        }
        found[name] = kinds.pop() if len(kinds) == 1 else ""
    return found


def coefficient_sites(fit: Fitted) -> dict[str, str]:
    """Each site of coefficients, with "odds" or "rate" if they are logarithms of such ratios, or else "".

    In a function of the user's own, they are those that enter a logit or a log rate linearly.
    """
    if not isinstance(fit.model, Model):
        return fit._remember("links", partial(_linked_sites, fit))
    of_response = RATIOS.get(getattr(fit.model, "family", ""), "")
    last = {site: [None, *axes][-1] for site, axes in fit.model.axes().items() if site in fit.params}
    sites = [site for site, axis in last.items() if axis in ("term", "predictor")]
    return {site: "odds" if site in OF_COVARIATES else of_response for site in sites}


def with_ratios(table: pd.DataFrame, kinds: Any, has_test: bool = True) -> pd.DataFrame:
    """A table of estimates, with each one's Wald test against 0 and, where it has a kind, its exponential."""
    with np.errstate(all="ignore"):
        if has_test:
            table = table.assign(p_value=2 * ndtr(-abs(table.estimate / table.error.where(table.error > 0))))
        table = table.assign(kind=kinds)
        ratios = np.exp(table[["estimate", "low", "high"]].where(table.kind != ""))
    return table.join(ratios.set_axis(["ratio", "ratio_low", "ratio_high"], axis=1))
