"""How the scikit-learn estimator fits when it is given no start, on ordinary and on degenerate columns.

A normal component can narrow without end onto the tied values of a constant, repeated, binary or coarse
column. The highest likelihood then marks the most ties and not the best clusters, so such data are
clustered without the redundant columns, and with each value blurred by the step between values.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture._gaussian_mixture import _estimate_gaussian_parameters
from torch import Tensor
from torch.distributions import constraints

from ..inference.diagnostics.findings import Finding
from ..inference.methods import infer
from ..inference.queries import Fixed
from ..inference.task import Options, Task
from ..inputs.state import identity_of
from ..models.base import ENUMERATE
from ..models.support.components import normal
from ..models.support.spread import spread
from ..models.support.tables import shared_tensor
from .columns import FEW, Columns

RELATIVE_RIDGE = 1e-8
"""The default `reg_covar`, as a share of each column's variance within groups."""
MOST_SEARCHED_COMPONENTS, MOST_SEARCHED_PARAMS = 100, 20_000
MOST_SEARCHED_COARSE_PARAMS = 300
K_MEANS_TRIALS = 8
ROUGH_TOL, ROUGH_STEPS = 0.1, 4
"""Under a large ridge EM maximises nothing and slowly merges components, so it is stopped early."""
LEAST_AGREEMENT = 0.75
"""The share of the rows that must stay in their clusters when the blur is taken away."""

Params = dict[str, np.ndarray]


class Run(NamedTuple):
    """One run of EM."""

    params: Params
    bounds: list[float]  # the mean log likelihood at each E-step
    converged: bool
    findings: list[Finding]

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -np.inf


def covariance_shape(covariance_type: str, k: int, d: int) -> tuple[int, ...]:
    """As scikit-learn lays out covariances and precisions."""
    return {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}[covariance_type]


def program(k: int, covariance_type: str, x: Tensor) -> None:
    """The zoo's Gaussian mixture without its prior, and so without its demands on the data."""
    d = x.shape[1]
    ones = torch.ones(covariance_shape(covariance_type, k, d))
    weights = pyro.param("weights", torch.ones(k) / k, constraints.simplex)
    means = pyro.param("means", torch.zeros(k, d))
    if covariance_type in ("full", "tied"):
        covariances = pyro.param("covariances", ones * torch.eye(d), constraints.positive_definite)
        covariances = covariances.expand(k, d, d)
    else:
        covariances = pyro.param("covariances", ones, constraints.positive).view(k, -1).expand(k, d)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
        pyro.sample("x", normal(means[z], covariances[z]), obs=x)


@dataclass(frozen=True)
class Mixture:
    """The rows, and the mixture that is to be fitted to them."""

    x: np.ndarray
    k: int
    covariance_type: str

    @property
    def has_matrices(self) -> bool:
        return self.covariance_type in ("full", "tied")

    @cached_property
    def task(self) -> Task:
        return Task(
            partial(program, self.k, self.covariance_type), (shared_tensor(self.x),), identify=identity_of
        )

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.x)

    @cached_property
    def least_ridge(self) -> np.ndarray:
        """Enough to hold up a covariance, and too little to move an optimum that needs none."""
        return RELATIVE_RIDGE * spread(self.task.args[0], self.k).within

    @property
    def rounding_ridge(self) -> np.ndarray:
        """The variance that rounding to each column's step hides."""
        return self.least_ridge + self.columns.steps**2 / 12

    @property
    def blurring_ridge(self) -> np.ndarray:
        """Enough that ties earn nothing: from half a step up, a normal density sums to 1 over a grid."""
        return self.least_ridge + (self.columns.tie_widths / 2) ** 2

    @property
    def informative(self) -> np.ndarray:
        """The columns in which a component of this type can have a variance of its own."""
        kept = self.columns.independent if self.has_matrices else self.columns.varying
        return kept if len(kept) and self.covariance_type != "spherical" else np.arange(self.x.shape[1])

    def sits_on_ties(self, params: Params) -> bool:
        """Whether the data are coarse, and the least ridge is most of some component's variance."""
        if not self.columns.are_coarse:
            return False
        covariances, kept, ridge = params["covariances"], self.informative, self.least_ridge
        if self.has_matrices:
            scale = np.sqrt(ridge[kept])
            ratios = np.linalg.eigvalsh(covariances[..., kept[:, None], kept] / np.outer(scale, scale))
        else:
            ratios = covariances / ridge.mean() if covariances.ndim == 1 else (covariances / ridge)[:, kept]
        return bool((ratios < 2).any())

    def responsibilities(self, params: Params) -> np.ndarray:
        """[row, component]."""
        return Fixed(self.task, params).probabilities(None).numpy()

    def m_step(self, responsibilities: np.ndarray, ridge: np.ndarray) -> Params:
        """The parameters that these responsibilities [row, component] lead to."""
        origin = self.columns.sample.mean(0)  # raw moments cancel far from it
        shares = responsibilities + 1e-300
        counts, means, covariances = _estimate_gaussian_parameters(
            self.x - origin, shares, ridge, self.covariance_type
        )
        return {"weights": counts / counts.sum(), "means": means + origin, "covariances": covariances}

    def em(self, options: Options, ridge: np.ndarray) -> Run:
        """The engine's search; or, with `options.init`, its accelerated steps from there."""
        found = infer("em", self.task, options.but(ridge=torch.tensor(ridge) if ridge.any() else None))
        return Run(
            {name: x.numpy().copy() for name, x in found.params.items()},
            [total / len(self.x) for total in found.history.objectives],
            found.history.converged,
            [finding for finding in found.findings if finding.code != "not-converged"],
        )

    def best(self, options: Options, ridge: np.ndarray | None) -> Run:
        """The best fit that the data's size allows a search for. A ridge of None is the default."""
        kept = self.informative
        core = self if len(kept) == self.x.shape[1] else replace(self, x=self.x[:, kept])
        if core is self and self._is_searched and not self.columns.are_coarse:
            return self.em(options, self.least_ridge if ridge is None else ridge)
        clusters = core.responsibilities(core._clustering(options))
        if self.columns.are_coarse:  # the blur makes them too soft
            clusters = np.eye(self.k)[clusters.argmax(1)]
        clusters = clusters[:, np.argsort(self.x[:, kept[0]] @ clusters / (clusters.sum(0) + 1e-300))]
        is_tied_down = self.sits_on_ties(self.m_step(clusters, self.least_ridge))

        def run(ridge: np.ndarray, is_rough: bool) -> Run:
            tol = ROUGH_TOL if is_rough and options.tol is None else options.tol
            start = options.but(init=self.m_step(clusters, ridge), starts=None, tol=tol)
            return self.em(start, ridge)._replace(findings=[])  # they would only point at the ridge

        def keeps_the_clusters(found: Run) -> bool:
            is_same = self.responsibilities(found.params).argmax(1) == clusters.argmax(1)
            return is_same.mean() >= LEAST_AGREEMENT and not self.sits_on_ties(found.params)

        if ridge is not None or not self.columns.are_coarse:
            return run(self.least_ridge if ridge is None else ridge, is_tied_down)
        if not is_tied_down and keeps_the_clusters(found := run(self.least_ridge, False)):
            return found
        found = run(self.rounding_ridge, True)
        return found if keeps_the_clusters(found) else run(self.blurring_ridge, True)

    @property
    def _is_searched(self) -> bool:
        """Otherwise the search is slow, and does no better than a few starts from k-means."""
        (n, d), cells = self.x.shape, np.prod(covariance_shape(self.covariance_type, self.k, self.x.shape[1]))
        n_params = self.k * d + (cells / 2 if self.has_matrices else cells)
        most = MOST_SEARCHED_COARSE_PARAMS if self.columns.are_coarse else MOST_SEARCHED_PARAMS
        return n_params <= most and self.k <= MOST_SEARCHED_COMPONENTS and (n > d or not self.has_matrices)

    def _clustering(self, options: Options) -> Params:
        """The best parameters for columns that are all informative, with any ties blurred."""
        options = options.but(max_iter=None, tol=None)
        if self._is_searched and not self.columns.are_coarse:
            return self.em(options, self.least_ridge).params
        ridge, rough = self.blurring_ridge, options.but(tol=ROUGH_TOL)
        some = self if len(self.columns.sample) < FEW * self.k else replace(self, x=self.columns.sample)
        starts = [some.m_step(each[:, None] == np.arange(self.k), ridge) for each in some._k_means(options)]
        runs = [some.em(rough.but(init=each, starts=None, max_iter=ROUGH_STEPS), ridge) for each in starts]
        if self._is_searched:
            runs.append(some.em(rough, ridge))

        def merit(run: Run) -> tuple[int, float]:
            """Under the blur, components that have merged can fit better than distinct ones."""
            return len(np.unique(some.responsibilities(run.params).argmax(1))), run.bound

        return max([*runs, Run(starts[0], [], False, [])], key=merit).params

    def _k_means(self, options: Options) -> Iterator[np.ndarray]:
        """Labels from the columns in units of their steps and of their spreads, by turns."""
        centred, random = self.x - self.x.mean(0), np.random.RandomState(options.seed % 2**32)
        views = [centred / np.where(x > 0, x, 1) for x in (self.columns.steps, centred.std(0))]

        def labels(k: int, x: np.ndarray) -> np.ndarray:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # few distinct rows
                return KMeans(k, n_init=K_MEANS_TRIALS, random_state=random).fit_predict(x)

        for turn in range(options.starts or len(views)):
            yield labels(self.k, views[turn % len(views)])
        if self.columns.stacked_row is not None:  # k-means would put its neighbours with it
            is_other = (self.x != self.columns.stacked_row).any(1)
            if is_other.sum() >= self.k > 1:
                found = np.full(len(self.x), self.k - 1)
                found[is_other] = labels(self.k - 1, views[1][is_other])
                yield found
