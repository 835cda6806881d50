"""Whether Markov chains have mixed: ArviZ's rank-normalised R-hat, and its bulk and tail ESS.

See Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from ...errors import Message
from ..optimise import Optimiser
from ..results import posterior_result
from ..search.runs import History
from ..task import Result
from .findings import Finding

HIGHEST_R_HAT = 1.05
LEAST_ESS = 100
"""With fewer effective draws, a mean is uncertain by over a tenth of the posterior's spread."""
MOST_DIVERGENT = 0.01
"""The share of the draws that may diverge in a run that counts as converged."""
FEWEST_DRAWS = 8
TAIL = 0.05
SUSPECTS = 3
CELLS_AT_ONCE = 256


def _normal_scores(x: Tensor) -> Tensor:
    """Of each draw's rank in its cell. NumPy sorts several times as quickly as torch."""
    order = torch.from_numpy(x.flatten(1).numpy().argsort())
    scores = torch.special.ndtri((torch.arange(order.shape[1], dtype=x.dtype) + 0.5) / order.shape[1])
    return torch.empty_like(order, dtype=x.dtype).scatter_(1, order, scores.expand_as(order)).view(x.shape)


def _correlation_time(x: Tensor) -> Tensor:
    """Of draws [..., chain, draw]: the autocorrelations summed in pairs, for as long as those fall."""
    length = x.shape[-1]
    power = torch.fft.rfft(x - x.mean((-2, -1), keepdim=True), 2 * length).abs().square().sum(-2)
    covariances = torch.fft.irfft(power)[..., : length // 2 * 2]
    pairs = covariances.unflatten(-1, (-1, 2)).sum(-1).cummin(-1).values.clamp(min=0)
    return pairs.sum(-1) / covariances[..., 0]


def _suspicion(x: Tensor) -> Tensor:
    """[statistic, cell]: a rough guide to each statistic of draws [cell, chain, draw]. Higher is worse."""
    half = x.shape[2] // 2
    x = torch.cat([x[..., :half], x[..., -half:]], 1)
    scores, edge = _normal_scores(x), -NormalDist().inv_cdf(TAIL)
    times = _correlation_time(torch.stack([scores, scores < -edge, scores > edge]).float())
    folded = _normal_scores((x - x.flatten(1).median(1).values[:, None, None]).abs())
    between = torch.stack([scores, folded]).mean(-1).var(-1)
    return torch.stack([between.amax(0), times[0], times[1:].amax(0)])


def mixing(draws: Tensor) -> dict[str, float]:
    """The worst of each statistic over the cells that move, of draws [chain, draw, cell].

    ArviZ takes milliseconds for each cell, so it is asked only about those that look worst.
    """
    x = draws[..., draws.std((0, 1)) > 1e-14 * draws.abs().mean((0, 1))].permute(2, 0, 1).contiguous()
    if not len(x) or x.shape[2] < FEWEST_DRAWS:
        return {"r_hat": math.inf, "ess": 0.0, "ess_tail": 0.0}
    import arviz

    suspicion = torch.cat([_suspicion(block) for block in x.split(CELLS_AT_ONCE)], 1)
    suspects = suspicion.topk(min(SUSPECTS, len(x))).indices

    def of(statistic: Callable[..., Any], cells: Tensor) -> Tensor:
        return torch.tensor([float(statistic(cell)) for cell in cells.numpy()], dtype=x.dtype)

    # R-hat needs two chains, and the halves of one will do.
    halves = x if x.shape[1] > 1 else x[:, 0, x.shape[2] % 2 :].unflatten(1, (2, -1))
    return {
        "r_hat": float(of(arviz.rhat, halves[suspects[0]]).max()),
        "ess": float(of(partial(arviz.ess, method="bulk"), x[suspects[1]]).min()),
        "ess_tail": float(of(partial(arviz.ess, method="tail", prob=TAIL), x[suspects[2]]).min()),
    }


def _faults(found: Mapping[str, float], draws: int) -> list[str]:
    least, divergences = min(found["ess"], found["ess_tail"]), found.get("divergences", 0)
    checks = {
        f"R-hat is {found['r_hat']:.3f}, not below {HIGHEST_R_HAT}": found["r_hat"] < HIGHEST_R_HAT,
        f"they are worth {least:.0f} independent draws, and a summary needs {LEAST_ESS}": least >= LEAST_ESS,
        f"{divergences} of {draws} draws diverged": divergences <= MOST_DIVERGENT * draws,
    }
    return [fault for fault, is_sound in checks.items() if not is_sound]


def sampler_result(
    optimiser: Optimiser, draws: Tensor, times: list[float], sample_stats: Mapping[str, Tensor]
) -> Result:
    """The result of Markov chains, from their aligned draws [chain, draw, cell] and the time of each.

    `sample_stats` are [chain, draw], under ArviZ's names. "lp", the log posterior, must be among them.
    """
    values = optimiser.space.flatten(optimiser.space.restore(draws))
    found = mixing(values)
    if "diverging" in sample_stats:
        found["divergences"] = int(sample_stats["diverging"].sum())
    faults = _faults(found, len(times))
    result = posterior_result(
        optimiser, draws, History(sample_stats["lp"].flatten().tolist(), times, not faults)
    )
    result.diagnostics, result.sample_stats = result.diagnostics | found, dict(sample_stats)
    if faults:
        message = "The chains have not mixed: {faults}. Raise {option:max_iter}, or use stronger priors."
        result.findings[0] = Finding("not-converged", Message(message, faults="; ".join(faults)))
    return result
