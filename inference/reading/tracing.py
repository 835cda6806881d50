"""Run a Pyro program at given parameter values and record its sites, leaving no trace behind.

Every use of Pyro's private names is in this module.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from ...errors import ModelError
from ..tensors import FLOAT

Program = Callable[..., Any]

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

    def whole_plate(name: str, size: Any = None, subsample_size: Any = None, *rest: Any) -> Any:
        if subsample_size is not None and subsample_size < size:
            subsampled.append(name)
        return choose_rows(name, size, None, *rest)

    with precise(), ExitStack() as undo:
        choose_rows = SubsampleMessenger._subsample
        undo.callback(setattr, SubsampleMessenger, "_subsample", staticmethod(choose_rows))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        SubsampleMessenger._subsample = staticmethod(whole_plate)  # type: ignore[method-assign,assignment]
        torch.default_generator.manual_seed(seed)
        with pyro.validation_enabled(False), pyro.poutine.block():
            yield subsampled


@dataclass
class Statement:
    """One `pyro.sample` or `pyro.param` call."""

    name: str
    role: Literal["parameter", "latent", "observed"]
    value: Tensor
    distribution: Any  # None for `pyro.param`
    support: constraints.Constraint
    mask: Any = None
    scale: Any = 1.0
    plates: dict[str, int] = field(default_factory=dict)  # name to axis, outermost first
    enumerated: dict[int, str] = field(default_factory=dict)  # axis to the latent that holds it here

    @property
    def batch_shape(self) -> torch.Size:
        shapes = [self.distribution.batch_shape, self.value.shape[: self.value.dim() - self.event_dim]]
        return torch.broadcast_shapes(*shapes, getattr(self.mask, "shape", ()))

    @property
    def event_dim(self) -> int:
        return len(self.distribution.event_shape)

    @property
    def is_hidden(self) -> bool:
        """Whether the site adds nothing to the joint density: a `pyro.param`, or masked off whole."""
        return self.distribution is None or unwrap(self.distribution, self.mask)[2] is False


@dataclass
class Trace:
    statements: dict[str, Statement]
    subsampled: list[str]

    def having(self, role: str) -> list[Statement]:
        return [statement for statement in self.statements.values() if statement.role == role]


def unwrap(distribution: Any, mask: Any = None) -> tuple[Any, int, Any]:
    """The distribution under `.to_event`, `.mask` and `.expand`; the axes made events; the joint mask."""
    extra = 0
    mask = None if mask is True else mask
    while True:
        if isinstance(distribution, torch.distributions.Independent):
            extra += distribution.reinterpreted_batch_ndims
            if isinstance(mask, Tensor):
                mask = mask[(..., *[None] * distribution.reinterpreted_batch_ndims)]
        elif isinstance(distribution, dist.MaskedDistribution):
            if distribution._mask is False or mask is False:
                mask = False
            elif distribution._mask is not True:
                mask = distribution._mask if mask is None else mask & distribution._mask
        elif not isinstance(distribution, ExpandedDistribution):
            return distribution, extra, mask
        distribution = distribution.base_dist


def is_discrete(distribution: Any) -> bool:
    try:
        return bool(distribution.has_enumerate_support or unwrap(distribution)[0].support.is_discrete)
    except NotImplementedError:
        return False


class Substitute(Messenger):
    """Give the parameters their values and mark the discrete latents for enumeration."""

    def __init__(self, values: Mapping[str, Tensor], priors: bool = True) -> None:
        super().__init__()
        self.values, self.priors = values, priors

    def _pyro_param(self, msg: Any) -> None:
        name, *initial = msg["args"]
        if "$$$" in name:
            raise ModelError(f"'{name}' belongs to a pyro.module. Declare each parameter with pyro.param.")
        if name in self.values:
            msg["value"] = self.values[name]
        elif initial:
            msg["value"] = (initial[0]() if callable(initial[0]) else initial[0]).detach().to(FLOAT)
            self.values = {**self.values, name: msg["value"]}
        else:
            raise ModelError(f"pyro.param('{name}') has no initial value. Pass one as its second argument.")
        msg["done"] = msg["stop"] = True

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] or site_is_subsample(msg):
            return
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], is_observed=True)
            msg["infer"] = {**msg["infer"], "parameter": True}
            if not self.priors:
                msg["mask"] = False
        elif is_discrete(msg["fn"]):
            msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False, "num_samples": None}


class _Recorder(Substitute):
    def __init__(self, values: Mapping[str, Tensor], enumerating: bool) -> None:
        super().__init__(values)
        self.enumerating = enumerating
        self.statements: dict[str, Statement] = {}
        self.enumerated: dict[int, str] = {}

    def _pyro_sample(self, msg: Any) -> None:
        super()._pyro_sample(msg)
        distribution = msg["fn"]
        if msg["is_observed"] or site_is_subsample(msg):
            return
        if not is_discrete(distribution):
            msg["value"] = _typical_value(distribution)
        elif not distribution.has_enumerate_support:
            raise ModelError(
                f"The latent '{msg['name']}' cannot be enumerated, so no method can sum it out. Give it a "
                "Categorical, Bernoulli or Binomial distribution, and use a plate in place of .to_event()."
            )
        elif not self.enumerating:
            msg["value"] = distribution.enumerate_support(expand=False)[0]

    def _pyro_post_param(self, msg: Any) -> None:
        name, support = msg["args"][0], msg["kwargs"]["constraint"]
        self.statements.setdefault(name, Statement(name, "parameter", msg["value"], None, support))

    def _pyro_post_sample(self, msg: Any) -> None:
        name, distribution, infer = msg["name"], msg["fn"], msg["infer"]
        if site_is_subsample(msg) or infer.get("_deterministic"):
            return
        if name in self.statements:
            raise ModelError(f"The program has two sites named '{name}'. Give each a name of its own.")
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
        )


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


def run(
    program: Program, args: Sequence[Any], values: Mapping[str, Tensor], depth: int | None, seed: int = 0
) -> Trace:
    """Run the program once. The latents are enumerated left of `depth` axes; with None each takes one value."""
    with isolated(seed) as subsampled, ExitStack() as handlers:
        if depth is not None:
            handlers.enter_context(EnumMessenger(-1 - depth))
        recorder = handlers.enter_context(_Recorder(values, enumerating=depth is not None))
        program(*args)
    return Trace(recorder.statements, subsampled)


class _Forward(Substitute):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(values)
        self.drawn: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if not msg["is_observed"] or site_is_subsample(msg) or msg["infer"].get("_deterministic"):
            msg["value"] = self.values.get(msg["name"], msg["value"])
            return
        distribution, given = msg["fn"], torch.as_tensor(msg["value"])
        if not given.numel():
            return
        if isinstance(distribution, dist.DiscreteHMM) and distribution.duration is None:
            steps = given.shape[-len(distribution.event_shape)]
            pieces = (
                distribution.initial_logits,
                distribution.transition_logits,
                distribution.observation_dist,
            )
            distribution = dist.DiscreteHMM(*pieces, duration=steps).expand(distribution.batch_shape)
        shape = torch.broadcast_shapes(
            distribution.batch_shape, given.shape[: given.dim() - distribution.event_dim]
        )
        msg["value"] = self.drawn[msg["name"]] = distribution.expand(shape).sample()


def simulate(
    program: Program, args: Sequence[Any], values: Mapping[str, Tensor], seed: int
) -> dict[str, Tensor]:
    """New values for the observed sites, drawn with fresh latents at these parameter values."""
    with isolated(seed), _Forward(values) as forward:
        program(*args)
    return forward.drawn


class PriorsOnly(Messenger):
    """Let only the continuous sites through to the handlers outside, and note the values they come back with."""

    def __init__(self, fixed: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = dict(fixed)

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], stop=True, done=True)
        elif msg["is_observed"]:
            msg["stop"] = True
        elif not site_is_subsample(msg) and is_discrete(msg["fn"]):
            msg.update(value=msg["fn"].enumerate_support()[0], stop=True, done=True)

    def _pyro_post_sample(self, msg: Any) -> None:
        if not msg["stop"] and not site_is_subsample(msg):
            self.values[msg["name"]] = msg["value"]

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
