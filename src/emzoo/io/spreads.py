"""The intervals, further errors and variational marginals of a saved fit: as its record and its arrays."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from ..display.estimates import WORK, quick_intervals
from ..errors import ModelError
from ..inference.algorithms.marginals import Marginal
from ..results.answers import Arrays
from ..results.fitted import Fitted
from ..results.intervals import Spreads

OTHER_LEVELS, THEIR_WORK = (0.9, 0.99), WORK / 200
"""Only Wald's can be worked out without the data. So a small fit keeps its default at these levels too."""


def written(fit: Fitted) -> tuple[dict[str, Any], Arrays]:
    """What to add to the record, and to the arrays."""
    with suppress(ModelError):
        for level in OTHER_LEVELS if fit.task and quick_intervals(fit).by != "wald" else ():
            quick_intervals(fit, THEIR_WORK, level)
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
