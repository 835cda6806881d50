"""`explain`: what was read from a program, and which update each parameter gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..display.document import plain_table
from ..inference.algorithms.vb import not_conjugate
from ..inference.core.part import Part
from ..inference.core.space import Site, Space
from ..inference.core.tensors import own_autograd
from ..inference.methods import method_named
from ..inference.reading.structure import Structure
from ..inference.updates import CONJUGATES, Means, Newton
from ..inputs import arguments_of, prepare
from .fitting import default_method


@dataclass(repr=False)
class Explanation:
    """What `explain` returns. It prints as its `text`."""

    updates: dict[str, str]
    """For each free parameter, "closed-form", "newton" or "gradient"."""
    reasons: dict[str, str]
    text: str

    def __repr__(self) -> str:
        return self.text


def _update(structure: Structure, site: Site) -> tuple[str, str]:
    if site.name in structure.gradient:
        return "gradient", structure.gradient[site.name]
    if site.name in structure.newton:
        return "newton", Newton.in_words
    if site.name not in structure.active or site.link.kind == "other":
        return "closed-form", "nothing that this method uses depends on it, so it is not estimated"
    through = "" if site.link.name == "identity" else f", through the {site.link.name} link"
    return "closed-form", CONJUGATES.get(site.link.kind, Means).in_words + through


def _describe(structure: Structure, part: Part) -> str:
    latents = ", ".join(f"{name} ({latent.size} values)" for name, latent in part.latents.sites.items())
    observed = ", ".join(factor.name for factor in part.factors if factor.is_observed) or "nothing"
    units = f"{part.latents.units:,}"
    if part.latents.is_sequence:
        return f"{units} hidden chain(s) of {latents}, summed out {part.latents.algorithm}"
    hidden = f"latent {latents}, summed out {part.latents.algorithm}" if latents else "no latent"
    if part.integral:
        continuous = ", ".join(f"{name} {x.shape}" for name, x in structure.variables.items())
        found = [hidden] * bool(latents) + [
            f"latent {continuous}, integrated out {part.integral.algorithm}"
        ] * bool(continuous)
        return f"{units} independent unit(s); {'; '.join(found)}"
    return f"{units} independent unit(s) observing {observed}; {hidden}"


def _table(space: Space, updates: dict[str, str], reasons: dict[str, str]) -> str:
    """A header, and a line for each site."""
    rows = [("parameter", "shape", "update", "why")]
    for name, site in space.sites.items():
        update, why = updates.get(name, "fixed"), reasons.get(name, "held at the given value")
        rows.append((name, str(tuple(site.shape)), update, why))
    return plain_table(rows)


@own_autograd()
def explain(
    model: Callable[..., Any],
    *data: Any,
    method: str | None = None,
    fixed: Mapping[str, Any] | None = None,
    missing: Any = None,
    integrate: Any = None,
    show: bool = True,
    **keywords: Any,
) -> Explanation:
    """Print what EM reads in a model: its latents, and each parameter's update with the reason.

    >>> import emzoo
    >>> from emzoo.models import ThreeCoin
    >>> emzoo.explain(ThreeCoin(), [1, 1, 0, 1], show=False).updates
    {'pi': 'closed-form', 'p': 'closed-form', 'q': 'closed-form'}
    """
    method = method or default_method(model)
    priors = method_named(method).uses_priors
    _, task = prepare(model, arguments_of(data, keywords), fixed, missing=missing, integrate=integrate)
    task = replace(task, mean_field=method == "vem")
    found = task.traced(priors)
    found.check_whole()
    structure = found.read()
    updates, reasons = {}, {}
    for name, site in structure.space.sites.items():
        if not structure.space.is_fixed(name):
            updates[name], reasons[name] = _update(structure, site)
    verdict = "Every prior is conjugate, so vb applies."
    bayesian = structure if priors else task.traced(priors=True).read()
    if obstacle := not_conjugate(bayesian, with_points=True):
        verdict = f"vb and exact do not apply: {obstacle}."
    elif obstacle := not_conjugate(bayesian):
        verdict = f"vb applies, with a point for each site that has no prior. exact does not: {obstacle}."
    parts = [_describe(structure, part) for part in structure.parts if part.role == "data"]
    text = "\n".join([*parts, "", _table(structure.space, updates, reasons), "", verdict])
    if show:
        print(text)
    return Explanation(updates, reasons, text)
