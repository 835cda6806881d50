"""Item response models.

    ability ~ Normal(0, 1)
    2pl:     P(item j is right) = logistic(discriminations[j] (ability - difficulties[j]))
    1pl:     the same, with one discrimination for all items
    graded:  P(item j's answer is above its c-th) = logistic(discriminations[j] ability - thresholds_j[c])

The sites are intercepts = -discriminations difficulties, since a difficulty passes through infinity when its
discrimination changes sign, and a search would stop there. Both are reported.

Birnbaum (1968); Samejima (1969); Bock and Aitkin (1981).
"""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError, ModelError
from .base import Model, sample_each, tensor
from .support.answers import NEVER, GradedResponse, answers_of
from .support.spread import row_weights
from .support.tables import codes_of, column_names, frame, label

FEWEST_ITEMS = {"2pl": 3, "1pl": 2, "graded": 2}


@dataclass(frozen=True, repr=False)
class ItemResponse(Model):
    """A row of answers for each person, explained by one ability.

    `categories` lists the answers from low to high, where the data do not show their order.

    >>> ItemResponse("graded")
    ItemResponse(kind='graded')
    """

    name = "item-response"
    takes_labels = True

    kind: str = "2pl"
    _: KW_ONLY
    categories: Any = None
    prior_sd: float = 3.0
    by_difficulty: bool = False
    """Whether the difficulties are the sites, as they must be to be fixed."""
    answers: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kind, str) or self.kind not in FEWEST_ITEMS:
            raise ModelError(f"There is no kind {self.kind!r}. Choose {', '.join(FEWEST_ITEMS)}.")
        count = len(set(self.categories)) if isinstance(self.categories, tuple) else 0
        if self.categories is not None and (count < 2 or (count > 2 and self.kind != "graded")):
            wanted = "two or more" if self.kind == "graded" else "the two"
            raise ModelError(f"categories must list {wanted} answers, from low to high.")

    @property
    def items(self) -> tuple[str, ...]:
        """The items' names."""
        return self.names or tuple(f"item{j}" for j in range(len(self.answers)))

    def written_in(self, names: Collection[str]) -> Self:
        """The same model, in the form whose sites these parameters are."""
        if ("difficulties" in names) == ("intercepts" in names):
            return self
        return replace(self, by_difficulty="difficulties" in names)

    def _answers(self, column: pd.Series, name: str) -> tuple[Any, ...]:
        if self.categories is None:
            found = answers_of(column, name)
        else:  # a graded item has no threshold for an answer that nobody gave
            codes = codes_of(column.dropna(), self.categories, name).long().unique().tolist()
            found = tuple(self.categories[c] for c in codes) if self.kind == "graded" else self.categories
        if len(found) < 2:
            raise DataError(
                f"Everyone gave the same answer in column {name}, so it tells nothing of ability and has no "
                "finite difficulty. Leave it out."
            )
        if len(found) > 2 and self.kind != "graded":
            raise DataError.of(
                "Column {name} has the answers {found}, but a {kind} item is only right or wrong. Use "
                "{option:kind='graded'}, or name what means no answer in {option:missing=}.",
                name=name,
                found=", ".join(map(repr, found)),
                kind=self.kind,
            )
        return found

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        table = frame(data[0], self.names)
        if table.shape[1] < FEWEST_ITEMS[self.kind]:
            raise DataError(
                f"A {self.kind} model needs at least {FEWEST_ITEMS[self.kind]} items, each in a column, but "
                f"the data have {table.shape[1]}. Pass a row for each person."
            )
        names, counted = column_names(table), table[row_weights(sample_weight, len(table)) > 0]
        return {"answers": [self._answers(x, label(names, j)) for j, (_, x) in enumerate(counted.items())]}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        table = frame(data[0], self.names, len(self.answers))
        codes = [codes_of(table.iloc[:, j], own, label(self.names, j)) for j, own in enumerate(self.answers)]
        return (torch.stack(codes, 1),)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return (torch.zeros(n, len(self.answers), dtype=torch.float64),)

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        codes = drawn["x"].long().numpy().T
        table = pd.DataFrame({j: pd.Index(own)[codes[j]] for j, own in enumerate(self.answers)})
        return table.set_axis(self.names, axis=1) if self.names else np.asarray(table)

    def axes(self) -> dict[str, dict[str, Any]]:
        thresholds = {
            f"{item}_thresholds": {f"{item}_answer": tuple(f"above {x}" for x in own[:-1])}
            for item, own in zip(self.items, self.answers, strict=True)
        }
        return thresholds | dict.fromkeys(
            ["discriminations", "difficulties", "intercepts"], {"item": self.items}
        )

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.kind == "graded":
            return {}
        slopes = values["discrimination"][..., None] if self.kind == "1pl" else values["discriminations"]
        if self.by_difficulty:
            return {"intercepts": -slopes * values["difficulties"]}
        return {"difficulties": -values["intercepts"] / slopes}

    def _sample_thresholds(self) -> Tensor:
        """[item, threshold], rising. An item with fewer answers never passes its last ones."""
        rows = []
        for item, own in zip(self.items, self.answers, strict=True):
            free = dist.Normal(tensor(0), self.prior_sd).expand([len(own) - 1]).to_event(1)
            rising = dist.TransformedDistribution(free, [dist.transforms.OrderedTransform()])
            rows.append(pyro.sample(f"{item}_thresholds", rising))
        most = max(map(len, rows))
        return torch.stack([torch.nn.functional.pad(x, (0, most - len(x)), value=NEVER) for x in rows])

    def program(self, x: Tensor) -> None:
        prior, d = dist.Normal(tensor(0), self.prior_sd), x.shape[1]
        if self.kind == "1pl":
            slopes = sample_each("discrimination", prior)
        else:
            slopes = sample_each("discriminations", prior, d)
        if self.kind == "graded":
            thresholds = self._sample_thresholds()
        elif self.by_difficulty:
            intercepts = -slopes * sample_each("difficulties", prior, d)
        else:
            intercepts = sample_each("intercepts", prior, d)
        with pyro.plate("people", len(x)):
            ability = pyro.sample("ability", dist.Normal(tensor(0), 1.0))[..., None]
            if self.kind == "graded":
                answers = GradedResponse(slopes * ability, thresholds)
            else:
                answers = dist.Bernoulli(logits=slopes * ability + intercepts)
            pyro.sample("x", answers.to_event(1), obs=x)
