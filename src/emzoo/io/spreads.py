"""The intervals, further errors and variational marginals of a saved fit: as its record and its arrays."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from ..display.estimates import quick_intervals
from ..errors import ModelError
from ..inference.algorithms.marginals import Marginal
from ..results.answers import Arrays
from ..results.fitted import Fitted
from ..results.intervals import Spreads

LEVELS = (0.9, 0.95, 0.99)
"""A profile needs the data, so the default intervals at these levels are worked out before they are gone."""


def written(fit: Fitted) -> tuple[dict[str, Any], Arrays]:
    """What to add to the record, and to the arrays."""
    for level in LEVELS if fit.task else ():
        with suppress(ModelError):
            quick_intervals(fit, level=level)
    kept = fit.remembered.setdefault("spreads", {})
    record = {
        "spreads": [{"asked": asked, "level": level, "by": x.by} for (asked, level), x in kept.items()],
        "marginals": {name: [x.law, len(x.arguments)] for name, x in fit.marginals.items()},
    }
    arrays = {
        f"spreads/{n}/{i}": x.values[name]
        for n, x in enumerate(kept.values())
        for i, name in enumerate(fit.params)
    }
    for i, marginal in enumerate(fit.marginals.values()):
        arrays |= {f"marginals/{i}/{n}": x.numpy() for n, x in enumerate(marginal.arguments)}
    return record, arrays


def spreads_in(record: Mapping[str, Any], arrays: Arrays, params: Arrays) -> dict[Any, Spreads]:
    """As the fit remembered them."""
    found = {}
    for n, each in enumerate(record.get("spreads", ())):
        level = None if each["level"] is None else float(each["level"])
        shapes = [x.shape + (2,) * (level is not None) for x in params.values()]
        values = [arrays[f"spreads/{n}/{i}"].reshape(shape) for i, shape in enumerate(shapes)]
        found[each["asked"], level] = Spreads(str(each["by"]), dict(zip(params, values, strict=True)))
    return found


def marginals_in(record: Mapping[str, Any], arrays: Arrays, params: Arrays) -> dict[str, Marginal]:
    """As in `FitRecord.marginals`."""
    found = {}
    for i, (name, (law, count)) in enumerate(dict(record.get("marginals", {})).items()):
        own = [torch.tensor(arrays[f"marginals/{i}/{n}"]).reshape(params[name].shape) for n in range(count)]
        found[name] = Marginal(str(law), tuple(own))
    return found
