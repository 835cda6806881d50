"""Gaussian components with their conjugate prior, for every model that has them.

    Σ_k ~ InverseWishart(prior_df, prior_scale)      μ_k | Σ_k ~ Normal(prior_mean, Σ_k / prior_strength)

For diagonal and spherical types each variance is InverseGamma(prior_df / 2, prior_scale / 2).
"""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import InverseWishart
from ...errors import DataError, Message, ModelError
from ..base import Model, sample_each, sample_variances, tensor
from . import eigen
from .measurements import refuse_categories, refuse_yes_no
from .spread import spread
from .tables import by_name, column_names, matrix

COVARIANCE_TYPES = ("full", "tied", "diag", "tied-diag", "spherical", "tied-spherical")
MCLUST_TYPES = (*eigen.OTHER_NAMES, *eigen.FORMULAS)
MOST_COVARIANCE_CELLS = 2_000_000
IF_YES_NO = Message(
    "Leave it out, or use {advice:LatentClass with columns=} naming the 'normal' ones. If it "
    "is a measurement, give {option:prior_scale} and a method that uses priors, such as "
    "'map-em'."
)


class TooLargeError(DataError, ModelError):
    """Neither the data nor the model is at fault alone: a smaller model of the same data may do."""


def normal(means: Tensor, covariances: Tensor) -> Any:
    """A normal vector, from covariance matrices or from variances."""
    if covariances.dim() > means.dim():
        return dist.MultivariateNormal(means, covariances)
    return dist.Normal(means, covariances.sqrt()).to_event(1)


@dataclass(frozen=True, repr=False)
class GaussianComponents(Model):
    """The settings and the prior that the models with normal components share."""

    if TYPE_CHECKING:  # each model declares it, in its own place among the arguments

        @property
        def covariance(self) -> str: ...

    _: KW_ONLY
    prior_mean: Any = None
    prior_strength: float | None = None
    prior_df: float | None = None
    prior_scale: Any = None
    n_columns: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.covariance not in (*COVARIANCE_TYPES, *MCLUST_TYPES):
            raise ModelError(
                f"There is no covariance type '{self.covariance}'. Choose {', '.join(COVARIANCE_TYPES)}, or "
                f"one of mclust's: {', '.join(MCLUST_TYPES)}."
            )

        scale = np.asarray(1.0 if self.prior_scale is None else self.prior_scale, dtype=float)
        if not ((np.linalg.eigvals(scale) if scale.ndim == 2 else scale) > 0).all():
            raise ModelError("prior_scale must be positive numbers, or a positive-definite matrix.")

    @property
    def _type(self) -> str:
        return eigen.OTHER_NAMES.get(self.covariance, self.covariance)

    @property
    def is_full(self) -> bool:
        return self._type in ("full", "tied") or (self._type in eigen.FORMULAS and self._type[2] != "I")

    @property
    def is_spherical(self) -> bool:
        return self._type.endswith("spherical")

    @property
    def is_tied(self) -> bool:
        return self._type.startswith("tied")

    @property
    def _scale_matrix(self) -> Tensor:
        scale = tensor(self.prior_scale)
        return scale if scale.dim() == 2 else torch.diag(scale.expand(self.n_columns or 1))

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._type not in eigen.FORMULAS:
            return {}
        return {
            "covariances": eigen.covariances(
                self._type, values["means"].shape[-2], self._scale_matrix, values
            )
        }

    def _scale_shapes(self, d: int) -> list[tuple[int, ...]]:
        if self.is_full:
            return [(), (d,), (d, d)]
        return [()] if self.is_spherical else [(), (d,)]

    def learn_rows(self, data: Any, k: int, sample_weight: Any) -> dict[str, Any]:
        """`learn_components`, from a table."""
        x, table = self.encode(data)[0], by_name(data, self.names)
        refuse_categories(table)
        return self.learn_components(x, k, sample_weight, column_names(table))

    def learn_components(self, x: Tensor, k: int, sample_weight: Any, names: Any) -> dict[str, Any]:
        """The default prior for k components of these rows, once the settings are checked against them."""
        d = x.shape[1]
        if self.is_full and k * d * d > MOST_COVARIANCE_CELLS:
            raise TooLargeError(
                Message(
                    "{k} covariance matrices over {d} columns have {cells:,} cells; the limit is {limit:,}. "
                    "Use {option:covariance='diag'}, or fewer columns or components.",
                    k=k,
                    d=d,
                    cells=k * d * d,
                    limit=MOST_COVARIANCE_CELLS,
                )
            )
        for name, shapes in {"prior_mean": [(), (d,), (k, d)], "prior_scale": self._scale_shapes(d)}.items():
            if np.shape(getattr(self, name)) not in shapes:
                raise ModelError(
                    f"{name} has shape {np.shape(getattr(self, name))}. Give it one of: {shapes}."
                )
        if self.is_full and self.prior_df is not None and self.prior_df <= d - 1:
            raise ModelError(f"prior_df is {self.prior_df}, but with {d} columns it must be above {d - 1}.")
        if k > 1 and self.prior_scale is None:
            refuse_yes_no(x, sample_weight, names, IF_YES_NO)
        found = spread(x, k, sample_weight, names)
        if self.is_spherical:
            found = found._replace(within=found.within.mean())
        df = self.prior_df or (d + 2.0 if self.is_full else 3.0)
        return {
            "prior_mean": found.mean,
            "prior_strength": found.strength,
            "prior_df": df,
            "prior_scale": df * (found.covariance() if self.is_full else found.within),
            "n_columns": d,
        }

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        return (matrix(data[0], self.names, self.n_columns),)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return (torch.zeros(n, self.n_columns or 1, dtype=torch.float64),)

    def sample_components(self, k: int, d: int) -> tuple[Tensor, Tensor]:
        """The means (k, d), and each component's covariance matrix (k, d, d) or variances (k, d)."""
        covariances = self.sample_covariances(k, d)
        prior = normal(tensor(self.prior_mean).expand(k, d), covariances / tensor(self.prior_strength))
        return sample_each("means", prior, k), covariances

    def sample_covariances(self, k: int, d: int) -> Tensor:
        """Matrices (k, d, d), or variances (k, d)."""
        df, scale = tensor(self.prior_df), tensor(self.prior_scale)
        each = () if self.is_tied else (k,)
        if self._type in eigen.FORMULAS:
            sites = eigen.sample_sites(self._type, k, df, self._scale_matrix)
            covariances = eigen.covariances(self._type, k, self._scale_matrix, sites)
        elif self.is_full:
            covariances = sample_each("covariances", InverseWishart(df, self._scale_matrix), *each).expand(
                k, d, d
            )
        elif self.is_spherical:
            covariances = sample_variances("covariances", df, scale, *each)[..., None].expand(k, d)
        else:
            covariances = sample_variances("covariances", df, scale, *each, d).expand(k, d)
        return covariances

    def axes(self) -> dict[str, dict[str, Any]]:
        columns: Any = self.names or tuple(range(self.n_columns or 0))
        each = {} if self.is_tied else {"component": None}
        own = {} if self.is_spherical else {"column": columns}
        second = {"other_column": columns} if self.is_full else {}
        found = {"means": {"component": None, "column": columns}, "covariances": each | own | second}
        if self._type in eigen.FORMULAS:
            for name, letter in zip(("volumes", "shapes", "orientations"), self._type, strict=True):
                found[name] = ({"component": None} if letter == "V" else {}) | (
                    {} if name == "volumes" else {f"{name}_cell": None}
                )
        return found
