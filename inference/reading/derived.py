"""A program's `pyro.deterministic` sites."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..core.tensors import same
from .adapting import Adapted
from .tracing import Program, run, turns_of


class _Deterministics(Messenger):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = Adapted(program)
        self.found: dict[str, tuple[Tensor, set[str]]] = {}

    def run(self, *args: Any) -> None:
        with self:
            self.program(*args)

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["infer"].get("_deterministic") and not msg["infer"].get("settled") and not turns_of(msg):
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
