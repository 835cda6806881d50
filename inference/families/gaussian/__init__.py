"""The Gaussian family. `factor.py` has its density and statistics; its M-step is in `updates/`."""

from typing import Any

from ...core.tensors import unbroadcast
from ..family import Arguments, Family, as_is
from .factor import Gaussian


def _scalar(distribution: Any) -> Arguments:
    scale = unbroadcast(distribution.scale)
    return {"mean": unbroadcast(distribution.loc)[..., None], "covariance": scale.square()[..., None, None]}


def _vector(distribution: Any) -> Arguments:
    root = unbroadcast(distribution.scale_tril, 2)
    return {"mean": unbroadcast(distribution.loc, 1), "covariance": root @ root.mT}


NORMAL = Family(Gaussian, _scalar, as_is)
LOG_NORMAL = Family(Gaussian, _scalar, lambda _, x: (x.log()[..., None], -x.log()))
MULTIVARIATE_NORMAL = Family(Gaussian, _vector, as_is)
