"""Write a latent-variable model once in Pyro; fit it by exact EM, variational Bayes, SVI or NUTS.

The public names load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, FitWarning, ModelError

if TYPE_CHECKING:
    from .bootstrap import likelihood_ratio_test
    from .comparison import Comparison, compare
    from .explanation import Explanation, explain
    from .fitted import Fit
    from .fitting import fit, free_energy
    from .saving import load
    from .selection import Selection, select

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "DataError",
    "Explanation",
    "Fit",
    "FitWarning",
    "ModelError",
    "Selection",
    "compare",
    "explain",
    "fit",
    "free_energy",
    "likelihood_ratio_test",
    "load",
    "select",
]

_HOMES = {
    "Comparison": "comparison",
    "Explanation": "explanation",
    "Fit": "fitted",
    "Selection": "selection",
    "compare": "comparison",
    "explain": "explanation",
    "fit": "fitting",
    "free_energy": "fitting",
    "likelihood_ratio_test": "bootstrap",
    "load": "saving",
    "select": "selection",
}
_SUBMODULES = ("datasets", "distributions", "models", "plots", "sklearn")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'emzoo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
