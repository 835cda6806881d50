"""The numbers by which a paper compares models: criteria, entropy and the fit to a table."""

import math
from functools import partial

from ..inference.core.tensors import own_autograd
from ..inference.queries import Fixed
from ..inference.task import Task
from .classification import classification
from .contingency import table_statistics
from .fitted import Fitted


@own_autograd()
def _from_the_rows(fit: Fitted, site: str | None, task: Task) -> dict[str, float]:
    model, found = Fixed(task, fit.values), {"relative_entropy": math.nan, "smallest_class": math.nan}
    if site is not None or len(model.problem.latents) == 1:
        classes = classification(fit, task, site, model)
        found = {"relative_entropy": classes.relative_entropy, "smallest_class": float(classes.shares.min())}
    return found | table_statistics(fit, task, model)


def criteria(fit: Fitted) -> dict[str, float]:
    """Those that need no rows. `sabic` is Sclove's (1987), and `caic` is Bozdogan's (1987)."""
    sabic = fit.n_params * math.log((fit.n_rows + 2) / 24) - 2 * fit.log_likelihood
    return {"aic": fit.aic, "bic": fit.bic, "sabic": sabic, "caic": fit.bic + fit.n_params}


def goodness(fit: Fitted, site: str | None = None) -> dict[str, float]:
    """See `Fit.goodness`."""
    if math.isnan(fit.log_likelihood):  # its latents are not integrated out
        return criteria(fit) | dict.fromkeys(["icl", "relative_entropy", "smallest_class"], math.nan)
    name = "goodness" if site is None else f"goodness of {site}"
    return criteria(fit) | {"icl": fit.icl} | fit._remember(name, partial(_from_the_rows, fit, site))
