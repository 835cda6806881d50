"""What a saved fit keeps of a user's program, whose code it cannot hold: its settings, and a trial run."""

import argparse
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inference.core.tensors import own_autograd
from ..inference.queries import Fixed
from ..inference.reading.tracing import run
from ..inference.task import Task
from ..inputs.binding import UNSAVED
from ..results.fitted import Fitted

ROWS = 6
MOST_CELLS = 100_000
LONGEST_SETTING = 2_000
"""In characters. Anything longer is more likely to be data."""
_SETTING = {"is_setting": True}


def setting_as_json(value: Any) -> Any:
    """A list that holds the setting, or an empty one if a file cannot."""
    with suppress(TypeError, ValueError, RecursionError):
        if len(json.dumps(tagged := _tagged(value), allow_nan=False)) <= LONGEST_SETTING:
            return [tagged]
    return []


def _tagged(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (list, tuple):
        return {type(value).__name__: [*map(_tagged, value)]}
    if type(value) is dict:
        return {"dict": [[_tagged(key), _tagged(x)] for key, x in value.items()]}
    if type(value) in (argparse.Namespace, SimpleNamespace):
        return {"namespace": _tagged(vars(value))}
    if isinstance(value, Tensor) and value.numel() <= LONGEST_SETTING:
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError


def setting_from(tagged: Any) -> Any:
    """The reverse of `setting_as_json`, for the item of its list."""
    match tagged:
        case {"list": items}:
            return [*map(setting_from, items)]
        case {"tuple": items}:
            return tuple(map(setting_from, items))
        case {"dict": pairs}:
            return {setting_from(key): setting_from(x) for key, x in pairs}
        case {"namespace": fields}:
            return argparse.Namespace(**setting_from(fields))
        case {"tensor": cells, "dtype": dtype}:
            return torch.tensor(cells, dtype=getattr(torch, dtype))
    return tagged


def _made_up_rows(x: Tensor) -> Tensor:
    """Averages over slices of the rows, from low to high. An average stays inside any convex support."""
    rows = x[:: len(x) // 1000 + 1].double()
    rows = rows.reshape(len(rows), -1)
    rows = rows.where(~rows.isnan(), rows.nanmedian(0).values.nan_to_num())
    is_whole = (rows == rows.round()).all(0)
    rows = rows.sort(0).values.where(is_whole, rows[rows[:, 0].argsort()])
    means = torch.stack([each.mean(0) for each in rows.tensor_split(min(ROWS, len(rows) // 3 or 1))])
    return means.round().where(is_whole, 0.97 * means + 0.03 * rows.mean(0))


def _stand_ins(fit: Fitted, rows: int | None, are_zeros: bool) -> list[Any]:
    """With `rows` None, the arguments keep their shapes, for a program that knows how many rows it has."""
    found: list[Any] = []
    for i, (x, argument) in enumerate(zip(fit.task.args if fit.task else (), fit.arguments, strict=True)):
        if i in fit.binding.settings:
            found.append(_SETTING)
            continue
        shape = x.shape if argument.row_shape is None or rows is None else (rows, *argument.row_shape)
        found.append({"shape": list(shape), "dtype": argument.dtype})
        if not are_zeros:
            is_structure = argument.row_shape is None and not x.is_floating_point()  # such as lengths
            found[-1]["cells"] = (x if is_structure else _made_up_rows(x)).flatten().tolist()
    return found


def is_modest(fit: Fitted, stand_ins: list[Any]) -> bool:
    """Sizes must be in proportion to the parameters, or a small file could ask for any amount of memory."""
    given = [fit.binding.settings.get(i) if x == _SETTING else x for i, x in enumerate(stand_ins)]
    shapes = [x["shape"] for x in stand_ins if isinstance(x, dict) and x != _SETTING]
    cells = sum(math.prod(max(1, n) for n in shape) for shape in shapes)
    sizes = sum(abs(x) for x in given if isinstance(x, int))
    return cells + sizes <= MOST_CELLS + ROWS * sum(x.size for x in fit.params.values())


def _arguments(fit: Fitted, stand_ins: list[Any]) -> list[Any]:
    args = []
    for i, x in enumerate(stand_ins):
        if x == _SETTING:
            x = fit.binding.settings[i]
        elif isinstance(x, dict):
            x = torch.from_numpy(np.resize(x.get("cells", 0), x["shape"])).to(getattr(torch, x["dtype"]))
        args.append(x)
    return args


@own_autograd()
def _sites(fit: Fitted, args: list[Any]) -> dict[str, list[int]]:
    return {x.name: list(x.value.shape) for x in run(fit.binding.program, args, {}, None).having("parameter")}


def _log_densities(fit: Fitted, args: list[Any]) -> list[float]:
    """With the latents summed out, so that another way to write the same model gives the same."""
    with own_autograd():
        logs = Fixed(Task(fit.binding.program, args), fit.values).log_prob()
    return [float(each.sum()) for each in logs.tensor_split(min(ROWS, len(logs)))]


def first_trial(fit: Fitted) -> dict[str, Any] | None:
    """The program on made-up rows, for `load` to compare. None if it runs on none."""
    for rows, are_zeros in (ROWS, False), (None, False), (2, True):
        with suppress(Exception):  # a user's program may fail on them in any way
            stand_ins = _stand_ins(fit, rows, are_zeros)
            if is_modest(fit, stand_ins):
                args = _arguments(fit, stand_ins)
                logs = None if are_zeros else _log_densities(fit, args)
                trial = {"arguments": stand_ins, "sites": _sites(fit, args), "log_densities": logs}
                json.dumps(trial, allow_nan=False)
                return trial
    return None


def difference(fit: Fitted, trial: Mapping[str, Any]) -> str | None:
    """How the fit's program differs from the one that was saved, if the trial shows it."""
    if any(x is UNSAVED for x in fit.binding.settings.values()):
        return None
    args, saved = _arguments(fit, trial["arguments"]), trial.get("log_densities")
    try:
        found = _sites(fit, args)
    except Exception as error:
        return f"it fails on arguments of the saved shapes ({error})"
    if set(found) != set(trial["sites"]):
        return f"its parameters are {', '.join(found) or 'none'}, not {', '.join(trial['sites'])}"
    for name, shape in trial["sites"].items():
        if found[name] != shape:
            return f"'{name}' has shape {tuple(found[name])}, not {tuple(shape)}"
    if saved is None:
        return None
    try:
        logs = _log_densities(fit, args)
    except Exception as error:
        return f"its likelihood has changed, since it fails on rows that the saved one took ({error})"
    if len(logs) != len(saved):  # the same density may be counted by rows, or as a whole
        logs, saved = [sum(logs)], [sum(saved)]
    for new, old in zip(logs, saved, strict=True):
        if not math.isclose(new, old, rel_tol=1e-5, abs_tol=1e-5):
            return (
                f"its likelihood has changed, since test rows have the log density {new:.6g}, not {old:.6g}"
            )
    return None
