"""Data for the benchmarks: seeded draws, and one bundled table."""

import numpy as np
import pandas as pd
from scipy import sparse

import emzoo


def blobs(rows: int, columns: int, k: int, apart: float = 5.0) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sheared clusters, which overlap unless `apart` is raised, and a start at random rows."""
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(rows, columns)), random.integers(k, size=rows)
    for label in range(k):
        shear = np.eye(columns) + random.normal(size=(columns, columns)) * 0.5 / columns**0.5
        x[labels == label] = x[labels == label] @ shear + random.normal(size=columns) * apart / columns**0.5
    means = x[[np.argmax(labels == label) for label in range(k)]]
    return x, {"weights": np.full(k, 1 / k), "means": means, "covariances": np.tile(np.cov(x.T), (k, 1, 1))}


def specimens() -> np.ndarray:
    """342 rows of four correlated measurements in unlike units. Two of the three groups overlap."""
    random = np.random.default_rng(0)
    centres = np.array([[0, 0, 0, 0], [3.3, 0.1, 0.9, 0.1], [2.9, -3, 4.1, 3]]).repeat([151, 68, 123], 0)
    x = centres + random.multivariate_normal(np.zeros(4), 0.45 * np.eye(4) + 0.55, 342)
    return random.permutation(x * [3, 1.1, 6.5, 460] + [39, 18, 190, 3700])


def frames(rows: int, columns: int, sources: int = 200) -> np.ndarray:
    """Like features of speech: more sources than any fit has components, and spreads that fall by column."""
    random = np.random.default_rng(0)
    source = random.choice(sources, rows, p=random.dirichlet(np.full(sources, 2.0)))
    centres, scales = random.normal(0, 0.8, (sources, columns)), random.uniform(0.5, 1.5, (sources, columns))
    return (centres[source] + scales[source] * random.normal(size=(rows, columns))) / np.arange(
        1, columns + 1
    )


def states(steps: int, k: int, leaving: float) -> np.ndarray:
    """A Markov chain that draws its state anew at this share of its steps."""
    random = np.random.default_rng(1)
    return np.where(random.random(steps) < leaving, random.integers(k, size=steps), 0).cumsum() % k


def returns(days: int) -> np.ndarray:
    """Calm and wild spells, with heavier tails than the model's."""
    is_wild, random = states(days, 2, 0.04), np.random.default_rng(0)
    return (0.06 - 0.12 * is_wild + (0.55 + 0.75 * is_wild) * random.standard_t(7, days))[:, None]


def regimes(steps: int, k: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A chain of normals two deviations apart, and a rough start."""
    x = (2.0 * states(steps, k, 0.1) + np.random.default_rng(0).normal(size=steps))[:, None]
    start = {"start": np.full(k, 1 / k), "transitions": 0.5 * np.eye(k) + 0.5 / k}
    return x, start | {"means": np.linspace(-1, 2 * k, k)[:, None], "covariances": np.full((k, 1, 1), 4.0)}


def exam(people: int, items: int) -> np.ndarray:
    """Right and wrong answers, with a tenth missing."""
    random = np.random.default_rng(0)
    logits = random.uniform(0.6, 2, items) * (random.normal(size=(people, 1)) - random.normal(size=items))
    return np.where(random.random(logits.shape) < 0.1, np.nan, logits > random.logistic(size=logits.shape))


def answers(rows: int, items: int, categories: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws from latent classes, and unrelated probabilities [class, item, category] to start from."""
    random = np.random.default_rng(0)
    truth, guess = random.dirichlet(np.full(categories, 2.0), (2, k, items))
    return (random.random((rows, items, 1)) > truth[random.integers(k, size=rows)].cumsum(2)).sum(2), guess


def lines(rows: int, predictors: int, k: int) -> np.ndarray:
    """The predictors, then a response that follows one of k planes."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, predictors + 1))
    x[:, -1] += (x[:, :-1] * random.choice(random.normal(0, 3, (k, predictors)), rows)).sum(1)
    return x


def visits(rows: int) -> pd.DataFrame:
    """Counts `y` with structural zeros, both of which depend on the columns a to d."""
    random = np.random.default_rng(0)
    x = np.c_[np.ones(rows), random.normal(size=(rows, 4))]
    is_count = random.logistic(size=rows) > x @ [-0.7, 0.5, 0, 0.4, 0]
    y = random.poisson(np.exp(x @ [0.7, 0.3, -0.2, 0.1, 0])) * is_count
    return pd.DataFrame(x[:, 1:], columns=list("abcd")).assign(y=y)


def groups(count: int) -> pd.DataFrame:
    """So many of 20 rows, each with an intercept and a slope of its own."""
    random, group = np.random.default_rng(0), np.arange(count).repeat(20)
    x, effects = random.normal(size=len(group)), random.normal(size=(count, 2)) @ [[1, 0.3], [0, 0.5]]
    y = 1 + effects[group, 0] + (2 + effects[group, 1]) * x + random.normal(size=len(group))
    return pd.DataFrame({"y": y, "x": x, "group": group})


def factors(rows: int) -> np.ndarray:
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 50))
    x *= random.uniform(0.5, 2, 50)
    x += random.normal(size=(rows, 5)) @ random.normal(size=(5, 50))
    return x


def level(steps: int) -> np.ndarray:
    random = np.random.default_rng(0)
    return 0.3 * random.normal(size=steps).cumsum() + random.normal(size=steps)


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


def voters() -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The election survey; and as numbers, its covariate and its answers."""
    table = emzoo.datasets.load("election-party")
    codes = table.drop(columns="party").apply(lambda item: pd.factorize(item)[0]).replace(-1, np.nan)
    return table, table[["party"]].to_numpy(float), codes.to_numpy()


def ratings(items: int = 200, raters: int = 12) -> pd.DataFrame:
    """Four raters, of unequal care, put each item in one of three classes."""
    random = np.random.default_rng(0)
    item, rater = np.arange(items).repeat(4), np.argsort(random.random((items, raters)))[:, :4].ravel()
    is_right = random.random(len(item)) < np.linspace(0.4, 0.9, raters)[rater]
    rating = np.where(is_right, random.integers(3, size=items)[item], random.integers(3, size=len(item)))
    return pd.DataFrame({"item": item, "rater": rater, "rating": rating})


def network(nodes: int) -> pd.DataFrame:
    """The adjacency matrix of three communities."""
    random, block = np.random.default_rng(0), np.arange(nodes) % 3
    links = np.triu(random.random((nodes, nodes)) < np.where(block[:, None] == block, 0.4, 0.08), 1)
    return pd.DataFrame((links | links.T).astype(int)).add_prefix("node")
