"""Latent Dirichlet allocation.

    shares ~ Dirichlet(concentration), for each document
    z ~ Categorical(shares)        word | z ~ Categorical(topics[z]), for each of its words

Blei, Ng and Jordan (2003), Latent Dirichlet allocation.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import constraints

from ..errors import DataError
from .base import ENUMERATE, Model, sample_simplices, tensor
from .support.tables import label, matrix

LINE = 16
"""The program takes each document as lines of so many words, with the rest of the last one masked."""
MOST_WORDS = 10**9
MOST_DRAWN_CELLS = 2**27


def _counts(data: Any, names: Any, width: int | None) -> Any:
    """As compressed sparse rows. A document whose cells are all missing has no words."""
    counts = sparse.csr_array(data if sparse.issparse(data) else matrix(data, names, width).numpy())
    if counts.ndim != 2 or counts.shape[1] != (width or counts.shape[1]):
        raise DataError(
            f"The counts have shape {counts.shape}. Pass a row for each document and {width} columns."
        )
    x, ends = counts.data, counts.indptr
    is_wrong = ~((x >= 0) & (x < MOST_WORDS) & (x == np.floor(x)))
    if not is_wrong.any():
        return counts
    rows = np.repeat(np.arange(counts.shape[0]), np.diff(ends))
    is_blank = (np.bincount(rows, np.isnan(x), counts.shape[0]) == counts.shape[1])[rows]
    if (is_wrong := is_wrong & ~is_blank).any():
        first = int(is_wrong.argmax())
        raise DataError.of(
            "Row {row} holds {count:g} in column {name}. Give whole counts, 0 for a word that does not "
            "occur; a document can be missing only as a whole.",
            row=int(rows[first]),
            count=float(x[first]),
            name=label(names, int(counts.indices[first])),
        )
    return sparse.csr_array((np.where(is_blank, 0, x), counts.indices, ends), counts.shape)


def _in_lines(words: np.ndarray, lengths: np.ndarray) -> tuple[Any, ...]:
    lines = -(-lengths // LINE)
    filled = np.full(lines.sum(), LINE)
    filled[(lines.cumsum() - 1)[lines > 0]] = (lengths[lines > 0] - 1) % LINE + 1
    table, is_word = np.zeros((len(filled), LINE), np.int32), np.arange(LINE) < filled[:, None]
    table[is_word] = words
    return *map(torch.from_numpy, (table, is_word, np.arange(len(lengths)).repeat(lines))), len(lengths)


@dataclass(frozen=True, repr=False)
class TopicModel(Model):
    """Counts of words by document, dense or sparse. Each document mixes k topics in shares of its own.

    >>> TopicModel(10)
    TopicModel(k=10)
    """

    name = "topics"
    inputs = ("counts",)
    default_method = "vem"
    is_bounded = True
    takes_sparse = True

    k: int
    _: KW_ONLY
    topics_concentration: float = 0.1
    n_words: int | None = None
    """The size of the vocabulary."""
    length: int | None = None
    """Of the documents that `sample` draws; by default the data's mean."""

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        counts = _counts(data[0], self.names, self.n_words)
        lengths = counts.sum(1)
        return {
            "n_words": counts.shape[1],
            "length": max(1, round(lengths.sum() / max(1, np.count_nonzero(lengths)))),
        }

    def encode(self, *data: Any) -> tuple[Any, ...]:
        counts = _counts(data[0], self.names, self.n_words)
        lengths = counts.sum(1).astype(np.int64)
        if not 0 < lengths.sum() <= MOST_WORDS:
            raise DataError(
                f"The documents have {lengths.sum():,} words in all. Pass from 1 to {MOST_WORDS:,}."
            )
        return _in_lines(counts.indices.repeat(counts.data.astype(np.int32)), lengths)

    def blank(self, n: int, *covariates: Any) -> tuple[Any, ...]:
        assert self.length and self.n_words
        if n > (most := max(1, MOST_DRAWN_CELLS // ((self.length + LINE) * self.n_words))):
            raise DataError(
                f"At most {most:,} such documents can be drawn at once. Draw more with other seeds."
            )
        return _in_lines(np.zeros(n * self.length, np.int32), np.full(n, self.length))

    def decode(self, drawn: dict[str, Tensor], *tensors: Any) -> Any:
        (_, is_word, documents, n), counts = tensors, np.zeros((tensors[-1], self.n_words or 0), int)
        np.add.at(counts, (documents[:, None].numpy(), drawn["words"].numpy()), is_word.numpy())
        return pd.DataFrame(counts, range(n), self.names) if self.names else counts

    def axes(self) -> dict[str, dict[str, Any]]:
        return {"topics": {"topic": range(self.k), "word": self.names or range(self.n_words or 0)}}

    def program(self, lines: Tensor, is_word: Tensor, documents: Tensor, n_documents: int) -> None:
        assert self.n_words
        topics, concentration = (
            sample_simplices("topics", self.topics_concentration, self.k, self.n_words),
            tensor(1.0),
        )
        if self.k > 1:
            concentration = pyro.param("concentration", tensor(1 / self.k), constraint=constraints.positive)
        with pyro.plate("documents", n_documents):
            shares = pyro.sample("shares", dist.Dirichlet(concentration.expand(self.k)))
        with pyro.plate("lines", len(lines), dim=-2), pyro.plate("places", LINE, dim=-1):
            z = pyro.sample("z", dist.Categorical(shares[documents[:, None]]), infer=ENUMERATE)
            pyro.sample("words", dist.Categorical(topics[z]).mask(is_word), obs=lines)
