"""One EM step of a small mixture as a short run of array operations. `EM.textbook_step` is its reference.

On a few hundred rows the arithmetic of a step takes a tenth of the time of the calls that arrange it. So
every index is worked out once here, and NumPy, whose calls cost a quarter of torch's, does the arranging.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..distributions import IMPOSSIBLE
from .core import Factor, Point
from .core.tensors import FLOAT, LOG_2PI, outer
from .families.gaussian.factor import Gaussian
from .families.gaussian.features import FARTHEST, GaussianFeatures
from .families.multinomial import Multinomial
from .passes.dense import product
from .passes.linear import LinearPass
from .problem import Problem
from .updates import plan_conjugates

Step = Callable[[Tensor], tuple[Tensor, Tensor]]

MOST_COUNTS = 600
"""Past so many expected counts, a dense matrix is too slow a way to credit them."""


def _sweep(matrices: np.ndarray) -> np.ndarray:
    """Turn [[0, μᵀ], [μ, Σ]], in place, into [[-μᵀΣ⁻¹μ, μᵀΣ⁻¹], [Σ⁻¹μ, -Σ⁻¹]]. Returns log det Σ."""
    inverses = np.empty_like(matrices[0, 1:])
    for j, inverse in enumerate(inverses, 1):
        row = matrices[j] * np.reciprocal(matrices[j, j], out=inverse)
        matrices -= matrices[j, :, None] * row
        row[j] = -inverse
        matrices[j] = matrices[:, j] = row
    return -np.log(inverses).sum(0)


class _Normals:
    """A Gaussian factor whose every mean is parameters of its own, in the features' standardised units.

    Here the axes are [cell, cell, state, position, start], so that NumPy's inner loops are the long ones.
    """

    def __init__(self, features: GaussianFeatures, columns: slice, size: int) -> None:
        mean, covariance, d = features.factor.mean, features.factor.covariance, features.d
        (states, positions, _), scale = mean.cells.shape, features.scale.view(-1, d)
        # [[0, μᵀ], [μ, Σ]] is (θ[cells] - origin) / unit.
        cells = torch.zeros(states, positions, 1 + d, 1 + d, dtype=torch.long)
        origin, unit = torch.zeros_like(cells, dtype=FLOAT), torch.full_like(cells, torch.inf, dtype=FLOAT)
        cells[..., 0, 1:] = cells[..., 1:, 0] = mean.cells
        origin[..., 0, 1:] = origin[..., 1:, 0] = features.centre.view(-1, d) - mean.offset[:, :, 0]
        unit[..., 0, 1:] = unit[..., 1:, 0] = scale
        cells[..., 1:, 1:], unit[..., 1:, 1:] = covariance.cells, outer(scale, scale) / covariance.multiplier
        tables = (x.permute(2, 3, 0, 1).contiguous().numpy() for x in (cells, origin, unit))
        self.cells, self.origin, self.unit = next(tables), *(x[..., None] for x in tables)
        self.log_norm = d * LOG_2PI + 2 * scale.log().sum(1, keepdim=True).numpy()
        self.columns, self.upper = columns, features.cells[1:].numpy()
        self.halves = -features.halves[1:, None, None, None].numpy()
        # Where each sum of u uᵀ is among a start's totals; the first is the state's count.
        triangle = features.triangle.numpy()[..., None, None]
        own = columns.start - 1 + triangle + len(self.upper) * np.arange(positions)
        self.totals = np.where(triangle > 0, own, 0) * states + np.arange(states)[:, None]
        self.places = from_numpy(np.stack([self.cells[1:, 1:], self.cells[1:, 1:] + size + 1]).flatten())

    @staticmethod
    def holds(factor: Factor, free: Tensor) -> bool:
        if type(factor) is not Gaussian or factor.has_missing or not factor.row_tensors():
            return False
        mean, eye = factor.closed_form("mean"), torch.eye(factor.value.shape[-1])
        are_cells = mean.matrix.shape[2:] == (1, *eye.shape) and (mean.matrix == eye).all()
        uses = mean.cells.flatten().bincount(minlength=len(free) + 1)
        are_its_own = not uses[-1] and (uses[:-1] <= free).all()
        return bool(are_cells and are_its_own and factor.closed_form("covariance").multiplier.all())

    def add_natural(self, parameters: np.ndarray, natural: np.ndarray) -> np.ndarray:
        """Returns where a density lies too far from the centre, in its own standard deviations."""
        form = (parameters.take(self.cells, 0) - self.origin) / self.unit
        log_det = _sweep(form)
        coefficients = form.reshape(-1, *log_det.shape).take(self.upper, 0) * self.halves
        natural[..., self.columns] = coefficients.transpose(3, 1, 2, 0).reshape(*natural.shape[:2], -1)
        natural[..., 0] += (form[0, 0] - log_det - self.log_norm).sum(1).T / 2
        return (form.trace() < -FARTHEST) & (log_det == log_det)

    def update(self, totals: np.ndarray, parameters: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Move the means, and credit the scatter about them. Returns where that has cancelled."""
        raw, means = totals.take(self.totals, 0), self.cells[0, 1:]
        count, mean = raw[0, 0], raw[0, 1:] / np.maximum(raw[0, 0], 1e-300)
        scatter = raw[1:, 1:] - raw[1:, :1] * mean
        moved = self.origin[0, 1:] + self.unit[0, 1:] * mean
        parameters[means] = np.where(count > 0, moved, parameters.take(means, 0))
        credits = np.empty((2, *scatter.shape))
        credits[0], credits[1] = scatter * self.unit[1:, 1:], count
        from_numpy(sums).index_add_(0, self.places, from_numpy(credits.reshape(len(self.places), -1)))
        return ((scatter * FARTHEST - raw[1:, 1:]).diagonal().min(-1) < 0) & (count > 1e-6)


class _Counts:
    """The factors whose log density is Σ count × log θ, or × log(1 - θ), or × -θ for a rate's exposure.

    One matrix says which cell each count speaks of. So it gives the natural parameters, and its transpose
    the M-step's sums. It is found by crediting one count at a time.
    """

    def __init__(self, problem: Problem, its_pass: LinearPass, columns: list[slice]) -> None:
        space, states = problem.space, its_pass.part.states
        pairs = [x for x in zip(its_pass.features, columns, strict=True) if not x[0].factor.is_continuous]
        self.columns = np.concatenate([[0], *(np.arange(x.start, x.stop) for _, x in pairs)])
        is_counted = space.free & (space.is_probability | space.is_a["rate"])
        point = Point(space.pinned.nan_to_num(0.5)[None])
        each = torch.eye(states * len(self.columns), dtype=FLOAT).unflatten(1, (states, -1))
        counts, *own = each.split([1, *(x.stop - x.start for _, x in pairs)], 2)
        statistics = [(x, x.statistics(point, counts)) for x in its_pass.constant]
        natural = [sum((x.log_density(point) for x in its_pass.constant), 0 * counts[:1])]
        for (features, _), totals in zip(pairs, own, strict=True):
            table, _, kept = features.natural(point)
            natural.append(table)
            statistics.append((features.factor, features.statistics(kept, counts, totals)[0]))
        sums = torch.zeros(len(each), 2, space.size + 1, dtype=FLOAT)
        for factor, found in statistics:
            for argument in factor.arguments:
                factor.credit(argument, found, point.value, sums)
        is_second, cells = (sums[..., :-1].any(0) & is_counted).nonzero().T
        self.matrix, self.places = (
            sums[:, is_second, cells].numpy(),
            (is_second * (space.size + 1) + cells).numpy(),
        )
        self.cells, self.is_second = cells.numpy(), is_second.numpy() > 0
        self.is_exposure = self.is_second & space.is_a["rate"][cells].numpy()
        self.offset = torch.cat(natural, 2).flatten().numpy() - product(
            self._logs(point.value.numpy()), self.matrix.T
        )

    def _logs(self, parameters: np.ndarray) -> np.ndarray:
        cells = parameters.take(self.cells, 1)
        logs = np.log(np.maximum(np.where(self.is_second, 1 - cells, cells), 0))
        return np.where(self.is_exposure, -cells, np.maximum(logs, IMPOSSIBLE))

    def set_natural(self, parameters: np.ndarray, natural: np.ndarray) -> None:
        found = product(self._logs(parameters), self.matrix.T) + self.offset
        natural[..., self.columns] = found.reshape(*natural.shape[:2], -1)

    def credit(self, totals: np.ndarray, sums: np.ndarray) -> None:
        sums[:, self.places] = product(totals.take(self.columns, 2).reshape(len(totals), -1), self.matrix)


class FlatStep:
    """For independent rows under closed forms and no prior. The features are 1 and then the pass's own."""

    def __init__(self, problem: Problem, its_pass: LinearPass) -> None:
        assert its_pass.dense
        self.rows, self.log_base = its_pass.dense, float(its_pass.log_base)
        self.states, self.size = its_pass.part.states, problem.space.size
        ends = np.cumsum([1, *its_pass.sizes]).tolist()
        columns = list(map(slice, ends, ends[1:]))
        self.counts = _Counts(problem, its_pass, columns)
        pairs = zip(its_pass.features, columns, strict=True)
        self.normals = [_Normals(x, own, self.size) for x, own in pairs if isinstance(x, GaussianFeatures)]
        self.updates = [(x, x.cells.numpy()) for x in problem.planned(plan_conjugates)]

    @classmethod
    def of(cls, problem: Problem) -> "FlatStep | None":
        """None unless it serves the problem."""
        structure = problem.structure
        if problem.is_streamed or problem.has_priors or len(problem.parts) > 1:
            return None
        (its_pass,), (part,) = problem.passes, problem.parts
        if type(its_pass) is not LinearPass or structure.gradient or structure.newton or not its_pass.dense:
            return None
        normals = [x for x in part.factors if not isinstance(x, Multinomial)]
        if any(x.requests for x in part.factors) or not all(
            _Normals.holds(x, problem.space.free) for x in normals
        ):
            return None
        means = [cell for x in normals for cell in x.closed_form("mean").cells.flatten().tolist()]
        counted = sum(len(x.kind) for x in its_pass.features if not x.factor.is_continuous)
        is_small = part.states * (1 + counted) <= MOST_COUNTS
        return cls(problem, its_pass) if is_small and len(set(means)) == len(means) else None

    def __call__(self, vectors: Tensor, reference: Step) -> tuple[Tensor, Tensor]:
        """The `reference` takes over the starts whose digits the raw moments would lose."""
        parameters = vectors.numpy().T.copy()
        natural = np.empty((len(vectors), self.states, len(self.rows.features)))
        with np.errstate(all="ignore"):  # a start that has failed holds NaNs
            self.counts.set_natural(parameters.T, natural)
            inexact = [each.add_natural(parameters, natural) for each in self.normals]
            log_likelihood, totals = self.rows(natural)
            inexact += self._m_step(totals, parameters)
        objective, following = from_numpy(log_likelihood + self.log_base), from_numpy(parameters.T.copy())
        if any(map(np.count_nonzero, inexact)):
            starts = from_numpy(np.unique(np.concatenate([each.nonzero()[-1] for each in inexact])))
            objective[starts], following[starts] = reference(vectors[starts])
        return objective, following

    def _m_step(self, totals: np.ndarray, parameters: np.ndarray) -> list[np.ndarray]:
        """In place, in parameters [cell, start]. Returns where digits were lost."""
        sums, by_feature = np.zeros((2 * self.size + 2, len(totals))), totals.T.reshape(-1, len(totals))
        self.counts.credit(totals, sums.T)
        lost = [each.update(by_feature, parameters, sums) for each in self.normals]
        for update, cells in self.updates:
            first, second = sums.take(cells, 0), sums[self.size + 1 :].take(cells, 0)
            estimate = update.estimate(from_numpy(first.T), from_numpy(second.T)).numpy().T
            parameters[cells] = np.where(np.isfinite(estimate), estimate, parameters.take(cells, 0))
        return lost
