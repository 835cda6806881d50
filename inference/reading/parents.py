"""What each site of a program is computed from, read off autograd's graph of one run."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import Values
from ..core.tensors import FLOAT, generator, uniform
from .conditional.paths import hidden_states, opened
from .tracing import Program, run

_PRODUCTS = ("Mul", "Div", "Mm", "Bmm", "Mv", "Dot", "Addmm", "Addmv", "Baddbmm", "Addcmul")


def _tensors(x: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif depth < 8 and isinstance(x, list | tuple) and not isinstance(x, torch.Size):
        yield from (found for each in x for found in _tensors(each, depth + 1))
    elif depth < 8 and hasattr(x, "__dict__") and not isinstance(x, type):
        yield from _tensors(list(vars(x).values()), depth + 1)


class Parents:
    """What each site's density is computed from, and which sites multiply each other, by autograd's graph."""

    def __init__(self, program: Program, args: Sequence[Any], values: Values) -> None:
        leaves = {name: x.clone().requires_grad_() for name, x in values.items()}
        with torch.enable_grad():
            self.trace = run(program, args, leaves, None)
            sites = [site for site in self.trace.statements.values() if not site.is_hidden]
            states = {
                x.name: torch.zeros(shape, dtype=FLOAT, requires_grad=True)
                for x in sites
                if (shape := hidden_states(x))
            }
            pieces = [piece for site in sites for piece in opened(site, states.get(site.name))]
        leaves |= states
        self._leaves = leaves
        self._names = {id(x): name for name, x in leaves.items()}
        self._reached: dict[Any, frozenset[str]] = {None: frozenset()}
        self.products: set[tuple[str, ...]] = set()
        self.of = {
            x.name: self._reach([*_tensors(x.distribution), *[x.value] * (x.role == "observed")])
            for x in sites
        }
        self._reach([*_tensors([piece.distribution for piece in pieces])])

    def _reach(self, tensors: list[Tensor]) -> frozenset[str]:
        reached, waiting = self._reached, list[Any](x.grad_fn for x in tensors)
        while waiting:
            if (node := waiting[-1]) in reached:
                waiting.pop()
            elif unknown := [child for child, _ in node.next_functions if child not in reached]:
                waiting += unknown
            else:
                inputs = [reached[child] for child, _ in node.next_functions]
                own = self._names.get(id(getattr(node, "variable", None)))
                reached[node] = frozenset([own] if own else []).union(*inputs)
                if node.name().removesuffix("Backward0") in _PRODUCTS:
                    self.products.update(itertools.product(*inputs[-2:]), itertools.product(*inputs[:-3:-1]))
        leaves = [self._names[id(x)] for x in tensors if id(x) in self._names]
        return frozenset(leaves).union(*(reached[x.grad_fn] for x in tensors))

    def cells(self, parent: str, names: Collection[str]) -> Tensor:
        """Which cells of `parent` the distributions of these sites are computed from."""
        found, leaf = (
            _tensors([self.trace.statements[name].distribution for name in names]),
            self._leaves[parent],
        )
        with torch.enable_grad():
            total = sum(
                ((x * uniform(generator(0), *x.shape)).sum() for x in found if x.requires_grad),
                0 * leaf.sum(),
            )
        return torch.autograd.grad(total, leaf, retain_graph=True)[0] != 0

    def multipliers(self, names: Collection[str]) -> list[str]:
        """The other sites that multiply any of these, in the program's order."""
        found = {other for name, other in self.products if name in names}
        return [name for name in self.trace.statements if name in found and name not in names]
