"""Each topic's top words, and a network sorted by its blocks."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from .canvas import GREY, colour, first_of, heading, new_figure, panels, rows_for, safe
from .scene import Scene

TOP_WORDS, MOST_TOPICS, ACROSS = 8, 20, 4
MOST_LABELLED_BLOCKS = 8


def top_words(scene: Scene) -> Figure:
    """A panel of bars for each topic."""
    topics, names = scene.fit.params["topics"], scene.fit.model.names
    shown = topics[:MOST_TOPICS]
    figure = new_figure(0.8 + 2.0 * rows_for(len(shown), ACROSS))
    for j, (ax, probs) in enumerate(zip(panels(figure, len(shown), ACROSS), shown, strict=True)):
        top = np.argsort(-probs, kind="stable")[:TOP_WORDS][::-1]
        labels = [safe(names[i], f"word {i}", 16) if names else f"word {i}" for i in top]
        ax.barh(range(len(top)), probs[top], color=colour(j), tick_label=labels)
        ax.set(title=f"topic {j}", xlabel="probability")
    heading(figure, scene.title + first_of(len(shown), len(topics), "topics"))
    return figure


def blocks(scene: Scene) -> Figure:
    """The edge probabilities; with data, beside the adjacency matrix in the order of the blocks."""
    figure, probs = new_figure(4.2), scene.fit.params["probs"]
    *left, right = panels(figure, 1 + bool(scene.args), 2)
    for ax in left:
        labels = scene.whole.components(None).numpy()
        order, shades = np.argsort(labels, kind="stable"), colormaps["Greys"].with_extremes(bad=GREY)
        ax.imshow(scene.args[0].numpy()[order][:, order], shades, vmin=0, vmax=1)
        for edge in np.bincount(labels).cumsum()[:-1] - 0.5:
            ax.axhline(edge, color=colour(1), linewidth=1)
            ax.axvline(edge, color=colour(1), linewidth=1)
        ax.set(title="edges, sorted by block", xlabel="node", ylabel="node")
    figure.colorbar(right.imshow(probs, "Blues", vmin=0), ax=right, shrink=0.7)
    if len(probs) <= MOST_LABELLED_BLOCKS:
        for (a, b), p in np.ndenumerate(probs):
            right.text(
                b,
                a,
                f"{p:.2g}",
                ha="center",
                va="center",
                color="white" if p > 0.6 * probs.max() else "black",
            )
        right.set(xticks=range(len(probs)), yticks=range(len(probs)))
    right.set(title="probability of an edge", xlabel="to block", ylabel="from block")
    heading(figure, scene.title)
    return figure
