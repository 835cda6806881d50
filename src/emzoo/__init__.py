"""Write a latent-variable model once in Pyro; fit it by exact EM, variational Bayes, SVI or NUTS.

The public names load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, FitWarning, ModelError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api.bootstrap import likelihood_ratio_test
    from .api.comparison import Comparison, compare
    from .api.explanation import Explanation, explain
    from .api.fitted import Fit, load
    from .api.fitting import fit, free_energy
    from .api.selection import Selection, select
    from .api.study import Study, study

__all__ = [
    "Comparison",
    "DataError",
    "Explanation",
    "Fit",
    "FitWarning",
    "ModelError",
    "Selection",
    "Study",
    "compare",
    "explain",
    "fit",
    "free_energy",
    "likelihood_ratio_test",
    "load",
    "select",
    "study",
]

_HOMES = {
    "Comparison": "api.comparison",
    "Explanation": "api.explanation",
    "Fit": "api.fitted",
    "Selection": "api.selection",
    "Study": "api.study",
    "compare": "api.comparison",
    "explain": "api.explanation",
    "fit": "api.fitting",
    "free_energy": "api.fitting",
    "likelihood_ratio_test": "api.bootstrap",
    "load": "api.fitted",
    "select": "api.selection",
    "study": "api.study",
}
_SUBMODULES = ("datasets", "distributions", "models", "plots", "sklearn", "summary")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'emzoo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
