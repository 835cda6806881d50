"""What a fitted chain says of its steps: values to come, its long run, and pseudo-residuals."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.autoregression import as_piece, paths_ahead
from ..inference.chain_responses import HiddenStates
from ..inference.core.tensors import FLOAT, own_autograd
from ..inference.predictive import Predictive
from ..inference.queries import Fixed
from ..inference.reading.tracing import precise
from ..inference.responses import Responses
from ..inference.task import Task
from ..models import HiddenMarkov, Model
from ..models.support.series import TimeSeries
from .responses import Responding

Answers = dict[str, Callable[[Predictive], Tensor]]
STEPS_TO_COME = (
    "Add the steps to come to the data, with their covariates and NaN for their values, and leave steps out."
)
CHANGING = f"The model changes from step to step, as with covariates. {STEPS_TO_COME}"


def _by_step(each: Predictive, x: Tensor) -> Tensor:
    """[step, column] for a chain's emissions."""
    x = each.in_program_order(x)
    return x.reshape(math.prod(x.shape[: len(each.first.term.axes.rows)]), -1)


def _tidy(columns: Mapping[str, Tensor], steps: np.ndarray, ids: Any, names: Sequence[Any]) -> pd.DataFrame:
    """From [step, column]. `steps` is how many each sequence has. A level with one label is left out."""
    width = next(iter(columns.values())).shape[1]
    names = names if len(names) == width else range(width)
    ids = pd.RangeIndex(len(steps)) if ids is None else ids
    ahead = np.concatenate([np.arange(1, n + 1) for n in steps])
    levels = {"sequence": ids.repeat(steps * width)} if len(steps) > 1 else {}
    levels |= {"step": ahead.repeat(width)} | ({"column": np.tile(names, len(ahead))} if width > 1 else {})
    table = pd.DataFrame(levels | {name: x.flatten().numpy() for name, x in columns.items()})
    return table.set_index([*levels])


def _blank_ends(is_blank: Tensor, lengths: Tensor) -> tuple[Tensor, np.ndarray]:
    """Which steps come after their sequence's last value, and how many each sequence has."""
    ends = [x.flip(0).cummin(0).values.flip(0) for x in is_blank.split(lengths.tolist())]
    if not (found := torch.cat(ends)).any():
        raise DataError(f"There is no step to forecast. Give steps. Or: {STEPS_TO_COME}")
    return found, np.array([int(x.sum()) for x in ends])


def _columns(emissions: list[Predictive], labels: Sequence[Any], answers: Answers) -> dict[str, Tensor]:
    """Each answer as [step, column]. A categorical column has its probabilities, and NaN for the others."""
    found = []
    with precise():
        for each, levels in zip(emissions, labels, strict=True):
            if each.is_categorical:
                probs = each.probabilities().split(1, -1)
                cells = {
                    f"probability_{x}": y for x, y in zip(levels or range(len(probs)), probs, strict=True)
                }
            else:
                cells = {name: answer(each) for name, answer in answers.items()}
            found.append({name: _by_step(each, x) for name, x in cells.items()})
    names = sorted({name: 0 for own in found for name in own}, key=lambda name: name not in answers)
    return {x: torch.cat([own.get(x, math.nan * [*own.values()][0]) for own in found], 1) for x in names}


class Forecasting(Responding):
    """The questions about chains. Every answer is at `params`."""

    @own_autograd()
    def forecast_values(
        self,
        *data: Any,
        steps: int | None = None,
        level: float = 0.95,
        site: str | None = None,
        **keywords: Any,
    ) -> pd.DataFrame:
        """A chain's values after its end: the columns `mean`, `low` and `high`, or each level's probability.

        Without `steps`, they are those of the blank steps at the end of each sequence.
        """
        if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 1):
            raise ModelError(f"steps is {steps}, but it must be a whole number of at least 1.")
        if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise ModelError(f"level is {level!r}, but it must lie between 0 and 1, as 0.95 does.")
        if len(data) == 1 and isinstance(data[0], numbers.Integral):
            raise ModelError(f"The data come first. Write forecast_values(steps={data[0]}).")
        binding, own, task = self._asked(data, keywords)
        answers: Answers = {
            "mean": Predictive.mean,
            "low": lambda each: each.quantile((1 - level) / 2),
            "high": lambda each: each.quantile((1 + level) / 2),
        }
        model = Fixed(task, self.values)
        rows: Any = slice(None)
        if not any(part.latents.is_sequence for part in model.problem.parts):
            columns, counts = self._path_ahead(model, task, steps, answers)
            return _tidy(columns, counts, None, binding.columns)
        chain, own = HiddenStates(model, site), binding.cleaned(own)
        if getattr(self.model, "lags", 0):
            emissions, counts = self._lags_ahead(chain, own[0], steps)
        elif steps is None:
            emissions = chain.under(chain.shares)
            is_blank = torch.cat([_by_step(x, x.value) for x in emissions], 1).isnan().all(1)
            rows, counts = _blank_ends(is_blank, chain.lengths)
        elif (ahead := chain.ahead(steps)) is None:
            raise ModelError(CHANGING)
        else:
            emissions, counts = ahead, np.full(len(chain.lengths), steps)
        labels = getattr(self.model, "priors", None) or [getattr(self.model, "categories", None)] * len(
            emissions
        )
        columns = {name: x[rows] for name, x in _columns(emissions, labels, answers).items()}
        ids = self.model.sequence_ids(*own) if isinstance(self.model, Model) else None
        return _tidy(columns, counts, ids and ids[1], binding.columns)

    def _lags_ahead(self, chain: HiddenStates, data: Any, steps: int | None) -> tuple[Any, np.ndarray]:
        """Each forecast is the past of the next, so the program cannot be run on blank steps."""
        model, term, k = self.model, chain.terms[0], chain.chain.states
        assert isinstance(model, HiddenMarkov)
        if steps is not None and chain.logs[1].shape[1] > 1:
            raise ModelError(CHANGING)
        x, lengths = model.values(*model.read(data), model.names)[0], chain.lengths + model.lags
        counts = np.full(len(lengths), steps) if steps else _blank_ends(x.isnan().all(1), lengths)[1]
        covariance = term.arguments()["covariance"][:, :, 0]
        noise = torch.stack([torch.block_diag(*own) for own in covariance]).expand(k, -1, -1)
        found = []
        for i, (own, end) in enumerate(
            zip(x.split(lengths.tolist()), chain.lengths.cumsum(0).tolist(), strict=True)
        ):
            if not counts[i]:
                continue
            past = own[: len(own) - (0 if steps else counts[i])][-model.lags :].flip(0)
            if len(past) < model.lags or past.isnan().any():
                raise DataError(
                    f"A forecast starts from the last {model.lags} step(s), but sequence {i} lacks a value "
                    "there. Fill it in, or end the sequence earlier."
                )
            if steps:
                shares, moves = (
                    chain.shares[:, end - 1] @ chain.transitions,
                    [chain.transitions] * (steps - 1),
                )
            else:
                shares, moves = chain.shares[:, end - counts[i]], chain.moves(slice(end - counts[i] + 1, end))
            found.append(
                paths_ahead(
                    shares, moves, past.flatten(), self.values["intercepts"], self.values["ar"], noise
                )
            )
        return [Predictive.of(chain.name, as_piece(found))], counts

    def _path_ahead(
        self, model: Fixed, task: Task, steps: int | None, answers: Answers
    ) -> tuple[Any, np.ndarray]:
        """Blank steps are added to the arguments, and are filled as missing cells are."""
        args, axes = list(task.args), self._step_axes(model, task)
        if steps is not None:
            for i, axis in axes.items():
                x = args[i].to(FLOAT)
                shape = [*x.shape[:axis], steps, *x.shape[axis + 1 :]]
                args[i] = torch.cat([x, x.new_full(shape, math.nan)], axis)
            if isinstance(self.model, TimeSeries):
                args[1] = args[1] + steps
        try:
            longer = Responses(replace(task, args=args), self.values)
        except (ModelError, DataError) as error:
            raise ModelError(f"The program does not run on a longer series alone. {STEPS_TO_COME}") from error

        def table(args: Sequence[Any]) -> Tensor:
            """[series, step, column]."""
            each = [
                args[i].reshape(math.prod(args[i].shape[:a]), args[i].shape[a], -1) for i, a in axes.items()
            ]
            return torch.cat(each, 2)

        values = table(args)
        lengths = (
            args[1] if isinstance(self.model, TimeSeries) else torch.full([len(values)], values.shape[1])
        )
        places = torch.arange(values.shape[1])
        is_step = places < lengths[:, None]
        if steps is None:
            rows, counts = _blank_ends(values[is_step].isnan().all(1), lengths)
        else:
            rows, counts = (places >= lengths[:, None] - steps)[is_step], np.full(len(values), steps)
        if any(each.is_categorical for each in longer.predictives):
            raise ModelError("Here a category has no forecast. Add blank steps to the data, and use impute.")
        found = {
            name: table(longer.by_argument(longer.by_site(x)))[is_step][rows] for name, x in answers.items()
        }
        if found["low"].isnan().any():
            raise ModelError(
                "The program transforms its data before it observes them. Pass them transformed."
            )
        return found, counts

    def _step_axes(self, model: Fixed, task: Task) -> dict[int, int]:
        """For each observed argument, its axis of steps: the last that is as long as the chain."""
        if isinstance(self.model, TimeSeries):
            return {0: 1}
        variables = model.problem.structure.variables.values()
        lengths = {len(x.steps) for x in model.problem.latents.values()}
        for x in variables:
            is_path = len(x.shapes) == 1 and len(x.shape) > 1 and x.event == math.prod(x.shape[-2:])
            lengths |= (
                {x.shape[-2] - x.lead_in}
                if is_path
                else {len(x.shapes), len(x.shapes) + 1, len(x.shapes) - 1}
            )
        axes = {
            i: axis
            for i, argument in enumerate([] if isinstance(self.model, Model) else self.arguments)
            if argument.is_observed
            for axis, size in reversed([*enumerate(task.args[i].shape)])
            if size in lengths and size > 2
        }
        if not axes:
            raise ModelError(
                "Forecasts need a chain of latents: HiddenMarkov, LocalLevel, StateSpace, or a program with "
                "one. For new rows, use predict_response."
            )
        return axes

    def _chain(self, site: str | None) -> HiddenStates:
        """On the fit's own data, or on two blank steps if it has none at hand."""
        if self.task is not None:
            return HiddenStates(Fixed(self.task_for(()), self.values), site)
        model = self.model
        if not isinstance(model, Model) or getattr(model, "covariates", None) or getattr(model, "lags", 0):
            raise ModelError("This fit does not hold its data. Pass them as arguments.")
        return HiddenStates(Fixed(Task(model.program, model.blank(2)), self.values), site)

    def _hidden(self, data: Sequence[Any], site: str | None, keywords: Mapping[str, Any]) -> HiddenStates:
        if not data and not keywords:
            return self._chain(site)
        return HiddenStates(Fixed(self._asked(data, keywords)[2], self.values), site)

    @own_autograd()
    def stationary_shares(self, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """The share of the time that a hidden chain spends in each state, in the long run."""
        return self._hidden(data, site, keywords).stationary_shares().numpy()

    @own_autograd()
    def dwell_times(self, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """How many steps a stay in each state lasts, on average."""
        return self._hidden(data, site, keywords).dwell_times().numpy()

    @own_autograd()
    def pseudo_residuals(self, *data: Any, site: str | None = None, **keywords: Any) -> np.ndarray:
        """[step] or [step, column]: standard normal under a hidden chain that is right; NaN where missing.

        Each value is placed in its distribution given all other steps (Zucchini et al., 2016, section 6.2).
        """
        binding, own, task = self._asked(data, keywords)
        emissions = HiddenStates(Fixed(task, self.values), site).left_out()
        if all(each.is_categorical for each in emissions):
            raise ModelError("Categories have no order, so they have no pseudo-residuals. Use log_prob.")
        with precise():
            scores = [math.nan * x.value if x.is_categorical else x.normal_scores() for x in emissions]
        found = torch.cat([*map(_by_step, emissions, scores)], 1).squeeze(1).numpy()
        return found if (rows := binding.step_rows(*own)) is None else found[rows.argsort()]
