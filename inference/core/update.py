"""`Update`: new values for some parameters, from the statistics. The kinds are in `updates/`."""

from typing import Protocol

from torch import Tensor

from .expected import Expected


class Update(Protocol):
    """One share of the M-step. It is planned once for a problem, and then called at every step."""

    def __call__(self, parameters: Tensor, expected: Expected) -> Tensor:
        """The parameters [batch, cell] with its own cells changed, so that E_q log p(x, z) is no lower."""
