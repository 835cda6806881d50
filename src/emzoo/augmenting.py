"""A fit's labels and probabilities as a table, under the index or the ids of the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .inference.queries import Fixed
from .inputs import Binding
from .inputs.alignment import index_of
from .models import Model


def result_index(binding: Binding, data: Sequence[Any], rows: int) -> pd.Index:
    """What so many results are for: items, the data's own rows, or the steps of several sequences."""
    if (ids := binding.unit_ids(*data)) is not None:
        return ids
    data = binding.cleaned(data)
    if isinstance(binding.model, Model) and (sequences := binding.model.sequences(data[0]))[0] is not data[0]:
        steps = [pd.RangeIndex(len(x)) if (own := index_of([x])) is None else own for x in sequences]
        if len(sequences) == 1:
            return steps[0]
        keys = index_of(data)
        keys = keys if keys is not None and len(keys) == len(steps) else pd.RangeIndex(len(steps))
        levels = [keys.to_flat_index().repeat([*map(len, steps)]), steps[0].append(steps[1:]).to_flat_index()]
        return pd.MultiIndex.from_arrays(levels, names=[keys.name or "sequence", steps[0].name or "step"])
    index = index_of([x for x in data if np.shape(x if hasattr(x, "shape") else ())[:1] == (rows,)])
    return pd.RangeIndex(rows) if index is None else index


def augmented(model: Fixed, binding: Binding, data: Sequence[Any], site: str | None) -> pd.DataFrame:
    """The column `label`, then `probability_<class>` for each class."""
    labels, probs = model.components(site).numpy(), model.probabilities(site).numpy()
    index = result_index(binding, data, len(labels))
    if labels.ndim == 2:  # the steps of a loop
        index = pd.MultiIndex.from_product(
            [index.to_flat_index(), range(labels.shape[1])], names=[index.name, "step"]
        )
    classes = getattr(binding.model, "class_labels", None) or range(probs.shape[-1])
    table = pd.DataFrame(probs.reshape(len(index), -1), index, [f"probability_{name}" for name in classes])
    table.insert(0, "label", pd.Index(classes)[labels.ravel()])
    return table
