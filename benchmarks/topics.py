"""`TopicModel` against scikit-learn's latent Dirichlet allocation."""

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from timing import heading, row, timed

import emzoo
from emzoo.models import TopicModel


def corpus(
    documents: int, k: int = 10, terms: int = 2000, length: int = 100, seed: int = 0
) -> tuple[sparse.csr_array, np.ndarray]:
    """Counts drawn from the model, and the true topics."""
    random = np.random.default_rng(seed)
    topics = random.dirichlet(np.full(terms, 0.05), k)
    by_topic = random.multinomial(length, random.dirichlet(np.full(k, 0.2), documents))
    rows = np.concatenate([np.arange(documents).repeat(x) for x in by_topic.T])
    words = np.concatenate(
        [random.choice(terms, n, p=p) for n, p in zip(by_topic.sum(0), topics, strict=True)]
    )
    return sparse.csr_array((np.ones(len(rows)), (rows, words)), (documents, terms)), topics


def worst_distance(found: np.ndarray, truth: np.ndarray) -> float:
    """The largest total variation between a true topic and its match."""
    distances = np.abs(found[:, None] / found.sum(1)[:, None, None] - truth).sum(2) / 2
    return float(distances[linear_sum_assignment(distances)].max())


def topics() -> None:
    from sklearn.decomposition import LatentDirichletAllocation

    heading(
        "whole fit", "emzoo", "scikit-learn", "faster by", "target", "worst topic's error, ours and theirs"
    )
    counts, truth = corpus(5000)
    ours, fit = timed(lambda: emzoo.fit(TopicModel(10), counts), 2)
    peer = LatentDirichletAllocation(10, learning_method="batch", max_iter=20, random_state=0)
    theirs, _ = timed(lambda: peer.fit(counts), 1)
    errors = worst_distance(fit.params["topics"], truth), worst_distance(peer.components_, truth)
    assert errors[0] < 0.1, "the true topics were not recovered"
    name = "TopicModel, 5,000 documents, 10 topics"
    row(name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}", 3, "{:.3f}, {:.3f}".format(*errors))
