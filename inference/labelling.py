"""Make a problem: attach the user's row weights and known labels to a structure."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from ..distributions import IMPOSSIBLE
from ..errors import DataError, ModelError
from .core import Labels, Latent, Latents, Part
from .core.tensors import FLOAT
from .problem import CPU, Problem
from .reading.structure import Structure

UNKNOWN = -1


def make_problem(
    structure: Structure, weights: Tensor | None = None, labels: Labels = None, device: torch.device = CPU
) -> Problem:
    """A problem with parts of its own, so that the structure can serve again."""
    problem = Problem(structure, [dataclasses.replace(part, labels={}) for part in structure.parts], device)
    if problem.integrals and device != CPU:
        raise ModelError.of("Continuous latents are integrated out on the CPU. Leave out {option:device}.")
    if problem.variational and device != CPU:
        raise ModelError.of("Mean field runs on the CPU. Leave out {option:device}.")
    if weights is not None:
        _attach_weights(problem, weights)
    if isinstance(labels, Tensor):
        labels = {choose_latent(problem.latents, None, "labels as a dict by site"): labels}
    for site, known in (labels or {}).items():
        _attach_labels(problem, site, known)
    for part in problem.data:
        if part.has_value and not (counts := _units_that_count(part).to(FLOAT)).all():
            part.weights = counts if part.weights is None else counts * part.weights
    return problem


def _units_that_count(part: Part) -> Tensor:
    """Those with a value. A label is one too."""
    found = torch.stack([part.latents.units_with(x, factor) for factor, x in part.has_value.items()]).any(0)
    units = torch.arange(part.latents.units)
    for name, rows in part.labelled_rows().items():
        found[part.latents.per_row(units, name)[rows]] = True
    return found


def no_values() -> DataError:
    """For data in which nothing counts."""
    return DataError("No row has both a value and a weight: every cell is missing. Pass some values.")


def choose_latent(latents: Mapping[str, Latent], name: str | None, option: str = "site=") -> str:
    """The latent that the user means: the only one, the one named, or the loop that has a step so named."""
    if not latents:
        raise ModelError(
            "The model has no discrete latent, so its rows have no components. Add one, or for a "
            "continuous latent use predict and predict_sd."
        )
    if name is None and len(latents) == 1:
        return next(iter(latents))
    name = next((stem for stem, latent in latents.items() if name in latent.steps), name)
    if name is None or name not in latents:
        fault = "several latents" if name is None else f"no latent '{name}'"
        raise ModelError(f"The model has {fault}. Use {option} to name one of: {', '.join(latents)}.")
    return name


def _attach_weights(problem: Problem, weights: Tensor) -> None:
    sizes = [part.latents.units for part in problem.data]
    if weights.shape != (sum(sizes),):
        raise DataError.of(
            "{option:sample_weight} has shape {shape}, but the data have {units} independent units "
            "(rows, items or sequences). Give one weight for each.",
            shape=tuple(weights.shape),
            units=sum(sizes),
        )
    for part, share in zip(problem.data, weights.split(sizes), strict=True):
        part.weights = share


def _attach_labels(problem: Problem, site: str, known: Tensor) -> None:
    name = choose_latent(problem.latents, site, "labels")
    if site != name:  # one step of a loop
        is_its_step = torch.tensor([step == site for step in problem.latents[name].steps])
        known = known.flatten()[:, None].where(is_its_step, UNKNOWN)
    part = problem.part_with(name)
    part.labels[name] = _potential(part.latents, name, known) + part.labels.get(name, 0)


def _potential(latents: Latents, name: str, known: Tensor) -> Tensor:
    """[1, value, row]: log weights that rule out every value but a row's label."""
    latent, shown = latents.sites[name], torch.zeros(latents.sites[name].rows, dtype=torch.bool)
    shown[latents.shown(name)] = True
    known = known.T.flatten() if latent.steps and known.dim() == 2 else known.flatten()
    if len(known) != int(shown.sum()):
        raise DataError(
            f"There are {len(known)} labels for {int(shown.sum())} rows. Give one per row, -1 if unknown."
        )
    wrong = (known < UNKNOWN) | (known >= latent.size)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise DataError.of(
            "The label of row {row} is {label}. Labels are 0 to {last}, or -1 if unknown.",
            row=row,
            label=int(known[row]),
            last=latent.size - 1,
        )
    known = torch.full((latent.rows,), UNKNOWN).masked_scatter(shown, known)
    is_ruled_out = (known != UNKNOWN) & (known != torch.arange(latent.size)[:, None])
    return is_ruled_out[None].to(FLOAT) * IMPOSSIBLE
