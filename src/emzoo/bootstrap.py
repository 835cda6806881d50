"""The parametric bootstrap test of k components against more (McLachlan, 1987).

The usual chi-squared law does not hold for mixtures, so the statistic's null distribution is simulated.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .errors import DataError, ModelError
from .fitted import Fit
from .fitting import run
from .inference.methods import maximum_likelihood
from .inference.reading.tracing import observing, simulate
from .inference.search.subsample import slice_rows
from .inference.task import Options, Task
from .inputs import prepare
from .progress import progress_bar

STARTS = 16


class LikelihoodRatioTest(NamedTuple):
    """What `likelihood_ratio_test` returns."""

    statistic: float
    """Twice the gain in log likelihood."""
    p_value: float
    simulated: np.ndarray
    """The statistic in each data set drawn from the smaller model."""


def _spelt_out(task: Task) -> Task:
    """Each copy of a weighted row is drawn anew."""
    if task.labels is not None or (task.weights is not None and (task.weights != task.weights.round()).any()):
        raise ModelError("The bootstrap test takes no labels, and only whole-number weights. Use by='bic'.")
    if task.weights is None:
        return task
    rows = torch.arange(len(task.weights)).repeat_interleave(task.weights.long())
    return dataclasses.replace(task, args=slice_rows(task.args, rows, len(task.weights)), weights=None)


def bootstrap(
    smaller: Fit, larger: Fit, options: Options, replicates: int, progress: bool | None = False
) -> LikelihoodRatioTest:
    """Refit both models to data drawn from the smaller one's fit."""
    if smaller.method != "em" or larger.n_params <= smaller.n_params or replicates < 1:
        raise ModelError(
            "The test needs method='em', at least 1 replicate, and the models from smaller to larger."
        )
    tasks = [_spelt_out(fit.task_for(())) for fit in (smaller, larger)]
    quick, simulated = options.but(starts=options.starts or STARTS, tol=options.tol or 1e-4), []
    with progress_bar("bootstrap", progress, replicates, "replicates") as on_step:
        for number in range(replicates):
            drawn = simulate(tasks[0].program, tasks[0].args, smaller.values, options.seed + number)
            try:
                null, other = (
                    maximum_likelihood(dataclasses.replace(t, program=observing(t.program, drawn)), quick)
                    for t in tasks
                )
                simulated.append(max(0.0, 2 * (other - null)))
            except DataError:  # the replicate does not support the larger model at all
                simulated.append(0.0)
            on_step()
    statistic = max(0.0, 2 * (larger.log_likelihood - smaller.log_likelihood))
    p_value = (1 + sum(x >= statistic - 1e-6 for x in simulated)) / (1 + replicates)
    return LikelihoodRatioTest(statistic, p_value, np.array(simulated))


def likelihood_ratio_test(
    smaller: Callable[..., Any],
    larger: Callable[..., Any],
    *data: Any,
    replicates: int = 99,
    sample_weight: Any = None,
    starts: int = STARTS,
    seed: int = 0,
    progress: bool | None = None,
) -> LikelihoodRatioTest:
    """Test whether the larger model fits better than chance would let it. The real data and every replicate
    get the same search.

    >>> import emzoo
    >>> from emzoo.models import PoissonMixture
    >>> deaths = emzoo.datasets.load("london-deaths")
    >>> emzoo.likelihood_ratio_test(PoissonMixture(1), PoissonMixture(2), deaths, replicates=9).p_value
    0.1
    """
    options = Options(starts=starts, seed=seed)
    first, second = (
        run(*prepare(m, data, None, sample_weight), data, "em", options) for m in (smaller, larger)
    )
    return bootstrap(first, second, options, replicates, progress)
