"""The rows to draw under a fit, and what the fit says of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.reading.probes import FAILURES
from ..models import BinomialMixture, HiddenMarkov, Model, RegressionMixture
from ..models.support.membership import Covariates
from ..models.support.series import TimeSeries, end_to_end
from ..results.answers import Given
from ..results.classification import class_name
from ..results.fitted import Fitted
from .canvas import mark, safe, safe_all

MOST_POINTS = 3_000
FADED = 0.01
"""A component with less than this share of an even weight is left out of a plot."""


def _has_rows(x: Any, n: int) -> bool:
    return isinstance(x, Tensor) and x.dim() > 0 and len(x) == n


def has_covariates(fit: Fitted) -> bool:
    """Whether covariates move a zoo model's discrete latent."""
    return isinstance(fit.model, Covariates) and fit.model.covariates is not None


@dataclass
class Scene:
    """A fit, and the rows to draw it against."""

    fit: Fitted
    args: tuple[Any, ...]
    """The program's arguments; none for a loaded fit that was given no data."""
    given_weights: Tensor | None = None
    data: Sequence[Any] = ()
    """The data as they were passed, for their index."""

    @classmethod
    def of(cls, fit: Fitted, data: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None) -> "Scene":
        if data or keywords:
            return cls(fit, tuple(fit.task_for(data, keywords).args), None, () if keywords else data)
        if fit.task is None:
            return cls(fit, ())
        own = fit.data if fit.data and fit.task.partitions is None else ()
        return cls(fit, tuple(fit.task.args), fit.task.weights, own)

    @cached_property
    def by_row(self) -> tuple[Any, ...]:
        """The arguments that may hold rows; a series' rows are its steps."""
        if isinstance(self.fit.model, TimeSeries) and self.args:
            return (end_to_end(*self.args),)
        return (
            self.args[:1]
            if isinstance(self.fit.model, HiddenMarkov) or has_covariates(self.fit)
            else self.args
        )

    @cached_property
    def n(self) -> int:
        return max((len(x) for x in self.by_row if isinstance(x, Tensor) and x.dim()), default=0)

    @cached_property
    def tables(self) -> dict[int, np.ndarray]:
        """The arguments that hold data row by row, as [row, column], by their place."""
        return {i: x.numpy().reshape(self.n, -1) for i, x in enumerate(self.by_row) if _has_rows(x, self.n)}

    def values(self, rows: Any = slice(None)) -> np.ndarray:
        """Those arguments side by side."""
        tables = [x[rows] for x in self.tables.values()]
        return np.hstack(tables, dtype=float) if tables else np.empty((0, self.width))

    @cached_property
    def weights(self) -> np.ndarray:
        return self.given_weights.numpy() if _has_rows(self.given_weights, self.n) else np.ones(self.n)  # type: ignore[union-attr]

    @cached_property
    def width(self) -> int:
        if self.tables:
            return sum(x.shape[1] for x in self.tables.values())
        if isinstance(self.fit.model, RegressionMixture) and not self.fit.model.formula:
            return len(self.fit.model.x_mean) + 1
        return getattr(self.fit.model, "n_columns", None) or 1

    @cached_property
    def names(self) -> list[str]:
        """Each column's label, safe to draw."""
        model = self.fit.model
        if isinstance(model, Model):
            given = [*(model.names or (model.inputs if isinstance(model, BinomialMixture) else ()))]
        else:
            given = [name for i in self.tables for name in self.fit.binding.names[i] or ()]
        if isinstance(model, RegressionMixture) and not model.formula:
            given = [*(model.predictors or (f"x{j}" for j in range(self.width - 1))), model.response or "y"]
        if len(given) == self.width:
            return safe_all(given, "column")
        return ["value"] if self.width == 1 else [f"column {j}" for j in range(self.width)]

    @property
    def title(self) -> str:
        return f"{safe(self.fit.name, 'The model', 140)} by {self.fit.method}"

    @cached_property
    def rows(self) -> np.ndarray:
        """The rows that are drawn as points: all that have weight, or a random few thousand."""
        rows = np.flatnonzero(self.weights)
        if len(rows) <= MOST_POINTS:
            return rows
        return np.sort(np.random.default_rng(0).choice(rows, MOST_POINTS, replace=False))

    @cached_property
    def points(self) -> np.ndarray:
        return self.values(self.rows)

    @property
    def sampled(self) -> str:
        is_sample = len(self.rows) < np.count_nonzero(self.weights)
        return f" ({len(self.rows):,} rows drawn at random)" if is_sample else ""

    @cached_property
    def components(self) -> np.ndarray:
        """The most probable component of each point."""
        args = [x[self.rows] if _has_rows(x, self.n) else x for x in self.args]
        return self.on(args).components(None).numpy() if args else np.empty(0, int)

    def on(self, args: Any) -> Given:
        """The model on arguments that are already encoded."""
        return Given(self.fit.binding.task(args), self.fit.values)

    @cached_property
    def whole(self) -> Given:
        """The model on all the rows at once, as a chain needs them."""
        return self.on(self.args)

    def at(self, points: np.ndarray) -> list[Any]:
        """Arguments whose rows are these points, shaped as the data were."""
        args, start = list(self.args) or [points], 0
        for i, table in self.tables.items():
            columns = points[:, start : (start := start + table.shape[1])].reshape(
                -1, *self.args[i].shape[1:]
            )
            is_whole = table.dtype.kind != "f" and (columns == columns.round()).all()
            args[i] = columns.astype(table.dtype) if is_whole else columns
        return args

    def shares(self, fit: Fitted) -> np.ndarray:
        """The classes' mean probabilities, under a fit with `membership` or `zero_coefficients`."""
        coefficients = np.atleast_2d(fit.params.get("membership", fit.params.get("zero_coefficients", 0)))
        probs = softmax(np.pad(self.args[-1].numpy() @ coefficients.T, [(0, 0), (1, 0)]), 1)
        return np.average(probs, 0, None if self.given_weights is None else self.given_weights.numpy())

    def _without_covariates(self, fit: Fitted) -> Fitted:
        """The mixture that the rows follow, taken together."""
        params = {
            name: x for name, x in fit.params.items() if name not in ("membership", "zero_coefficients")
        }
        if "zero_coefficients" in fit.params:
            params["zero_weight"] = np.asarray(self.shares(fit)[1])
        elif "membership" in fit.params:
            params["weights"] = self.shares(fit)
        binding = replace(fit.binding, model=replace(fit.model, covariates=None, designs=None))
        return replace(fit, binding=binding, params=params, draws=None, task=None)

    def ask(self, method: Callable[..., np.ndarray], points: np.ndarray) -> np.ndarray:
        """What a fit's method says of these points."""
        if has_covariates(self.fit):
            method = getattr(self._without_covariates(method.__self__), method.__name__)  # type: ignore[attr-defined]
            return method(points, missing=[])
        args, keywords = self.at(points), self.fit.binding.keywords
        first = len(args) - len(keywords)
        return method(*args[:first], **dict(zip(keywords, args[first:], strict=True)), missing=[])

    def accepts(self, points: np.ndarray) -> bool:
        """Whether the model gives each of these points a density of its own."""
        try:
            logs = self.ask(self.fit.log_prob, points)
        except (DataError, ModelError, *FAILURES):
            return False
        return logs.shape == (len(points),) and bool(np.isfinite(logs).all())

    def draw_points(self, ax: Any, points: np.ndarray) -> None:
        """Marked by component, with areas in proportion to the rows' weights."""
        weights = self.weights[self.rows]
        sizes = np.clip(6000 / max(len(points), 1), 5, 22) * weights / (weights.mean() if len(weights) else 1)
        for j in np.unique(self.components):
            own = self.components == j
            style = {"alpha": 0.65, "linewidths": 0, "label": component_name(self.fit, j), **mark(j)}
            ax.scatter(*points[own].T, s=sizes[own].clip(1, 400), **style)


def component_name(fit: Fitted, j: int) -> str:
    """For a legend, with the component's weight if it has one."""
    weights = fit.params.get("weights") if isinstance(fit.model, Model) else None
    name = safe(class_name(fit, j), f"component {j}", 24)
    return name + ("" if weights is None else f" ({weights[j]:.0%})")


def visible_components(fit: Fitted) -> np.ndarray:
    """Those of a zoo model, without the ones that have faded out."""
    if "weights" not in fit.params:
        return np.arange(getattr(fit.model, "k", 2))
    weights = fit.params["weights"][: getattr(fit.model, "k", None)]  # noise has no shape to draw
    return np.flatnonzero(weights >= FADED / len(weights))
