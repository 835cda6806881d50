"""What a method found, as a plain record."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError
from ..inference.algorithms.marginals import Marginal
from ..inference.diagnostics.findings import Finding
from ..inference.methods import METHODS
from ..inference.task import Result, Task
from ..inputs import Arguments, Binding, name_of
from ..inputs.copying import detached
from ..inputs.deterministic import derived, with_deterministics
from .answers import Arrays, arrays, reported


def along(binding: Binding, task: Task, path: dict[str, Tensor]) -> Arrays:
    """The sites at each step, after what the model derives from them."""
    return arrays(derived(binding, task.args, path, axes=1) | path)


@dataclass(repr=False, eq=False)
class FitRecord:
    """What a method found, and the numbers that follow from it without the data."""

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
    sample_stats: Arrays | None = None
    """What a Markov chain noted of each draw, [chain, draw], under ArviZ's names."""
    path: Arrays | None = None
    """With `keep_path=True`, each site's value [step, ...] after every step of `history`."""
    marginals: dict[str, Marginal] = field(default_factory=dict)
    """What `posterior` is made from."""
    data: tuple[Any, ...] | None = None
    """A copy of the arguments that were passed. Like `task`, they are not saved."""
    task: Task | None = None
    weight_type: str = "frequency"
    """Or "sampling". Rows without weights each have a frequency of 1."""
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
    ) -> Self:
        """From a method's result. `began` is `time.perf_counter()` at the start of the fit."""
        binding = with_deterministics(binding, task.args, result.params)
        params, draws = reported(binding, task, result.params, result.draws)
        if isinstance(data, Arguments):
            binding, task, data = detached(binding, task, data)
        return cls(
            binding,
            method,
            params=params,
            log_likelihood=result.log_likelihood,
            n_params=result.n_params,
            n_rows=result.n_observations,
            history=np.array(result.history.objectives),
            history_seconds=np.array(result.history.times) - began,
            seconds=time.perf_counter() - began,
            converged=result.history.converged,
            findings=result.findings,
            elbo=result.elbo,
            elbo_error=result.elbo_error,
            log_evidence=result.log_evidence,
            draws=draws,
            diagnostics=result.diagnostics,
            sample_stats=arrays(result.sample_stats) if result.sample_stats else None,
            path=along(binding, task, result.path) if result.path else None,
            marginals=result.marginals or {},
            data=data,
            task=task,
            weight_type=task.weight_type,
        )

    @cached_property
    def _replicates(self) -> dict[str, Any]:
        """The draws of the bootstrap and of linear response, which serve every level but are not saved."""
        return {}

    def _remember(self, name: str, compute: Callable[[Task], Any]) -> Any:
        if name not in self.remembered:
            if self.task is None:
                raise ModelError(
                    f"This fit was saved without its {name.replace('_', ' ')}. Fit it again to get them."
                )
            self.remembered[name] = compute(self.task)
        return self.remembered[name]

    @property
    def model(self) -> Any:
        """The zoo model with its settings bound to the data, or the user's function."""
        return self.binding.model

    @property
    def name(self) -> str:
        """The model, in a few words."""
        return name_of(self.model)

    @property
    def is_bound(self) -> bool:
        """Whether `log_likelihood` is only a lower bound, since the latents cannot be integrated out."""
        return bool(self.diagnostics.get("is_bound"))

    @property
    def is_mcmc(self) -> bool:
        """Whether `draws` come from Markov chains, so that `history` holds draws and not steps."""
        return "r_hat" in self.diagnostics

    @property
    def n_iter(self) -> int:
        """How many E-steps, gradient steps or draws `history` holds."""
        return len(self.history)

    @property
    def objective(self) -> tuple[str, float]:
        """What the method maximised or sampled from; and its final or mean value."""
        final = self.history.mean() if self.is_mcmc else self.history[-1]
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
    def values(self) -> dict[str, Tensor]:
        """`params` as the tensors that the program takes."""
        return {name: torch.tensor(x) for name, x in self.binding.sites_only(self.params).items()}
