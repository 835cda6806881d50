"""Columns that are independent given a class or a state, each in its own family, with conjugate priors."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import pyro.distributions as dist

from ...errors import Message
from ..base import rate_prior, sample_each, sample_gamma, sample_simplices, sample_variances, tensor
from .measurements import refuse_yes_no
from .spread import spread
from .tables import categories_of, matrix


def column_prior(column: pd.Series, name: str, kind: str, k: int, weights: Any, if_yes_no: Message) -> Any:
    """Its categories; (shape, rate) if it is Poisson; and else a normal's (mean, strength, df, scale)."""
    if kind == "categorical":
        return categories_of(column, f"'{name}'")
    x = matrix(column)
    if kind == "poisson":
        return 1.1, rate_prior(x, weights)["prior_rate"]
    if k > 1:
        refuse_yes_no(x, weights, [name], if_yes_no)
    found = spread(x, k, weights, [name])
    return found.mean[0], found.strength, 3.0, 3 * found.within[0]


def sample_column(name: str, kind: str, prior: Any, k: int, concentration: Any) -> Callable[[Any], Any]:
    """Draw a column's parameters, and return its distribution as a function of the class."""
    if kind == "categorical":
        probs = sample_simplices(f"{name}_probs", concentration, k, len(prior))
        return lambda z: dist.Categorical(probs[z])
    if kind == "poisson":
        shape, rate = prior
        rates = sample_gamma(f"{name}_rates", shape, rate, k)
        return lambda z: dist.Poisson(rates[z])
    mean, strength, df, scale = tensor(prior)
    variances = sample_variances(f"{name}_variances", df, scale, k)
    means = sample_each(f"{name}_means", dist.Normal(mean, (variances / strength).sqrt()), k)
    return lambda z: dist.Normal(means[z], variances[z].sqrt())


def column_axes(described: Any) -> dict[str, dict[str, Any]]:
    """For `Model.axes`, from each column's name, family and prior."""
    categorical = [(name, prior) for name, kind, prior in described if kind == "categorical"]
    return {f"{name}_probs": {"component": None, f"{name}_category": labels} for name, labels in categorical}


def as_table(described: Any, drawn: Any) -> pd.DataFrame:
    """Drawn columns, with the categories' labels in place of their codes."""
    columns = {}
    for (name, kind, prior), x in zip(described, drawn, strict=True):
        columns[name] = pd.Index(prior)[x.long().numpy()] if kind == "categorical" else x.numpy()
    return pd.DataFrame(columns)
