"""Topics and blocks, whose fits give only a bound."""

import numpy as np

from emzoo import models

from .row import LatentRow


def documents(params, rng, n):
    shares = rng.dirichlet(np.full(len(params["topics"]), params["concentration"]), n)
    return (rng.multinomial(rng.integers(20, 60, n), shares @ params["topics"]),)


def network(params, rng, n):
    z = rng.choice(len(params["weights"]), n, p=params["weights"])
    return ((rng.random((n, n)) < params["probs"][z][:, z]).astype(int),)


def no_closed_form(params, *data):
    raise NotImplementedError("See tests/inference/variational, which integrates and enumerates tiny cases.")


ROWS = {
    "topics": LatentRow(
        models.TopicModel(2),
        {"topics": [[0.5, 0.3, 0.2, 0, 0], [0, 0, 0.2, 0.4, 0.4]], "concentration": 0.4},
        {"topics": [[0.3, 0.2, 0.2, 0.2, 0.1], [0.1, 0.2, 0.2, 0.2, 0.3]], "concentration": 1.0},
        documents,
        no_closed_form,
        is_exact=False,
    ),
    "blocks": LatentRow(
        models.BlockModel(2),
        {"weights": [0.6, 0.4], "probs": [[0.3, 0.15], [0.1, 0.4]]},
        {"weights": [0.5, 0.5], "probs": [[0.3, 0.2], [0.2, 0.5]]},
        network,
        no_closed_form,
        take=None,
        is_exact=False,
        units=60,
    ),
}
