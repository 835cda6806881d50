"""What Pyro lacks: an inverse-Wishart that works under every engine, and a textbook hidden chain."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

IMPOSSIBLE = -1e30
"""Stands in for log 0, so that a zero count times an impossible event is 0 and not NaN."""


def safe_log(x: Tensor) -> Tensor:
    """log x, with `IMPOSSIBLE` and a zero gradient at 0."""
    return torch.where(x <= 0, IMPOSSIBLE, x.clamp(min=1e-300).log())


class _CovarianceMatrix(type(constraints.positive_definite)):  # type: ignore[misc]
    """Positive definite. A class of its own, so that torch's registry for the stock one is untouched."""


covariance_matrix = _CovarianceMatrix()


class LogCholeskyTransform(torch.distributions.Transform):
    """From d(d+1)/2 free numbers to L Lᵀ. The first d are log diag(L); the rest lie below the diagonal."""

    domain = constraints.real_vector
    codomain = covariance_matrix
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        d = self.forward_shape(x.shape)[-1]
        rows, columns = torch.tril_indices(d, d, -1)
        below = x.new_zeros(*x.shape[:-1], d * d).index_copy(-1, rows * d + columns, x[..., d:])
        factor = below.unflatten(-1, (d, d)) + torch.diag_embed(x[..., :d].exp())
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(y).L
        rows, columns = torch.tril_indices(y.shape[-1], y.shape[-1], -1)
        return torch.cat([factor.diagonal(0, -2, -1).log(), factor[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        d = y.shape[-1]
        return d * math.log(2) + (x[..., :d] * torch.arange(d + 1, 1, -1)).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        d = (math.isqrt(8 * shape[-1] + 1) - 1) // 2
        return torch.Size((*shape[:-1], d, d))

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size((*shape[:-2], shape[-1] * (shape[-1] + 1) // 2))


for _registry in (biject_to, transform_to):
    _registry.register(covariance_matrix, lambda _: LogCholeskyTransform())


class InverseWishart(dist.TorchDistribution):
    """The conjugate prior of a covariance matrix: p(Σ) ∝ det(Σ)^-(df+d+1)/2 exp(-tr(scale Σ⁻¹)/2).

    >>> prior = InverseWishart(4.0, torch.eye(2, dtype=torch.float64))
    >>> round(prior.log_prob(torch.eye(2, dtype=torch.float64)).item(), 4)
    -4.2242
    """

    arg_constraints = {"df": constraints.positive, "scale": constraints.positive_definite}
    support = covariance_matrix

    def __init__(self, df: float | Tensor, scale: Tensor, validate_args: bool | None = None) -> None:
        df = torch.as_tensor(df, dtype=scale.dtype)
        batch_shape = torch.broadcast_shapes(df.shape, scale.shape[:-2])
        self.df = df.expand(batch_shape)
        self.scale = scale.expand(batch_shape + scale.shape[-2:])
        super().__init__(batch_shape, scale.shape[-2:], validate_args=validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "InverseWishart":
        return InverseWishart(self.df.expand(torch.Size(batch_shape)), self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.scale / (self.df - self.event_shape[-1] - 1).clamp(min=0)[..., None, None]

    def log_prob(self, value: Tensor) -> Tensor:
        d = self.event_shape[-1]
        factor, scale_factor = torch.linalg.cholesky_ex(value).L, torch.linalg.cholesky(self.scale)
        whitened = torch.linalg.solve_triangular(factor, scale_factor, upper=False)
        return (
            self.df * (scale_factor.diagonal(0, -2, -1).log().sum(-1) - d * math.log(2) / 2)
            - torch.special.multigammaln(self.df / 2, d)
            - (self.df + d + 1) * factor.diagonal(0, -2, -1).log().sum(-1)
            - whitened.square().sum((-2, -1)) / 2
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # Bartlett: A Aᵀ is a standard Wishart draw.
        shape, d = self._extended_shape(torch.Size(sample_shape)), self.event_shape[-1]
        diagonal = dist.Chi2(self.df[..., None] - torch.arange(d)).sample(torch.Size(sample_shape)).sqrt()
        bartlett = torch.diag_embed(diagonal.to(self.scale.dtype))
        rows, columns = torch.tril_indices(d, d, -1)
        bartlett[..., rows, columns] = torch.randn(*shape[:-2], len(rows), dtype=self.scale.dtype)
        once = tuple(slice(None if stride else 1) for stride in self.scale.stride()[:-2])
        root = torch.linalg.solve_triangular(
            bartlett, torch.linalg.cholesky(self.scale[once]).mT, upper=False
        )
        return root.mT @ root


class Columns(dist.TorchDistribution):
    """A vector of independent cells, each with a scalar distribution of its own, as for mixed emissions.

    >>> pair = Columns([dist.Normal(0.0, 1.0), dist.Poisson(1.0)])
    >>> round(pair.log_prob(torch.zeros(2)).item(), 4)
    -1.9189
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = list(parts)
        batch = torch.broadcast_shapes(*(part.batch_shape for part in parts))
        super().__init__(batch, torch.Size([len(parts)]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Columns":
        return Columns([part.expand(batch_shape) for part in self.parts])

    def pieces(self, value: Tensor) -> list[tuple[Any, Tensor]]:
        """The distribution and the value of each column."""
        return list(zip(self.parts, value.unbind(-1), strict=True))

    @property
    def mean(self) -> Tensor:
        return torch.stack([part.mean.expand(self.batch_shape) for part in self.parts], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.as_tensor(sum(part.log_prob(x) for part, x in self.pieces(value)))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.stack([part.expand(self.batch_shape).sample(sample_shape) for part in self.parts], -1)


class GaussianChain(dist.TorchDistribution):
    """A path [step, state] with x[0] ~ first and x[t + 1] = matrix @ x[t] + noise. Both are normal vectors.

    As a latent site, it is integrated out by the Kalman smoother.

    >>> normal = dist.Normal(torch.zeros(1), 1.0).to_event(1)
    >>> round(GaussianChain(normal, torch.eye(1), normal, 2).log_prob(torch.ones(2, 1)).item(), 4)
    -2.3379
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, first: Any, matrix: Tensor, noise: Any, steps: int) -> None:
        self.first, self.matrix, self.noise = first, matrix, noise
        batch = torch.broadcast_shapes(first.batch_shape, matrix.shape[:-2], noise.batch_shape)
        super().__init__(batch, torch.Size((steps, *first.event_shape)), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "GaussianChain":
        return GaussianChain(self.first.expand(batch_shape), self.matrix, self.noise, self.event_shape[0])

    def pieces(self, path: Tensor) -> list[tuple[Any, Tensor]]:
        """The distribution and the value of its first step, and of all the others."""
        noise, moved = getattr(self.noise, "base_dist", self.noise), path[..., :-1, :] @ self.matrix.mT
        if hasattr(noise, "scale_tril"):
            moves = dist.MultivariateNormal(
                moved + noise.loc[..., None, :],
                scale_tril=noise.scale_tril[..., None, :, :],
                validate_args=False,
            )
        else:
            moves = dist.Normal(moved + noise.loc[..., None, :], noise.scale[..., None, :], False).to_event(1)
        return [(self.first, path[..., 0, :]), (moves, path[..., 1:, :])]

    def log_prob(self, value: Tensor) -> Tensor:
        first, moves = (distribution.log_prob(x) for distribution, x in self.pieces(value))
        return first + moves.sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, steps = torch.Size((*sample_shape, *self.batch_shape)), self.event_shape[0]
        first, noise = self.first.expand(shape).rsample(), self.noise.expand((steps - 1, *shape)).rsample()
        path, matrix, reach = torch.cat([first[..., None, :], noise.movedim(0, -2)], -2), self.matrix, 1
        while reach < steps:  # each round doubles how far back a step has summed its noise
            later = path[..., reach:, :] + path[..., :-reach, :] @ matrix.mT
            path, matrix, reach = torch.cat([path[..., :reach, :], later], -2), matrix @ matrix, 2 * reach
        return path


WIDE_STEP = 20_000
"""With this much work per step, a plain loop beats the scan, which does k times more."""


def forward_messages(message: Tensor, steps: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The forward recursion in log space: from a message [state, 1, ...], the message after each of
    `steps` [from, to, step, ...]. `reduce` is logsumexp, or for Viterbi the maximum.
    """
    k, _, n, *batch = steps.shape
    messages = steps.new_empty(k, n, *batch)
    if n <= 2 or k**3 * math.prod(batch) > WIDE_STEP:
        for t in range(n):
            message = messages[:, t : t + 1] = reduce(message[:, None] + steps[:, :, t : t + 1], 0)
        return messages
    # Join the steps in pairs, solve that half-length chain, and fill in the messages between.
    pairs = reduce(steps[:, :, None, 0 : n - 1 : 2] + steps[None, :, :, 1::2], 1)
    messages[:, 1::2] = odd = forward_messages(message, pairs, reduce)
    before = torch.cat([message, odd[:, : (n - 1) // 2]], 1)
    messages[:, ::2] = reduce(before[:, None] + steps[:, :, ::2], 0)
    return messages


def log_marginal_of_chain(first: Tensor, steps: Tensor) -> Tensor:
    """The log sum over all paths, from log weights [..., from] through `steps` [..., step, from, to]."""
    first = first + torch.zeros_like(steps[..., 0, :, 0])
    steps = steps + torch.zeros_like(first)[..., None, :, None]
    messages = forward_messages(
        first.movedim(-1, 0)[:, None], steps.movedim((-2, -1, -3), (0, 1, 2)), torch.logsumexp
    )
    return messages[:, -1].logsumexp(0)


class HiddenChain(dist.TorchDistribution):
    """A hidden Markov chain with its states summed out. `start` is the law of the first observed step.

    `emission` has one batch entry per state, or the batch shape (steps, states). The value holds
    the sequences end to end, and `lengths` says where each stops. With `by_step`, `transitions[t]` is the
    move into step t.

    >>> emission = dist.Categorical(torch.tensor([[0.9, 0.1], [0.2, 0.8]]))
    >>> chain = HiddenChain(torch.tensor([0.9, 0.1]), torch.tensor([[0.2, 0.8], [0.6, 0.4]]), emission, [4])
    >>> round(chain.log_prob(torch.tensor([0, 1, 1, 0])).item(), 4)
    -2.105
    """

    arg_constraints = {"start": constraints.simplex, "transitions": constraints.simplex}

    def __init__(
        self,
        start: Tensor,
        transitions: Tensor,
        emission: dist.TorchDistribution,
        lengths: Sequence[int] | Tensor,
        validate_args: bool | None = None,
        *,
        by_step: bool = False,
    ) -> None:
        self.by_step = by_step
        self.start, self.transitions, self.emission = start, transitions, emission
        self.lengths = torch.as_tensor(lengths, dtype=torch.long)
        batch = torch.broadcast_shapes(
            start.shape[:-1], transitions.shape[: -2 - by_step], emission.batch_shape[:-2]
        )
        event = torch.Size((int(self.lengths.sum()), *emission.event_shape))
        super().__init__(batch, event, validate_args=validate_args)

    @property
    def moves(self) -> Tensor:
        """[..., step or 1, from, to]."""
        return self.transitions if self.by_step else self.transitions[..., None, :, :]

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.emission.support, 1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_marginal(self.emission.log_prob(value.unsqueeze(-1 - self.emission.event_dim)))

    def log_marginal(self, log_emissions: Tensor) -> Tensor:
        """Sum over all paths, given the log density of each step under each state."""
        restarts = torch.zeros(self.event_shape[0], 1, 1, dtype=torch.bool)
        restarts[self.lengths.cumsum(0) - self.lengths] = True
        moves = torch.where(restarts, self.start[..., None, None, :], self.moves)
        return log_marginal_of_chain(safe_log(self.start), safe_log(moves) + log_emissions[..., None, :])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if self.batch_shape:
            raise NotImplementedError("A batch of hidden chains cannot be sampled; sample each in turn.")
        if sample_shape:
            return torch.stack([self.sample(sample_shape[1:]) for _ in range(sample_shape[0])])
        steps, k = self.event_shape[0], len(self.start)
        # Draw each step's successor for every state at once; the walk then only looks them up.
        successors = dist.Categorical(self.moves.expand(steps, k, k)).sample().tolist()
        path: list[int] = []
        for length in self.lengths.tolist():
            path.append(int(dist.Categorical(self.start).sample()))
            for _ in range(length - 1):
                path.append(successors[len(path)][path[-1]])
        return self.emission.expand(torch.Size([steps, k])).sample()[torch.arange(steps), torch.tensor(path)]
