"""From the engine's tensors to what a fit hands out: arrays, and tables under the index of the data."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import ModelError
from ..inference.core.tensors import own_autograd
from ..inference.queries import Fixed
from ..inference.task import Task
from ..inputs import Binding
from ..inputs.alignment import index_of
from ..inputs.deterministic import derived
from ..models import Model
from ..models.support.series import TimeSeries
from .replays import Replays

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


class Given(Fixed):
    """A model at known parameters that keeps its arguments."""

    def __init__(self, task: Task, params: Any) -> None:
        super().__init__(task, params)
        self.args = task.args


class Known(NamedTuple):
    """What a fit's answers need of it. An answer is a function of this, the data, and the data encoded."""

    binding: Binding
    params: Arrays
    device: torch.device
    replays: Replays

    def ask(self, answer: Callable[..., Any], *data: Any) -> Any:
        with own_autograd() if torch.is_inference_mode_enabled() else nullcontext():
            return answer(self, data, self.binding.encode(*data))

    def on(self, args: Sequence[Any]) -> Given:
        values = {name: torch.tensor(x) for name, x in self.binding.sites_only(self.params).items()}
        return Given(replace(self.binding.task(args), device=self.device), values)

    def answer(self, question: Callable[..., Tensor], args: Sequence[Any], *options: Any) -> Tensor:
        """One of `Fixed`'s."""

        def work_out(args: Sequence[Any]) -> Tensor:
            with own_autograd():
                return question(self.on(args), *options).contiguous()

        if self.device.type != "cpu":
            return work_out(args)
        return self.replays.answer(
            question, work_out, args, self.binding.model, *options, *self.params.values()
        )


def log_densities(known: Known, _: Sequence[Any], args: Sequence[Any]) -> np.ndarray:
    """The answer of `log_prob`."""
    return known.answer(Fixed.log_prob, args).numpy()


def by_step(
    question: Callable[..., Tensor], site: str | None, known: Known, data: Sequence[Any], args: Sequence[Any]
) -> np.ndarray:
    """An answer about a latent, in the order of the data's rows. Series come end to end."""
    found, model = known.answer(question, args, site), known.binding.model
    found = model.by_step(found, args[1]).contiguous() if isinstance(model, TimeSeries) else found
    return (
        found.numpy() if (rows := known.binding.step_rows(*data)) is None else found.numpy()[rows.argsort()]
    )


def continuous_sites(model: Fixed) -> list[str]:
    """The names of the continuous latents."""
    return list(model.problem.structure.variables)


def moments(model: Given, binding: Binding, site: str | None) -> list[np.ndarray]:
    """A continuous latent's posterior means and standard deviations. Series come end to end."""
    found = model.moments(site)
    if isinstance(binding.model, TimeSeries):
        return [binding.model.by_step(x, model.args[1]).contiguous().numpy() for x in found]
    return [x.contiguous().numpy() for x in found]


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


def _index(binding: Binding, data: Sequence[Any], shape: Sequence[int]) -> pd.Index:
    """For results [row] or [row, step]."""
    index = result_index(binding, data, shape[0])
    if len(index) != shape[0]:  # a latent that is not the units' own
        index = pd.RangeIndex(shape[0])
    if len(shape) == 1:
        return index
    return pd.MultiIndex.from_product([index.to_flat_index(), range(shape[1])], names=[index.name, "step"])


def _labels(model: Fixed, binding: Binding, data: Sequence[Any], site: str | None) -> pd.DataFrame:
    """The column `label`, then `probability_<class>` for each class."""
    labels, probs = model.components(site).numpy(), model.probabilities(site).numpy()
    if (rows := binding.step_rows(*data)) is None:
        index = _index(binding, data, labels.shape)
    else:
        labels, probs = labels[rows.argsort()], probs[rows.argsort()]
        length = len(data[0]) if hasattr(data[0], "shape") else rows.max() + 1
        index = result_index(binding, data, length)[np.sort(rows)]
    classes = getattr(binding.model, "class_labels", None) or range(probs.shape[-1])
    table = pd.DataFrame(probs.reshape(len(index), -1), index, [f"probability_{name}" for name in classes])
    table.insert(0, "label", pd.Index(classes)[labels.ravel()])
    return table


def _scores(model: Given, binding: Binding, data: Sequence[Any], site: str) -> pd.DataFrame:
    """A column of posterior means for each of the latent's cells in a row, then one of spreads for each."""
    means, deviations = (np.atleast_1d(x) for x in moments(model, binding, site))
    has_steps = means.ndim == 3 and means.shape[1] > 1
    index = _index(binding, data, means.shape[: 1 + has_steps])
    cells = means.size // len(index)
    axes = binding.model.axes().get(site, {}) if isinstance(binding.model, Model) else {}
    labels = [None, *axes.values()][-1] or (range(cells) if cells > 1 else ())
    names = [f"{site}_{label}" for label in labels] or [site]
    values = np.hstack([x.reshape(len(index), cells) for x in (means, deviations)])
    return pd.DataFrame(values, index, [*names, *(f"{name}_sd" for name in names)])


@own_autograd()
def augmented(site: str | None, known: Known, data: Sequence[Any], args: Sequence[Any]) -> pd.DataFrame:
    """The labels and probabilities, then the scores of each continuous latent that has the same rows."""
    model, binding = known.on(args), known.binding
    continuous = continuous_sites(model)
    if site is not None and model.is_continuous(site):
        return _scores(model, binding, data, site)
    tables = [_scores(model, binding, data, name) for name in continuous if site is None]
    if not model.is_continuous(site):
        tables.insert(0, _labels(model, binding, data, site))
    elif len(set(map(len, tables))) > 1:
        raise ModelError.of(
            "Use {option:site=} to name one of the latents: {names}.", names=", ".join(continuous)
        )
    index = tables[0].index
    return pd.concat([x.set_axis(index) for x in tables if len(x) == len(index)], axis=1)
