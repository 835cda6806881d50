"""Write and read a fit. docs/saved-fits.md gives the format."""

import dataclasses
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from ..display.estimates import WORK, is_quick, spreads_of
from ..display.tables import GOODNESS_NAMES
from ..errors import DataError, ModelError
from ..inference.diagnostics.findings import Finding
from ..inference.methods import METHODS
from ..inputs import Binding
from ..inputs.arguments import as_argument
from ..inputs.binding import UNSAVED
from ..inputs.missing import codes_from
from ..models import ZOO, Model
from ..models.support.formats import is_table
from ..results.answers import Arrays
from ..results.coefficients import coefficient_sites
from ..results.fitted import Fitted
from ..results.goodness import goodness
from ..results.sampling import Argument
from ..results.supports import bounds
from ..version import __version__
from . import spreads
from .archive import FilePath, damaged, read_archive, write_archive
from .stand_ins import difference, first_trial, is_modest, setting_as_json, setting_from

F = TypeVar("F", bound=Fitted)

_NUMBERS = ("log_likelihood", "n_rows", "seconds")
_BOUNDS = ("elbo", "elbo_error", "log_evidence")
_HISTORY = ("history", "history_seconds")


def save(fit: Fitted, path: FilePath) -> None:
    """Write a fit, without its data, at exactly `path`.

    >>> save(fit, "heights.emzoo")  # doctest: +SKIP
    """
    with suppress(ModelError):
        if is_quick(fit, "icl", WORK):
            goodness(fit)  # the fit remembers it, as it does what follows
    with suppress(ModelError):
        if spreads_of(fit)[0]:
            bounds(fit)
            coefficient_sites(fit)
    described, spread_arrays = spreads.written(fit)
    groups = {"params": fit.params, "draws": fit.draws, "errors": fit.remembered.get("standard_errors")}
    groups["sample_stats"] = fit.sample_stats
    groups["bounds"], statistics = fit.remembered.get("bounds"), fit.remembered.get("goodness")
    groups["path"] = fit.path
    record = {
        **described,
        "written_by": f"emzoo {__version__}",
        "model": _describe_model(fit),
        "method": fit.method,
        "weight_type": fit.weight_type,
        "missing": _describe_missing(fit.binding),
        "n_params": int(fit.n_params),
        "converged": bool(fit.converged),
        **{name: _number(getattr(fit, name)) for name in _NUMBERS + _BOUNDS},
        "classification_log_likelihood": _number(fit.remembered.get("icl")),
        "goodness": statistics and {name: _number(x) for name, x in statistics.items()},
        "links": fit.remembered.get("links"),
        "findings": [{"code": each.code, "message": each.message} for each in fit.findings],
        "diagnostics": {name: _number(x) for name, x in fit.diagnostics.items()},
        "layout": fit.remembered.get("layout"),
        **{group: None if sites is None else list(sites) for group, sites in groups.items()},
    }
    # The arrays are numbered, since a site's name may hold anything that a column's name does.
    arrays = {f"{g}/{i}": x for g, sites in groups.items() for i, x in enumerate((sites or {}).values())}
    write_archive(path, record, arrays | spread_arrays | {name: getattr(fit, name) for name in _HISTORY})


def read_fit(kind: type[F], path: FilePath, model: Any, settings: Mapping[str, Any]) -> F:
    """The saved fit, as an instance of `kind`. The other arguments are those of `emzoo.load`."""
    record, arrays = read_archive(path)
    try:
        binding = _with_settings(_binding_of(record["model"], model, path), settings)
        fit = _fit_of(kind, _with_missing(binding, record), record, arrays)
        if not _is_from_zoo(fit.model):
            _check_trial(fit, record["model"], path)
    except (DataError, ModelError):
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(path, f"it lacks {error}" if isinstance(error, KeyError) else error) from None
    return fit


def _number(x: float | None) -> float | str | None:
    """JSON has no NaN or infinity, so they are written as the words that `float` reads."""
    if x is None:
        return None
    return float(x) if math.isfinite(x) else str(float(x))


def _is_from_zoo(model: Any) -> bool:
    return type(model) in ZOO.values()


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _describe_model(fit: Fitted) -> dict[str, Any]:
    model = fit.model
    described: dict[str, Any] = {"zoo": model.name if _is_from_zoo(model) else None, "name": fit.name}
    if isinstance(model, Model):
        settings = {name: x for name, x in model.settings.items() if _is_json(x)}
        # The user's own settings come back with the user's own model. What was learnt cannot.
        needed = model.settings if _is_from_zoo(model) else (model.learnt or ())
        if lost := set(needed) - set(settings):
            name = min(lost)
            raise ModelError(f"The setting {name} cannot be saved. Make it finite numbers, text or lists.")
        described["settings"] = settings
    else:
        described["columns"] = fit.binding.names
        described["arguments"] = [each._asdict() for each in fit.arguments]
        described["keywords"] = fit.binding.keywords
        described["given"] = [[i, *setting_as_json(x)] for i, x in fit.binding.settings.items()]
    if not _is_from_zoo(model):
        described["deterministic"] = fit.binding.deterministic
        described["trial"] = fit.remembered["trial"] if fit.task is None else first_trial(fit)
    return described


def _describe_missing(binding: Binding) -> dict[str, Any] | None:
    if binding.missing is None:
        return None
    codes = [[name, [x if _is_json(x) else str(x) for x in own]] for name, own in binding.missing.items()]
    return {"codes": codes, "columns": binding.all_columns}


def _with_missing(binding: Binding, record: Mapping[str, Any]) -> Binding:
    """A fit of format 1 took every value as it was."""
    saved = record["missing"] if record["version"] > 1 else {"codes": [], "columns": []}
    if saved is None:
        return binding
    columns = tuple(map(str, saved["columns"]))
    return dataclasses.replace(binding, missing=codes_from(dict(saved["codes"])), all_columns=columns)


def _with_settings(binding: Binding, given: Mapping[str, Any]) -> Binding:
    places = {binding.titles[i]: i for i in binding.settings} if given else {}
    if unknown := given.keys() - places.keys():
        raise ModelError(f"The model was fitted without a setting '{min(unknown)}'. Leave it out.")
    settings = {places[name]: as_argument(x) if is_table(x) else x for name, x in given.items()}
    return dataclasses.replace(binding, settings={**binding.settings, **settings})


def _group(record: Mapping[str, Any], arrays: Arrays, group: str) -> Arrays | None:
    names = record[group]
    return None if names is None else {str(name): arrays[f"{group}/{i}"] for i, name in enumerate(names)}


def _argument_of(described: Mapping[str, Any]) -> Argument:
    row_shape = None if described["row_shape"] is None else tuple(described["row_shape"])
    return Argument(bool(described["is_observed"]), row_shape, described["dtype"])


def _fit_of(kind: type[F], binding: Binding, record: Mapping[str, Any], arrays: Arrays) -> F:
    params, draws, errors = (_group(record, arrays, group) for group in ("params", "draws", "errors"))
    if params is None or record["method"] not in METHODS:
        raise ValueError("it has no parameters, or an unknown method")
    path = _group(record, arrays, "path") if "path" in record else None
    for sites, leading in ((draws, 2), (path, 1), (errors, 0)):
        if any(x.shape[leading:] != params[name].shape for name, x in (sites or {}).items()):
            raise ValueError("its arrays differ in shape")
    limits = _group(record, arrays, "bounds") if "bounds" in record else None
    if limits is not None and any(limits[name].shape != (*x.shape, 2) for name, x in params.items()):
        raise ValueError("its arrays differ in shape")
    statistics, links = record.get("goodness"), record.get("links")
    complete, layout, described = record["classification_log_likelihood"], record["layout"], record["model"]
    remembered = {
        "icl": None if complete is None else float(complete),
        "standard_errors": errors,
        "bounds": limits,
        "spreads": spreads.spreads_in(record, arrays, params),
        "goodness": statistics and {x: float(statistics[x]) for x in GOODNESS_NAMES if x in statistics},
        "links": None if links is None else {x: str(links[x]) for x in params if x in links},
        "layout": None if layout is None else dict(layout),
        "arguments": [_argument_of(each) for each in described.get("arguments", ())] or None,
    }
    numbers: dict[str, Any] = {name: float(record[name]) for name in _NUMBERS}
    numbers |= {name: None if record[name] is None else float(record[name]) for name in _BOUNDS}
    numbers |= {name: arrays[name].reshape(-1) for name in _HISTORY}
    return kind(
        binding=binding,
        method=record["method"],
        params=params,
        n_params=int(record["n_params"]),
        converged=bool(record["converged"]),
        findings=[Finding(str(each["code"]), str(each["message"])) for each in record["findings"]],
        draws=draws,
        path=path,
        marginals=spreads.marginals_in(record, arrays, params),
        sample_stats=_group(record, arrays, "sample_stats") if "sample_stats" in record else None,
        weight_type=record.get("weight_type") or "frequency",
        diagnostics={name: float(x) for name, x in record["diagnostics"].items()},
        remembered={name: x for name, x in remembered.items() if x is not None},
        **numbers,
    )


def _mismatch(path: FilePath, described: Mapping[str, Any], why: str) -> ModelError:
    return ModelError(
        f"{path} is a fit of {described['name']}, and the model passed does not match: {why}. "
        "Pass the model that was fitted."
    )


def _binding_of(described: Mapping[str, Any], model: Any, path: FilePath) -> Binding:
    zoo, settings = described["zoo"], described.get("settings", {})
    if zoo is not None and zoo not in ZOO:
        raise DataError(f"{path} is a fit of the model {zoo!r}, which this emzoo lacks. Upgrade emzoo.")
    if model is None and zoo is not None:
        try:
            return Binding(ZOO[zoo](**settings))
        except ModelError as error:
            raise damaged(path, error) from None
    if model is None:
        raise ModelError.of(
            "{path} is a fit of your own model, {name}, whose code is not saved. Pass it back in with "
            "{option:model=}.",
            path=path,
            name=described["name"],
        )
    is_alike = type(model) is ZOO[zoo] if zoo else isinstance(model, Model) == bool(settings)
    if isinstance(model, type) or not callable(model) or not is_alike or _is_from_zoo(model) != bool(zoo):
        raise _mismatch(path, described, f"it is {model!r}")
    deterministic = tuple(map(str, described.get("deterministic", ())))
    if not isinstance(model, Model):
        names = [own and tuple(map(str, own)) for own in described["columns"]]
        kept = {int(i): setting_from(*x) if x else UNSAVED for i, *x in described.get("given", ())}
        keywords = tuple(map(str, described.get("keywords", ())))
        return Binding(model, names, keywords, kept, deterministic=deterministic)
    given = model.unbound().settings
    for name, saved in settings.items():
        if name not in given:
            raise _mismatch(path, described, f"it has no setting {name}")
        is_learnt = name == "learnt" or name in (settings["learnt"] or ())
        if not is_learnt and not (_is_json(given[name]) and json.loads(json.dumps(given[name])) == saved):
            raise _mismatch(path, described, f"its {name} is {given[name]!r}, not {saved!r}")
    learnt = {name: settings[name] for name in ("learnt", *(settings["learnt"] or ()))}
    return Binding(dataclasses.replace(model, **learnt), deterministic=deterministic)


def _check_trial(fit: Fitted, described: Mapping[str, Any], path: FilePath) -> None:
    trial = fit.remembered["trial"] = described["trial"]
    if trial is None:
        return
    if not is_modest(fit, trial["arguments"]):
        raise ValueError("its arguments are out of proportion")
    if why := difference(fit, trial):
        raise _mismatch(path, described, why)
