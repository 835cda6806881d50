"""The kinds of `Factor`, and the table of the Pyro distributions that have closed-form updates."""

from typing import Any

import pyro.distributions as dist

from .categorical import BERNOULLI, CATEGORICAL
from .family import Family
from .gaussian import LOG_NORMAL, MULTIVARIATE_NORMAL, NORMAL
from .multinomial import BINOMIAL, MULTINOMIAL, ONE_HOT
from .poisson import EXPONENTIAL, POISSON
from .student import MULTIVARIATE_STUDENT, STUDENT

FAMILIES: dict[type, Family] = {
    dist.Bernoulli: BERNOULLI,
    dist.Categorical: CATEGORICAL,
    dist.OneHotCategorical: ONE_HOT,
    dist.Binomial: BINOMIAL,
    dist.Multinomial: MULTINOMIAL,
    dist.Poisson: POISSON,
    dist.Exponential: EXPONENTIAL,
    dist.Normal: NORMAL,
    dist.LogNormal: LOG_NORMAL,
    dist.MultivariateNormal: MULTIVARIATE_NORMAL,
    dist.StudentT: STUDENT,
    dist.MultivariateStudentT: MULTIVARIATE_STUDENT,
}


def family_of(distribution: Any) -> Family | None:
    """The exact type decides: a subclass may have another density. Any other is a `Generic` factor."""
    return FAMILIES.get(type(distribution))
