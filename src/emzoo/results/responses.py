"""What a fit expects of the observations themselves: missing cells and mean responses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError, ModelError
from ..inference.core.tensors import own_autograd
from ..inference.responses import Responses
from ..inference.task import Task
from ..inputs import Binding
from ..models import HiddenMarkov, Model
from ..models.support.formats import is_dask, is_table, plain
from . import filling, sampling
from .fitted import Fitted


class Responding(Fitted):
    """The questions about the observations. Every answer is at `params`."""

    def _asked(self, data: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Binding, list[Any], Task]:
        binding, data = self._called_with(data, keywords)
        if any(map(is_dask, data)):
            raise DataError("This needs the data in memory. Call .compute(), or use map_partitions.")
        return binding, data, binding.task(binding.encode(*data))

    @own_autograd()
    def impute(self, *data: Any, **keywords: Any) -> Any:
        """The data, with each missing cell replaced by its mean given the cells that were observed.

        A category gets its most probable level. Several inputs come back as a tuple.
        """
        binding, own, task = self._asked(data, keywords)
        model = binding.model
        if getattr(model, "lags", 0):
            raise ModelError.of(
                "With {option:lags}, a missing value is a covariate of later steps, so its mean is unknown. "
                "Impute with a fit that has no lags."
            )
        if isinstance(model, Model) and model.class_labels is not None:
            raise ModelError("Ratings that were never given have no cells to fill. Use predict.")
        fill = filling.for_zoo if isinstance(model, Model) else filling.for_function
        found = fill(
            Responses(task, self.values), binding, data if len(data) == len(own) and not keywords else own
        )
        return found[0] if len(found) == 1 else tuple(found)

    def _new_rows(self, covariates: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
        """The program's arguments for rows of which only the covariates are known."""
        tables = [
            x for x in map(plain, (*covariates, *keywords.values())) if is_table(x) or isinstance(x, list)
        ]
        if isinstance(self.model, HiddenMarkov):
            raise ModelError("A chain's steps are no new rows. Use forecast_values, or impute.")
        if not covariates and not keywords and getattr(self.model, "named_columns", None):
            tables = [plain(self._called_with((), {})[1][0])]
        if not tables:
            if covariates or keywords:
                raise DataError("The covariates must be a table or an array, with a row for each response.")
            return self.task_for(()).args
        model, n = self.model, len(tables[0])
        if not isinstance(model, Model):
            return sampling.blank_arguments(self, self.arguments, n, covariates, keywords)
        if len(model.inputs) == 1 and not model.named_columns:
            raise DataError(
                f"{type(model).__name__} has no covariates. To fill in missing cells, use impute."
            )
        if keywords:
            raise DataError(f"{type(model).__name__} takes its covariates by position. Leave out the name.")
        if (group := getattr(model, "group", None)) and isinstance(tables[0], pd.DataFrame):
            tables[0] = tables[0].assign(**{group: np.arange(n)})
        return model.blank(n, *tables)

    @own_autograd()
    def predict_response(self, *covariates: Any, **keywords: Any) -> Any:
        """The mean response of new rows, over all classes and all values of any random effects.

        With no covariates, they are the fit's own. A category gives its probabilities [row, level], and
        several observed sites give a dict.
        """
        model = Responses(self.binding.task(self._new_rows(covariates, keywords)), self.values, True)
        found = model.by_site(lambda each: each.probabilities() if each.is_categorical else each.mean())
        for name, x in found.items():
            if x.isnan().any():
                raise ModelError(
                    f"The site '{name}' has no mean in some rows: a covariate is missing, or a latent masks "
                    "it, or a component has no mean. Fill in the covariates, or average draws of sample().",
                    site=name,
                )
        return (
            {name: x.numpy() for name, x in found.items()} if len(found) > 1 else [*found.values()][0].numpy()
        )
