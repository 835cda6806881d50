"""Many sequences, which would blur if they were drawn end to end."""

import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .canvas import colour, first_of, heading, legend, new_figure, panels
from .scene import Scene, component_name

MOST_SEQUENCES = 300
MOST_STEPS = 2_000


def sequence_of_each_step(scene: Scene) -> np.ndarray:
    """Numbered from 0, in the order of `predict`."""
    part, name = scene.whole.part_of(None)
    return part.latents.per_row(torch.arange(part.latents.units))[part.latents.shown(name)].numpy()


def paths(scene: Scene, units: np.ndarray) -> Figure:
    """A row for each sequence's most probable path, over the components' mean probabilities at each step."""
    path, probs = scene.whole.components(None).numpy(), scene.whole.probabilities(None).numpy()
    lengths, k = np.bincount(units), probs.shape[1]
    starts, width = lengths.cumsum() - lengths, min(lengths.max(), MOST_STEPS)
    order = np.lexsort([lengths, np.bincount(units, path) / lengths.clip(min=1)])
    shown = order[np.linspace(0, len(order) - 1, min(len(order), MOST_SEQUENCES)).round().astype(int)]
    cells = path[(starts[shown, None] + np.arange(width)).clip(max=len(path) - 1)]
    cells = np.ma.masked_where(np.arange(width) >= lengths[shown, None], cells)
    figure, colours = new_figure(6.4), [colour(j) for j in range(k)]
    above, below = panels(figure, 2, 1, sharex=True, height_ratios=[3, 1])
    above.imshow(
        cells, ListedColormap(colours), aspect="auto", interpolation="nearest", vmin=-0.5, vmax=k - 0.5
    )
    above.set(ylabel="sequences, in order of their mean component", yticks=[])
    steps = np.arange(len(units)) - starts[units]
    weights = np.ones(len(lengths)) if scene.given_weights is None else scene.given_weights.numpy()
    totals = np.stack([np.bincount(steps, weights[units] * column)[:width] for column in probs.T])
    shares = totals / totals.sum(0).clip(min=1e-300)
    labels = [component_name(scene.fit, j) for j in range(k)]
    edges = np.arange(width + 1) - 0.5
    below.stackplot(
        edges, np.c_[shares, shares[:, -1]], labels=labels, colors=colours, step="post", linewidth=0
    )
    below.set(xlabel="step within its sequence", ylabel="mean probability", ylim=(0, 1), xlim=edges[[0, -1]])
    below.xaxis.set_major_locator(MaxNLocator(integer=True))
    count = f"{len(order):,} sequences"
    note = f"{len(shown)} of {count}, evenly by rank" if len(shown) < len(order) else count
    heading(
        figure, f"{scene.title}\nthe most probable paths of {note}{first_of(width, lengths.max(), 'steps')}"
    )
    legend(figure, [below])
    return figure
