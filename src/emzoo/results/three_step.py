"""Three-step analysis, from a fit and a table of other variables to the tables of estimates and tests."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import chdtrc

from ..errors import DataError, ModelError
from ..inference.influence import influence
from ..inference.queries import Fixed
from ..inference.uncertainty.estimate import normal_quantile
from ..inference.uncertainty.wald import wald
from ..inputs.alignment import index_of
from ..inputs.missing import Cells
from ..models.support.design import Design
from ..models.support.formats import plain
from .answers import result_index
from .classification import class_name, classified, posteriors
from .coefficients import with_ratios
from .fitted import Fitted
from .third_step import Categorical, Logit, Normal, ThirdStep

KINDS = ("normal", "categorical")
MOST_CATEGORIES = 50
EDGE = 1e-6
"""A probability so near 0 or 1 is on the boundary."""


@dataclass(repr=False)
class ThreeStepRecord:
    """What a three-step analysis found. A table that was not asked for is None."""

    correction: str | None
    level: float
    errors: pd.DataFrame
    """For each true class, the probability of being assigned to each."""
    coefficients: pd.DataFrame | None
    """The logits of membership against the reference class, with their odds ratios."""
    outcomes: pd.DataFrame | None
    """Each outcome's mean, or each of its categories' probability, in each class."""
    tests: pd.DataFrame
    """Wald's test, for each term and each outcome, that it is the same in all classes."""


def _paired(fit: Fitted, data: Any, wanted: list[str], n: int) -> pd.DataFrame:
    """Those columns, with a row for each of the fit's units in their order, and NaN for missing codes."""
    data, own = plain(data), fit.binding.data_among(fit.data or ())
    if not isinstance(data, pd.DataFrame | pd.Series):
        raise DataError("three_step takes its variables by name. Pass them in a DataFrame.")
    table, index = pd.DataFrame(data).rename(columns=str), result_index(fit.binding, own, n)
    for name in (x for x in wanted if x not in table):
        raise DataError(f"There is no column '{name}'. The table has: {', '.join(table.columns[:20])}.")
    has_ids = fit.binding.unit_ids(*own) is not None
    ids = table[index.name] if has_ids and index.name in table else None
    table = table[[*dict.fromkeys(wanted)]]
    if codes := fit.binding.missing:
        (table,) = Cells(None, [table], ["the data"], ()).blanked(codes)
    if ids is not None:
        groups = table.groupby(ids.to_numpy())
        for name in table.columns[groups.nunique().max() > 1]:
            raise DataError(f"'{name}' varies within a '{index.name}', which has one class. Summarise it.")
        table = groups.first()
    is_labelled = ids is not None or index_of([data]) is not None
    if is_labelled and (has_ids or index_of(own) is not None) and not table.index.equals(index):
        if not (table.index.is_unique and index.isin(table.index).all()):
            raise DataError("The table's index is not the fit's. Give it one row for each of augment()'s.")
        table = table.loc[index]
    if len(table) != n:
        raise DataError(f"The table has {len(table):,} rows, but the fit has {n:,}. Give one for each.")
    return table.reset_index(drop=True)


def _test(name: str, differences: np.ndarray, covariance: np.ndarray) -> dict[str, Any]:
    scale = np.sqrt(covariance.diagonal().clip(min=1e-300))
    correlation, z = covariance / np.outer(scale, scale), differences / scale
    df = int(np.linalg.matrix_rank(correlation, 1e-8, hermitian=True))
    statistic = float(z @ np.linalg.pinv(correlation, 1e-8, hermitian=True) @ z)
    return {"variable": name, "wald": statistic, "df": df, "p_value": float(chdtrc(df, statistic))}


def _coefficients(
    step: ThirdStep, design: Design, table: pd.DataFrame, names: list[str], reference: int, level: float
) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    is_used = step.rows
    design = design.learnt(table, is_used, step.weights)
    root, k = np.asarray(design.root), len(names)
    model = Logit(design.matrix(table, is_used).numpy()[is_used] @ root)
    theta, others = step.solve(model, repr(design.text)), [j for j in range(k) if j != reference]
    back = np.kron((np.eye(k)[others] - np.eye(k)[reference])[:, 1:], root)
    values, covariance = back @ theta.ravel(), back @ step.covariance(model, theta) @ back.T
    errors = np.sqrt(covariance.diagonal())
    labels = [(f"{names[j]} vs {names[reference]}", term) for j in others for term in design.terms]
    found = pd.DataFrame(labels, columns=["contrast", "term"]).assign(estimate=values, error=errors)
    found[["low", "high"]] = wald(values, errors, level)
    # A categorical covariate's contrasts are tested together.
    variables = np.tile([re.sub(r"\[.*?\](?=:|$)", "", term) for term in design.terms], k - 1)
    own = {name: variables == name for name in variables.tolist() if name != "intercept"}
    tests = [_test(name, values[x], covariance[np.ix_(x, x)]) for name, x in own.items()]
    return with_ratios(found, "odds").drop(columns="kind"), tests


def _outcome(
    step: ThirdStep, column: pd.Series, kind: str | None, names: list[str], level: float
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A row that lacks the outcome is left out of this step alone."""
    is_used, name, k = step.rows & column.notna().to_numpy(), str(column.name), len(names)
    step, column = replace(step, rows=is_used), column[is_used]
    is_numeric, distinct = pd.api.types.is_any_real_numeric_dtype(column), column.nunique()
    kind = kind or KINDS[not is_numeric or distinct == 2]
    if distinct < 2 or len(set(step.assigned[is_used])) < k:
        raise DataError(f"The outcome '{name}' must vary, and have values in every class. Leave it out.")
    if kind == "categorical" and distinct > MOST_CATEGORIES:
        raise DataError(f"'{name}' has {distinct:,} categories; the limit is {MOST_CATEGORIES}. Merge some.")
    if kind == "normal" and not (is_numeric and np.isfinite(column.to_numpy(float)).all()):
        raise DataError(
            f"The outcome '{name}' is not all finite numbers. Correct it, or call it categorical."
        )
    model: Normal | Categorical
    if kind == "normal":
        y, labels = column.to_numpy(float), ["mean"]
        centre, scale = y.mean(), y.std()
        model = Normal((y[:, None] - centre) / scale)
    else:
        codes, categories = pd.factorize(column, sort=True)
        centre, scale, labels = 0.0, 1.0, [f"P({x})" for x in categories]
        model = Categorical(np.eye(len(labels))[codes])
    theta = step.solve(model, f"'{name}'")
    if kind == "normal" and step.correction == "ml" and theta[:, 1].min() < 1e-10:
        raise DataError(f"A class collapses on one value of '{name}'. Use correction='bch'.")
    kept = np.arange(theta.size).reshape(theta.shape)[:, : len(labels)].ravel()
    values = centre + scale * theta.ravel()[kept]
    covariance = scale**2 * step.covariance(model, theta)[np.ix_(kept, kept)]
    errors = np.sqrt(covariance.diagonal())
    found = pd.DataFrame([(name, j, x) for j in names for x in labels], columns=["outcome", "class", "of"])
    limits: tuple[float, ...] = ()
    if kind == "categorical":
        errors, limits = np.where(np.minimum(values, 1 - values) > EDGE, errors, np.nan), (0, 1)
    found = found.assign(estimate=values, error=errors)
    found[["low", "high"]] = wald(values, errors, level, *limits)
    contrasts = np.kron(np.eye(k)[1:] - np.eye(k)[0], np.eye(len(labels))[kind == "categorical" :])
    return found, _test(name, contrasts @ values, contrasts @ covariance @ contrasts.T)


def _first_steps(fit: Fitted, site: str | None, correction: str | None) -> ThirdStep:
    """The assignments and their errors, with how much each row has moved those."""
    if fit.task is None or fit.task.partitions is not None:
        raise ModelError("three_step needs a fit that holds its data in memory. Fit the model again.")
    model = Fixed(fit.task, fit.values)
    (probs, weights), (part, name) = posteriors(model, site), model.part_of(site)
    if (
        len(probs) != part.latents.units
        or len(model.problem.data) > 1
        or model.problem.variational is not None
    ):
        raise ModelError.of(
            "three_step needs one class per independent unit. For a chain, use {option:covariates=}."
        )
    table, k = classified(probs, weights).table, probs.shape[1]
    if k < 2 or np.linalg.svd(table / table.sum(0).clip(min=1e-300), compute_uv=False)[-1] < 1e-6:
        raise ModelError(
            "three_step needs two classes or more, each the most probable one of some rows. Fit another k."
        )
    assigned = np.eye(k)[probs.argmax(1)]
    moves = (assigned[..., None] * probs[:, None]).reshape(len(probs), -1)
    if correction:
        weighted = torch.from_numpy(assigned.T * weights)
        moves += influence(fit.task, fit.values, name, lambda r: (weighted @ r.T).flatten()).numpy()
    are_sampled = fit.weight_type == "sampling"
    return ThirdStep(probs.argmax(1), table, moves, correction, weights, are_sampled, weights > 0)


def three_step(
    fit: Fitted,
    data: Any,
    covariates: str | None,
    outcomes: str | Sequence[str] | Mapping[str, str] | None,
    correction: str | None,
    reference: int,
    level: float,
    site: str | None,
) -> ThreeStepRecord:
    """See `Fit.three_step`."""
    normal_quantile(level)
    correction = correction.lower() if isinstance(correction, str) else correction
    if correction not in ("ml", "bch", None):
        raise ModelError(f"correction is {correction!r}. Choose 'ml', 'bch' or, for none, None.")
    outcomes = [outcomes] if isinstance(outcomes, str) else () if outcomes is None else outcomes
    kinds = {str(x): outcomes[x] if isinstance(outcomes, Mapping) else None for x in outcomes}
    if (
        not isinstance(covariates, str | None)
        or not (covariates or kinds)
        or {*kinds.values()} - {*KINDS, None}
    ):
        raise ModelError(
            "Give covariates as a formula, as '~ age + region'; or outcomes as names, or as a mapping of "
            "names to 'normal' or 'categorical'; or both."
        )
    step = _first_steps(fit, site, correction)
    k = len(step.table)
    if reference not in range(k):
        raise ModelError(f"reference is {reference!r}, but it must be a class from 0 to {k - 1}.")
    design = Design(covariates, "covariates") if covariates else None
    if design and design.formula.has_dot:
        raise ModelError("Beside observed columns, '.' has no meaning. Name each covariate.")
    table = _paired(fit, data, [*(design.formula.columns if design else ()), *kinds], len(step.weights))
    names = [class_name(fit, j, "class") for j in range(k)]
    coefficients, tests = (
        _coefficients(step, design, table, names, reference, level) if design else (None, [])
    )
    each = [_outcome(step, table[name], kind, names, level) for name, kind in kinds.items()]
    return ThreeStepRecord(
        correction,
        level,
        pd.DataFrame(step.errors, pd.Index(names, name="true"), pd.Index(names, name="assigned")),
        coefficients,
        pd.concat([found for found, _ in each], ignore_index=True) if each else None,
        pd.DataFrame([*tests, *(test for _, test in each)], columns=["variable", "wald", "df", "p_value"]),
    )
