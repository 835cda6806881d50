"""An observed site's distribution under each value of the latents, weighted by their posterior."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
import torch.distributions as stock
from pyro import distributions as dist
from torch import Tensor

from ..errors import ModelError
from .core.tensors import FLOAT, broadcast, unbroadcast
from .families.densities import log_density
from .families.gaussian.missing import Marginal
from .families.support import n_categories, support_of, unwrap
from .reading.terms import Term

BISECTIONS = 64
BLOCK = 2**22
"""About how many numbers the conditional normals of one block of rows may hold."""


def _spreads(base: Any) -> Tensor:
    return unbroadcast(base.scale_tril, 2).square().sum(-1).sqrt()


_LAWS: dict[Any, tuple[str, Callable[[Any], tuple[Any, ...]]]] = {
    stock.Normal: ("norm", lambda d: (d.loc, d.scale)),
    stock.MultivariateNormal: ("norm", lambda d: (d.loc, _spreads(d))),
    stock.StudentT: ("t", lambda d: (d.df, d.loc, d.scale)),
    dist.MultivariateStudentT: ("t", lambda d: (d.df[..., None], d.loc, _spreads(d))),
    stock.Laplace: ("laplace", lambda d: (d.loc, d.scale)),
    stock.LogNormal: ("lognorm", lambda d: (d.scale, 0.0, d.loc.exp())),
    stock.Exponential: ("expon", lambda d: (0.0, 1 / d.rate)),
    stock.Gamma: ("gamma", lambda d: (d.concentration, 0.0, 1 / d.rate)),
    stock.Weibull: ("weibull_min", lambda d: (d.concentration, 0.0, d.scale)),
    stock.Beta: ("beta", lambda d: (d.concentration1, d.concentration0)),
    stock.Poisson: ("poisson", lambda d: (d.rate,)),
    stock.Bernoulli: ("bernoulli", lambda d: (d.probs,)),
    stock.Binomial: ("binom", lambda d: (d.total_count, d.probs)),
    stock.Geometric: ("geom", lambda d: (d.probs, -1.0)),
    stock.NegativeBinomial: ("nbinom", lambda d: (d.total_count, 1 - d.probs)),
    dist.GammaPoisson: ("nbinom", lambda d: (d.concentration, d.rate / (1 + d.rate))),
}
"""One cell's distribution in `scipy.stats`, which has what torch lacks but is slow to import."""


class Piece(NamedTuple):
    """A site in one run of the program."""

    term: Term
    weights: Tensor  # [state, row]
    variance: Tensor | float = 0.0  # [state, position, row, cell]: what normal latents add to a normal's own

    @property
    def base(self) -> Any:
        """The distribution of one cell, or of one vector."""
        return getattr(self.term.base, "faint", self.term.base)

    @property
    def mask(self) -> Tensor:
        """[state, position, row, 1]: where the site is scored."""
        mask = unwrap(self.term.distribution, self.term.mask)[2]
        return self.term.axes.arrange(torch.as_tensor(True if mask is None else mask), 0)[..., None]

    def arrange(self, x: Any) -> Tensor:
        """[state, position, row, cell], from the shape of the site's values."""
        x, events = torch.as_tensor(x, dtype=FLOAT), self.base.event_shape
        x = x.expand(broadcast(x.shape, events)).flatten(-len(events)) if events else x[..., None]
        return self.term.axes.arrange(x, 1)


def _levels(base: Any) -> int:
    """Of a category. A distribution over a few whole numbers that states no mean is taken for one."""
    support: Any = support_of(base)
    is_graded = type(base).mean is stock.Distribution.mean and isinstance(
        support, stock.constraints.integer_interval
    )
    return n_categories(base) or (int(support.upper_bound) + 1 if is_graded else 0)


def _probabilities(piece: Piece) -> Tensor:
    each = [log_density(piece.base, torch.tensor(float(level))) for level in range(_levels(piece.base))]
    return piece.term.axes.arrange(torch.stack(each, -1).exp(), 1)


def _conditional_mean(piece: Piece) -> Tensor:
    """The cells of a normal or Student vector are regressed on those that were seen."""
    base, mean = piece.base, piece.arrange(piece.base.mean)
    if not isinstance(
        base, stock.MultivariateNormal | stock.LowRankMultivariateNormal | dist.MultivariateStudentT
    ):
        return mean
    root, value = piece.term.axes.arrange(base.scale_tril, 2), piece.term.raw()
    mean = piece.arrange(base.loc)
    mean, value = (x.clone() for x in torch.broadcast_tensors(mean, value, root[..., 0])[:2])
    is_partial = (value.isnan().any(3) & ~value.isnan().all(3)).any((0, 1))
    for rows in is_partial.nonzero()[:, 0].split(1 + BLOCK // (mean[:, :, 0].numel() * mean.shape[3])):
        own = root if root.shape[2] == 1 else root[:, :, rows]
        covariance, residual = own @ own.mT, value[:, :, rows] - mean[:, :, rows]
        regression, _ = Marginal.of(covariance, ~residual.isnan()).conditional(covariance)
        mean[:, :, rows] += (regression @ residual.nan_to_num()[..., None])[..., 0]
    return mean


@dataclass
class Predictive:
    """A mixture for each of a site's cells. The answers are [position, row, cell]."""

    site: str
    pieces: Callable[[], Iterable[Piece]]
    first: Piece

    @classmethod
    def of(cls, site: str, piece: Piece) -> "Predictive":
        return cls(site, lambda: [piece], piece)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.first.term.counts[1:], self.first.base.event_shape.numel()

    @property
    def value(self) -> Tensor:
        """NaN where it is missing."""
        return self.first.term.raw()[0].expand(self.shape)

    @property
    def is_categorical(self) -> bool:
        return bool(_levels(self.first.base))

    def _average(self, statistic: Callable[[Piece], Tensor]) -> Tensor:
        """NaN in a cell that only some values of the latents mask, unless the site has a mean for those."""
        total, share = torch.zeros(self.shape, dtype=FLOAT), torch.zeros(1, dtype=FLOAT)
        for piece in self.pieces():
            weights, found, whole = piece.weights[:, None, :, None], statistic(piece), piece.term.distribution
            if (
                isinstance(whole, dist.MaskedDistribution)
                and type(whole).mean is not dist.MaskedDistribution.mean
            ):
                found = found.where(piece.mask, piece.arrange(whole.mean))
            else:
                share = share + (weights * piece.mask).sum(0)
            total = total + (weights * found.where(weights != 0, 0)).sum(0)
        return total.where((share - share.round()).abs() < 1e-9, math.nan)

    def probabilities(self) -> Tensor:
        """Of a categorical site, with the categories in place of the cell."""
        return self._average(_probabilities)

    def mean(self) -> Tensor:
        """For a categorical site, the most probable category."""
        if self.is_categorical:
            probs = self.probabilities()
            return probs.argmax(2, keepdim=True) + 0 * probs[..., :1]
        try:
            return self._average(_conditional_mean)
        except NotImplementedError:
            raise ModelError(
                f"The {type(self.first.base).__name__} distribution of '{self.site}' has no mean. Give its "
                "class a mean property, or average the draws of sample().",
                site=self.site,
            ) from None

    def _mixtures(self, cells: Tensor) -> tuple[Any, np.ndarray, list[np.ndarray]]:
        """SciPy's family, and the weights and the arguments [component, cell] of the chosen cells."""
        kind = type(self.first.base)
        if not (known := [_LAWS[x] for x in kind.__mro__ if x in _LAWS]):
            raise ModelError(
                f"No distribution function is known for the {kind.__name__} site '{self.site}'. Intervals "
                f"and residuals need one of: {', '.join(x.__name__ for x in _LAWS)}.",
                site=self.site,
            )
        (name, arguments), found = known[0], []
        for piece in self.pieces():
            own = [piece.weights[:, None, :, None], *map(piece.arrange, arguments(piece.base))]
            if name == "norm":
                own[2] = (own[2].square() + piece.variance).sqrt()
            found.append([x.expand(len(piece.weights), *self.shape)[:, cells] for x in own])
        weights, *values = (torch.cat(x).numpy() for x in zip(*found, strict=True))
        return getattr(scipy.stats, name), weights, values

    def _only(self, cells: Tensor, x: np.ndarray) -> Tensor:
        return torch.full(self.shape, math.nan, dtype=FLOAT).masked_scatter(cells, torch.from_numpy(x))

    def quantile(self, level: float) -> Tensor:
        """Of the cells of vectors that are missing whole. It lies between those of the components."""
        cells = self.value.isnan().all(2, keepdim=True).expand(self.shape)
        family, weights, values = self._mixtures(cells)
        each, is_count = family.ppf(level, *values), isinstance(family, scipy.stats.rv_discrete)
        low, high = each.min(0) - is_count, each.max(0)
        for _ in range(BISECTIONS):
            middle = np.ceil((low + high) / 2) if is_count else (low + high) / 2
            is_above = (weights * family.cdf(middle, *values)).sum(0) >= level
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        return self._only(cells, high)

    def normal_scores(self) -> Tensor:
        """The normal quantile of each value's place in its mixture; for a count, the mid-quantile."""
        cells = ~self.value.isnan()
        (family, weights, values), x = self._mixtures(cells), self.value[cells].numpy()
        ends = (x, x - 1) if isinstance(family, scipy.stats.rv_discrete) else (x,)
        below, above = (
            np.mean([(weights * tail(end, *values)).sum(0) for end in ends], 0)
            for tail in (family.cdf, family.sf)
        )
        return self._only(
            cells, np.where(below < above, scipy.stats.norm.ppf(below), scipy.stats.norm.isf(above))
        )

    def in_program_order(self, x: Tensor) -> Tensor:
        """An answer with its axes in the order of the site's own."""
        axes = self.first.term.axes
        rows = axes.extent(axes.rows)
        if axes.lead_in:
            x = x.unflatten(1, (-1, rows[-1] + 1))[:, :, 1:]
        order = np.argsort([*axes.positions, *axes.rows]).tolist()
        return x.reshape(*axes.extent(axes.positions), *rows, x.shape[-1]).permute(*order, -1)
