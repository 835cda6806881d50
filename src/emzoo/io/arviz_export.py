"""A posterior in ArviZ's form, and leave-one-out cross-validation from it. Serves ArviZ 0.23 and 1.x."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError, FitWarning, Message, ModelError
from ..inference import queries
from ..inference.diagnostics.findings import Finding
from ..inference.families.support import unwrap
from ..inference.reading.simulating import simulate
from ..inference.reading.tracing import run
from ..models import Model
from ..models.support.series import TimeSeries
from ..results.answers import Arrays
from ..results.fitted import Fitted
from ..results.units import Units

MOST_CELLS = 2**25
"""The most numbers in a group that has a value for each draw and row: 256 MiB."""
FEWEST_DRAWS = 200
INDEPENDENT_DRAWS = 1000
"""Enough for a method whose draws are independent. Each predictive draw costs a run of the program."""

Axes = Mapping[str, Sequence[Any] | None]
"""The names and labels of an array's axes. Labels of None are 0, 1, 2, ..."""
Group = dict[str, tuple[np.ndarray, Axes]]
_COUNTS: dict[str, type] = {"diverging": bool, "n_steps": int}
"""The sampler's statistics that are no real numbers, though a saved fit holds them as such."""
_DRAW_AXES: Axes = {"chain": None, "draw": None}


def _draws(fit: Fitted) -> Arrays:
    if fit.draws is None:
        raise ModelError.of(
            "Method '{method}' gives a point estimate, but ArviZ and LOO need a posterior. Fit with "
            "{option:method='gibbs'}, 'vb', 'exact', 'svi' or 'nuts'.",
            method=fit.method,
        )
    return {name: x if fit.is_mcmc else x[:, :INDEPENDENT_DRAWS] for name, x in fit.draws.items()}


def _shape(draws: Arrays) -> tuple[int, ...]:
    return next(iter(draws.values())).shape[:2]


def _thinned(draws: Arrays, cells_per_draw: float) -> tuple[Arrays | None, int]:
    """As many of the draws as fit in `MOST_CELLS`, or None if too few do; and how far apart they are."""
    count = math.prod(_shape(draws))
    if min(count, FEWEST_DRAWS) * cells_per_draw > MOST_CELLS:
        return None, 1
    step = max(1, math.ceil(count * cells_per_draw / MOST_CELLS))
    return {name: x[:, ::step] for name, x in draws.items()}, step


def _log_likelihood(units: Units, draws: Arrays, rows: np.ndarray) -> np.ndarray:
    """[chain, draw, row], with the latents summed out."""
    task, kept = (units.take(rows), slice(None)) if units.are_separable else (units.task, rows)
    return queries.pointwise_log_likelihood(task, _site_values(units.fit, draws)).numpy()[..., kept]


def _site_values(fit: Fitted, draws: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(x) for name, x in fit.binding.sites_only(draws).items()}


def _padded(name: str, axes: Axes, rank: int) -> Axes:
    return {**axes, **{f"{name}_dim_{i}": None for i in range(len(axes), rank)}}


def _posterior(fit: Fitted, draws: Arrays) -> Group:
    is_zoo = isinstance(fit.model, Model)
    named = fit.model.axes() if is_zoo else {}
    components = max(x.shape[2:3] for x in draws.values())
    group: Group = {}
    for name, x in draws.items():
        by_component = is_zoo and x.ndim > 2 and x.shape[2:3] == components
        axes = named.get(name, {"component": None} if by_component else {})
        group[name] = x, {**_DRAW_AXES, **_padded(name, axes, x.ndim - 2)}
    return group


def _observed(fit: Fitted, args: Sequence[Any]) -> dict[str, np.ndarray]:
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


def _predictive(fit: Fitted, args: Sequence[Any], draws: Arrays, observed: Arrays) -> Arrays:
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


def _data_axes(fit: Fitted, name: str, x: np.ndarray, rows: int) -> Axes:
    axes: dict[str, Any] = {"row": None} if x.shape[:1] == (rows,) else {}
    if isinstance(fit.model, Model):
        named = {axis: labels for each in fit.model.axes().values() for axis, labels in each.items()}
        axes = (axes or {"step": None}) | ({"step": None} if isinstance(fit.model, TimeSeries) else {})
        if x.ndim == len(axes) + 1:
            axes |= {
                axis: named[axis] for axis in ("column", "item") if len(named.get(axis) or ()) == x.shape[-1]
            }
    return _padded(name, axes, x.ndim)


def _leave_out(groups: str, remedy: str) -> None:
    warnings.warn(
        Message("The export to ArviZ has no {groups}: {remedy}", groups=groups, remedy=remedy),
        FitWarning,
        stacklevel=5,
    )


def _sampled(fit: Fitted, draws: Arrays, step: int = 1) -> dict[str, Group]:
    """The posterior and, for Markov chains, what they noted of the same draws, which are `step` apart."""
    stats: Arrays = {
        name: x[:, ::step].astype(_COUNTS.get(name, float)) for name, x in (fit.sample_stats or {}).items()
    }
    groups = {
        "posterior": _posterior(fit, draws),
        "sample_stats": {n: (x, _DRAW_AXES) for n, x in stats.items()},
    }
    return {name: group for name, group in groups.items() if group}


def _groups(fit: Fitted, data: tuple[Any, ...]) -> dict[str, Group]:
    draws, by_row = _draws(fit), "observed data, predictive draws or log likelihood"
    groups = _sampled(fit, draws)
    if not data and (fit.task is None or fit.task.partitions is not None):
        _leave_out(by_row, "this fit does not hold its data in memory. Pass them to to_arviz.")
        return groups
    units = Units(fit, data)
    if units.counts is None:
        _leave_out(by_row, "a fractional or sampling weight is no number of rows. Pass unweighted data.")
        return groups
    cells = sum(x.size for x in _observed(fit, units.task.args).values())
    kept, step = _thinned(draws, max(len(units.counts), cells) * max(1, units.counts.mean()))
    if kept is None:
        _leave_out(by_row, "the data are too long. Pass some of the rows, or use select(by='loo').")
        return groups
    rows = np.arange(len(units.counts)).repeat(units.counts)
    args = units.take(rows).args if units.are_separable else units.task.args
    observed = _observed(fit, args)
    axes = {name: _data_axes(fit, name, x, len(rows)) for name, x in observed.items()}
    site = next(iter(observed)) if len(observed) == 1 else "rows"
    groups = {
        **_sampled(fit, kept, step),
        "log_likelihood": {site: (_log_likelihood(units, kept, rows), {**_DRAW_AXES, "row": None})},
    }
    if not observed:
        return groups
    groups["observed_data"] = {name: (x, axes[name]) for name, x in observed.items()}
    try:
        replicates = _predictive(fit, args, kept, observed)
    except ModelError as error:
        _leave_out("predictive draws", str(error))
        return groups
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


def to_arviz(fit: Fitted, *data: Any) -> Any:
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


def _left_out(posterior: Group, logs: np.ndarray) -> np.ndarray:
    """[2, row]: the log predictive density given the other rows, by ArviZ's PSIS; and its Pareto k."""
    import arviz

    # ArviZ fails on a row whose density no parameter affects; leaving it out changes nothing.
    found, varies = np.stack([logs[0, 0], np.zeros(logs.shape[2])]), np.ptp(logs, axis=(0, 1)) > 1e-10
    if varies.any():
        pointwise: Group = {"rows": (logs[..., varies], {**_DRAW_AXES, "row": None})}
        exported = _container({"posterior": posterior, "log_likelihood": pointwise})
        scale = {"scale": "log"} if _is_old(arviz) else {}  # or else its rcParams decide
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Pareto")  # that becomes a finding
            result = arviz.loo(exported, pointwise=True, **scale)
        found[:, varies] = result.loo_i if _is_old(arviz) else result.elpd_i, result.pareto_k
    return found


def _note_pareto_k(fit: Fitted, rows: np.ndarray, shapes: np.ndarray, draws: int) -> None:
    """The limit is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), as in ArviZ."""
    shapes, limit = np.nan_to_num(shapes, nan=math.inf, posinf=math.inf), min(0.7, 1 - 1 / math.log10(draws))
    fit.diagnostics = fit.diagnostics | {"pareto_k": float(shapes.max())}
    fit.findings = [finding for finding in fit.findings if finding.code != "pareto-k"]
    if count := int((shapes > limit).sum()):
        message = Message(
            "LOO is unreliable: Pareto k is above {limit:.2f} for {count} of {total} rows, and is "
            "{largest:.2f} for row {row}. Check that row, or use {option:by='cv'}.",
            limit=limit,
            count=count,
            total=len(rows),
            largest=shapes.max(),
            row=int(rows[shapes.argmax()]),
        )
        fit.findings.append(Finding("pareto-k", message))


def loo(fit: Fitted) -> tuple[float, float]:
    """The total leave-one-out log predictive density and its standard error, for data of any length.

    A row of weight w counts as w rows, each left out in turn. The largest Pareto k goes into
    `fit.diagnostics`, and into `fit.findings` if it is too large.

    >>> import emzoo
    >>> from emzoo.models import GaussianMixture
    >>> found = emzoo.fit(GaussianMixture(1), emzoo.datasets.load("faithful"), method="vb")
    >>> elpd, error = loo(found)
    >>> found.log_likelihood - 10 < elpd < found.log_likelihood
    True
    """
    draws, units = _draws(fit), Units(fit)
    if units.counts is None or units.counts.sum() < 2:
        raise DataError.of(
            "LOO leaves out one whole row or sequence at a time, so it needs at least two of them, "
            "and whole numbers as {option:sample_weight}, not sampling weights. Use {option:by='cv'} "
            "or 'bic'."
        )
    rows = units.counts.nonzero()[0]
    kept = draws if units.are_separable else _thinned(draws, len(units.counts))[0]
    if kept is None:
        raise DataError.of(
            "LOO would hold over {limit:,} densities at once, since the program cannot run on a part "
            "of its data. Use {option:by='cv'} or 'bic'.",
            limit=MOST_CELLS,
        )
    # ArviZ makes several copies of each block.
    blocks = math.ceil(8 * len(rows) * math.prod(_shape(kept)) / MOST_CELLS) if units.are_separable else 1
    posterior, counts = _posterior(fit, kept), units.counts[rows]
    pieces = (_log_likelihood(units, kept, block) for block in np.array_split(rows, blocks))
    densities, shapes = np.hstack([_left_out(posterior, logs) for logs in pieces])
    _note_pareto_k(fit, rows, shapes, math.prod(_shape(kept)))
    variance = np.cov(densities, fweights=counts)
    return float(counts @ densities), math.sqrt(counts.sum() * variance)
