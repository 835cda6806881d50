"""Run a Pyro program at given parameter values and record its sites, leaving no trace behind.

Every use of Pyro's private names is in this module, but for the mask that `statements.unwrap` reads.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from ...errors import ModelError
from ..core import count_rows
from ..core.tensors import FLOAT, broadcast, same
from ..families.support import is_discrete, unwrap
from .adapting import Adapted
from .statements import Statement, Trace, fill_plate, open_mixture

Program = Callable[..., Any]

OWN_AXES = 8
"""So many latents get an axis each. After them, the turns of a sequential plate take two sets in rotation."""

_LOCK = threading.RLock()  # Pyro's handler stack is global


@contextmanager
def precise() -> Iterator[None]:
    """Work in float64 with torch's validation off, one thread at a time, and put both settings back."""
    with _LOCK, ExitStack() as undo:
        stock = torch.distributions.Distribution
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(stock.set_default_validate_args, stock._validate_args)
        torch.set_default_dtype(FLOAT)
        stock.set_default_validate_args(False)
        yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[list[str]]:
    """As `precise`, and hidden from the caller's handlers and random state.

    Plates see all their rows. The names of those that asked for a subsample are yielded.
    """
    subsampled: list[str] = []

    def whole_plate(name: str, size: Any = None, asked: Any = None, rows: Any = None, *rest: Any) -> Any:
        count = asked if rows is None else len(rows)
        if count is not None and count < size:
            subsampled.append(name)
            rows = None
        return choose_rows(name, size, None, rows, *rest)

    with precise(), ExitStack() as undo:
        choose_rows = SubsampleMessenger._subsample
        undo.callback(setattr, SubsampleMessenger, "_subsample", staticmethod(choose_rows))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(setattr, _DIM_ALLOCATOR, "_stack", _DIM_ALLOCATOR._stack)
        _DIM_ALLOCATOR._stack = []  # the caller's plates take no axes here
        SubsampleMessenger._subsample = staticmethod(whole_plate)  # type: ignore[method-assign,assignment]
        torch.default_generator.manual_seed(seed)
        with pyro.validation_enabled(False), pyro.poutine.block():
            yield subsampled


class Substitute(Messenger):
    """Give the parameters their values and mark the discrete latents for enumeration."""

    def __init__(self, values: Mapping[str, Tensor], priors: bool = True) -> None:
        super().__init__()
        self.values, self.priors = values, priors
        self.last_observed, self.has_missing = "", False

    def _pyro_param(self, msg: Any) -> None:
        name, *initial = msg["args"]
        store = pyro.get_param_store()
        if not initial and name in store:  # where a PyroModule keeps a PyroParam
            initial, msg["kwargs"]["constraint"] = [store[name]], store.get_state()["constraints"][name]
        if name in self.values:
            msg["value"] = self.values[name]
        elif initial:
            msg["value"] = (initial[0]() if callable(initial[0]) else initial[0]).detach().to(FLOAT)
            self.values = {**self.values, name: msg["value"]}
        else:
            raise ModelError(
                f"pyro.param('{name}') has no initial value. Pass one as its second argument.", site=name
            )
        msg["done"] = msg["stop"] = True

    def _pyro_sample(self, msg: Any) -> None:
        name, distribution = msg["name"], msg["fn"]
        if (msg["is_observed"] and name not in self.values) or site_is_subsample(msg):
            self.last_observed = name
        elif type(unwrap(distribution)[0]) is dist.Delta:
            _settle(msg, unwrap(distribution)[0].v)
        elif name == self.last_observed.removesuffix("observed") + "unobserved" and not _enumerates(msg):
            # What `obs_mask` leaves out is a missing cell: it integrates to 1, and any use of it is NaN.
            _settle(msg, torch.tensor(math.nan))
            self.has_missing = True
        elif name in self.values:
            msg.update(value=self.values[name], is_observed=True)
            msg["infer"] = {**msg["infer"], "parameter": True}
            if not self.priors:
                msg["mask"] = False
        elif is_discrete(distribution):
            msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False, "num_samples": None}


def _enumerates(msg: Any) -> bool:
    return bool(msg["fn"].has_enumerate_support)


def _settle(msg: Any, value: Tensor) -> None:
    """Make a site as inert as `pyro.deterministic`."""
    msg.update(value=value, is_observed=True, mask=False)
    msg["infer"] = {**msg["infer"], "_deterministic": True, "settled": True}


def _names(data: Any) -> Any:
    return getattr(data, "nodes", data)  # `pyro.condition` takes a trace too


def _turns(msg: Any) -> tuple[tuple[str, int], ...]:
    return tuple((frame.name, frame.counter) for frame in msg["cond_indep_stack"] if not frame.vectorized)


class _Recorder(Substitute):
    def __init__(self, values: Mapping[str, Tensor], enumerating: bool, by_row: bool = False) -> None:
        super().__init__(values)
        self.enumerating, self.by_row = enumerating, by_row
        self.statements: dict[str, Statement] = {}
        self.enumerated: dict[int, str] = {}
        self.unsized: set[str] = set()
        # The latents of each turn of a sequential plate.
        self.sharing: dict[Any, list[str]] = defaultdict(list)

    def _share_axis(self, msg: Any) -> None:
        """Keep clear of the axes of this turn, and of the last one so that a dependence on it shows."""
        turns = _turns(msg)
        if not turns or "_markov_scope" in msg["infer"] or len(self.enumerated) < OWN_AXES:
            return
        nearby = [(*turns[:i], (plate, n - back)) for i, (plate, n) in enumerate(turns) for back in (0, 1)]
        scope = {name: 1 for turn in nearby for name in self.sharing[turn]}
        msg["infer"].update(_markov_scope=scope, _markov_depth=1, shares_axis=True)
        self.sharing[turns].append(msg["name"])

    def _pyro_sample(self, msg: Any) -> None:
        super()._pyro_sample(msg)
        distribution = msg["fn"]
        if msg["is_observed"] or site_is_subsample(msg):
            return
        if not is_discrete(distribution):
            msg["value"] = _typical_value(distribution)
        elif not _enumerates(msg):
            raise ModelError(
                f"The latent '{msg['name']}' cannot be enumerated, so no method can sum it out. Give it a "
                "Categorical, Bernoulli or Binomial distribution, and use a plate in place of .to_event()."
            )
        elif not self.enumerating:
            msg["value"] = distribution.enumerate_support(expand=self.by_row)[0]
        else:
            self._share_axis(msg)

    def _pyro_post_param(self, msg: Any) -> None:
        name, support = msg["args"][0], msg["kwargs"]["constraint"]
        self.statements.setdefault(name, Statement(name, "parameter", msg["value"], None, support))

    def _pyro_post_sample(self, msg: Any) -> None:
        name, distribution, infer = msg["name"], msg["fn"], msg["infer"]
        if site_is_subsample(msg) or infer.get("_deterministic"):
            return
        if name in self.statements:
            raise ModelError(
                f"The program has two sites named '{name}'. Give each a name of its own.", site=name
            )
        role: Any = "latent" if is_discrete(distribution) else "parameter"
        if msg["is_observed"] and not infer.get("parameter"):
            role = "observed"
        if "_enumerate_dim" in infer:
            self.enumerated = {**self.enumerated, infer["_enumerate_dim"]: name}
        self.statements[name] = Statement(
            name,
            role,
            torch.as_tensor(msg["value"]),
            distribution,
            distribution.support if role == "parameter" else constraints.dependent,
            None if role == "latent" else msg["mask"],  # as in Pyro, a mask leaves an enumerated site whole
            msg["scale"],
            {frame.name: frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized},
            self.enumerated,
            turns=_turns(msg),
            is_markov="_markov_scope" in infer and "shares_axis" not in infer,
            shares_axis="shares_axis" in infer,
            is_conditioned=any(
                isinstance(x, ConditionMessenger) and name in _names(x.data) for x in _PYRO_STACK
            ),
        )
        self.unsized.update(frame.name for frame in msg["cond_indep_stack"] if frame.size == -1)


def _typical_value(distribution: Any) -> Tensor:
    """A value in the support: the prior's mean where it has one."""
    base, shape = unwrap(distribution)[0], distribution.batch_shape + distribution.event_shape
    try:
        mean = base.mean.to(FLOAT).expand(shape)
        if mean.isfinite().all() and base.support.check(mean).all():
            return mean
    except NotImplementedError:
        pass
    transform = torch.distributions.transform_to(base.support)
    return transform(torch.zeros(transform.inverse_shape(shape), dtype=FLOAT))


class _Enumerator(EnumMessenger):
    def _pyro_post_sample(self, msg: Any) -> None:
        # Pyro needs only the value's shape, but asks for it through `.data`, which `vmap` forbids.
        stand_in = torch.empty(()).expand(getattr(msg["value"], "shape", ()))
        super()._pyro_post_sample({**msg, "value": stand_in})


def run(
    program: Program, args: Sequence[Any], values: Mapping[str, Tensor], depth: int | None, seed: int = 0
) -> Trace:
    """Run the program once. Latents are enumerated left of `depth` axes; with None each takes one value."""
    try:
        return _run(program, args, values, depth, seed, by_row=False)
    except IndexError:
        if depth is not None:
            raise
        return _run(program, args, values, depth, seed, by_row=True)  # as `z[group]` needs them


def _run(
    program: Program,
    args: Sequence[Any],
    values: Mapping[str, Tensor],
    depth: int | None,
    seed: int,
    by_row: bool,
) -> Trace:
    with isolated(seed) as subsampled, pyro.get_param_store().scope(), ExitStack() as handlers:
        if depth is not None:
            handlers.enter_context(_Enumerator(-1 - depth))
        recorder = handlers.enter_context(_Recorder(values, depth is not None, by_row))
        program(*args)
        for plate in recorder.unsized:
            fill_plate(recorder.statements, plate)
        sites = list(recorder.statements.values())
        if depth is not None:
            sites = [opened for site in sites for opened in open_mixture(site)]
    return Trace({site.name: site for site in sites}, subsampled, recorder.has_missing, by_row)


class _Deterministics(Messenger):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = Adapted(program)
        self.found: dict[str, tuple[Tensor, set[str]]] = {}

    def run(self, *args: Any) -> None:
        with self:
            self.program(*args)

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["infer"].get("_deterministic") and not msg["infer"].get("settled") and not _turns(msg):
            self.found[msg["name"]] = msg["value"], {frame.name for frame in msg["cond_indep_stack"]}


def deterministics(program: Program, args: Sequence[Any], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The values of the `pyro.deterministic` sites."""
    recorder = _Deterministics(program)
    run(recorder.run, args, values, None)
    return {name: x for name, (x, _) in recorder.found.items()}


def derived_names(program: Program, args: Sequence[Any], values: Mapping[str, Tensor]) -> list[str]:
    """The `pyro.deterministic` sites that follow from the parameters alone, not from a latent or a row."""
    plain, other = _Deterministics(program), _Deterministics(program)
    trace = run(plain.run, args, values, None)
    by_row = {
        plate for site in trace.statements.values() if site.role != "parameter" for plate in site.plates
    }
    sizes = {size for x in values.values() for size in x.shape}
    rows = {x.shape[0] for x in args if isinstance(x, Tensor) and x.dim()} - sizes
    found = {n: x for n, (x, plates) in plain.found.items() if not (plates & by_row or rows & set(x.shape))}
    if not found:
        return []
    # Whatever follows from a latent changes with it.
    latents = {x.name: x.distribution.enumerate_support()[-1] for x in trace.having("latent")}
    latents |= {x.name: 0.9 * x.value + 0.01 for x in trace.having("parameter") if x.name not in values}
    run(other.run, args, {**values, **latents}, None)
    return [name for name, x in found.items() if same(other.found[name][0], x)]


class _Forward(Substitute):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(values)
        self.drawn: dict[str, Tensor] = {}
        self.factors: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        is_given = msg["name"] in self.values or msg["infer"].get("_deterministic")
        if not msg["is_observed"] or site_is_subsample(msg) or is_given:
            msg["value"] = self.values.get(msg["name"], msg["value"])
            return
        distribution, given = msg["fn"], torch.as_tensor(msg["value"])
        if not given.numel():
            self.factors[msg["name"]] = distribution.log_prob(given).sum()
            return
        if isinstance(distribution, dist.DiscreteHMM) and distribution.duration is None:
            steps = given.shape[-len(distribution.event_shape)]
            pieces = (
                distribution.initial_logits,
                distribution.transition_logits,
                distribution.observation_dist,
            )
            distribution = dist.DiscreteHMM(*pieces, duration=steps).expand(distribution.batch_shape)
        shape = broadcast(distribution.batch_shape, given.shape[: given.dim() - distribution.event_dim])
        msg["value"] = self.drawn[msg["name"]] = distribution.expand(shape).sample()


def simulate(
    program: Program, args: Sequence[Any], values: Mapping[str, Tensor], seed: int
) -> dict[str, Tensor]:
    """New values for the observed sites, drawn with fresh latents at these parameter values."""

    def forward(args: Sequence[Any], seed: int) -> _Forward:
        with isolated(seed), pyro.get_param_store().scope(), _Forward(values) as handler:
            Adapted(program)(*args)
        return handler

    found = forward(args, seed)
    if found.factors:  # a penalty on the parameters is the same for other rows, and changes no draw
        rows = count_rows(args)
        doubled = [torch.cat([x, x]) if isinstance(x, Tensor) and x.shape[:1] == (rows,) else x for x in args]
        try:
            other = forward(doubled, seed + 1).factors
        except (RuntimeError, ValueError, IndexError, AssertionError):
            other = forward(args, seed + 1).factors
        for name, total in found.factors.items():
            if not (name in other and total.isfinite() and total == other[name]):
                raise ModelError(
                    f"The pyro.factor '{name}' changes the law of the rows, so none can be drawn. "
                    "Write it into a distribution that has a sample method.",
                    site=name,
                )
    return found.drawn


class PriorsOnly(Messenger):
    """Let only the parameters through to the handlers outside, and note the values they get."""

    def __init__(self, fixed: Mapping[str, Tensor], parameters: Collection[str]) -> None:
        super().__init__()
        self.values, self.parameters = dict(fixed), parameters

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], stop=True, done=True)
        elif msg["is_observed"]:
            msg["stop"] = True
        elif not site_is_subsample(msg) and is_discrete(msg["fn"]):
            msg.update(value=msg["fn"].enumerate_support()[0], stop=True, done=True)
        elif not site_is_subsample(msg) and msg["name"] not in self.parameters:
            msg.update(value=_typical_value(msg["fn"]), stop=True, done=True)

    def _pyro_post_sample(self, msg: Any) -> None:
        if not (msg["is_observed"] or site_is_subsample(msg) or is_discrete(msg["fn"])):
            self.values.setdefault(msg["name"], msg["value"])

    def _pyro_post_param(self, msg: Any) -> None:
        msg["value"] = self.values.setdefault(msg["name"], msg["value"])


class _Replace(Messenger):
    def __init__(self, observations: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.observations = observations

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.observations:
            old, new = msg["value"], self.observations[msg["name"]]
            msg["value"] = old.where(old.isnan(), new.to(old.dtype))


def observing(program: Program, observations: Mapping[str, Tensor]) -> Program:
    """The program with other observations at the same sites. What was missing stays missing."""

    def replaced(*args: Any) -> None:
        with _Replace(observations):
            program(*args)

    return replaced
