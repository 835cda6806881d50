"""The methods of `Fit` that give the tables of a paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..display import tables
from ..display.document import as_html, as_text
from ..errors import ModelError
from ..inference.core.tensors import own_autograd
from ..inference.task import Task
from ..results.answers import Arrays
from ..results.classification import average_posteriors, classification
from ..results.contingency import bivariate_residuals
from ..results.fitted import Fitted
from ..results.goodness import goodness
from ..results.intervals import intervals
from ..results.three_step import ThreeStepRecord, three_step


class ThreeStep(ThreeStepRecord):
    """What `Fit.three_step` returns."""

    def summary(self) -> str:
        """Its tables, as text."""
        return as_text(tables.three_step_blocks(self))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return as_html(tables.three_step_blocks(self))


class Tables(Fitted):
    """A fit, with the tables that report it."""

    def _own_task(self) -> Task:
        if self.task is None:
            raise ModelError("A saved fit does not keep its data, which this table needs. Fit it again.")
        return self.task

    def goodness(self, site: str | None = None) -> dict[str, float]:
        """`aic`, `bic`, `sabic`, `caic`, `icl`, `relative_entropy` and `smallest_class`; and for categorical
        answers without covariates, `g_squared`, `chi_square` and `residual_df`, over the complete rows.

        `site` chooses among several discrete latents. What the model does not have is NaN.
        """
        return goodness(self, site)

    @own_autograd()
    def average_posteriors(self, site: str | None = None) -> pd.DataFrame:
        """For the rows most probably in each class: how many they are, and their mean probabilities."""
        return average_posteriors(self, classification(self, self._own_task(), site))

    @own_autograd()
    def bivariate_residuals(self) -> pd.DataFrame:
        """For each pair of categorical columns, the association that the classes leave; the largest first."""
        return bivariate_residuals(self, self._own_task())

    def intervals(self, level: float = 0.95, by: str | None = None) -> Arrays:
        """For each site, an array of its shape plus (low, high), within the site's support.

        Args:
            by: "wald", "profile", "bootstrap", "posterior" or "linear-response". By default, Wald's for a
                point estimate and linear response for "vb", but a profile where the likelihood is not near
                quadratic; and the draws' own for the other methods.
        """
        return intervals(self, level, by)

    def estimates(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each cell of `params`: `parameter`, `estimate`, `error`, `low` and `high`."""
        return tables.estimates(self, level)

    def coefficients(self, level: float = 0.95) -> pd.DataFrame:
        """The rows of `estimates` that are regression coefficients, with Wald's `p_value` for a point
        estimate. Where `kind` is "odds" or "rate", `ratio`, `ratio_low` and `ratio_high` are exponentials.
        """
        return tables.coefficients(self, level)

    @own_autograd()
    def three_step(
        self,
        data: Any,
        covariates: str | None = None,
        outcomes: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        correction: str | None = "ml",
        reference: int = 0,
        level: float = 0.95,
        site: str | None = None,
    ) -> ThreeStep:
        """Relate the classes, as they were fitted, to other variables, allowing for misclassification.

        Args:
            data: a DataFrame with those variables, paired with the fitted rows by its index.
            covariates: a formula for what predicts the class, as "~ age + region".
            outcomes: the columns that the class predicts, each on its own. Text and two-valued columns are
                "categorical" and others "normal", unless a mapping says which.
            correction: "ml" (Vermunt's), "bch", or None to take the assigned classes as true.
            reference: the class that the odds of the others are against.
        """
        return ThreeStep(
            **vars(three_step(self, data, covariates, outcomes, correction, reference, level, site))
        )
