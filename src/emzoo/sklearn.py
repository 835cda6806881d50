"""scikit-learn's `GaussianMixture`, on emzoo's engine."""

import math
import numbers
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch

try:
    from sklearn import mixture
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "emzoo.sklearn needs scikit-learn 1.6 or later. Install the extra: pip install 'emzoo[sklearn]'."
    ) from error

from . import models
from .errors import DataError, FitWarning, ModelError
from .fitting import check_options, run
from .inference.diagnosis.collapse import collapse_error
from .inference.diagnosis.findings import Finding
from .inference.em import EM
from .inference.optimise import Optimiser
from .inference.queries import Fixed
from .inference.search.climb import Climb
from .inference.search.judging import grade
from .inference.search.soundness import Grade
from .inference.task import Options, Task
from .inference.tensors import own_autograd
from .inputs import Binding, numbers_of, prepare
from .models.spread import spread

RELATIVE_RIDGE = 1e-8
"""The default `reg_covar`, as a share of each column's variance within groups."""
SMALLEST_GAIN = 1e-12
"""The default `tol` from a given start."""

Params = dict[str, np.ndarray]


class _Run(NamedTuple):
    params: Params
    bounds: list[float]  # the mean log likelihood at each E-step
    converged: bool
    findings: list[Finding]

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -math.inf


class GaussianMixture(mixture.GaussianMixture):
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
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        if len(X) < self.n_components:
            raise DataError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                f"n_samples = {len(X)}. Use fewer components."
            )
        binding, task = prepare(models.GaussianMixture(self.n_components, self.covariance_type), (X,))
        ridge = self._ridge(task.args[0])
        options = Options(max_iter=self.max_iter or None, tol=self.tol, ridge=ridge if ridge.any() else None)
        starts = self._starts(X, float(ridge.max()))
        runs = (self._iterate(task, options.but(init=start)) for start in starts)
        try:
            best = max(runs, key=lambda each: each.bound) if starts else self._search(binding, task, options)
        except DataError as error:
            # The engine's own remedy is another method, which this estimator does not have.
            cause = str(error).split(". ")[0]
            raise DataError(f"{cause}. Raise reg_covar or leave it out, or use fewer components.") from None
        self._binding = binding
        self._keep(best)
        return self

    def _ridge(self, x: torch.Tensor) -> torch.Tensor:
        if self.reg_covar is None:
            return torch.tensor(RELATIVE_RIDGE * spread(x, self.n_components).within)
        return x.new_full(x.shape[1:], self.reg_covar)

    @property
    def _has_matrices(self) -> bool:
        return self.covariance_type in ("full", "tied")

    @property
    def _resumes(self) -> bool:
        return self.warm_start and hasattr(self, "converged_")

    @property
    def _fitted(self) -> Params:
        return {"weights": self.weights_, "means": self.means_, "covariances": self.covariances_}

    def _given(self, d: int) -> Params:
        """The starting values among the arguments, by site."""
        k, given = self.n_components, {}
        matrices = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        for name, shape in {
            "weights": (k,),
            "means": (k, d),
            "precisions": matrices[self.covariance_type],
        }.items():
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

    def _starts(self, X: np.ndarray, ridge: float) -> list[Params]:
        """The starts that the arguments ask for; none if the search is to choose."""
        given = self._given(X.shape[1])
        if self._resumes:
            return [self._fitted]
        if len(given) == 3 or (self.init_params is None and self.max_iter != 0):
            return [given] if given else []
        # With no iterations, scikit-learn's estimator stops at the start that it would have used.
        starter = mixture.GaussianMixture(
            self.n_components,
            covariance_type=self.covariance_type,
            reg_covar=ridge,
            max_iter=0,
            init_params=self.init_params or "kmeans",
            random_state=check_random_state(self.random_state),
        )
        fits = (starter.fit(X) for _ in range(self.n_init or 1))
        return [
            {"weights": x.weights_ / x.weights_.sum(), "means": x.means_, "covariances": x.covariances_}
            | given
            for x in fits
        ]

    def _search(self, binding: Binding, task: Task, options: Options) -> _Run:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = 0 if seed is None else seed.randint(2**31)
        options = options.but(starts=self.n_init, seed=int(seed))
        check_options(options)
        found = run(binding, task, None, "em", options, progress=bool(self.verbose))
        findings = [finding for finding in found.findings if finding.code != "not-converged"]
        return _Run(found.params, (found.history / found.n_rows).tolist(), found.converged, findings)

    @own_autograd()
    def _iterate(self, task: Task, options: Options) -> _Run:
        """Textbook EM from `options.init`, stopped by scikit-learn's rule."""
        optimiser = Optimiser(task, task.problem(priors=False), EM, options)
        state, tol = optimiser.given_start()[None], SMALLEST_GAIN if self.tol is None else self.tol
        bounds, converged = [self.lower_bound_ if self._resumes else -math.inf], False
        for _ in range(0 if self.max_iter == 0 else options.limits.max_iter):
            objective, state = optimiser.method.step(state)
            bounds.append(float(objective) / len(task.args[0]))
            converged = abs(bounds[-1] - bounds[-2]) < tol
            if converged or not math.isfinite(bounds[-1]):
                break
        if grade(Climb(optimiser.method, state, options.limits)) == Grade.COLLAPSED:
            raise collapse_error(optimiser.rows, state[0], task.columns, True)
        params = {name: x.numpy().copy() for name, x in optimiser.space.restore(state[0]).items()}
        return _Run(params, bounds[1:], converged, [])

    def _keep(self, best: _Run) -> None:
        self.weights_, self.means_ = best.params["weights"], best.params["means"]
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

    def _at(self, X: Any) -> Fixed:
        check_is_fitted(self)
        x = numbers_of(validate_data(self, X, dtype=np.float64, reset=False), "X")
        return Fixed(Task(self._binding.program, (x,)), self._fitted)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the most probable component of each row."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable component of each row."""
        return self._at(X).components(None).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probabilities of the components."""
        return self._at(X).probabilities(None).contiguous().numpy()

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row."""
        return self._at(X).log_prob().numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False
        return tags
