"""What every zoo model shares: binding to data, and the way from a table to the program's tensors."""

import dataclasses
import numbers
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import sparse
from torch import Tensor

from ..errors import DataError, ModelError
from .support.formats import plain
from .support.spread import spread
from .support.tables import column_names, matrix

ENUMERATE: Any = {"enumerate": "parallel"}
MOST_COMPONENTS = 500


def tensor(value: Any) -> Tensor:
    """A setting as a float64 tensor."""
    return torch.as_tensor(value, dtype=torch.float64)


def _frozen(value: Any) -> Any:
    """Settings hold only what JSON can, so that a model compares, prints and saves plainly."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _check_prior(name: str, value: Any) -> None:
    try:
        cells = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        cells = np.array(np.nan)
    may_be_negative = name == "prior_mean" or cells.ndim == 2
    if not (np.isfinite(cells) & ((cells > 0) | may_be_negative)).all():
        wanted = "finite" if may_be_negative else "finite, positive"
        raise ModelError(f"{name} is {value!r}, but it must be {wanted} numbers.")


def check_count(name: str, value: Any, most: int = MOST_COMPONENTS) -> None:
    """Refuse a setting that is not a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise ModelError(
            f"{name} is {value!r}, but it must be a whole number, at least 1 and at most {most:,}."
        )


@dataclass(frozen=True, repr=False)
class Model:
    """A Pyro program with settings. Those left as None are taken from the data by `bind`."""

    name: ClassVar[str]
    """The model's name on the command line and in saved files."""
    inputs: ClassVar[tuple[str, ...]] = ("rows",)
    takes_labels: ClassVar[bool] = False
    """Whether its columns may hold text."""
    takes_sparse: ClassVar[bool] = False
    """Whether a SciPy sparse matrix reaches it as it is."""
    default_method: ClassVar[str] = "em"
    """What `method=None` means for it."""
    is_bounded: ClassVar[bool] = False
    """Whether its cells have known limits, so that a far value is either real or refused as impossible."""

    names: tuple[str, ...] | None = field(default=None, kw_only=True)
    """The columns that it was bound to."""
    learnt: tuple[str, ...] | None = field(default=None, kw_only=True)
    """The settings that `bind` filled in; None until it is bound."""

    def __post_init__(self) -> None:
        for name, value in self.settings.items():
            object.__setattr__(self, name, _frozen(value))
            if value is not None and (name.endswith("concentration") or name.startswith("prior_")):
                _check_prior(name, value)
        for name in {"k", "max_components"} & set(self.settings):
            check_count(name, getattr(self, name))
            if np.shape(self.settings.get("concentration", 1)) not in [(), (getattr(self, name),)]:
                raise ModelError(
                    f"concentration must be one number, or one for each of the {name} components."
                )

    def program(self, *tensors: Any, **_: Any) -> None:
        """The Pyro program itself, on what `encode` returns."""
        raise NotImplementedError

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        """The default of every setting that depends on the data."""
        return {}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        """The program's arguments. By default the data are one column of numbers."""
        return (matrix(data[0], self.names, 1)[:, 0],)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        """Arguments for `n` rows that are yet to be drawn."""
        return (torch.zeros(n, dtype=torch.float64),)

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        """Drawn observations, in the form that the model takes as data."""
        return next(iter(drawn.values())).numpy()

    def from_table(self, table: Any) -> tuple[Any, ...]:
        """The model's inputs, from one table that holds them all."""
        return (table,)

    def units(self, *data: Any) -> np.ndarray | None:
        """For each row of the data, its place in `predict`; None where that is the row's own."""
        return None

    def unit_ids(self, *data: Any) -> pd.Index | None:
        """Where `units` gathers rows: each unit's id, in the order of `predict`."""
        return None

    def id_columns(self, table: Any) -> tuple[int, ...]:
        """The places of the columns that hold ids, in one table as the user passed it."""
        return ()

    @property
    def named_columns(self) -> dict[str, str]:
        """The columns that its settings name, as a formula or a group does; and the setting of each."""
        return {}

    def sequences(self, data: Any) -> list[Any]:
        """The tables that one input holds, whose rows `predict` puts end to end."""
        return [data]

    def sequence_ids(self, *data: Any) -> tuple[np.ndarray, pd.Index] | None:
        """Where a column tells sequences apart: each row's sequence, and the sorted ids."""
        return None

    def step_rows(self, *data: Any) -> np.ndarray | None:
        """The data's row for each step of the program's chain; None if the steps are the rows, in order."""
        return None

    @property
    def class_labels(self) -> tuple[Any, ...] | None:
        """What the data call each component, if they name them."""
        return None

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Functions of the parameters to report beside them. The values may have leading axes of draws."""
        return {}

    def axes(self) -> dict[str, dict[str, Any]]:
        """For each site whose axes mean more than `component`: each axis's name and labels."""
        return {}

    @property
    def settings(self) -> dict[str, Any]:
        """Every field, by name."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def plain(self, data: Any) -> Any:
        """One input, in the form that the model reads."""
        return data if self.takes_sparse and sparse.issparse(data) else plain(data)

    def check_inputs(self, data: tuple[Any, ...]) -> tuple[Any, ...]:
        """The data as one item for each of `inputs`; a single table is taken apart."""
        data = tuple(map(self.plain, data))
        data = self.from_table(data[0]) if len(data) == 1 else data
        if len(data) != len(self.inputs):
            raise DataError(
                f"{type(self).__name__} takes {' and '.join(self.inputs)}, but got {len(data)} input(s)."
            )
        return data

    def bind(self, *data: Any, sample_weight: Any = None) -> Self:
        """This model with its priors, column names and category labels frozen. Binding again does nothing."""
        if self.learnt is not None:
            return self
        data = self.check_inputs(data)
        found = {"names": column_names(data[0])} | self.learn(*data, sample_weight=sample_weight)
        found = {name: value for name, value in found.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **found, learnt=tuple(found))

    def unbound(self) -> Self:
        """The model as it was written, without what `bind` filled in."""
        return dataclasses.replace(self, **dict.fromkeys([*(self.learnt or ()), "learnt"]))

    def __call__(self, *data: Any) -> None:
        bound = self.bind(*data)
        bound.program(*bound.encode(*bound.check_inputs(data)))

    def __repr__(self) -> str:
        settings = self.unbound().settings
        order = sorted(dataclasses.fields(self), key=lambda each: each.kw_only is True)
        given = [
            f"{each.name}={settings[each.name]!r}" for each in order if settings[each.name] != each.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"


def sample_weights(k: int, concentration: Any, name: str = "weights") -> Tensor:
    """The probabilities of k components, under a Dirichlet prior."""
    return pyro.sample(name, dist.Dirichlet(tensor(concentration).expand(k)))


def sample_probability(name: str, concentration: Any, *shape: int) -> Tensor:
    """Probabilities, each under the same symmetric beta prior."""
    return sample_each(name, dist.Beta(tensor(concentration), tensor(concentration)), *shape)


def sample_gamma(name: str, prior_shape: Any, prior_rate: Any, *shape: int) -> Tensor:
    """Positive numbers, each under the same gamma prior."""
    return sample_each(name, dist.Gamma(tensor(prior_shape), tensor(prior_rate)), *shape)


def sample_variances(name: str, prior_df: Any, prior_scale: Any, *shape: int) -> Tensor:
    """Variances, each under the inverse-Wishart prior of one dimension."""
    return sample_each(name, dist.InverseGamma(tensor(prior_df) / 2, tensor(prior_scale) / 2), *shape)


def sample_simplices(name: str, concentration: Any, rows: int, size: int) -> Tensor:
    """So many rows of probabilities, each under the same Dirichlet prior."""
    return sample_each(name, dist.Dirichlet(tensor(concentration).expand(size)), rows)


def sample_each(name: str, prior: Any, *shape: int) -> Tensor:
    """Independent draws from one prior, as a single site."""
    return pyro.sample(name, prior.expand(torch.Size(shape)).to_event(len(shape)))


def rate_prior(x: Tensor, sample_weight: Any) -> dict[str, Any]:
    """A gamma prior on a rate, worth a small part of one row at the data's mean."""
    return {"prior_rate": 0.1 / spread(x, 1, sample_weight).mean.clip(min=1e-3).squeeze()}
