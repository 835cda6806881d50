"""Items with unknown true classes, rated by raters who each err in their own way.

    z_item ~ Categorical(weights)        rating | z ~ Categorical(confusion[rater, z])

Each rater's prior is centred on the crowd's pooled confusion, so that a rater with few ratings counts as a
typical one. It leans toward the diagonal, which is what makes class j the class of rating j.
Dawid and Skene (1979), Maximum likelihood estimation of observer error-rates using the EM algorithm.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.indexing import Vindex
from torch import Tensor

from ..errors import DataError, ModelError
from .base import ENUMERATE, Model, sample_each, sample_weights, tensor
from .support.crowd import crowd_prior
from .support.ratings import IF_WIDE, items_of, rating_columns, refuse_wide, with_index_columns
from .support.spread import row_weights
from .support.tables import by_name, categories_of, codes_of, column_names, frame

MOST_CELLS = 50_000_000
MOST_RATERS = 20_000
BLOCK_ROWS = 2**18


@dataclass(frozen=True, repr=False)
class DawidSkene(Model):
    """A table of item, rater and rating. Results per item come in the sorted order of the items.

    >>> DawidSkene()
    DawidSkene()
    """

    name = "dawid-skene"
    inputs = ("table of item, rater and rating",)
    takes_labels = True
    default_method = "map-em"

    _: KW_ONLY
    concentration: float = 1.1
    error_concentration: float = 1.1
    correct_concentration: float = 2.0
    crowd_confusion: Any = None
    crowd_strength: float | None = None
    """How many ratings of each true class the crowd's confusion is worth to each rater."""
    raters: Any = None
    categories: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("crowd_confusion", "crowd_strength"):
            cells = np.asarray(getattr(self, name) or 0)
            if cells.dtype.kind not in "iuf" or not (np.isfinite(cells) & (cells >= 0)).all():
                raise ModelError(f"{name} is {getattr(self, name)!r}, but it must be finite, and 0 or more.")

    roles = staticmethod(rating_columns)

    def from_table(self, table: Any) -> tuple[Any, ...]:
        names = column_names(table := with_index_columns(frame(table)))
        if names:
            return (by_name(table, self.names or self.roles(names)),)
        if table.shape[1] != 3:
            raise DataError.of(
                "The model takes 3 columns (item, rater, rating), not {given}.{remedy}",
                given=table.shape[1],
                remedy=IF_WIDE,
            )
        return (by_name(table, self.names),)

    def id_columns(self, table: Any) -> tuple[int, ...]:
        names, used = column_names(table), column_names(self.from_table(table)[0])
        return tuple(names.index(name) for name in used[:2] if name in names) if names and used else (0, 1)

    @property
    def class_labels(self) -> Any:
        return self.categories

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        table = frame(data[0], self.names, 3)
        categories = self.categories or categories_of(table.iloc[:, 2], "of ratings")
        if self.names is None:
            refuse_wide(table)
        raters = self.raters or categories_of(
            table.iloc[:, 1][table.iloc[:, 2].notna().to_numpy()], "of raters", MOST_RATERS
        )
        k = len(categories)
        if np.shape(self.crowd_confusion) not in [(), (k, k)]:
            raise ModelError(f"crowd_confusion must have {k} rows of {k}: one for each rating.")
        who, ratings = replace(self, raters=raters, categories=categories).encode(table)
        confusion, strength = crowd_prior(
            who.numpy(), ratings.numpy(), row_weights(sample_weight, len(who)), k
        )
        return {
            "raters": raters,
            "categories": categories,
            "crowd_confusion": confusion,
            "crowd_strength": strength,
        }

    def units(self, *data: Any) -> np.ndarray:
        table = frame(data[0], self.names, 3)
        lacking = (table.iloc[:, :2].isna().any(axis=1) & table.iloc[:, 2].notna()).to_numpy()
        if lacking.any():
            raise DataError.of(
                "Row {row} lacks its item or its rater. Fill it in, or drop the row.",
                row=int(lacking.argmax()),
            )
        return items_of(table.iloc[:, 0])[0]

    def unit_ids(self, *data: Any) -> pd.Index:
        return items_of(frame(data[0], self.names, 3).iloc[:, 0])[1]

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        """Raters and ratings as [item, turn], the ratings padded with -1. New raters share the last code."""
        table, items = frame(data[0], self.names, 3), self.units(*data)
        if items.max() < 0:
            raise DataError("Every row is blank. Pass some ratings.")
        is_rated = table.iloc[:, 2].notna().to_numpy()
        counts = np.bincount(items[is_rated], minlength=items.max() + 1)
        shape, k = (len(counts), max(1, int(counts.max()))), len(self.categories)
        if max(shape[0] * shape[1], len(self.raters)) * k * k > MOST_CELLS:
            raise DataError(
                f"{shape[0]:,} items with up to {shape[1]:,} ratings in {k} categories pass the limit of "
                f"{MOST_CELLS:,} for items × most ratings × categories². Keep fewer ratings of the most "
                "rated items."
            )
        raters, ratings = torch.zeros(shape, dtype=torch.long), torch.full(shape, -1)
        filled = np.zeros_like(counts)
        for start in range(0, len(items), BLOCK_ROWS):
            rows = start + np.flatnonzero(is_rated[start : start + BLOCK_ROWS])
            block, own = table.iloc[rows], items[rows]
            turns = filled[own] + pd.Series(own).groupby(own).cumcount().to_numpy()
            np.add.at(filled, own, 1)
            raters[own, turns] = codes_of(block.iloc[:, 1], self.raters, "of raters", len(self.raters)).long()
            ratings[own, turns] = codes_of(block.iloc[:, 2], self.categories, "of ratings").long()
        return raters, ratings

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        raters = torch.arange(len(self.raters)).expand(n, -1)
        return raters, torch.zeros_like(raters)

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        raters, ratings = tensors[0].flatten().numpy(), drawn["rating"].flatten().numpy()
        items = np.arange(len(tensors[0])).repeat(tensors[0].shape[1])
        columns = items, pd.Index(self.raters)[raters], pd.Index(self.categories)[ratings]
        return pd.DataFrame(dict(zip(self.names or ("item", "rater", "rating"), columns, strict=True)))

    def axes(self) -> dict[str, dict[str, Any]]:
        truth = {"true_class": self.categories}
        return {
            "weights": truth,
            "confusion": {"rater": self.raters, **truth, "rating_given": self.categories},
        }

    def program(self, raters: Tensor, ratings: Tensor) -> None:
        k = len(self.categories)
        weights = sample_weights(k, self.concentration)
        leaning = tensor(self.correct_concentration).where(
            torch.eye(k, dtype=torch.bool), self.error_concentration
        )
        crowd = (self.crowd_strength or 0) * tensor(self.crowd_confusion or 0)
        confusion = sample_each("confusion", dist.Dirichlet(leaning + crowd), len(self.raters), k)
        if raters.max() == len(self.raters):  # a new rater is an average one
            confusion = torch.cat([confusion, confusion.mean(-3, keepdim=True)], -3)
        is_rated: Any = ratings >= 0
        with pyro.plate("items", ratings.shape[0], dim=-2):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            with pyro.plate("turns", ratings.shape[1], dim=-1), pyro.poutine.mask(mask=is_rated):
                pyro.sample(
                    "rating", dist.Categorical(Vindex(confusion)[raters, z, :]), obs=ratings.clamp(min=0)
                )
