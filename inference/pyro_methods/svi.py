"""`svi`: Pyro's stochastic variational inference, with a normal autoguide or the user's own."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal, init_to_value
from torch import Tensor

from ...errors import ModelError
from ..algorithms.marginals import of_normal_guide
from ..algorithms.vb import VariationalBayes, not_conjugate
from ..core import Values
from ..core.tensors import FLOAT
from ..em import EM
from ..optimise import Optimiser
from ..problem import Problem
from ..reading.conditional.integrated import Integrated
from ..reading.latent_sites import Integration
from ..reading.tracing import PriorsOnly
from ..results import DRAWS, affordable_draws, posterior_result
from ..search.runs import History
from ..task import Options, Result, Task
from ..updates.gradient import log_joint
from .log import Log
from .minibatch import minibatches
from .start import Start, early_start
from .wrapped import SITE, Wrapped, private_pyro

GUIDES = {"mean-field": AutoDiagonalNormal, "full-rank": AutoMultivariateNormal}
WINDOW = 50
AVERAGED_WINDOWS = 6
MOST_STEPS = 20_000
TOL = 0.01
"""A rise in the ELBO of less than so many nats counts as level."""
RATES = (0.05, 0.02, 0.007)
OWN_GUIDE_RATES = (0.1, 0.03, 0.01, 0.003)
"""A user's guide starts further off, and in no standard units."""
ELBO_WORK = 4e8
"""About how many numbers the final estimate of the ELBO may go through."""


class Approximation(NamedTuple):
    """A fitted guide, as draws from it."""

    log: Log
    converged: bool
    vectors: Tensor
    log_q: Tensor  # of each draw, in the sites' own coordinates
    log_scale: float = 0.0  # what the logged ELBO lacks, for being in standardised coordinates


class Descent:
    """Adam at falling rates. Each holds until the ELBO stops rising; the last iterates are averaged."""

    def __init__(self, loss: Callable[[], Tensor], centre: Callable[[], Tensor], options: Options) -> None:
        self.loss, self.log = loss, Log(options.on_step)
        self.centre = torch.no_grad()(centre) if options.keep_path else None
        self.most_steps = options.max_iter or MOST_STEPS
        self.tol = TOL if options.tol is None else options.tol
        loss()  # the parameters come into being on the first call
        store = pyro.get_param_store()
        self.leaves = [leaf for _, leaf in store.named_parameters()]
        self.adam = torch.optim.Adam(self.leaves, betas=(0.9, 0.99))

    def _window(self, rate: float) -> list[Tensor]:
        """Take a window of steps, and return the mean of the iterates."""
        self.adam.param_groups[0]["lr"] = rate
        steps = min(WINDOW, self.most_steps - self.log.steps)
        means = [torch.zeros_like(leaf) for leaf in self.leaves]
        for _ in range(steps):
            self.adam.zero_grad()
            loss = self.loss()
            loss.backward()
            if all(leaf.grad is None or leaf.grad.isfinite().all() for leaf in self.leaves):
                self.adam.step()
            for mean, leaf in zip(means, self.leaves, strict=True):
                mean += leaf.detach() / steps
            self.log.note(-float(loss.detach()))
            self.log.path += [self.centre()] if self.centre else []
        return means

    def _is_level(self, windows: int) -> bool:
        """Whether the later half of the last windows beats the earlier by no more than noise and `tol`."""
        recent = torch.tensor(self.log.history[-windows * WINDOW :], dtype=FLOAT)
        earlier, later = recent.chunk(2)
        noise = 2 * later.std() / len(recent) ** 0.5
        return self.tol > 0 and bool(later.mean() - earlier.mean() < self.tol + noise)

    def run(self, rates: tuple[float, ...], patience: int) -> bool:
        """Whether the ELBO levelled off, over `patience` windows at each rate, before the cap."""
        for rate in rates:
            needed = AVERAGED_WINDOWS * patience // 2 if rate == rates[-1] else patience
            means: list[list[Tensor]] = []
            while len(means) < needed or not self._is_level(needed):
                if self.log.steps >= self.most_steps:
                    return False
                means = [*means[1 - needed :], self._window(rate)]
        for leaf, each in zip(self.leaves, zip(*means, strict=True), strict=True):
            leaf.data = torch.stack(each).mean(0)
        return self.log.steps < self.most_steps


def _with_autoguide(task: Task, start: Start, options: Options) -> Approximation:
    name, problem = options.guide or "mean-field", start.optimiser.rows
    if name not in GUIDES:
        raise ModelError(f"There is no guide '{name}'. Choose {' or '.join(GUIDES)}, or pass a Pyro guide.")
    model = Wrapped(problem, start.vector, bayesian=True, diagonal=name == "mean-field")
    if not model.sampled.size:
        raise ModelError.of(
            "No free parameter has a prior, so there is no posterior. Add priors, or use "
            "{option:method='mle'}."
        )
    patience = 8 if model.is_local else 2  # a noisier ELBO takes more windows to show a rise
    if options.batch_size is not None:
        model.use_marginal(minibatches(problem, options.batch_size))
        patience = 6
    origin = init_to_value(values={SITE: torch.zeros(model.sampled.size, dtype=FLOAT)})
    guide = GUIDES[str(name)](model.visible, init_loc_fn=origin, init_scale=0.1 if model.is_local else 0.8)

    def unpack(v: Tensor) -> tuple[Tensor, Tensor]:
        return model.unpack(v, pyro.param("points") if model.points.size else None)

    descent = Descent(
        lambda: model.elbo.differentiable_loss(model, guide), lambda: unpack(guide.loc[None])[0][0], options
    )
    converged = descent.run(RATES, patience)
    with torch.no_grad():
        posterior = guide.get_posterior()
        v = posterior.sample(torch.Size([affordable_draws(problem.space.size, fewest=200)]))
        vectors, log_jacobian = unpack(v)
        log_q = posterior.log_prob(v) - log_jacobian - model.log_scale
        return Approximation(descent.log, converged, vectors, log_q, model.log_scale)


def _with_own_guide(task: Task, start: Start, options: Options) -> Approximation:
    problem, guide = start.optimiser.rows, options.guide
    space, runner = problem.space, problem.structure.runner
    fixed = {name: x for name, x in space.restore(space.pinned).items() if space.is_fixed(name)}
    if options.batch_size or options.init or len(fixed) != len(task.fixed or {}):
        raise ModelError.of(
            "A guide of your own sets its own start and takes every row and whole sites. Leave out "
            "{option:init}, {option:batch_size} and partly fixed sites."
        )
    likelihood = problem.with_parts([part for part in start.optimiser.problem.parts if part.role != "prior"])
    assert callable(guide)

    def values_given(trace: Any) -> Values:
        with pyro.poutine.replay(trace=trace), PriorsOnly(fixed, space.sites) as priors:
            runner.program(*runner.args)
        missing = [n for n in problem.structure.active if space.sites[n].has_prior and n not in trace.nodes]
        if missing:
            raise ModelError(f"The guide does not sample '{missing[0]}'. Give it a site for every parameter.")
        return {name: priors.values[name].to(FLOAT) for name in space.sites}

    def model(*args: Any) -> None:
        with PriorsOnly(fixed, space.sites) as priors:
            runner.program(*args)
        pyro.factor("log marginal", log_joint(likelihood, space.store(priors.values)[None])[0])

    def draw() -> Tensor:
        with torch.random.fork_rng(devices=[]):  # so that keeping the path changes no step
            return space.store(values_given(pyro.poutine.trace(guide).get_trace(*runner.args)))

    elbo = pyro.infer.Trace_ELBO()
    values_given(pyro.poutine.trace(guide).get_trace(*runner.args))
    descent = Descent(lambda: elbo.differentiable_loss(model, guide, *runner.args), draw, options)
    converged = descent.run(OWN_GUIDE_RATES, patience=4)
    with torch.no_grad():
        traces = [pyro.poutine.trace(guide).get_trace(*runner.args) for _ in range(DRAWS // 8)]
        vectors = torch.stack([space.store(values_given(trace)) for trace in traces])
        log_q = torch.stack([torch.as_tensor(trace.log_prob_sum()) for trace in traces]).to(FLOAT)
        return Approximation(descent.log, converged, vectors, log_q)


def _elbo(problem: Problem, found: Approximation) -> tuple[float, float]:
    """The ELBO on all the rows, and its Monte Carlo standard error."""
    count = max(50, min(len(found.vectors), int(ELBO_WORK // problem.cost)))
    terms = problem.objectives(found.vectors[:count]) - found.log_q[:count]
    return float(terms.mean()), float(terms.std() / math.sqrt(len(terms)))


def fit_svi(task: Task, options: Options) -> Result:
    """`svi`: aligned draws from the fitted guide, and an ELBO that compares with `vb`'s."""
    if callable(options.guide) and (latents := _sampled_latents(task, options.guide)):
        return _with_latents_in_the_guide(task, options, latents)
    return _fit(task, options)


def _sampled_latents(task: Task, guide: Callable[..., Any]) -> set[str]:
    """The latents that could be integrated out, if the guide samples any."""
    found = task.traced(priors=True)
    latents = (
        {name for x in found.runs.variables.values() if not x.lead_in for name in x.shapes}
        if isinstance(found, Integrated)
        else set()
    )
    with private_pyro(0):
        return (
            latents
            if latents and latents & pyro.poutine.trace(guide).get_trace(*found.runner.args).nodes.keys()
            else set()
        )


def _with_latents_in_the_guide(task: Task, options: Options, latents: set[str]) -> Result:
    """The guide's own ELBO and draws, with the likelihood and the count of the parameters alone."""
    sampled = _fit(dataclasses.replace(task, integration=Integration(latents, are_sampled=True)), options)
    optimiser = Optimiser(task, task.problem(priors=True, whole=True, subsampled=True), EM, Options())
    assert sampled.draws is not None
    result = posterior_result(optimiser, optimiser.space.store(sampled.draws), sampled.history)
    return dataclasses.replace(result, elbo=sampled.elbo, elbo_error=sampled.elbo_error)


def _fit(task: Task, options: Options) -> Result:
    start = early_start(task, options, priors=True, bayesian=True)
    optimiser, is_own = start.optimiser, callable(options.guide)
    approximate = _with_own_guide if is_own else _with_autoguide
    with private_pyro(options.seed):
        found = approximate(task, start, options)
    problem = optimiser.problem
    elbo, error = _elbo(problem, found)
    log_normaliser = 0.0 if not_conjugate(problem.structure) else VariationalBayes(problem).log_normaliser
    draws = optimiser.aligned(found.vectors, None if is_own else start.vector)
    history = [value + found.log_scale - log_normaliser for value in found.log.history]
    steps = History(history, found.log.times, found.converged, path=found.log.path)
    result = posterior_result(optimiser, draws[None], steps)
    result.marginals = {} if is_own else of_normal_guide(problem.space)
    return dataclasses.replace(result, elbo=elbo - log_normaliser, elbo_error=error)
