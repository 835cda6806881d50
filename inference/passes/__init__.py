"""The ways over a part's rows. `reference.py` serves any part; the others are tested against it."""

from torch import Tensor

from ..core import Part, Variational
from ..families.linked import Linked
from ..kernels.choice import is_compiled
from .integral import IntegralPass
from .linear import LinearPass
from .patterns import PatternPass
from .reference import ReferencePass
from .variational import VariationalPass


def is_worth_compiling(part: Part, rows: int) -> bool:
    return is_compiled(rows >= part.latents.fewest_compiled_rows)


def plan_pass(part: Part, pseudo_statistics: Tensor | None) -> ReferencePass:
    """The quickest pass that serves the part."""
    if isinstance(part.latents, Variational):
        return VariationalPass(part)
    if part.integral:
        return IntegralPass(part)
    varying = [
        i for i, factor in enumerate(part.factors) if factor.row_tensors() and not isinstance(factor, Linked)
    ]
    if part.needs_rows or not varying or part.latents.kernel(varying) is None:
        return ReferencePass(part)
    features = []
    for factor in (part.factors[i] for i in varying):
        has_one_table = factor.contexts is None and len(factor.value) == len(factor.log_base) == 1
        if not (found := has_one_table and factor.value.shape[2] > 1 and factor.features(pseudo_statistics)):
            return ReferencePass(part)
        features.append(found)
    if not any(each.needs_patterns for each in features):
        return LinearPass(part, features)
    has_links = any(isinstance(factor, Linked) for factor in part.factors)
    return (not has_links and PatternPass.over(part, features)) or ReferencePass(part)
