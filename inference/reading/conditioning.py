"""`pyro.condition` gives a program its data, or holds one of its parameters. Tell which."""

from collections.abc import Sequence
from typing import Any

from ..core import Values
from ..core.tensors import FLOAT, generator, same, uniform
from ..families.densities import log_density
from ..families.support import is_discrete
from .layout import stem
from .probes import FAILURES
from .statements import Statement, Trace
from .tracing import Program, precise, run


def conditioned_parameters(program: Program, args: Sequence[Any], trace: Trace) -> Values:
    """The conditioned sites that other sites' densities depend on, and that have no value per row or step."""
    observed = trace.having("observed")

    def is_by_row(site: Statement) -> bool:
        others = [x for x in [*observed, *trace.having("latent")] if x is not site]
        if site.turns or site.is_markov or any(stem(x.name) == stem(site.name) != site.name for x in others):
            return True
        return any(site.plates.keys() & x.plates.keys() for x in others if not _feeds_another(x))

    def _feeds_another(site: Statement) -> bool:
        if not site.is_conditioned or is_discrete(site.distribution):
            return False
        value = site.value.to(FLOAT)
        nudged = value * (1 - 1e-3 * uniform(generator(0), *value.shape)) + 1e-4
        try:
            before, after = (run(program, args, {site.name: x}, trace.depth) for x in (value, nudged))
        except FAILURES:
            return True
        others = [name for name, x in before.statements.items() if name != site.name and not x.is_hidden]
        return not all(same(_logs(before.statements[name]), _logs(after.statements[name])) for name in others)

    held = [site for site in observed if site.is_conditioned and not is_by_row(site) and _feeds_another(site)]
    return {site.name: site.value.to(FLOAT) for site in held}


def _logs(site: Statement) -> Any:
    with precise():
        return log_density(site.distribution, site.value, site.mask)
