"""From MODEL and its options to the models to fit."""

import dataclasses
import functools
import inspect
import itertools
import json
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..models import ZOO, Model
from ..models.base import MOST_COMPONENTS
from ..models.support.components import COVARIANCE_TYPES
from ..models.support.formulas import EXAMPLES
from ..models.support.named_columns import IDS
from .messages import engine, say
from .options import OPTIONS_OF_FIELDS, SETTINGS, ModelOptions, listed

NAMES_OF_K = ("k", "K", "n_components", "num_components", "max_components")
# Pyro programs often give their observation the default None. Other optional arguments are no data.
OBSERVED = ("y", "obs", "data")
SHORT_NAMES = {
    "gmm": "gaussian",
    "three-coins": "three-coin",
    "dp": "dirichlet-process",
    "lca": "latent-class",
}


class OwnFunction:
    """A user's function with its settings filled in, so that the data are its only arguments."""

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        self.function, self.settings = function, settings
        shown = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        name = getattr(function, "__name__", type(function).__name__)
        self.__name__ = f"{name}({shown})" if shown else name
        for name in set(NAMES_OF_K) & set(settings):
            self.k = settings[name]
        self.inputs = tuple(
            name
            for place, (name, default) in enumerate(_parameters(function).items())
            if name not in (*settings, *NAMES_OF_K)
            and (default is inspect.Parameter.empty or (default is None and (not place or name in OBSERVED)))
        )
        if not self.inputs:
            raise ModelError(f"{self.__name__} takes no data. Give it an argument for the columns.")

    def __call__(self, *data: Any) -> Any:
        return self.function(**dict(zip(self.inputs, data, strict=True)), **self.settings)


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Each named parameter's default."""
    parameters = inspect.signature(function).parameters.values()
    return {x.name: x.default for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}


def own_file(name: str | None) -> str | None:
    """The file in `file.py:function`."""
    path = (name or "").rpartition(":")[0]
    return str(Path(path).expanduser()) if path.endswith(".py") else None


def _from_zoo(name: str) -> type[Model]:
    def key(spelling: str) -> str:
        return re.sub(r"[-_ ]|mixture|model", "", spelling.lower())

    spellings = {key(each): model for model in ZOO.values() for each in (model.name, model.__name__)}
    spellings |= {key(short): ZOO[full] for short, full in SHORT_NAMES.items()}
    if key(name) not in spellings:
        own = f"name a function in it, as {name}:model" if name.endswith(".py") else "give file.py:function"
        raise ModelError(f"There is no model {name!r}. Choose one of {', '.join(ZOO)}; or {own}.")
    return spellings[key(name)]


def _from_file(path: str, name: str) -> Any:
    if not Path(path).is_file():
        raise ModelError(f"There is no file {path}.")
    sys.path.insert(0, str(Path(path).resolve().parent))  # as `python file.py` does, for its own imports
    with engine(own_file=path):
        found = runpy.run_path(path, run_name="emzoo_own_model")
    if not callable(found.get(name)):
        own = [x for x, value in found.items() if getattr(value, "__module__", None) == found["__name__"]]
        raise ModelError(f"{path} has no function or model {name!r}. It defines: {', '.join(own) or 'none'}.")
    return found[name]


def _counts(text: str, flag: str = "-k") -> list[int]:
    counts: list[int] = []
    for item in listed(text) or [text]:
        ends = re.fullmatch(r"([0-9]{1,9})(?:(?:\.\.|-)([0-9]{1,9}))?", item)
        if not ends or not 1 <= int(ends[1]) <= int(ends[2] or ends[1]) <= MOST_COMPONENTS:
            raise ModelError(
                f"{flag} is {text}, but it must be a whole number, at least 1 and at most {MOST_COMPONENTS}. "
                "select also takes a range or a list, as 1..6 or 2,4."
            )
        counts += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return sorted(set(counts))


def _pairs(items: Iterable[str], option: str, example: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in items]
    for name, _, value in pairs:
        if not name.strip():
            raise ModelError(f"{option} takes pairs such as {example}, but got {value!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _values(setting: str, given: Any) -> list[Any]:
    """Those that an option offers. A formula and a column's name are taken whole."""
    if not isinstance(given, str) or setting in (*EXAMPLES, *IDS):
        return [] if given is None else [given]
    if setting == "emission" and "=" in given:
        return [_pairs(listed(given), "--emission", "speed=gaussian")]
    if (setting, given) == ("covariance", "all"):
        return list(COVARIANCE_TYPES)
    return _counts(given, "--factors") if setting == "factors" else [*map(_value, listed(given))]


def _choices(
    name: str, defaults: dict[str, Any], options: ModelOptions, several: bool, trials: str | None
) -> dict[str, list[Any]]:
    """The values that each given setting takes."""
    name_of_k = next((each for each in NAMES_OF_K if each in defaults), "k")
    k, is_cap = options.k, name_of_k == "max_components"
    given = _pairs(options.settings or (), "--set", "concentration=2")
    if k is None and name_of_k in defaults and name_of_k not in given:
        if several and not is_cap:
            k = "1..6"
        elif defaults[name_of_k] in (inspect.Parameter.empty, None):
            k = "10" if is_cap else "2"
            hint = "" if is_cap else " 'emzoo select' can choose it."
            say(f"-k was not given, so it is {k}.{hint}")
    types = _pairs(listed(options.types), "--types", "age=normal")
    choices: dict[str, list[Any]] = {
        **{setting: _values(setting, getattr(options, setting)) for setting in SETTINGS},
        name_of_k: [] if k is None else _counts(k),
        "columns": [types] if types else [],
    }
    if trials is not None and options.formula is not None:
        choices["trials"] = [int(trials) if trials.isdecimal() else trials]
    choices = {x: values for x, values in choices.items() if values} | {
        x: [_value(text)] for x, text in given.items()
    }
    for setting, values in choices.items():
        flag = f"--set {setting}" if setting in given else OPTIONS_OF_FIELDS.get(setting, "-k")
        if setting not in defaults:
            known = f" Its settings are: {', '.join(defaults)}." if setting in given else ""
            raise ModelError(f"{flag} does not apply to {name}. Leave it out.{known}")
        if len(values) > 1 and (not several or setting == "emission"):
            raise ModelError(
                f"{flag} takes one value here." + ("" if several else " 'emzoo select' tries several.")
            )
    needed = [x for x in SETTINGS if defaults.get(x) is inspect.Parameter.empty and x not in choices]
    if needed and own_file(name) is None:
        raise ModelError(f"{name} needs {' and '.join(OPTIONS_OF_FIELDS[x] for x in needed)}.")
    return choices


def find_models(
    name: str, options: ModelOptions, several: bool = False, trials: str | None = None
) -> list[Any]:
    """The model that MODEL names, with its options; with `several`, one for each of their combinations."""
    path = own_file(name)
    found = _from_file(path, name.rpartition(":")[2]) if path else _from_zoo(name)
    build: Callable[..., Any]
    if isinstance(found, Model):
        defaults, build = found.settings, functools.partial(dataclasses.replace, found)
    elif isinstance(found, type) and issubclass(found, Model):
        defaults, build = _parameters(found), found
    else:
        defaults, build = _parameters(found), lambda **settings: OwnFunction(found, settings)
    choices = _choices(name, defaults, options, several, trials)
    with engine(own_file=path):
        try:
            return [
                build(**dict(zip(choices, each, strict=True)))
                for each in itertools.product(*choices.values())
            ]
        except (TypeError, ValueError) as error:
            if isinstance(error, ModelError):
                raise
            raise ModelError(f"{name} cannot take these settings ({error}). Check each --set.") from error
