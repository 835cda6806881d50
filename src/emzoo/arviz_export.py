"""A posterior in ArviZ's form, and leave-one-out cross-validation from it. Serves ArviZ 0.23 and 1.x."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .errors import DataError, FitWarning, ModelError
from .inference import queries
from .inference.reading.probes import FAILURES
from .inference.reading.tracing import run, simulate, unwrap
from .inference.search.subsample import slice_rows
from .inference.task import Task
from .inference.tensors import map_tensors
from .models import Model

if TYPE_CHECKING:
    from .fitted import Arrays, Fit

MOST_CELLS = 2**25
"""The most numbers in a group that has a value for each draw and row: 256 MiB."""
FEWEST_DRAWS = 200
INDEPENDENT_DRAWS = 1000
"""Enough for a method whose draws are independent. Each predictive draw costs a run of the program."""

Axes = Mapping[str, Sequence[Any] | None]
"""The names and labels of an array's axes. Labels of None are 0, 1, 2, ..."""
Group = dict[str, tuple[np.ndarray, Axes]]
_DRAW_AXES: Axes = {"chain": None, "draw": None}


def _draws(fit: "Fit") -> "Arrays":
    if fit.draws is None:
        raise ModelError(
            f"Method '{fit.method}' gives a point estimate, but ArviZ and LOO need a posterior. "
            "Fit with method='vb', 'exact', 'svi' or 'nuts'."
        )
    return {name: x if fit.method == "nuts" else x[:, :INDEPENDENT_DRAWS] for name, x in fit.draws.items()}


def _shape(draws: "Arrays") -> tuple[int, ...]:
    return next(iter(draws.values())).shape[:2]


def _thinned(draws: "Arrays", cells_per_draw: float) -> "Arrays | None":
    """As many of the draws as fit in `MOST_CELLS`; None if too few do."""
    count = math.prod(_shape(draws))
    if min(count, FEWEST_DRAWS) * cells_per_draw > MOST_CELLS:
        return None
    step = max(1, math.ceil(count * cells_per_draw / MOST_CELLS))
    return {name: x[:, ::step] for name, x in draws.items()}


class _Rows:
    """The independent units of the data (rows, items or sequences), and how often each occurs."""

    def __init__(self, fit: "Fit", data: tuple[Any, ...]) -> None:
        self.fit, self.task = fit, fit.task_for(data)
        self.logs = queries.Fixed(self.task, fit.values).log_prob()
        weights = torch.ones_like(self.logs) if self.task.weights is None else self.task.weights
        # A row with nothing observed has probability 1 under every draw, on which ArviZ fails.
        self.counts = (weights * (self.logs.abs() > 1e-12)).numpy()
        self.is_whole = bool((self.counts == self.counts.round()).all())
        self.splits = self._splits()

    def _splits(self) -> bool:
        """Whether the program runs on any of its rows alone, and gives them the same densities."""
        ends = torch.tensor([len(self.logs) - 1, 0, 0])
        try:
            return torch.allclose(queries.Fixed(self._on(ends), self.fit.values).log_prob(), self.logs[ends])
        except (*FAILURES, IndexError):
            return False

    def _on(self, rows: Tensor) -> Task:
        args = slice_rows(self.task.args, rows, len(self.logs))
        labels = map_tensors(lambda x: x[rows], self.task.labels)
        return dataclasses.replace(self.task, args=args, labels=labels, weights=None)

    def args(self, rows: np.ndarray) -> Sequence[Any]:
        """The program's arguments for these rows; all of them, if it cannot run on some alone."""
        return self._on(torch.from_numpy(rows)).args if self.splits else self.task.args

    def log_likelihood(self, draws: "Arrays", rows: np.ndarray) -> np.ndarray:
        """[chain, draw, row], with the latents summed out."""
        task, kept = (self._on(torch.from_numpy(rows)), slice(None)) if self.splits else (self.task, rows)
        return queries.pointwise_log_likelihood(task, _site_values(self.fit, draws)).numpy()[..., kept]


def _site_values(fit: "Fit", draws: "Arrays") -> dict[str, Tensor]:
    return {name: torch.tensor(x) for name, x in fit.binding.sites_only(draws).items()}


def _padded(name: str, axes: Axes, rank: int) -> Axes:
    return {**axes, **{f"{name}_dim_{i}": None for i in range(len(axes), rank)}}


def _posterior(fit: "Fit", draws: "Arrays") -> Group:
    is_zoo = isinstance(fit.model, Model)
    named = fit.model.axes() if is_zoo else {}
    components = max(x.shape[2:3] for x in draws.values())
    group: Group = {}
    for name, x in draws.items():
        by_component = is_zoo and x.ndim > 2 and x.shape[2:3] == components
        axes = named.get(name, {"component": None} if by_component else {})
        group[name] = x, {**_DRAW_AXES, **_padded(name, axes, x.ndim - 2)}
    return group


def _observed(fit: "Fit", args: Sequence[Any]) -> dict[str, np.ndarray]:
    """Each observed site's value, with NaN where it is masked."""
    observed = {}
    for site in run(fit.binding.program, args, fit.values, None).having("observed"):
        if site.value.numel() and not site.is_hidden:  # a `pyro.factor` has an empty value
            base, _, mask = unwrap(site.distribution, site.mask)
            shown = site.value.expand(site.batch_shape + site.distribution.event_shape)
            if mask is not None:
                shown = shown.double().where(mask[(..., *[None] * len(base.event_shape))], math.nan)
            observed[site.name] = shown.numpy().copy()
    return observed


def _predictive(fit: "Fit", args: Sequence[Any], draws: "Arrays", observed: "Arrays") -> "Arrays":
    """One replicate of the data for each draw, missing where the data are."""
    values, shape = _site_values(fit, draws), _shape(draws)
    replicates = {name: np.empty(shape + x.shape, x.dtype) for name, x in observed.items()}
    for seed, index in enumerate(np.ndindex(shape)):
        drawn = simulate(fit.binding.program, args, {name: x[index] for name, x in values.items()}, seed)
        for name, x in replicates.items():
            x[index] = drawn[name].numpy()
    for name, x in observed.items():
        if np.isnan(x).any():
            replicates[name][:, :, np.isnan(x)] = math.nan
    return replicates


def _data_axes(fit: "Fit", name: str, x: np.ndarray, rows: int) -> Axes:
    axes: dict[str, Any] = {"row": None} if x.shape[:1] == (rows,) else {}
    if isinstance(fit.model, Model):
        columns = fit.model.axes().get("means", {}).get("column")
        axes = (axes or {"step": None}) | ({"column": columns} if columns else {})
    return _padded(name, axes, x.ndim)


def _leave_out(groups: str, remedy: str) -> None:
    warnings.warn(f"The export to ArviZ has no {groups}: {remedy}", FitWarning, stacklevel=5)


def _groups(fit: "Fit", data: tuple[Any, ...]) -> dict[str, Group]:
    draws, by_row = _draws(fit), "observed data, predictive draws or log likelihood"
    groups = {"posterior": _posterior(fit, draws)}
    if not data and (fit.task is None or fit.task.partitions is not None):
        _leave_out(by_row, "this fit does not hold its data in memory. Pass them to to_arviz.")
        return groups
    units = _Rows(fit, data)
    if not units.is_whole:
        _leave_out(by_row, "a fractional sample_weight is no number of rows. Pass unweighted data.")
        return groups
    cells = sum(x.size for x in _observed(fit, units.task.args).values())
    kept = _thinned(draws, max(len(units.counts), cells) * max(1, units.counts.mean()))
    if kept is None:
        _leave_out(by_row, "the data are too long. Pass some of the rows, or use select(by='loo').")
        return groups
    rows = np.arange(len(units.counts)).repeat(units.counts.astype(int))
    args = units.args(rows)
    observed = _observed(fit, args)
    axes = {name: _data_axes(fit, name, x, len(rows)) for name, x in observed.items()}
    site = next(iter(observed)) if len(observed) == 1 else "rows"
    groups = {
        "posterior": _posterior(fit, kept),
        "log_likelihood": {site: (units.log_likelihood(kept, rows), {**_DRAW_AXES, "row": None})},
    }
    if not observed:
        return groups
    groups["observed_data"] = {name: (x, axes[name]) for name, x in observed.items()}
    try:
        replicates = _predictive(fit, args, kept, observed)
    except NotImplementedError:
        _leave_out("predictive draws", "an observed distribution cannot be sampled. Give it a sample method.")
        return groups
    predictive: Group = {name: (x, {**_DRAW_AXES, **axes[name]}) for name, x in replicates.items()}
    return groups | {"posterior_predictive": predictive}


def _container(groups: Mapping[str, Group]) -> Any:
    import arviz
    import xarray

    def legal(name: str) -> str:
        return name.replace("/", "|")  # in a DataTree and in netCDF, a slash separates groups

    datasets: dict[str, Any] = {}
    for group, arrays in groups.items():
        variables, coordinates = {}, {}
        for name, (x, axes) in arrays.items():
            variables[legal(name)] = [legal(axis) for axis in axes], x
            for (axis, labels), size in zip(axes.items(), x.shape, strict=True):
                coordinates[legal(axis)] = np.arange(size) if labels is None else list(labels)
        for name in variables.keys() & coordinates.keys():
            raise ModelError(f"The site '{name}' has the name of one of ArviZ's dimensions. Rename it.")
        datasets[group] = xarray.Dataset(variables, coordinates, {"inference_library": "emzoo"})
    return arviz.InferenceData(**datasets) if _is_old(arviz) else xarray.DataTree.from_dict(datasets)


def _is_old(arviz: Any) -> bool:
    return bool(arviz.__version__.startswith("0."))


def to_arviz(fit: "Fit", *data: Any) -> Any:
    """An `InferenceData` under ArviZ 0.23, a `DataTree` under 1.x, for the fit's own data or for `data`.

    All groups have the same draws. A row is repeated as often as its weight says, and dropped if all its
    cells are missing. Long data get fewer draws, and then only the posterior, with a warning.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> found = emzoo.fit(GaussianMixture(2), emzoo.datasets.load("faithful"), method="vb")
    >>> found.to_arviz()["posterior"]["means"].dims
    ('chain', 'draw', 'component', 'column')
    """
    return _container(_groups(fit, data))


def _left_out_densities(posterior: Group, logs: np.ndarray) -> np.ndarray:
    """Each row's log predictive density given the other rows, by ArviZ's smoothed importance sampling."""
    import arviz

    # ArviZ fails on a row whose density no parameter affects; leaving it out changes nothing.
    densities, varies = logs[0, 0].copy(), np.ptp(logs, axis=(0, 1)) > 1e-10
    if varies.any():
        pointwise: Group = {"rows": (logs[..., varies], {**_DRAW_AXES, "row": None})}
        found = arviz.loo(_container({"posterior": posterior, "log_likelihood": pointwise}), pointwise=True)
        densities[varies] = found.loo_i if _is_old(arviz) else found.elpd_i
    return densities


def loo(fit: "Fit") -> tuple[float, float]:
    """The total leave-one-out log predictive density and its standard error, for data of any length.

    A row of weight w counts as w rows, each left out in turn.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> found = emzoo.fit(GaussianMixture(1), emzoo.datasets.load("faithful"), method="vb")
    >>> elpd, error = loo(found)
    >>> found.log_likelihood - 10 < elpd < found.log_likelihood
    True
    """
    draws, units = _draws(fit), _Rows(fit, ())
    if not units.is_whole or units.counts.sum() < 2:
        raise DataError(
            "LOO leaves out one whole row or sequence at a time, so it needs at least two of them, and "
            "whole numbers as sample_weight. Use by='bic'."
        )
    rows = units.counts.nonzero()[0]
    kept = draws if units.splits else _thinned(draws, len(units.counts))
    if kept is None:
        raise DataError(
            f"LOO would hold over {MOST_CELLS:,} densities at once, since the program cannot run on a part "
            "of its data. Use by='cv' or 'bic'."
        )
    # ArviZ makes several copies of each block.
    blocks = math.ceil(8 * len(rows) * math.prod(_shape(kept)) / MOST_CELLS) if units.splits else 1
    posterior, counts = _posterior(fit, kept), units.counts[rows]
    pieces = (units.log_likelihood(kept, block) for block in np.array_split(rows, blocks))
    densities = np.concatenate([_left_out_densities(posterior, logs) for logs in pieces])
    variance = np.cov(densities, fweights=counts.astype(int))
    return float(counts @ densities), math.sqrt(counts.sum() * variance)
