"""The three coins.

    z ~ Bernoulli(pi)        heads | z ~ Binomial(tosses, p if z = 1 else q)

Coin A picks coin B (z = 1) or coin C, and only the second coin's heads are seen. Fewer than three
tosses per trial do not identify the model. Li Hang, Statistical Learning Methods, Example 9.1.
"""

from dataclasses import KW_ONLY, dataclass

import pyro
import pyro.distributions as dist
from torch import Tensor

from .base import ENUMERATE, Model, check_count, sample_probability


@dataclass(frozen=True, repr=False)
class ThreeCoin(Model):
    """One coin chooses which of two others is tossed. Each has a Beta(concentration, concentration) prior.

    >>> ThreeCoin(tosses=5)
    ThreeCoin(tosses=5)
    """

    name = "three-coin"
    inputs = ("heads",)
    is_bounded = True

    tosses: int = 1
    _: KW_ONLY
    concentration: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("tosses", self.tosses, 10**9)

    def program(self, heads: Tensor) -> None:
        pi, p, q = (sample_probability(name, self.concentration) for name in ("pi", "p", "q"))
        with pyro.plate("trials", len(heads)):
            z = pyro.sample("z", dist.Bernoulli(pi), infer=ENUMERATE)
            pyro.sample("heads", dist.Binomial(self.tosses, z * p + (1 - z) * q), obs=heads)
