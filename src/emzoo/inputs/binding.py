"""A model, with what was settled about its arguments when it was fitted."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.task import Task
from ..models import Model
from ..models.support.formats import is_table, plain
from ..models.support.tables import by_name, column_names
from .alignment import paired
from .arguments import ByKeyword, as_argument, numbers_of, settings_among
from .codes import lacks_codes
from .missing import Cells, Codes, Digests, codes_from, refuse_codes
from .state import identity_of

Names = Sequence[str] | None
OPTIONS = (
    *("method", "init", "fixed", "starts", "max_iter", "tol", "accelerate", "sample_weight", "weight_type"),
    *("labels", "missing", "integrate", "seed", "device", "progress", "guide", "batch_size", "chains"),
)
UNSAVED = ...
"""In a loaded fit, a setting that the file could not hold."""


def name_of(model: Any) -> str:
    """A function's name, or a zoo model as it was written."""
    return getattr(model, "__name__", None) or repr(model)


def _parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return {} if isinstance(model, Model) else inspect.signature(getattr(model, "forward", model)).parameters


def _check_keywords(model: Any, positional: int, keywords: Sequence[str]) -> None:
    parameters = _parameters(model)
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    for name in keywords:
        if name in list(parameters)[:positional] and parameters[name].kind < inspect.Parameter.VAR_POSITIONAL:
            raise ModelError(f"{name_of(model)} gets its argument '{name}' twice. Pass it once.")
        if name in parameters or takes_any:
            continue
        if isinstance(model, Model) and name in model.settings:
            raise ModelError(f"{name} is a setting of the model. Write {type(model).__name__}({name}=...).")
        near = difflib.get_close_matches(name, [*OPTIONS, *parameters], 1, 0.5)
        raise ModelError(
            f"There is no option '{name}', and {name_of(model)} has no such keyword. "
            + (f"Did you mean '{near[0]}'?" if near else f"The options are: {', '.join(OPTIONS)}.")
        )


@dataclass(frozen=True)
class Binding:
    """A zoo model, which holds its own column names, or a user's function with those of its arguments."""

    model: Callable[..., Any]
    names: Sequence[Names] = ()
    keywords: tuple[str, ...] = ()
    """The names by which a function's last arguments are passed."""
    settings: Mapping[int, Any] = field(default_factory=dict)
    """By place, a function's arguments that are not data."""
    missing: Codes | None = None
    all_columns: Sequence[str] = ()
    """The columns of all the data, by which `missing` finds those of an array."""
    deterministic: tuple[str, ...] = ()
    """The program's `pyro.deterministic` sites that are reported beside its parameters."""
    integrate: tuple[str, ...] | None = None
    """The continuous sites that the user calls latents."""

    @classmethod
    def of(cls, model: Any, data: Sequence[Any], missing: Any = None) -> "Binding":
        """Sort a call's arguments into data and settings. `bound` then looks at the data."""
        if isinstance(model, type) or not callable(model):
            raise ModelError(
                f"{model!r} is not a model. Pass one, as GaussianMixture(2), or a Pyro function."
            )
        keywords = getattr(data, "keywords", ())
        _check_keywords(model, len(data) - len(keywords), keywords)
        if isinstance(model, Model):
            return cls(model, missing=codes_from(missing))
        settings = settings_among(data, len(keywords))
        return cls(model, [None] * len(data), keywords, settings, codes_from(missing))

    def bound(self, data: Sequence[Any], weights: Any = None) -> "Binding":
        """With the names, and a zoo model's priors, that these data give."""
        binding = self
        if self.missing and any(self.missing):
            cells = self._cells(data)
            cells.check(self.missing)
            binding = replace(self, all_columns=[name for names in cells.names() for name in names])
        if isinstance(self.model, Model):
            return replace(binding, model=self.model.bind(*binding.cleaned(data), sample_weight=weights))
        names = dict(zip(self._places, map(column_names, self._cells(data).data), strict=True))
        return replace(binding, names=[names.get(i) for i in range(len(self.names))])

    @property
    def program(self) -> Callable[..., Any]:
        """It takes every argument by place."""
        return self.model.program if isinstance(self.model, Model) else self.by_place(self.model)

    def task(self, args: Sequence[Any]) -> Task:
        """The program on these arguments, which `encode` gives."""
        return Task(self.program, args, identify=identity_of)

    def by_place(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function with the model's arguments, such as a guide, made to take them as `program` does."""
        return ByKeyword(function, self.keywords) if self.keywords else function

    @property
    def columns(self) -> Sequence[str]:
        """The names of the observed columns, where the data are one table that has them."""
        if isinstance(self.model, Model):
            return (self.model.names or ()) if len(self.model.inputs) == 1 else ()
        return (self.names[self._places[0]] or ()) if len(self._places) == 1 else ()

    @property
    def _places(self) -> list[int]:
        """Those of a function's data."""
        return [i for i in range(len(self.names)) if i not in self.settings]

    @cached_property
    def titles(self) -> list[str]:
        """What a function calls each of its arguments."""
        own = [name for name, x in _parameters(self.model).items() if x.kind < x.VAR_POSITIONAL]
        places = range(len(self.names) - len(self.keywords))
        return [*(own[i] if i < len(own) else f"argument {i + 1}" for i in places), *self.keywords]

    def data_among(self, arguments: Sequence[Any]) -> list[Any]:
        """All the arguments, or only the data, as only the data."""
        is_whole = bool(self.settings) and len(arguments) == len(self.names)
        return [arguments[i] for i in self._places] if is_whole else list(arguments)

    def called_with(self, data: Sequence[Any], keywords: Mapping[str, Any]) -> tuple["Binding", list[Any]]:
        """For a call on a fit: the binding under any settings that are passed anew, and the data."""
        if not (keywords or self.settings or self.keywords) and len(self.names) in (0, len(data)):
            return self, list(data)
        keywords = dict(keywords)
        binding = (
            replace(self, missing=codes_from(keywords.pop("missing"))) if "missing" in keywords else self
        )
        titles = self.titles
        if unknown := keywords.keys() - set(titles):
            raise ModelError(f"The model was fitted without an argument '{min(unknown)}'. Leave it out.")
        if isinstance(self.model, Model):
            return binding, list(data)
        given = {titles.index(name): x for name, x in keywords.items()}
        order = {name: i for i, name in enumerate(_parameters(self.model))}
        rest = [i for i in range(len(titles)) if i not in given]
        rest.sort(key=lambda i: order.get(titles[i], len(order)) if titles[i] in self.keywords else -1)
        needed = [i for i in rest if self.settings.get(i, UNSAVED) is UNSAVED]
        given |= dict(zip(needed if len(data) == len(needed) else rest, data, strict=False))
        if len(data) > len(rest) or not given.keys() >= set(needed):
            raise DataError(
                f"The model was fitted to {len(titles)} argument(s), but got {len(data) + len(keywords)}. "
                f"Pass: {', '.join(titles[i] for i in needed)}."
            )
        settings = dict(self.settings)
        for i in given.keys() & settings.keys():
            new, old = given[i], settings.pop(i)
            if not (np.isscalar(old) or old is None) or not (is_table(new) or isinstance(new, list)):
                settings[i] = as_argument(new) if is_table(new) or is_table(old) else new
        return replace(binding, settings=settings), [given[i] for i in sorted(given) if i not in settings]

    def _cells(self, data: Sequence[Any]) -> Cells:
        data, model = self.data_among(data), self.model
        if isinstance(model, Model):
            titles = model.inputs if len(model.inputs) == len(data) else ["the data"] * len(data)
            return Cells(
                model, [*map(plain if self.missing else model.plain, data)], titles, self.all_columns
            )
        if len(data) != len(self._places):
            raise DataError(
                f"The model was fitted to {len(self.names)} argument(s), but got {len(data)}. Pass them all."
            )
        titles, data = self.titles, [plain(x) if is_table(x) else x for x in data]
        data = [
            by_name(x, self.names[i]) if is_table(x) else x for i, x in zip(self._places, data, strict=True)
        ]
        return Cells(model, data, [titles[i] for i in self._places], self.all_columns)

    def cleaned(self, data: Sequence[Any]) -> list[Any]:
        """The data as pandas objects or arrays, paired by index, and with NaN for the `missing` values."""
        cells = self._cells(data)
        data = cells.blanked(self.missing) if self.missing and any(self.missing.values()) else cells.data
        return paired(data, cells.titles, are_same_rows=isinstance(self.model, Model))

    def digests(self, *data: Any) -> Digests:
        """What shows whether these data hold a code for a missing cell."""
        if not isinstance(self.model, Model):
            return self._cells(data).digests()
        found = {} if self.model.is_bounded else self._cells(data).digests()
        used = (
            self.model.names
            if len(self.model.inputs) == 1 and found.keys() & set(self.model.names or ())
            else None
        )
        return {
            name: x for name, x in found.items() if used is None or name in (*used, *self.model.named_columns)
        }

    def check_codes(self, data: Sequence[Any], least: float = 0) -> None:
        """Unless `missing` was given, refuse what is plainly a code as large as `least`."""
        if self.missing is None and not all(map(lacks_codes, data)):
            refuse_codes([self.digests(*data)], self.model, least, self._cells(data))

    def encode(self, *data: Any) -> tuple[Any, ...]:
        """The program's arguments for these data, with named columns in the order that was bound."""
        if isinstance(self.model, Model):
            return self.model.encode(*self.model.check_inputs(tuple(self.cleaned(data))))
        args = dict(zip(self._places, map(as_argument, self.cleaned(data)), strict=True)) | dict(
            self.settings
        )
        return tuple(args[i] for i in range(len(args)))

    def unit_ids(self, *data: Any) -> pd.Index | None:
        """The units' ids, if the model gathers several rows into one unit, as an item's ratings are."""
        if not isinstance(self.model, Model) or type(self.model).unit_ids is Model.unit_ids:
            return None
        return self.model.unit_ids(*self.model.check_inputs(tuple(self.cleaned(data))))

    def step_rows(self, *data: Any) -> np.ndarray | None:
        """See `Model.step_rows`."""
        if not isinstance(self.model, Model) or type(self.model).step_rows is Model.step_rows:
            return None
        return self.model.step_rows(*self.cleaned(data))

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """What a zoo model reports beside its sites."""
        return self.model.derived(values) if isinstance(self.model, Model) else {}

    def sites_only(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Without the values that the model derives from the others, so that `params` can serve as `init`."""
        try:
            derived = self.derived({name: numbers_of(x, name) for name, x in values.items()})
        except (KeyError, DataError):
            derived = {}
        return {name: x for name, x in values.items() if name not in (*derived, *self.deterministic)}
