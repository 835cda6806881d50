"""`fit`, and the free energy."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..display.progress import progress_bar
from ..errors import FitWarning, ModelError, option_named
from ..inference.free_energy import free_energy_of
from ..inference.methods import infer, method_named
from ..inference.queries import Fixed
from ..inference.task import Options, Task
from ..inputs import Binding, arguments_of, numbers_of, prepare
from ..inputs.deterministic import with_deterministics
from .fitted import Fit

LARGEST_COUNTS = {"starts": 10_000, "max_iter": math.inf, "batch_size": math.inf, "chains": 64}


def fit(
    model: Callable[..., Any],
    *data: Any,
    method: str | None = None,
    init: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    starts: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    accelerate: bool = True,
    sample_weight: Any = None,
    weight_type: str | None = None,
    labels: Any = None,
    missing: Any = None,
    integrate: Any = None,
    seed: int = 0,
    device: Any = None,
    progress: bool | None = None,
    guide: str | Callable[..., Any] | None = None,
    batch_size: int | None = None,
    chains: int | None = None,
    keep_path: bool = False,
    **keywords: Any,
) -> Fit:
    """Fit a zoo model, or a Pyro function of your own, to the data that are its arguments.

    Args:
        method: "em", "map-em", "hard-em", "vem", "vb", "exact", "mle", "map", "svi" or "nuts". By default
            the model's own: "em", unless maximum likelihood is known to serve it badly.
        init: starting values for some or all sites. There is then one start, whose order is kept.
        fixed: values to hold sites at. A NaN cell stays free.
        starts: how many starts to search from; by default up to 192, and fewer if the first agree.
        max_iter: the most E-steps or gradient steps; for "nuts", the draws per chain.
        tol: the estimated distance to the optimum at which to stop, in each parameter's natural unit.
        accelerate: with False, and `tol=0`, exactly `max_iter` textbook iterations run.
        sample_weight: a weight for each row, item or sequence.
        weight_type: "frequency" or "sampling". By default, whole numbers are frequencies.
        labels: a known component for each row, -1 if unknown; a dict by site for several latents.
        missing: the values that mean a missing cell, as a list or a dict by column. [] says there are none.
        integrate: the continuous sites that are latents. By default, those by row and the random effects.
        device: "cpu" or "cuda".
        progress: whether to show a bar. By default a terminal gets one, on long work.
        guide: for "svi": "mean-field", "full-rank", or a Pyro guide that takes the model's arguments.
        batch_size: for "svi", the rows in each minibatch.
        chains: for "nuts".
        keep_path: whether to keep the parameters after every step, as `Fit.path`.
        keywords: passed on to a function of your own.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> found = emzoo.fit(GaussianMixture(2), emzoo.datasets.load("exercise-9.3"))
    >>> round(found.log_likelihood, 4), found.params["means"].round(2).tolist()
    (-71.0634, [[-57.51], [32.98]])
    """
    began = time.perf_counter()
    may_stream = "partitions" in method_named(method or default_method(model)).options
    options = Options(init, starts, max_iter, tol, accelerate, seed, guide, batch_size, chains).but(
        keep_path=bool(keep_path)
    )
    check_options(options)
    data = arguments_of(data, keywords)
    binding, task = prepare(
        model,
        data,
        fixed,
        sample_weight,
        labels,
        device,
        may_stream,
        weight_type=weight_type,
        missing=missing,
        integrate=integrate,
        init=init,
    )
    found = run(binding, task, data, method, options, progress, began)
    warn(found)
    return found


def default_method(model: Any) -> str:
    """What `method=None` means for this model."""
    return getattr(model, "default_method", "em")


def split_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options of `fit` that `compare` and `select` pass on; and the rest, which are for the program."""
    known = {"init", "tol", "accelerate", "seed", "guide", "keep_path", *LARGEST_COUNTS}
    options = Options(**{name: x for name, x in given.items() if name in known})
    check_options(options)
    return options, {name: x for name, x in given.items() if name not in known}


def check_options(options: Options) -> None:
    """Refuse an option whose value no method could use."""
    for name, most in LARGEST_COUNTS.items():
        value = getattr(options, name)
        if value is not None and not (isinstance(value, numbers.Integral) and 1 <= int(value) <= most):
            limit = f"from 1 to {most:,}" if most < math.inf else "of at least 1"
            raise ModelError.of(
                "{name} is {value!r}, but it must be a whole number {limit}.",
                name=option_named(name),
                value=value,
                limit=limit,
            )
    if options.tol is not None and not (isinstance(options.tol, numbers.Real) and options.tol >= 0):
        raise ModelError(f"tol is {options.tol!r}, but it must be a number, 0 or more.")
    if not isinstance(options.seed, numbers.Integral) or not 0 <= options.seed < 2**63:
        raise ModelError(f"seed is {options.seed!r}, but it must be a whole number, 0 or more.")
    if options.init is not None and not isinstance(options.init, Mapping):
        raise ModelError("init must be a dict from site names to values, such as another fit's params.")
    if options.init and options.starts not in (None, 1):
        raise ModelError.of(
            "With init there is one start. Leave out {option:starts}, or leave out {option:init}."
        )


def run(
    binding: Binding,
    task: Task,
    data: tuple[Any, ...] | None,
    method: str | None,
    options: Options,
    progress: bool | None = False,
    began: float | None = None,
) -> Fit:
    """Fit a prepared task, without raising its findings as warnings."""
    began, method = began or time.perf_counter(), method or default_method(binding.model)
    if options.init:
        options = options.but(
            init=with_deterministics(binding, task.args, options.init).sites_only(options.init)
        )
    if callable(options.guide):
        options = options.but(guide=binding.by_place(options.guide))
    with progress_bar(method, progress) as on_step:
        result = infer(
            method, task, options.but(init=options.init or None, seed=int(options.seed), on_step=on_step)
        )
    return Fit.of(binding, task, data, method, result, began)


def warn(found: Fit, prefix: str = "") -> None:
    """Raise each finding as a `FitWarning`, pointing at the user's own call."""
    for finding in found.findings:
        warnings.warn(f"{prefix}{finding}", FitWarning, stacklevel=3)


def free_energy(
    model: Callable[..., Any],
    *data: Any,
    q: Any,
    params: Mapping[str, Any],
    sample_weight: Any = None,
    weight_type: str | None = None,
    missing: Any = None,
    **keywords: Any,
) -> float:
    """F(q, θ) = E_q log p(x, z | θ) + H(q): the log likelihood, less KL(q ‖ posterior). It is the ELBO.

    `q` holds a distribution over the latent for each row, shaped like `predict_proba`. With several
    latents per row it is their joint [row, value, value, ...], or a dict by site of independent ones.
    For a chain it is [step, state], or [step, previous state, state] to give each step's pair.

    >>> import emzoo
    >>> from emzoo.models import ThreeCoin
    >>> params = {"pi": 0.5, "p": 0.6, "q": 0.6}
    >>> round(emzoo.free_energy(ThreeCoin(), [1], q=[[0.5, 0.5]], params=params), 4)  # log 0.6
    -0.5108
    """
    data = arguments_of(data, keywords)
    binding, task = prepare(
        model, data, None, sample_weight, may_stream=False, weight_type=weight_type, missing=missing
    )
    if task.partitions is not None:
        raise ModelError("The free energy needs q for every row. Load the data into memory first.")
    q = {name: numbers_of(x, "q") for name, x in q.items()} if isinstance(q, Mapping) else numbers_of(q, "q")
    return free_energy_of(Fixed(task, with_deterministics(binding, task.args, params).sites_only(params)), q)
