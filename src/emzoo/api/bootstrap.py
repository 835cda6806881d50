"""The parametric bootstrap test of k components against more (McLachlan, 1987).

The usual chi-squared law does not hold for mixtures, so the statistic's null distribution is simulated.
"""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..display.progress import progress_bar
from ..errors import DataError, FitWarning, ModelError
from ..inference.core.tensors import own_autograd
from ..inference.methods import maximum_likelihood
from ..inference.reading import tracing
from ..inference.reading.layout import stem
from ..inference.reading.simulating import observing, simulate
from ..inference.task import Options, Task
from ..inputs import arguments_of, prepare
from ..results.several import LEVEL
from ..results.units import Units
from .fitted import Fit
from .fitting import run, split_options

FEWEST_REPLICATES = round(1 / LEVEL) - 1
STARTS = 16


class LikelihoodRatioTest(NamedTuple):
    """What `likelihood_ratio_test` returns."""

    statistic: float
    """Twice the gain in log likelihood."""
    p_value: float
    simulated: np.ndarray
    """The statistic in each data set drawn from the smaller model."""


def check_test(replicates: int, method: str) -> None:
    """Refuse a test that cannot reject: the p-value is never below 1 / (1 + replicates)."""
    if not isinstance(replicates, numbers.Integral) or replicates < FEWEST_REPLICATES:
        raise ModelError(
            f"replicates is {replicates!r}, but with fewer than {FEWEST_REPLICATES} the p-value can never "
            f"reach {LEVEL:.0%}. Give a whole number of at least {FEWEST_REPLICATES}, such as 99."
        )
    if method != "em":
        raise ModelError.of(
            "The test compares maximum likelihoods, so it needs {option:method='em'}, not '{method}'.",
            method=method,
        )


def _spelt_out(smaller: Fit, larger: Fit) -> list[Task]:
    """Each model's task, with a row for each copy of a weighted one, so that it is drawn anew."""
    first, _ = both = [Units(fit) for fit in (smaller, larger)]
    if first.task.labels is not None or first.counts is None:
        raise ModelError.of(
            "The bootstrap test draws whole rows with equal chances, so it takes no labels, sampling "
            "weights or fractional frequencies. Use {option:by='cv'} or 'bic'."
        )
    if all(units.are_separable and len(units) == len(first) for units in both):
        return [units.take(first.order.repeat(first.counts[first.order])) for units in both]
    if (first.counts > 1).any():
        raise ModelError("The bootstrap test cannot repeat these units by their weights. Pass each copy.")
    return [units.task for units in both]


def _check_nested(smaller: Fit, larger: Fit, tasks: list[Task]) -> None:
    if larger.n_params <= smaller.n_params:
        raise ModelError("The test needs the models in order, from smaller to larger.")
    first, second = (
        {name: tuple(x.shape) for name, x in simulate(task.program, task.args, fit.values, 0).items()}
        for fit, task in zip((smaller, larger), tasks, strict=True)
    )
    if first != second:
        raise ModelError.of(
            "The test gives one model's draws to the other, but they observe the sites {first} and "
            "{second}. Give those the same names and shapes, or use {option:by='cv'}.",
            first=first,
            second=second,
        )


def bootstrap(
    smaller: Fit, larger: Fit, options: Options, replicates: int, progress: bool | None = False
) -> LikelihoodRatioTest:
    """Refit both models to data drawn from the smaller one's fit, with the `options` that made the fits.

    Both models could be fitted to the data, so a replicate to which one cannot is drawn again.
    """
    tasks = _spelt_out(smaller, larger)
    _check_nested(smaller, larger, tasks)
    simulated: list[float] = []
    failures = 0
    with (
        progress_bar("bootstrap", progress, replicates, "replicates") as on_step,
        tasks[0].on_its_cores(),
        tasks[0].read_once() as tasks[0],
        tasks[1].read_once() as tasks[1],
    ):
        while len(simulated) < replicates:
            seed = options.seed + len(simulated) + failures
            drawn = simulate(tasks[0].program, tasks[0].args, smaller.values, seed)
            try:
                null, other = (
                    maximum_likelihood(dataclasses.replace(t, program=observing(t.program, drawn)), options)
                    for t in tasks
                )
            except DataError as error:
                if (failures := failures + 1) > replicates:
                    raise DataError.of(
                        "Most data sets drawn from {smaller} cannot be fitted by both it and {larger}, so "
                        "there is no test. Use {option:by='bic'}. The last failed thus: {cause}",
                        smaller=smaller.name,
                        larger=larger.name,
                        cause=error.message,
                    ) from None
                continue
            simulated.append(max(0.0, 2 * (other - null)))
            on_step()
    if failures:
        message = f"{failures} of the bootstrap's replicates could not be fitted, and were drawn again."
        warnings.warn(message, FitWarning, stacklevel=3)
    statistic = max(0.0, 2 * (larger.log_likelihood - smaller.log_likelihood))
    p_value = (1 + sum(x >= statistic - 1e-6 for x in simulated)) / (1 + replicates)
    return LikelihoodRatioTest(statistic, p_value, np.array(simulated))


@own_autograd()
def _with_own_latents(task: Task) -> Task:
    """The smaller model may lack a latent that `integrate` names: it is often the thing under test."""
    if not task.integration.sites:
        return task
    names = tracing.run(task.program, task.args, {}, None).statements
    own = {*names, *map(stem, names)} & {*task.integration.sites}
    return dataclasses.replace(task, integration=task.integration._replace(sites=sorted(own)))


def likelihood_ratio_test(
    smaller: Callable[..., Any],
    larger: Callable[..., Any],
    *data: Any,
    replicates: int = 99,
    sample_weight: Any = None,
    weight_type: str | None = None,
    missing: Any = None,
    integrate: Any = None,
    fixed: Mapping[str, Any] | None = None,
    starts: int | None = STARTS,
    progress: bool | None = None,
    **options: Any,
) -> LikelihoodRatioTest:
    """Test whether the larger model fits better than chance would let it. The real data and every replicate
    get the same search. Other options and keywords are as for `fit`.

    >>> import emzoo
    >>> from emzoo.models import PoissonMixture
    >>> deaths = emzoo.datasets.load("london-deaths")
    >>> emzoo.likelihood_ratio_test(PoissonMixture(1), PoissonMixture(2), deaths, replicates=19).p_value
    0.05
    """
    check_test(replicates, options.pop("method", None) or "em")
    settings, keywords = split_options(options | {"starts": starts})
    data, fits = arguments_of(data, keywords), list[Fit]()
    for model in (smaller, larger):
        binding, task = prepare(
            model, data, fixed, sample_weight, weight_type=weight_type, missing=missing, integrate=integrate
        )
        task = task if fits else _with_own_latents(task)
        fits.append(run(binding, task, data, "em", settings))
    return bootstrap(fits[0], fits[1], settings, replicates, progress)
