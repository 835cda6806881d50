"""The table of methods, and the hand-written ones end to end."""

import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..errors import Message, ModelError
from .algorithms.exact import check_size, sum_over_assignments
from .algorithms.hard_em import HardEM
from .algorithms.variational import VariationalEM
from .algorithms.vb import StepwiseBayes, VariationalBayes, check_conjugate
from .core import ALL_BUT_IMPOSSIBLE, Values
from .core.tensors import own_autograd
from .diagnostics.collapse import check_enough_rows
from .em import EM
from .gibbs.method import fit_gibbs
from .optimise import Optimiser
from .problem import Problem
from .pyro_methods.nuts import fit_nuts
from .pyro_methods.point import fit_point
from .pyro_methods.start import early_start
from .pyro_methods.svi import fit_svi
from .queries import read_at
from .reading.approximate import Bounded
from .results import DRAWS, point_result, posterior_result, vb_result
from .search.degeneracy import ABSURD
from .search.racing import RACING_TOL
from .search.runs import History
from .task import Options, Result, Task
from .variational import VariationalOptimiser


def fit_em(task: Task, options: Options, priors: bool, algorithm: type[EM] = EM) -> Result:
    """`em` or `hard-em`; with `priors`, `map-em`."""
    checkpoints: list[Values] = []
    check = check_enough_rows if not priors and options.ridge is None else lambda _: None
    while True:
        problem = task.problem(priors, options.seed, checkpoints, check=check)
        optimiser = Optimiser(task, problem, algorithm, options)
        outcome = optimiser.run()
        log_likelihood = None if priors or not algorithm.is_smooth else outcome.objective
        result = point_result(optimiser, outcome.vector, outcome, outcome.run.history(), log_likelihood)
        # A closed form that the probes passed but the answer refutes is dropped, and the fit is redone.
        checkpoints.append(problem.structure.completed(result.params))
        if problem.structure.holds_at(checkpoints[-1]):
            return result
        if len(checkpoints) > len(optimiser.space.sites):
            raise ModelError(
                "The program's densities differ from run to run. Remove any randomness or hidden state."
            )


def fit_vem(task: Task, options: Options) -> Result:
    """`vem`: EM with a mean-field E-step. Beside integrals, it sets out from the exact optimum."""
    problem = dataclasses.replace(task, mean_field=True).problem(False, options.seed, whole=True)
    if problem.variational:
        return _fit_bound(task, problem, options)
    if not problem.integrals:  # one latent for each unit, or one chain: mean field is exact
        result = fit_em(task, options, priors=False)
        return dataclasses.replace(result, elbo=result.log_likelihood)
    exact = Optimiser(task, problem, EM, options.but(max_iter=None, tol=None))
    if not exact.init:
        start = exact.ordering.sorted(exact.run().vector[None])[0]
        options = options.but(init=exact.space.restore(start))
    optimiser = Optimiser(task, exact.rows.with_mean_field(), EM, options)
    outcome = optimiser.run()
    log_likelihood = float(exact.problem.expect_at(outcome.vector).log_likelihood)
    result = point_result(optimiser, outcome.vector, None, outcome.run.history(), log_likelihood)
    return dataclasses.replace(result, elbo=outcome.objective, n_params=exact.n_params)


def _fit_bound(task: Task, problem: Problem, options: Options) -> Result:
    optimiser = VariationalOptimiser(task, problem, options)
    outcome = optimiser.run()
    result = point_result(optimiser, outcome.vector, outcome, outcome.run.history(), outcome.objective)
    result.elbo = outcome.objective
    if len(problem.latents) > 1:  # they may yet be summed out together
        exact, vector = read_at(partial(task.given(result.params).problem, False, whole=True), result.params)
        if not exact.variational:
            result.log_likelihood, result.diagnostics = float(exact.expect_at(vector).log_likelihood), {}
    return result


def fit_vb(task: Task, options: Options) -> Result:
    """`vb`: the mean-field posterior, with its mean as the estimate."""
    problem = task.problem(priors=True, seed=options.seed)
    check_conjugate(problem.structure, "vb")
    problem.structure.allow_poles()
    if problem.variational:
        optimiser: Optimiser = VariationalOptimiser(task, problem, options)
    else:
        kind = StepwiseBayes if problem.structure.gradient else VariationalBayes
        optimiser = Optimiser(task, problem, kind, options)
    run, vb = optimiser.run().run, optimiser.algorithm
    state, vb = (vb.inner_state(run.state), vb.inner) if isinstance(vb, VariationalEM) else (run.state, vb)
    assert isinstance(vb, VariationalBayes)
    return dataclasses.replace(vb_result(optimiser, vb, state, run.history()), elbo=float(run.objective))


def fit_exact(task: Task, options: Options) -> Result:
    """`exact`: the evidence, and draws from the true posterior."""
    found = task.traced(priors=True)
    found.check_whole()
    check_size(found.runner.layout.latents)
    problem = task.problem_from(found)
    if problem.integrals:
        raise ModelError.of(
            "Method 'exact' takes only discrete latents that Pyro can enumerate. Use {option:method='vb'} "
            "or 'nuts'."
        )
    check_conjugate(problem.structure, "exact")
    optimiser = Optimiser(task, problem, VariationalBayes, options)
    log_evidence, draws, count = sum_over_assignments(problem, DRAWS, options.seed, options.on_step)
    draws = optimiser.aligned(draws, optimiser.given_start() if optimiser.init else None)
    result = posterior_result(optimiser, draws[None], History([log_evidence], [time.perf_counter()], True))
    return dataclasses.replace(result, log_evidence=log_evidence, diagnostics={"assignments": count})


class MethodRow(NamedTuple):
    """How to run a method, and what the front may say of it."""

    fit: Callable[[Task, Options], Result]
    engine: str
    objective: str
    uses_priors: bool
    options: frozenset[str]
    """What it can honour, beside `init`, `fixed`, weights, labels and the seed."""


_ITERATIVE = frozenset({"starts", "max_iter", "tol"})
_OURS = _ITERATIVE | {"accelerate", "device", "partitions"}

METHODS = {
    "em": MethodRow(partial(fit_em, priors=False), "emzoo", "log likelihood", False, _OURS),
    "map-em": MethodRow(partial(fit_em, priors=True), "emzoo", "log posterior", True, _OURS),
    "hard-em": MethodRow(
        partial(fit_em, priors=False, algorithm=HardEM),
        "emzoo",
        "classification log likelihood",
        False,
        _OURS,
    ),
    "vem": MethodRow(fit_vem, "emzoo", "ELBO", False, _ITERATIVE | {"accelerate"}),
    "vb": MethodRow(fit_vb, "emzoo", "ELBO", True, _OURS),
    "gibbs": MethodRow(
        fit_gibbs, "emzoo", "log posterior", True, frozenset({"starts", "max_iter", "chains"})
    ),
    "exact": MethodRow(fit_exact, "emzoo", "log evidence", True, frozenset()),
    "mle": MethodRow(partial(fit_point, priors=False), "Pyro", "log likelihood", False, _ITERATIVE),
    "map": MethodRow(partial(fit_point, priors=True), "Pyro", "log posterior", True, _ITERATIVE),
    "svi": MethodRow(fit_svi, "Pyro", "ELBO", True, _ITERATIVE | {"guide", "batch_size"}),
    "nuts": MethodRow(fit_nuts, "Pyro", "log posterior", True, frozenset({"starts", "max_iter", "chains"})),
}


def method_named(name: str) -> MethodRow:
    """The row of `METHODS`, or an error that lists the names."""
    if name not in METHODS:
        raise ModelError(f"There is no method '{name}'. Choose one of: {', '.join(METHODS)}.")
    return METHODS[name]


def options_given(task: Task, options: Options) -> set[str]:
    """The options that are not at their defaults, among those that some method cannot honour."""
    optional = ("starts", "max_iter", "tol", "guide", "batch_size", "chains")
    is_given = {name: getattr(options, name) is not None for name in optional} | {
        "accelerate": not options.accelerate,
        "device": task.device.type != "cpu",
        "partitions": task.partitions is not None,
    }
    return {name for name in is_given if is_given[name]}


def _without_shares(task: Task, result: Result) -> Result:
    """Pyro's methods sample each document's shares. They are latents, so that new documents get their own."""
    found = task.traced(priors=True)
    if not isinstance(found, Bounded) or found.shares is None or result.draws is None:
        return result
    del result.params[found.shares], result.draws[found.shares]
    problem, vector = read_at(partial(task.given(result.params).problem, False), result.params)
    bound, diagnostics = (
        float(problem.expect_at(vector).log_likelihood),
        result.diagnostics | {"is_bound": 1.0},
    )
    return dataclasses.replace(result, log_likelihood=bound, diagnostics=diagnostics)


@own_autograd()
def infer(name: str, task: Task, options: Options) -> Result:
    """Fit by the named method, after refusing any option that it cannot honour."""
    method = method_named(name)
    if refused := options_given(task, options) - method.options:
        option = min(refused)
        able = ", ".join(other for other, each in METHODS.items() if option in each.options)
        what = (
            "data larger than memory"
            if option == "partitions"
            else Message(f"the option {{option:{option}}}")
        )
        raise ModelError.of(
            "Method '{name}' cannot honour {what}. Leave it out, or use one of: {able}.",
            name=name,
            what=what,
            able=able,
        )
    with task.on_its_cores():
        result = method.fit(task, options)
    if math.isnan(result.log_likelihood):
        result = _without_shares(task, result)
    objective = result.history.objectives[-1] if result.elbo is None else result.elbo
    if not ALL_BUT_IMPOSSIBLE < objective < ABSURD:
        raise ModelError(
            f"Method '{name}' ended with a {method.objective} of {objective:g}. Check that every density is "
            "normalised and positive at the data for all the values that the parameters may take."
        )
    return result


@own_autograd()
def shared_start(task: Task, options: Options, names: list[str]) -> tuple[dict[str, Tensor], int, str]:
    """One point for several methods to start from; how many iterations made it; and of which method."""
    priors = all(METHODS[name].uses_priors for name in names)
    bayesian = priors and not {"map-em", "map"} & set(names)
    with task.on_its_cores():
        start = early_start(task, options, priors, bayesian)
    values = start.optimiser.space.restore(start.vector)
    active = start.optimiser.rows.structure.active
    return {name: values[name] for name in active}, start.iterations, start.method


@own_autograd()
def maximum_likelihood(task: Task, options: Options) -> float:
    """EM's optimum alone, with no ordering and no findings: for the many fits of a bootstrap."""
    options = options.but(tol=RACING_TOL) if options.tol is None else options  # only the height matters
    with task.on_its_cores():
        optimiser = Optimiser(task, task.problem(priors=False, any_program=True), EM, options)
        return optimiser.run(is_bare=True).objective


@own_autograd()
def maximise(task: Task, options: Options) -> Values:
    """The parameters at which EM ends, with no ordering and no findings."""
    with task.on_its_cores():
        optimiser = Optimiser(task, task.problem(priors=False), EM, options)
        return optimiser.space.restore(optimiser.run(is_bare=True).vector)
