"""Covariances that share their volume, shape or orientation (Celeux and Govaert, 1995).

    Σ_k = volume_k · D_k diag(shape_k) D_kᵀ        ∏ shape_k = 1

As in mclust, three letters say of the volume, the shape and the orientation D whether it is Equal in all
components, Varies, or is the Identity. Six of the 14 have closed forms under other names. The other eight are
formulas, for which the engine needs no word of their own.
"""

import pyro.distributions as dist
import torch
from torch import Tensor

from ..base import sample_each, sample_variances, tensor

OTHER_NAMES = {
    "EII": "tied-spherical",
    "VII": "spherical",
    "EEI": "tied-diag",
    "VVI": "diag",
    "EEE": "tied",
    "VVV": "full",
}
FORMULAS = ("VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV")
PRIOR_SPREAD = 2.0
"""Of each number behind a shape or an orientation."""


def site_shapes(letters: str, k: int, d: int) -> dict[str, tuple[int, ...]]:
    """The sites, with one number for each degree of freedom."""
    own = {"volumes": (), "shapes": (d - 1,), "orientations": (d * (d - 1) // 2,)}
    return {
        name: (k, *shape) if letter == "V" else shape
        for (name, shape), letter in zip(own.items(), letters, strict=True)
        if letter != "I" and 0 not in shape
    }


def sample_sites(letters: str, k: int, df: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """Under a prior that is centred on the matrix scale / df."""
    shapes, prior = site_shapes(letters, k, len(scale)), dist.Normal(tensor(0.0), tensor(PRIOR_SPREAD))
    volumes = sample_variances("volumes", df, (scale.logdet() / len(scale)).exp(), *shapes.pop("volumes"))
    return {"volumes": volumes} | {name: sample_each(name, prior, *shape) for name, shape in shapes.items()}


def covariances(letters: str, k: int, scale: Tensor, values: dict[str, Tensor]) -> Tensor:
    """[..., k, d, d], or the variances [..., k, d] if the orientation is the identity.

    `shapes` are log ratios, and `orientations` a turn, away from the shape and orientation of `scale`.
    """
    d, volumes = len(scale), values["volumes"] if letters[0] == "V" else values["volumes"][..., None]
    shapes, turns = (
        (values[name] if letter == "V" else values[name][..., None, :])
        if name in values
        else torch.zeros(1, 0)
        for name, letter in zip(("shapes", "orientations"), letters[1:], strict=True)
    )
    # Where shape and orientation go together, a shear serves for D, and suits columns in any units.
    is_shear = letters[1] == letters[2]
    if letters[2] == "I":
        spreads, axes = scale.diagonal(), None
    elif is_shear:
        root = torch.linalg.cholesky(scale)
        spreads, axes = root.diagonal().square(), torch.eye(d, dtype=scale.dtype)
    else:
        spreads, axes = torch.linalg.eigh(scale)
    centring = torch.eye(d, dtype=scale.dtype) - 1 / d
    variances = volumes[..., None] * (spreads.log() @ centring + shapes.to(scale) @ centring[1:]).exp()
    if axes is None:
        return variances.expand(*variances.shape[:-2], k, d)

    rows, columns = torch.tril_indices(d, d, -1)
    eye = torch.eye(d, dtype=scale.dtype)
    lower = (turns.to(scale) @ (eye[rows, :, None] * eye[columns, None, :]).flatten(1)).unflatten(-1, (d, d))
    if is_shear:
        axes = root @ (eye + lower) / root.diagonal()
    else:  # Cayley's transform of a skew matrix is a rotation
        axes = axes @ torch.linalg.solve(eye + (lower - lower.mT) / 2, eye - (lower - lower.mT) / 2)
    matrices = (axes * variances[..., None, :]) @ axes.mT
    return matrices.expand(*matrices.shape[:-3], k, d, d)
