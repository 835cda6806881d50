"""Items with unknown true classes, rated by raters who each err in their own way.

    z_item ~ Categorical(weights)        rating | z ~ Categorical(confusion[rater, z])

The prior leans toward the diagonal, which is what makes class j the class of rating j.
Dawid and Skene (1979), Maximum likelihood estimation of observer error-rates using the EM algorithm.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.indexing import Vindex
from torch import Tensor

from ..errors import DataError
from .base import ENUMERATE, Model, sample_each, sample_weights, tensor
from .tables import categories_of, codes_of, frame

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

    _: KW_ONLY
    concentration: float = 1.1
    error_concentration: float = 1.1
    correct_concentration: float = 2.0
    raters: Any = None
    categories: Any = None

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        table = frame(data[0], self.names, 3)
        raters = categories_of(table.iloc[:, 1], "of raters", MOST_RATERS)
        return {"raters": raters, "categories": categories_of(table.iloc[:, 2], "of ratings")}

    def units(self, *data: Any) -> np.ndarray:
        table = frame(data[0], self.names, 3)
        gaps = table.iloc[:, :2].isna().any(axis=1).to_numpy()
        if gaps.any():
            raise DataError(f"Row {gaps.argmax()} lacks its item or its rater. Fill it in, or drop the row.")
        return pd.factorize(table.iloc[:, 0], sort=True)[0]

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        """Raters and ratings as [item, turn], the ratings padded with -1."""
        table, items = frame(data[0], self.names, 3), self.units(*data)
        counts = np.bincount(items)
        shape, k = (len(counts), int(counts.max())), len(self.categories)
        if max(shape[0] * shape[1], len(self.raters)) * k * k > MOST_CELLS:
            raise DataError(
                f"{shape[0]:,} items with up to {shape[1]:,} ratings in {k} categories pass the limit of "
                f"{MOST_CELLS:,} for items × most ratings × categories². Keep fewer ratings of the most "
                "rated items."
            )
        raters, ratings = torch.zeros(shape, dtype=torch.long), torch.full(shape, -1)
        filled = np.zeros_like(counts)
        for start in range(0, len(items), BLOCK_ROWS):
            block, own = table.iloc[start : start + BLOCK_ROWS], items[start : start + BLOCK_ROWS]
            turns = filled[own] + pd.Series(own).groupby(own).cumcount().to_numpy()
            np.add.at(filled, own, 1)
            raters[own, turns] = codes_of(block.iloc[:, 1], self.raters, "of raters").long()
            ratings[own, turns] = (
                codes_of(block.iloc[:, 2], self.categories, "of ratings").nan_to_num(-1).long()
            )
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
        confusion = sample_each("confusion", dist.Dirichlet(leaning), len(self.raters), k)
        is_rated: Any = ratings >= 0
        with pyro.plate("items", ratings.shape[0], dim=-2):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            with pyro.plate("turns", ratings.shape[1], dim=-1), pyro.poutine.mask(mask=is_rated):
                pyro.sample(
                    "rating", dist.Categorical(Vindex(confusion)[raters, z, :]), obs=ratings.clamp(min=0)
                )
