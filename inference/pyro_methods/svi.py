"""`svi`: Pyro's stochastic variational inference, with a normal autoguide or the user's own."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import init_to_value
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
from .descent import WINDOW, Descent
from .guides import GUIDES, CoveringBound, default_guide
from .log import Log
from .minibatch import minibatches
from .start import Start, early_start
from .wrapped import SITE, Wrapped, private_pyro

MOST_PARTICLES = 32
STEP_WORK = 300_000
"""About how many numbers the particles of one step may go through."""
RATES = (0.08, 0.03, 0.01)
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


def _with_autoguide(task: Task, start: Start, options: Options) -> Approximation:
    name, problem = options.guide, start.optimiser.rows
    if name is not None and name not in GUIDES:
        raise ModelError(f"There is no guide '{name}'. Choose {', '.join(GUIDES)}, or pass a Pyro guide.")
    model = Wrapped(problem, start.vector, bayesian=True, diagonal=name == "mean-field")
    if not (size := model.sampled.size):
        raise ModelError.of(
            "No free parameter has a prior, so there is no posterior. Add priors, or use "
            "{option:method='mle'}."
        )
    # A batch of particles costs little more than one, and with less noise a rise shows in fewer steps.
    particles = max(1, min(MOST_PARTICLES, model.batch_limit, STEP_WORK // max(1, model.compact.cost)))
    window, patience = max(WINDOW // 5, round(WINDOW / particles**0.5)), 8 if model.is_local else 2
    if options.batch_size is not None:
        model.marginal = minibatches(problem, options.batch_size)
        window, patience = WINDOW, 6
    origin = init_to_value(values={SITE: torch.zeros(size, dtype=FLOAT)})
    kind = GUIDES[str(name or default_guide(size))]
    guide = kind(model.visible, init_loc_fn=origin, init_scale=0.1 if model.is_local else 0.9)
    guide()
    # Rényi's bound would cover the noise of minibatches too, and with a latent for each row one particle
    # would take all its weight.
    covers = name is None and options.batch_size is None and not model.is_local
    bound = CoveringBound if covers else Trace_ELBO
    elbo = bound(num_particles=particles, max_plate_nesting=0, vectorize_particles=True)

    def unpack(v: Tensor) -> tuple[Tensor, Tensor]:
        return model.unpack(v, pyro.param("points") if model.points.size else None)

    step = partial(elbo.loss_and_grads, model, guide)
    descent = Descent(step, lambda: unpack(guide.loc[None])[0][0], options, window)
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

    elbo = Trace_ELBO()
    values_given(pyro.poutine.trace(guide).get_trace(*runner.args))
    descent = Descent(partial(elbo.loss_and_grads, model, guide, *runner.args), draw, options)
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
