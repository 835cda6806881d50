"""Which plots suit a fit."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .. import models
from ..errors import DataError, ModelError
from ..inference.reading.probes import FAILURES
from ..results.answers import continuous_sites
from ..results.fitted import Fitted
from .canvas import chosen_kind, finish
from .convergence import convergence
from .density import density
from .effects import covariates, effect_kinds, effects
from .groupings import blocks, top_words
from .groups import shrinkage, trajectories
from .latents import items, level, loadings, scores, states
from .lines import regimes, regression
from .posteriors import posterior
from .responses import response
from .scatter import MOST_PAIRED, is_gaussian, pairs, scatter, space
from .scene import Scene, has_covariates
from .tables import confusion, profiles, transitions

KINDS: dict[str, Callable[[Scene], Figure]] = {
    "density": density,
    "scatter": scatter,
    "pairs": pairs,
    "3d": space,
    "response": response,
    "effects": effects,
    "covariates": covariates,
    "regimes": regimes,
    "transitions": transitions,
    "level": level,
    "states": states,
    "scores": scores,
    "convergence": convergence,
    "posterior": posterior,
}
OWN_KINDS: dict[type, dict[str, Callable[[Scene], Figure]]] = {
    models.FactorAnalysis: {"loadings": loadings},
    models.FactorMixture: {"loadings": loadings},
    models.StateSpace: {"loadings": loadings},
    models.LocalLevel: {},
    models.ItemResponse: {"items": items},
    models.TopicModel: {"words": top_words},
    models.BlockModel: {"blocks": blocks},
    models.LatentClass: {"profiles": profiles},
    models.DawidSkene: {"confusion": confusion},
    models.RegressionMixture: {"regression": regression},
    models.MixedModel: {"shrinkage": shrinkage},
    models.GrowthMixture: {"trajectories": trajectories},
}
"""The plots that belong to one zoo model, its default first. They must also draw a fit that holds no data."""
KINDS |= {kind: draw for own in OWN_KINDS.values() for kind, draw in own.items()}
_OVER_DATA = {
    models.LocalLevel: ["level"],
    models.StateSpace: ["states", "loadings"],
    models.FactorAnalysis: ["loadings", "scores"],
    models.FactorMixture: ["loadings", "scatter", "pairs"],
    models.ItemResponse: ["items", "scores"],
}
"""A model's plots where it has more of them with data at hand."""


def _views(width: int) -> list[str]:
    if width < 3:
        return ["density" if width == 1 else "scatter"]
    return ["pairs", "scatter", "3d"] if width <= MOST_PAIRED else ["scatter", "pairs", "3d"]


def _latent_kinds(scene: Scene) -> list[str]:
    """For a program that we know nothing of: its scores, if it has a continuous latent."""
    try:
        return ["scores"] if scene.n and continuous_sites(scene.whole) else []
    except (DataError, ModelError, *FAILURES):  # its latents are not integrated out
        return []


def _kinds_by_trial(scene: Scene) -> list[str]:
    """For a program that we know nothing of, see what it answers about its rows."""
    if len(scene.points) == 0:
        return []
    if scene.width == 1:
        seen = scene.points[~np.isnan(scene.points[:, 0])]
        if len(seen) and scene.accepts(np.resize(seen, (7, 1))):
            return ["density"]
    try:
        if len(scene.whole.log_prob()) < scene.n:
            return ["regimes"] if scene.whole.components(None).shape == (scene.n,) else []
        if scene.components.shape != (len(scene.rows),):
            return []
    except (DataError, ModelError, *FAILURES):  # its arguments may not be rows at all
        return []
    return _views(scene.width) if scene.width > 1 else []


def suitable(scene: Scene) -> list[str]:
    """The kinds that can be drawn, the default first."""
    model = scene.fit.model
    if isinstance(model, models.HiddenMarkov):
        own = ["regimes"] * bool(scene.n) + ["transitions"] * ("transitions" in scene.fit.params)
    elif isinstance(model, models.RegressionMixture) and model.formula:
        own = ["response"]
    elif isinstance(model, models.ZeroInflatedPoisson) and model.formula:
        own = ["response"] * bool(scene.n)
    elif has_covariates(scene.fit) and not scene.n and not isinstance(model, models.LatentClass):
        own = []
    elif scene.n and isinstance(model, tuple(_OVER_DATA)):
        own = next(kinds for each, kinds in _OVER_DATA.items() if isinstance(model, each))
    elif isinstance(model, tuple(OWN_KINDS)):
        own = [kind for each, kinds in OWN_KINDS.items() if isinstance(model, each) for kind in kinds]
    elif is_gaussian(scene):
        own = _views(scene.width)
    elif isinstance(model, models.BinomialMixture) and not scene.n:
        return ["posterior", "convergence"]
    elif isinstance(model, tuple(models.ZOO.values())):
        own = ["density"]
    else:
        own = _kinds_by_trial(scene) + _latent_kinds(scene)
    return [*own, *effect_kinds(scene), "convergence", "posterior"]


def kinds_for(fit: Fitted, *data: Any) -> list[str]:
    """The kinds of plot that suit this fit, the default first.

    >>> import emzoo
    >>> kinds_for(emzoo.fit(emzoo.models.GaussianMixture(1), emzoo.datasets.load("faithful")))
    ['scatter', 'convergence', 'posterior']
    """
    return suitable(Scene.of(fit, data))


def plot_fit(fit: Fitted, *data: Any, kind: str | None = None, **keywords: Any) -> Figure:
    """A figure of the fit, over `data` or the data it was fitted to. `kinds_for` lists the kinds.

    >>> import emzoo
    >>> found = emzoo.fit(emzoo.models.GaussianMixture(1), emzoo.datasets.load("faithful"))
    >>> plot_fit(found).axes[0].get_xlabel()
    'eruptions'
    """
    scene = Scene.of(fit, data, keywords)
    kinds = suitable(scene)
    hint = "" if scene.args else " A loaded fit holds no data: pass them to plot for more kinds."
    return finish(KINDS[chosen_kind(kind or kinds[0], kinds, hint)](scene))
