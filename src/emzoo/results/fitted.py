"""What can be asked of a fit, beside predictions: criteria, draws and standard errors."""

import math
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from ..inference import queries
from ..inference.algorithms.marginals import relabelled
from ..models import Model
from . import intervals, posteriors, sampling
from .answers import Arrays, reported
from .predicting import Predicting
from .records import FitRecord, along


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

    @property
    def posterior(self) -> dict[str, Distribution]:
        """For "vb" and "svi", each parameter's marginal under q. For "vem", each latent's q.

        It is the approximation's own, with no correction. Where it has no closed form, it is the draws.
        """
        return posteriors.posterior(self)

    def relabel(self, reference: FitRecord) -> None:
        """Put exchangeable components in the order of another fit of the same model."""
        values, task = self.values, self.task_for(())
        draws = self.draws or {name: np.empty((0, 0, *x.shape)) for name, x in values.items()}
        path = self.path or {name: np.empty((0, *x.shape)) for name, x in values.items()}
        batch = {
            n: torch.cat([x[None], torch.tensor(draws[n]).flatten(0, 1), torch.tensor(path[n])])
            for n, x in values.items()
        }
        moved, drawn = queries.relabelled(task, batch, reference.values), None
        if self.draws:
            drawn = {n: x[1 : len(x) - len(path[n])].reshape(draws[n].shape) for n, x in moved.items()}
            self.marginals = relabelled(self.marginals, *({n: x[n][1] for n in x} for x in (batch, moved)))
        if self.path:
            self.path = along(self.binding, task, {n: x[-len(path[n]) :] for n, x in moved.items()})
        self.params, self.draws = reported(self.binding, task, {n: x[0] for n, x in moved.items()}, drawn)
        intervals.forget(self)

    def sample(self, n: int, *covariates: Any, seed: int = 0, **keywords: Any) -> Any:
        """`n` new rows at `params`. `covariates` are the model's arguments that are not observed."""
        arguments = [] if isinstance(self.model, Model) else self.arguments
        return sampling.sample(self, arguments, n, covariates, keywords, seed)

    @property
    def arguments(self) -> list[sampling.Argument]:
        """What each argument of a user's function is."""
        return self._remember("arguments", sampling.describe_arguments)

    def standard_errors(self, by: str | None = None, cluster: Any = None) -> Arrays:
        """Shaped like `params`. A fixed cell has 0. One on a boundary, or that is not identified, has NaN.

        Args:
            by: "information", the default for a point estimate; "sandwich", the default with sampling
                weights or clusters; "bootstrap"; "linear-response", the default for "vb"; or "posterior",
                the spread of the fit's own draws, which is the default for the other methods that have any.
            cluster: a label for each row, item or sequence, or the name of a column of them. Those with one
                label need not be independent.
        """
        return intervals.standard_errors(self, by, cluster)
