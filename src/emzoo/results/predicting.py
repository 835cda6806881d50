"""What a fit says of each row, its own or a new one: latents and densities."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import ModelError
from ..inference import queries
from ..inference.problem import CPU
from ..inference.task import Task
from ..inputs import Binding, arguments_of
from ..inputs.partitions import partitioned
from ..models.support.formats import is_dask
from ..models.support.series import TimeSeries
from .answers import Known, augmented, by_step, log_densities
from .records import FitRecord
from .replays import Replays

LEAST_NEW_CODE = 997
"""A few new rows can make 99 look far off, so in them only the longer codes are refused."""


class Predicting(FitRecord):
    """A fit's record, with the questions that run its program on data."""

    @cached_property
    def _replays(self) -> Replays:
        return Replays()

    def _known(self, binding: Binding) -> Known:
        return Known(binding, self.params, self.task.device if self.task else CPU, self._replays)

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
            return binding.task(binding.encode(*data))
        if self.task is None or self.task.partitions is not None:
            raise ModelError("This fit does not hold its data in memory. Pass the data as arguments.")
        return self.task

    def _per_row(self, data: Sequence[Any], keywords: Mapping[str, Any], answer: Callable[..., Any]) -> Any:
        """`answer` for all the rows at once, or partition by partition."""
        if not data and not keywords and self.task and self.task.partitions is None:
            return answer(self._known(self.binding), self.binding.data_among(self.data or ()), self.task.args)
        binding, data = self._called_with(data, keywords)
        each = partial(self._known(binding).ask, answer)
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
        return self._per_row(data, keywords, partial(by_step, queries.Fixed.predictions, site))

    def predict_sd(self, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """A continuous latent's posterior standard deviation, at `params`."""
        if self._is_drawn(site, data):
            return np.asarray((self.draws or {})[str(site)].std((0, 1), ddof=1))
        return self._per_row(data, keywords, partial(by_step, queries.Fixed.spreads, site))

    def predict_proba(
        self, *data: Any, site: str | None = None, filtered: bool = False, **keywords: Any
    ) -> np.ndarray:
        """Each row's component probabilities. A chain's are smoothed, or `filtered` on the past alone."""
        question = queries.Fixed.filtered if filtered else queries.Fixed.probabilities
        return self._per_row(data, keywords, partial(by_step, question, site))

    def augment(self, data: Any = None, *more: Any, site: str | None = None, **keywords: Any) -> pd.DataFrame:
        """Labels, probabilities and scores as a table, with the data's index or the units' ids."""
        return self._per_row(more if data is None else (data, *more), keywords, partial(augmented, site))

    def log_prob(self, *data: Any, **keywords: Any) -> np.ndarray:
        """The log density of each row, item or sequence at `params`, with the latents summed out."""
        return self._per_row(data, keywords, log_densities)

    def pointwise_log_likelihood(self, *data: Any, **keywords: Any) -> np.ndarray:
        """As `log_prob`, at every posterior draw: [chain, draw, row]. A point estimate is one draw."""
        return queries.pointwise_log_likelihood(self.task_for(data, keywords), self._drawn()).numpy()

    def predictive_log_prob(self, *data: Any, **keywords: Any) -> np.ndarray:
        """The log posterior predictive density of each row: the density averaged over the draws."""
        return queries.predictive_log_prob(self.task_for(data, keywords), self._drawn()).numpy()

    def _drawn(self) -> dict[str, torch.Tensor]:
        draws = self.draws or {name: x[None, None] for name, x in self.params.items()}
        return {name: torch.tensor(x) for name, x in self.binding.sites_only(draws).items()}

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
        path = by_step(queries.Fixed.predictions, site, self._known(self.binding), (), longer)
        ahead = path[(longer[1].cumsum(0)[:, None] + torch.arange(-steps, 0)).numpy()]
        return ahead[0] if len(ahead) == 1 else ahead
