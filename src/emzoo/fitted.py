"""`Fit`: what every method returns."""

import math
import numbers
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from . import sampling
from .errors import ModelError
from .inference import queries
from .inference.diagnosis.findings import Finding
from .inference.methods import METHODS
from .inference.streaming.partitions import Partition
from .inference.task import Result, Task
from .inference.tensors import own_autograd
from .inputs import Binding, as_weights, name_of
from .partitions import partitioned

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arrays = dict[str, np.ndarray]


def _arrays(values: dict[str, Tensor]) -> Arrays:
    return {name: x.detach().numpy().copy() for name, x in values.items()}


def _reported(binding: Binding, values: dict[str, Tensor]) -> Arrays:
    """The sites' values, after what the model derives from them."""
    return _arrays(binding.derived(values) | values)


def _ask(
    program: Any, params: Any, device: Any, question: Callable[[queries.Fixed], Tensor], rows: Partition
) -> np.ndarray:
    with own_autograd():
        return question(queries.Fixed(Task(program, rows.args, device=device), params)).contiguous().numpy()


@dataclass(repr=False, eq=False)
class Fit:
    """A fitted model.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> found = emzoo.fit(GaussianMixture(2), emzoo.datasets.load("exercise-9.3"))
    >>> found.predict([-60.0, 30.0]).tolist(), round(found.bic, 2)
    ([0, 1], 155.67)
    """

    binding: Binding
    method: str
    params: Arrays
    """Each site's estimate, or its posterior mean after aligning the labels."""
    log_likelihood: float
    """The total at `params`, with all constants."""
    n_params: int
    n_rows: float
    """The n of BIC: the weighted number of rows or items, or of steps in a chain."""
    history: np.ndarray
    """The method's own objective after each E-step or gradient step."""
    history_seconds: np.ndarray
    seconds: float
    converged: bool
    findings: list[Finding]
    elbo: float | None = None
    elbo_error: float | None = None
    """The Monte Carlo standard error of an `svi` fit's ELBO."""
    log_evidence: float | None = None
    draws: Arrays | None = None
    """Aligned posterior draws [chain, draw, ...], for the methods that have a posterior."""
    diagnostics: dict[str, float] = field(default_factory=dict)
    data: tuple[Any, ...] | None = None
    """The data as they were passed. Like `task`, they are not saved."""
    task: Task | None = None
    remembered: dict[str, Any] = field(default_factory=dict)
    """What has been worked out from the data on request, such as "icl", and is saved in their place."""

    @classmethod
    def of(
        cls,
        binding: Binding,
        task: Task,
        data: tuple[Any, ...] | None,
        method: str,
        result: Result,
        began: float,
    ) -> "Fit":
        """From a method's result. `began` is `time.perf_counter()` at the start of the fit."""
        return cls(
            binding,
            method,
            params=_reported(binding, result.params),
            log_likelihood=result.log_likelihood,
            n_params=result.n_params,
            n_rows=result.n_observations,
            history=np.array(result.course.history),
            history_seconds=np.array(result.course.times) - began,
            seconds=time.perf_counter() - began,
            converged=result.course.converged,
            findings=result.findings,
            elbo=result.elbo,
            elbo_error=result.elbo_error,
            log_evidence=result.log_evidence,
            draws=None if result.draws is None else _reported(binding, result.draws),
            diagnostics=result.diagnostics,
            data=data,
            task=task,
        )

    @property
    def model(self) -> Any:
        """The zoo model with its settings bound to the data, or the user's function."""
        return self.binding.model

    @property
    def name(self) -> str:
        """The model, in a few words."""
        return name_of(self.model)

    @property
    def n_iter(self) -> int:
        """How many E-steps, gradient steps or draws `history` holds."""
        return len(self.history)

    @property
    def objective(self) -> tuple[str, float]:
        """What the method maximised or, for `nuts`, sampled from; and its final or mean value."""
        final = self.history.mean() if self.method == "nuts" else self.history[-1]
        return METHODS[self.method].objective, float(final if self.elbo is None else self.elbo)

    @property
    def aic(self) -> float:
        """Akaike's criterion, 2 n_params - 2 log likelihood. Lower is better."""
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion, n_params log n_rows - 2 log likelihood. Lower is better."""
        return self.n_params * math.log(self.n_rows) - 2 * self.log_likelihood

    @property
    def icl(self) -> float:
        """BIC with the likelihood of the most probable labels: it also penalises overlap."""
        complete = self._remember(
            "icl", lambda task: queries.classification_log_likelihood(task, self.values)
        )
        return self.n_params * math.log(self.n_rows) - 2 * complete

    @property
    def values(self) -> dict[str, Tensor]:
        """`params` as the tensors that the program takes."""
        return {name: torch.tensor(x) for name, x in self.binding.sites_only(self.params).items()}

    def _remember(self, name: str, compute: Callable[[Task], Any]) -> Any:
        if name not in self.remembered:
            if self.task is None:
                raise ModelError(
                    f"This fit was saved without its {name.replace('_', ' ')}. Fit it again to get them."
                )
            self.remembered[name] = compute(self.task)
        return self.remembered[name]

    def task_for(self, data: tuple[Any, ...]) -> Task:
        """The program on these data; with none, on the data it was fitted to."""
        if data:
            return Task(self.binding.program, self.binding.encode(*data))
        if self.task is None or self.task.partitions is not None:
            raise ModelError("This fit does not hold its data in memory. Pass the data as arguments.")
        return self.task

    def relabel(self, reference: "Fit") -> None:
        """Put exchangeable components in the order of another fit of the same model."""
        draws = self.draws or {name: np.empty((0, 0, *x.shape)) for name, x in self.params.items()}
        batch = {
            n: torch.cat([x[None], torch.tensor(draws[n]).flatten(0, 1)]) for n, x in self.values.items()
        }
        moved = _reported(self.binding, queries.relabelled(self.task_for(()), batch, reference.values))
        self.params = {name: x[0, ...] for name, x in moved.items()}
        if self.draws:
            self.draws = {name: x[1:].reshape(draws[name].shape) for name, x in moved.items()}
        self.remembered.pop("standard_errors", None)

    def _per_row(self, data: tuple[Any, ...], question: Callable[[queries.Fixed], Tensor]) -> Any:
        data = data or self.data or ()
        device = self.task.device if self.task else torch.device("cpu")
        ask = partial(_ask, self.binding.program, self.values, device, question)
        source = partitioned(data)
        if source is not None and source.suits(self.binding, self.values):
            return source.encoded(self.binding.encode, as_weights).per_row(ask)
        return ask(Partition(self.task_for(data).args))

    def predict(self, *data: Any, site: str | None = None) -> np.ndarray:
        """The most probable component of each row or item; for a chain, Viterbi's path."""
        return self._per_row(data, partial(queries.Fixed.components, site=site))

    def predict_proba(self, *data: Any, site: str | None = None, filtered: bool = False) -> np.ndarray:
        """Each row's component probabilities. A chain's are smoothed, or `filtered` on the past alone."""
        question = queries.Fixed.filtered if filtered else queries.Fixed.probabilities
        return self._per_row(data, partial(question, site=site))

    def log_prob(self, *data: Any) -> np.ndarray:
        """The log density of each row, item or sequence at `params`, with the latents summed out."""
        return self._per_row(data, queries.Fixed.log_prob)

    def pointwise_log_likelihood(self, *data: Any) -> np.ndarray:
        """As `log_prob`, at every posterior draw: [chain, draw, row]. A point estimate is one draw."""
        draws = self.draws or {name: x[None, None] for name, x in self.params.items()}
        values = {name: torch.tensor(x) for name, x in self.binding.sites_only(draws).items()}
        return queries.pointwise_log_likelihood(self.task_for(data), values).numpy()

    def predictive_log_prob(self, *data: Any) -> np.ndarray:
        """The log posterior predictive density of each row: the density averaged over the draws."""
        logs = torch.from_numpy(self.pointwise_log_likelihood(*data)).flatten(0, 1)
        return (logs.logsumexp(0) - math.log(len(logs))).numpy()

    def forecast(self, steps: int, *data: Any, site: str | None = None) -> np.ndarray:
        """A chain's state probabilities [step, state] after its end; [sequence, step, state] for several."""
        if not isinstance(steps, numbers.Integral) or steps < 1:
            raise ModelError(f"steps is {steps}, but it must be a whole number of at least 1.")
        ahead = queries.Fixed(self.task_for(data), self.values).forecast(steps, site)
        return ahead.squeeze(0).numpy()

    def sample(self, n: int, *covariates: Any, seed: int = 0) -> Any:
        """`n` new rows at `params`. `covariates` are the model's arguments that are not observed."""
        return sampling.sample(self, n, covariates, seed)

    @property
    def arguments(self) -> list[sampling.Argument]:
        """What each argument of a user's function is."""
        return self._remember("arguments", sampling.describe_arguments)

    def standard_errors(self) -> Arrays:
        """Shaped like `params`: from the observed information, or the posterior's standard deviations.

        A fixed cell has 0. A cell on a boundary, or that the data do not identify, has NaN.
        """
        if self.draws is not None:
            return {name: np.asarray(x.std((0, 1), ddof=1)) for name, x in self.draws.items()}
        if self.method == "hard-em":
            raise ModelError(
                "Hard EM does not maximise the likelihood, so it has no standard errors. Use 'em'."
            )
        priors = METHODS[self.method].uses_priors
        found = self._remember(
            "standard_errors",
            lambda task: _arrays(queries.standard_errors(task, self.values, priors, self.binding.derived)),
        )
        return {name: found[name].copy() for name in self.params}

    def summary(self) -> str:
        """The estimates, their errors, the criteria and the findings, as text."""
        from .summary import fit_text

        return fit_text(self)

    def plot(self, *data: Any, kind: str | None = None) -> "Figure":
        """A figure that suits the model. See `emzoo.plots` for the kinds."""
        from .plots import plot_fit

        return plot_fit(self, *data, kind=kind)

    def to_arviz(self, *data: Any) -> Any:
        """The posterior, its predictive draws, the data and the pointwise likelihood, for ArviZ."""
        from .arviz_export import to_arviz

        return to_arviz(self, *data)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """One self-contained page, written to `path` if that is given."""
        from .report import fit_page, write_page

        return write_page(fit_page(self), path)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, without its data, for `emzoo.load`."""
        from .saving import save

        save(self, path)

    def __repr__(self) -> str:
        return f"<Fit of {self.name} by {self.method}: log likelihood {self.log_likelihood:.4f}>"

    def __str__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from .summary import fit_html

        return fit_html(self)
