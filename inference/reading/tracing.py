"""Run a Pyro program at given parameter values and record its sites, leaving no trace behind.

Only this module touches Pyro's private global state.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
from ..core.tensors import FLOAT, broadcast
from ..families.support import is_discrete, unwrap
from .statements import Statement, Trace, fill_plate, open_mixture

Program = Callable[..., Any]

OWN_AXES = 8
"""So many latents get an axis each. After them, the turns of a sequential plate take two sets in rotation."""

_LOCK = threading.RLock()  # Pyro's handler stack is global


def _broadcast_shapes(*shapes: Any) -> torch.Size:
    """torch's own imports SymPy, which would add a third of a second to a process's first fit."""
    return broadcast(*[(shape,) if isinstance(shape, int) else shape for shape in shapes])


@contextmanager
def precise() -> Iterator[None]:
    """Work in float64 with torch's validation off, one thread at a time, and put both settings back."""
    with _LOCK, ExitStack() as undo:
        stock = torch.distributions.Distribution
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(stock.set_default_validate_args, stock._validate_args)
        undo.callback(setattr, torch, "broadcast_shapes", torch.broadcast_shapes)
        torch.broadcast_shapes = _broadcast_shapes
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


def turns_of(msg: Any) -> tuple[tuple[str, int], ...]:
    return tuple((frame.name, frame.counter) for frame in msg["cond_indep_stack"] if not frame.vectorized)


class _Enough(BaseException):
    """Ends a run early, past any `except Exception` of the program's."""


class _Recorder(Substitute):
    def __init__(
        self, values: Mapping[str, Tensor], enumerating: bool, by_row: bool, until: Collection[str]
    ) -> None:
        super().__init__(values)
        self.enumerating, self.by_row, self.until = enumerating, by_row, set(until)
        self.statements: dict[str, Statement] = {}
        self.enumerated: dict[int, str] = {}
        self.unsized: set[str] = set()
        # The latents of each turn of a sequential plate.
        self.sharing: dict[Any, list[str]] = defaultdict(list)

    def _share_axis(self, msg: Any) -> None:
        """Keep clear of the axes of this turn, and of the last one so that a dependence on it shows."""
        turns = turns_of(msg)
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
            turns=turns_of(msg),
            is_markov="_markov_scope" in infer and "shares_axis" not in infer,
            shares_axis="shares_axis" in infer,
            is_conditioned=any(
                isinstance(x, ConditionMessenger) and name in _names(x.data) for x in _PYRO_STACK
            ),
        )
        self.unsized.update(frame.name for frame in msg["cond_indep_stack"] if frame.size == -1)
        if name in self.until and self.until <= self.statements.keys():
            raise _Enough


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
    program: Program,
    args: Sequence[Any],
    values: Mapping[str, Tensor],
    depth: int | None,
    seed: int = 0,
    until: Collection[str] = (),
) -> Trace:
    """Run the program once. Latents are enumerated left of `depth` axes; with None each takes one value.

    It is stopped once it has met all the sites in `until`, if any are given.
    """
    try:
        return _run(program, args, _Recorder(values, depth is not None, False, until), depth, seed)
    except IndexError:
        if depth is not None:
            raise
        return _run(program, args, _Recorder(values, False, True, until), depth, seed)  # as `z[group]` needs


def _run(program: Program, args: Sequence[Any], recorder: _Recorder, depth: int | None, seed: int) -> Trace:
    with isolated(seed) as subsampled, pyro.get_param_store().scope(), ExitStack() as handlers:
        if depth is not None:
            handlers.enter_context(_Enumerator(-1 - depth))
        with recorder, suppress(_Enough):
            program(*args)
        for plate in recorder.unsized:
            fill_plate(recorder.statements, plate)
        sites = list(recorder.statements.values())
        if depth is not None:
            sites = [opened for site in sites for opened in open_mixture(site)]
    return Trace({site.name: site for site in sites}, subsampled, recorder.has_missing, recorder.by_row)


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
