"""What can be asked of a fit: predictions, densities, draws and standard errors."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import ModelError
from ..inference import queries
from ..inference.methods import METHODS
from ..inference.task import Task
from ..inputs import Binding, arguments_of
from ..inputs.deterministic import derived
from ..inputs.partitions import partitioned
from ..models import Model
from ..models.support.formats import is_dask
from ..models.support.series import TimeSeries
from . import sampling
from .answers import Arrays, arrays, ask, augmented, by_row, by_step, predictions, reported, spreads
from .records import FitRecord

LEAST_NEW_CODE = 997
"""A few new rows can make 99 look far off, so in them only the longer codes are refused."""


class Fitted(FitRecord):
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

    def _called_with(self, data: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Binding, list[Any]]:
        """The binding and the data of a call. With no data, they are the fit's own."""
        if not data and not keywords:
            if self.data is None:
                raise ModelError("This fit does not hold its data in memory. Pass the data as arguments.")
            return self.binding, self.binding.data_among(self.data)
        binding, data = self.binding.called_with(data, keywords)
        data = [*arguments_of(data)]
        if not any(map(is_dask, data)):
            binding.check_codes(data, LEAST_NEW_CODE)
        return binding, data

    def task_for(self, data: Sequence[Any], keywords: Mapping[str, Any] | None = None) -> Task:
        """The program on these data; with none, on the data it was fitted to."""
        if data or keywords:
            binding, data = self._called_with(data, keywords or {})
            return Task(binding.program, binding.encode(*data))
        if self.task is None or self.task.partitions is not None:
            raise ModelError("This fit does not hold its data in memory. Pass the data as arguments.")
        return self.task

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

    def _per_row(self, data: Sequence[Any], keywords: Mapping[str, Any], answer: Callable[..., Any]) -> Any:
        """`answer` for all the rows at once, or partition by partition."""
        task = self.task
        if not data and not keywords and task and task.partitions is None:
            own = self.binding.data_among(self.data or ())
            return ask(answer, self.binding, self.values, task.device, *own, args=task.args)
        binding, data = self._called_with(data, keywords)
        each = partial(ask, answer, binding, self.values, task.device if task else torch.device("cpu"))
        source = partitioned(data)
        return source.per_row(each) if source and source.suits(binding, self.values) else each(*data)

    def _is_drawn(self, site: str | None, data: Sequence[Any]) -> bool:
        """Whether `site` was sampled with the parameters, as a latent is if it cannot be integrated out."""
        if self.draws is None or site not in self.draws:
            return False
        if data:
            raise ModelError(
                f"'{site}' was sampled with the parameters, so it is known only for the fit's own data. "
                "Leave the data out."
            )
        return True

    def predict(self, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """The most probable component of each row or item; for a chain, Viterbi's path. For a continuous
        latent, its posterior mean.

        Here and below, `keywords` are arguments of your own function, or `missing` for these data.
        """
        if self._is_drawn(site, data):
            return self.params[str(site)].copy()
        return self._per_row(data, keywords, partial(by_step, predictions, site=site))

    def predict_sd(self, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """A continuous latent's posterior standard deviation, at `params`."""
        if self._is_drawn(site, data):
            return self.standard_errors()[str(site)]
        return self._per_row(data, keywords, partial(spreads, site=site))

    def predict_proba(
        self, *data: Any, site: str | None = None, filtered: bool = False, **keywords: Any
    ) -> np.ndarray:
        """Each row's component probabilities. A chain's are smoothed, or `filtered` on the past alone."""
        question = queries.Fixed.filtered if filtered else queries.Fixed.probabilities
        return self._per_row(data, keywords, partial(by_step, partial(by_row, question), site=site))

    def augment(self, data: Any = None, *more: Any, site: str | None = None, **keywords: Any) -> pd.DataFrame:
        """Labels, probabilities and scores as a table, with the data's index or the units' ids."""
        return self._per_row(more if data is None else (data, *more), keywords, partial(augmented, site=site))

    def log_prob(self, *data: Any, **keywords: Any) -> np.ndarray:
        """The log density of each row, item or sequence at `params`, with the latents summed out."""
        return self._per_row(data, keywords, partial(by_row, queries.Fixed.log_prob))

    def pointwise_log_likelihood(self, *data: Any, **keywords: Any) -> np.ndarray:
        """As `log_prob`, at every posterior draw: [chain, draw, row]. A point estimate is one draw."""
        draws = self.draws or {name: x[None, None] for name, x in self.params.items()}
        values = {name: torch.tensor(x) for name, x in self.binding.sites_only(draws).items()}
        return queries.pointwise_log_likelihood(self.task_for(data, keywords), values).numpy()

    def predictive_log_prob(self, *data: Any, **keywords: Any) -> np.ndarray:
        """The log posterior predictive density of each row: the density averaged over the draws."""
        logs = torch.from_numpy(self.pointwise_log_likelihood(*data, **keywords)).flatten(0, 1)
        return (logs.logsumexp(0) - math.log(len(logs))).numpy()

    def forecast(self, steps: int, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """A chain's state probabilities [step, state] after its end; [sequence, step, state] for several.

        For `LocalLevel` and `StateSpace`, the state's mean.
        """
        if not isinstance(steps, numbers.Integral) or steps < 1:
            raise ModelError(f"steps is {steps}, but it must be a whole number of at least 1.")
        task = self.task_for(data, keywords)
        if not isinstance(self.model, TimeSeries):
            return queries.Fixed(task, self.values).forecast(steps, site).squeeze(0).numpy()
        x, lengths = task.args
        longer = torch.nn.functional.pad(x, (0, 0, 0, steps), value=math.nan), lengths + steps
        path = ask(partial(predictions, site=site), self.binding, self.values, task.device, args=longer)
        ahead = path[(longer[1].cumsum(0)[:, None] + torch.arange(-steps, 0)).numpy()]
        return ahead[0] if len(ahead) == 1 else ahead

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
