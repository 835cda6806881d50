"""What can be asked of a fit, beside predictions: criteria, draws and standard errors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import ModelError
from ..inference import queries
from ..inference.methods import METHODS
from ..inference.task import Task
from ..inputs.deterministic import derived
from ..models import Model
from . import sampling
from .answers import Arrays, arrays, reported
from .predicting import Predicting
from .records import FitRecord


class Fitted(Predicting):
    """A fit's record, with the questions that run its program on data."""

    @property
    def icl(self) -> float:
        """BIC with the likelihood of the most probable labels: it also penalises overlap."""
        if math.isnan(self.log_likelihood):
            return math.nan
        complete = self._remember(
            "icl", lambda task: queries.classification_log_likelihood(task, self.values)
        )
        return self.n_params * math.log(self.n_rows) - 2 * complete

    def _remember(self, name: str, compute: Callable[[Task], Any]) -> Any:
        if name not in self.remembered:
            if self.task is None:
                raise ModelError(
                    f"This fit was saved without its {name.replace('_', ' ')}. Fit it again to get them."
                )
            self.remembered[name] = compute(self.task)
        return self.remembered[name]

    def relabel(self, reference: FitRecord) -> None:
        """Put exchangeable components in the order of another fit of the same model."""
        draws = self.draws or {name: np.empty((0, 0, *x.shape)) for name, x in self.params.items()}
        batch = {
            n: torch.cat([x[None], torch.tensor(draws[n]).flatten(0, 1)]) for n, x in self.values.items()
        }
        task = self.task_for(())
        moved = queries.relabelled(task, batch, reference.values)
        drawn = {name: x[1:].reshape(draws[name].shape) for name, x in moved.items()} if self.draws else None
        self.params, self.draws = reported(self.binding, task, {n: x[0] for n, x in moved.items()}, drawn)
        self.remembered.pop("standard_errors", None)

    def sample(self, n: int, *covariates: Any, seed: int = 0, **keywords: Any) -> Any:
        """`n` new rows at `params`. `covariates` are the model's arguments that are not observed."""
        arguments = [] if isinstance(self.model, Model) else self.arguments
        return sampling.sample(self, arguments, n, covariates, keywords, seed)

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
            lambda task: arrays(
                queries.standard_errors(task, self.values, priors, partial(derived, self.binding, task.args))
            ),
        )
        return {name: found[name].copy() for name in self.params}
