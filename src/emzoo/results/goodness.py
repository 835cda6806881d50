"""The numbers by which a paper compares models: criteria, entropy and the fit to a table."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..inference.core import Partition, count_rows
from ..inference.core.tensors import own_autograd
from ..inference.data.condensing import distinct_rows
from ..inference.data.memory import FEWEST_ROWS
from ..inference.queries import AtPoint, Fixed
from ..inference.reading.probes import FAILURES
from ..inference.task import Task
from .classification import classification
from .contingency import table_statistics
from .fitted import Fitted


def _read(fit: Fitted, task: Task) -> tuple[Task, AtPoint]:
    """Long data count each repeated row once, if that leaves the likelihood as it is."""
    problem = task.already_read(priors=False)  # for the ICL, which has tested it at these values
    if problem and (vector := problem.space.store(fit.values)).isfinite().all():
        return task, AtPoint(problem, vector)
    is_long = task.partitions is None and count_rows(task.args) >= FEWEST_ROWS
    is_by_row = all(len(x) == count_rows(task.args) for x in (task.weights, task.labels) if x is not None)
    if is_long and is_by_row and (found := distinct_rows(Partition(task.args, task.weights, task.labels))):
        (args, weights, labels, _), _ = found
        with suppress(*FAILURES, IndexError):
            model = Fixed(fewer := replace(task, args=args, weights=weights, labels=labels), fit.values)
            if math.isclose(
                model.problem.data[0].total(model.log_prob()[None]), fit.log_likelihood, rel_tol=1e-8
            ):
                return fewer, model
    return task, Fixed(task, fit.values)


@own_autograd()
def _from_the_rows(fit: Fitted, site: str | None, task: Task) -> dict[str, float]:
    (task, model), found = _read(fit, task), {"relative_entropy": math.nan, "smallest_class": math.nan}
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
