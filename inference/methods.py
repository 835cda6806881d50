"""The table of methods, and the hand-written ones end to end."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError
from .bayes.exact import check_size, sum_over_assignments
from .bayes.vb import VariationalBayes, check_conjugate
from .em import EM
from .optimise import Optimiser
from .pyro_methods.nuts import fit_nuts
from .pyro_methods.point import fit_point
from .pyro_methods.start import early_start
from .pyro_methods.svi import fit_svi
from .reading.matching import Values
from .reading.tracing import isolated
from .results import DRAWS, point_result, posterior_result
from .search.climb import Course
from .task import Options, Result, Task


def fit_em(task: Task, options: Options, priors: bool, hard: bool = False) -> Result:
    found = task.survey(priors)
    found.check_whole()
    doubts: list[Values] = []
    while True:
        optimiser = Optimiser(task, task.pose(found, doubts), partial(EM, hard=hard), options)
        outcome = optimiser.run()
        climb = outcome.climb
        # A closed form that the probes passed but the answer refutes is dropped, and the fit is redone.
        doubts.append(optimiser.space.restore(climb.vectors[0]))
        if optimiser.rows.structure.holds_at(doubts[-1]):
            break
        if len(doubts) > len(optimiser.space.sites):
            raise ModelError(
                "The program's densities differ from run to run. Remove any randomness or hidden state."
            )
    known = None if priors or hard else float(climb.objective)
    return point_result(optimiser, climb.vectors[0], outcome, climb.course(), known)


def fit_vb(task: Task, options: Options) -> Result:
    found = task.survey(priors=True)
    found.check_whole()
    problem = task.pose(found)
    check_conjugate(problem.structure, "vb")
    optimiser = Optimiser(task, problem, VariationalBayes, options)
    climb = optimiser.run().climb
    assert isinstance(optimiser.method, VariationalBayes)
    posteriors = optimiser.method.posteriors
    with isolated(options.seed):
        count = max(100, min(DRAWS, 2**22 // climb.state.shape[1]))
        vectors = torch.cat([posteriors.mean(climb.state), posteriors.draw(climb.state.expand(count, -1))])
    if not problem.structure.holds_at(problem.space.restore(vectors[0])):
        raise ModelError("The program is not conjugate near its answer (a clamp, perhaps). Use method='svi'.")
    vectors = vectors if optimiser.init else optimiser.ordered(vectors)
    result = posterior_result(optimiser, vectors[None, 1:], climb.course(), vectors[0])
    return dataclasses.replace(result, elbo=float(climb.objective))


def fit_exact(task: Task, options: Options) -> Result:
    found = task.survey(priors=True)
    found.check_whole()
    check_size({n: x for outline in found.runner.layout.outlines for n, x in outline.latents.latents.items()})
    problem = task.pose(found)
    check_conjugate(problem.structure, "exact")
    optimiser = Optimiser(task, problem, VariationalBayes, options)
    log_evidence, draws, count = sum_over_assignments(problem, DRAWS, options.seed, options.on_step)
    draws = optimiser.aligned(draws, optimiser.given_start() if optimiser.init else None)
    result = posterior_result(optimiser, draws[None], Course([log_evidence], [time.perf_counter()], True))
    return dataclasses.replace(result, log_evidence=log_evidence, diagnostics={"assignments": count})


class Method(NamedTuple):
    fit: Callable[[Task, Options], Result]
    engine: str
    objective: str
    uses_priors: bool
    options: frozenset[str]
    """What it can honour, beside `init`, `fixed`, weights, labels and the seed."""


_ITERATIVE = frozenset({"starts", "max_iter", "tol"})
_OURS = _ITERATIVE | {"accelerate", "device", "partitions"}

METHODS = {
    "em": Method(partial(fit_em, priors=False), "emzoo", "log likelihood", False, _OURS),
    "map-em": Method(partial(fit_em, priors=True), "emzoo", "log posterior", True, _OURS),
    "hard-em": Method(
        partial(fit_em, priors=False, hard=True), "emzoo", "classification log likelihood", False, _OURS
    ),
    "vb": Method(fit_vb, "emzoo", "ELBO", True, _OURS),
    "exact": Method(fit_exact, "emzoo", "log evidence", True, frozenset()),
    "mle": Method(partial(fit_point, priors=False), "Pyro", "log likelihood", False, _ITERATIVE),
    "map": Method(partial(fit_point, priors=True), "Pyro", "log posterior", True, _ITERATIVE),
    "svi": Method(fit_svi, "Pyro", "ELBO", True, _ITERATIVE | {"guide", "batch_size"}),
    "nuts": Method(fit_nuts, "Pyro", "log posterior", True, frozenset({"starts", "max_iter", "chains"})),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise ModelError(f"There is no method '{name}'. Choose one of: {', '.join(METHODS)}.")
    return METHODS[name]


def options_given(task: Task, options: Options) -> set[str]:
    optional = ("starts", "max_iter", "tol", "guide", "batch_size", "chains")
    given = {name for name in optional if getattr(options, name) is not None}
    switches = {
        "accelerate": not options.accelerate,
        "device": task.device.type != "cpu",
        "partitions": task.partitions,
    }
    return given | {name for name, is_on in switches.items() if is_on}


@torch.no_grad()
def infer(name: str, task: Task, options: Options) -> Result:
    method = method_named(name)
    for option in sorted(options_given(task, options) - method.options):
        able = ", ".join(other for other, each in METHODS.items() if option in each.options)
        what = "data larger than memory" if option == "partitions" else f"the option {option}"
        raise ModelError(f"Method '{name}' cannot honour {what}. Leave it out, or use one of: {able}.")
    return method.fit(task, options)


@torch.no_grad()
def shared_start(task: Task, options: Options, names: list[str]) -> tuple[dict[str, Tensor], int, str]:
    """One point for several methods to start from; how many iterations made it; and of which method."""
    priors = all(METHODS[name].uses_priors for name in names)
    bayesian = priors and not {"map-em", "map"} & set(names)
    start = early_start(task, options, priors, bayesian)
    space = start.optimiser.space
    values = {
        name: x
        for name, x in space.restore(start.vector).items()
        if name in start.optimiser.rows.structure.active
    }
    return values, start.iterations, start.method


@torch.no_grad()
def maximum_likelihood(task: Task, options: Options) -> float:
    """EM's optimum alone, with no ordering and no findings: for the many fits of a bootstrap."""
    return float(Optimiser(task, task.pose(task.survey(False)), EM, options).run().climb.objective)
