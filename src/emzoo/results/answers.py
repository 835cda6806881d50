"""From the engine's tensors to what a fit hands out: arrays, and tables under the index of the data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..inference.core.tensors import own_autograd
from ..inference.queries import Fixed
from ..inference.task import Task
from ..inputs import Binding
from ..inputs.alignment import index_of
from ..inputs.deterministic import derived
from ..models import Model

Arrays = dict[str, np.ndarray]


def arrays(values: dict[str, Tensor]) -> Arrays:
    """A copy of each, in NumPy."""
    return {name: x.detach().numpy().copy() for name, x in values.items()}


def reported(
    binding: Binding, task: Task, params: dict[str, Tensor], draws: dict[str, Tensor] | None
) -> tuple[Arrays, Arrays | None]:
    """The estimates and the draws, each after what the model derives from them."""
    params = derived(binding, task.args, params) | params
    if draws is None:
        return arrays(params), None
    draws = derived(binding, task.args, draws, axes=2) | draws
    return arrays(params | {name: draws[name].mean((0, 1)) for name in binding.deterministic}), arrays(draws)


def by_row(question: Callable[..., Tensor], model: Fixed, *_: Any, **options: Any) -> np.ndarray:
    """An answer for `ask` that is one of the engine's own."""
    return question(model, **options).contiguous().numpy()


def ask(answer: Any, binding: Binding, params: Any, device: Any, *data: Any, args: Any = None) -> Any:
    """`answer(model, binding, data)` at these parameters. `args` are the data, if already encoded."""
    with own_autograd():
        task = Task(binding.program, binding.encode(*data) if args is None else args, device=device)
        return answer(Fixed(task, params), binding, data)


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
