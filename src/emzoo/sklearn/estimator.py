"""scikit-learn's `GaussianMixture`, on emzoo's engine."""

import math
import numbers
import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from ..display.progress import progress_bar
from ..errors import DataError, FitWarning, ModelError
from ..inference.methods import maximise
from ..inference.task import Options
from ..models.support.spread import WIDEST, refuse_extreme, stride_for
from .fitting import Mixture, Params, Run, covariance_shape
from .scoring import Scoring, unmasked

SMALLEST_GAIN = 1e-12
"""The default `tol` from a given start."""


class GaussianMixture(Scoring):
    """A drop-in for `sklearn.mixture.GaussianMixture` that searches for the best optimum by default.

    `tol`, `reg_covar`, `max_iter`, `n_init` and `init_params` default to None, which leaves them to the
    search. With `init_params`, starting values or a warm start, it takes scikit-learn's own steps.

    >>> import emzoo
    >>> X = emzoo.datasets.load("exercise-9.3")
    >>> GaussianMixture(2).fit(X).means_.round(2).tolist()
    [[-57.51], [32.98]]
    """

    _parameter_constraints = {
        name: [*allowed, None]
        if name in ("tol", "reg_covar", "max_iter", "n_init", "init_params")
        else allowed
        for name, allowed in mixture.GaussianMixture._parameter_constraints.items()
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the parameters by EM. `y` is ignored."""
        self._validate_params()
        X = validate_data(self, unmasked(X), dtype=np.float64, ensure_min_samples=2)
        if len(X) < self.n_components:
            raise DataError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                f"n_samples = {len(X)}. Use fewer components."
            )
        for number, column in enumerate(X[:: stride_for(len(X))].T):
            refuse_extreme(column, str(number), 0 if self.reg_covar else 1 / WIDEST)
        problem = Mixture(X, self.n_components, self.covariance_type)
        ridge = None if self.reg_covar is None else np.full(X.shape[1], float(self.reg_covar))
        starts = self._starts(problem)
        try:
            best = self._best_of(problem, starts, ridge) if starts else self._search(problem, ridge)
        except DataError as error:
            # The engine's own remedy is another method, which this estimator does not have.
            cause = str(error).split(". ")[0]
            raise DataError(f"{cause}. Raise reg_covar or leave it out, or use fewer components.") from None
        self._keep(best)
        return self

    @property
    def _resumes(self) -> bool:
        return self.warm_start and hasattr(self, "converged_")

    def _given(self, d: int) -> Params:
        """The starting values among the arguments, by site."""
        k, given = self.n_components, {}
        shapes = {
            "weights": (k,),
            "means": (k, d),
            "precisions": covariance_shape(self.covariance_type, k, d),
        }
        for name, shape in shapes.items():
            if (value := getattr(self, f"{name}_init")) is not None:
                given[name] = np.array(value, dtype=float)
                if given[name].shape != shape:
                    raise ModelError(f"{name}_init has shape {given[name].shape}. Give it the shape {shape}.")
        if (precisions := given.pop("precisions", None)) is not None:
            is_symmetric = not self._has_matrices or np.allclose(precisions, precisions.swapaxes(-1, -2))
            if not is_symmetric or not np.all(
                (np.linalg.eigvalsh(precisions) if self._has_matrices else precisions) > 0
            ):
                raise ModelError("precisions_init must be positive, or symmetric and positive-definite.")
            given["covariances"] = np.linalg.inv(precisions) if self._has_matrices else 1 / precisions
        return given

    def _starts(self, problem: Mixture) -> list[Params]:
        """The starts that the arguments ask for; none if the search is to choose."""
        given = self._given(problem.x.shape[1])
        if self._resumes:
            return [self._fitted]
        if len(given) == 3 or (self.init_params is None and self.max_iter != 0):
            return [given] if given else []
        # With no iterations, scikit-learn's estimator stops at the start that it would have used.
        starter = mixture.GaussianMixture(
            self.n_components,
            covariance_type=self.covariance_type,
            reg_covar=problem.least_ridge.max() if self.reg_covar is None else self.reg_covar,
            max_iter=0,
            init_params=self.init_params or "kmeans",
            random_state=check_random_state(self.random_state),
        )
        fits = (starter.fit(problem.x) for _ in range(self.n_init or 1))
        return [
            {"weights": x.weights_ / x.weights_.sum(), "means": x.means_, "covariances": x.covariances_}
            | given
            for x in fits
        ]

    def _search(self, problem: Mixture, ridge: np.ndarray | None) -> Run:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = 0 if seed is None else seed.randint(2**31)
        options = Options(starts=self.n_init, max_iter=self.max_iter, tol=self.tol, seed=int(seed))
        with progress_bar("em", bool(self.verbose)) as on_step:
            return problem.best(options.but(on_step=on_step), ridge)

    def _best_of(self, problem: Mixture, starts: list[Params], ridge: np.ndarray | None) -> Run:
        def run(ridge: np.ndarray) -> Run:
            return max((self._iterate(problem, start, ridge) for start in starts), key=lambda x: x.bound)

        if ridge is not None:
            return run(ridge)
        found = run(problem.least_ridge)
        return run(problem.rounding_ridge) if problem.sits_on_ties(found.params) else found

    def _iterate(self, problem: Mixture, start: Params, ridge: np.ndarray) -> Run:
        """Textbook EM, stopped by scikit-learn's rule, which judges each E-step after its M-step."""
        rows, tol = len(problem.task.args[0]), SMALLEST_GAIN if self.tol is None else self.tol
        bounds = [self.lower_bound_ if self._resumes else -math.inf]

        def has_converged(objectives: list[torch.Tensor]) -> bool:
            bounds.append(float(objectives[-2]) / rows)
            return abs(bounds[-1] - bounds[-2]) < tol

        added = torch.tensor(ridge) if ridge.any() else None
        options = Options(
            start, max_iter=self.max_iter, tol=0, accelerate=False, ridge=added, until=has_converged
        )
        params = {name: x.numpy().copy() for name, x in maximise(problem.task, options).items()}
        return Run(params, bounds[1:], len(bounds) > 1 and abs(bounds[-1] - bounds[-2]) < tol, [])

    def _keep(self, best: Run) -> None:
        self.weights_ = best.params["weights"].clip(min=np.finfo(float).tiny)  # scoring takes the log
        self.means_ = best.params["means"]
        self.covariances_ = best.params["covariances"]
        if self._has_matrices:
            whiten = np.tril(np.linalg.inv(np.linalg.cholesky(self.covariances_)))
            self.precisions_cholesky_ = whiten.swapaxes(-1, -2)
            self.precisions_ = self.precisions_cholesky_ @ whiten
        else:
            self.precisions_cholesky_, self.precisions_ = self.covariances_**-0.5, 1 / self.covariances_
        self.converged_, self.n_iter_ = best.converged, len(best.bounds)
        self.lower_bound_, self.lower_bounds_ = best.bound, best.bounds
        if self.verbose:
            for number in range(self.verbose_interval, self.n_iter_ + 1, self.verbose_interval):
                print(f"  Iteration {number}: mean log likelihood {best.bounds[number - 1]:.5f}")
            print(f"{'Converged' if best.converged else 'Stopped'} after {self.n_iter_} iterations.")
        if not best.converged and self.max_iter != 0:
            message = f"EM did not converge in {self.n_iter_} iterations. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        for finding in best.findings:
            warnings.warn(str(finding), FitWarning, stacklevel=3)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False
        return tags
