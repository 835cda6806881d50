"""Normal random effects by group, with their conjugate prior, for every model that has them.

random_covariance ~ InverseWishart(q + 2, prior_scale / prior_df · (ZᵀZ / n)⁻¹)
variance ~ InverseGamma(prior_df / 2, prior_scale / 2)
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import InverseWishart
from ...errors import DataError, ModelError
from ..base import sample_variances, tensor
from .responses import Regression, Rows, residuals

MOST_EFFECTS = 20


def _variance_within(left: np.ndarray, z: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> float:
    """What is `left` once each group has its own regression on z; or all of it, if that leaves no rows."""
    z, total = z / abs(z).max(0), weights @ left**2 / weights.sum()
    moments = np.stack([np.bincount(groups, weights * a * left) for a in z.T], -1)
    gram = np.stack([[np.bincount(groups, weights * a * b) for a in z.T] for b in z.T]).T
    sizes, axes = np.linalg.eigh(gram)
    spans = sizes > 1e-10 * sizes[:, -1:]
    explained = (np.einsum("gab,ga->gb", axes, moments)[spans] ** 2 / sizes[spans]).sum()
    group_weights = np.bincount(groups, weights) / np.bincount(groups, weights > 0).clip(min=1)
    spare = weights.sum() - group_weights @ spans.sum(1)
    within = (total * weights.sum() - explained) / spare if spare > 1e-9 * weights.sum() else total
    return max(within, 1e-12 * total) or 1.0


@dataclass(frozen=True, repr=False)
class RandomEffects(Regression):
    """The settings and the prior that the models with `group` and `random` share."""

    inputs = ("table",)

    _: KW_ONLY
    prior_df: float = 3.0
    prior_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("formula", "group", "random"):
            if getattr(self, setting) is None:
                raise ModelError(f"{type(self).__name__} needs {setting}.")
        if not len(self.formulas["random"].terms):
            raise ModelError("random has no terms. Without random effects, use RegressionMixture.")

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        table = self.table(data[0])
        weights = self.weights_by_row(table, sample_weight)
        found, model = self.learn_regression(table, weights)
        if table[model.group][model.rows(table).y.isfinite().numpy()].nunique() < 2:
            raise DataError.of(
                "Only one '{column}' has responses, but random effects need several groups.",
                column=model.group,
            )
        if (q := len(model.design("random").terms)) > MOST_EFFECTS:
            raise DataError(f"random has {q} terms; the limit is {MOST_EFFECTS}. Use fewer.")
        if self.family != "normal":
            return found | {"prior_scale": 1.0}
        *rows, z, groups = model.encode(table)
        weights = weights * ~rows[1].isnan().numpy()
        within = _variance_within(residuals(Rows(*rows), weights), z.numpy(), groups.numpy(), weights)
        return found | {"prior_scale": self.prior_df * within}

    def arguments(self, table: pd.DataFrame, rows: Rows) -> tuple[Tensor, ...]:
        return *rows, self.design("random").matrix(table, ~rows.y.isnan().numpy()), self.groups(table)

    def axes(self) -> dict[str, dict[str, Any]]:
        terms = self.design("random").terms
        return {
            "random_covariance": {"column": terms, "other_column": terms},
            "effects": {"group": None, "column": terms},
        }

    def sample_variance(self) -> Tensor:
        """Of a normal response about its group's line."""
        return sample_variances("variance", self.prior_df, self.prior_scale)

    def sample_effects_law(self) -> Any:
        """Draw the effects' covariance, and return their distribution."""
        root = tensor(self.design("random").root)
        scale = tensor(self.prior_scale) / self.prior_df * root @ root.T
        covariance = pyro.sample("random_covariance", InverseWishart(len(root) + 2.0, scale))
        return dist.MultivariateNormal(torch.zeros_like(root[0]), covariance)
