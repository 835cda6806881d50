"""`TopicModel` and `BlockModel`, on planted structure and on awkward input."""

import numpy as np
import pandas as pd
import pytest
from latent_rows.mean_field import ROWS, network
from scipy import sparse, special, stats

import emzoo
from emzoo.models import BlockModel, TopicModel

pytestmark = pytest.mark.slow
(COUNTS,), TRUTH = ROWS["topics"].data(300), ROWS["topics"].truth


def test_topics_are_recovered_from_a_table_or_a_sparse_matrix(monkeypatch):
    table = pd.DataFrame(COUNTS, columns=[*"abcde"])
    dense = emzoo.fit(TopicModel(2), table)
    assert dense.params["topics"] == pytest.approx(TRUTH["topics"], abs=0.05) and dense.n_params == 9
    assert dense.predict_proba(table[[*"edcba"]][:4]) == pytest.approx(dense.predict_proba()[:4], abs=1e-6)
    assert (dense.standard_errors()["topics"][TRUTH["topics"] > 0] < 0.02).all()
    drawn = dense.sample(2000)
    assert drawn.sum().to_numpy() / drawn.sum().sum() == pytest.approx(
        dense.params["topics"].mean(0), abs=0.02
    )
    monkeypatch.setattr(sparse.csr_matrix, "toarray", None)
    found = emzoo.fit(TopicModel(2), sparse.csr_matrix(COUNTS), sample_weight=np.ones(300))
    assert found.elbo == pytest.approx(dense.elbo) and found.diagnostics["is_bound"]
    assert found.augment(sparse.csr_matrix(COUNTS[:3])).shape == (3, 3)


def test_one_topic_is_the_word_frequencies():
    totals = COUNTS.sum(0)
    assert emzoo.fit(TopicModel(1), COUNTS).elbo == pytest.approx(totals @ np.log(totals / totals.sum()))


def test_blank_documents_count_for_nothing():
    padded = np.r_[np.zeros((1, 5)), COUNTS, np.full((1, 5), np.nan)]
    found, plain = (emzoo.fit(TopicModel(2), x, fixed={"concentration": 0.4}) for x in (padded, COUNTS))
    assert found.elbo == pytest.approx(plain.elbo) and (found.n_rows, found.n_params) == (300, 8)
    assert found.predict_proba()[-1] == pytest.approx(0.5)


@pytest.mark.parametrize("value", [-1, 0.5, np.nan])
def test_a_bad_count_is_named(value):
    counts = COUNTS.astype(float)
    counts[7, 2] = value
    with pytest.raises(emzoo.DataError, match=r"Row 7 .* column 2"):
        emzoo.fit(TopicModel(2), counts)


@pytest.mark.parametrize("name", ROWS)
def test_em_refuses_and_vb_serves(name):
    row = ROWS[name]
    with pytest.raises(emzoo.ModelError, match="vem"):
        emzoo.fit(row.model, *row.data(), method="em")
    points, posterior = (emzoo.fit(row.model, *row.data(), method=method) for method in ("vem", "vb"))
    assert posterior.elbo < points.elbo and (posterior.predict() == points.predict()).mean() > 0.95
    assert "not exact" in emzoo.explain(row.model, *row.data(), show=False).text


@pytest.mark.parametrize("directed", [False, True])
def test_planted_blocks_with_missing_pairs(directed):
    random, z = np.random.default_rng(0), np.arange(150) % 3
    probs = np.array([[0.05, 0.3, 0.02], [0.3, 0.4, 0.1], [0.02, 0.1, 0.6]])
    x = np.where(random.random((150, 150)) < 0.1, np.nan, random.random((150, 150)) < probs[z][:, z])
    x = x if directed else np.triu(x, 1) + np.triu(x, 1).T
    found = emzoo.fit(BlockModel(3), x)
    labels, pairs = found.predict(), ~np.eye(150, dtype=bool) if directed else ~np.tri(150, dtype=bool)
    assert len({*zip(labels, z, strict=True)}) == 3 and found.n_params == (11 if directed else 8)
    q, logs = found.predict_proba(), stats.bernoulli.logpmf(x[..., None, None], found.params["probs"])
    bound = np.einsum("ij,ijab,ia,jb", pairs, np.nan_to_num(logs), q, q) + special.entr(q).sum()
    assert found.elbo == pytest.approx(bound + (q @ np.log(found.params["weights"])).sum())
    drawn = found.sample(200)
    assert (drawn == drawn.T).all() != directed and drawn.mean() == pytest.approx(np.nanmean(x), abs=0.03)


def test_a_node_of_weight_0_is_left_out_and_labels_are_kept():
    (x,) = network(ROWS["blocks"].truth, np.random.default_rng(1), 40)
    weighted = emzoo.fit(BlockModel(2), x, sample_weight=np.arange(40) >= 5)
    assert weighted.elbo == pytest.approx(emzoo.fit(BlockModel(2), x[5:, 5:]).elbo)
    known = 1 - weighted.predict()
    found = emzoo.fit(BlockModel(2), x, labels=np.where(np.arange(40) < 10, known, -1))
    assert (found.predict() == known).mean() > 0.9


@pytest.mark.filterwarnings("ignore::emzoo.FitWarning")
def test_bic_counts_the_blocks():
    (x,) = ROWS["blocks"].data()
    assert min((1, 2, 3), key=lambda k: emzoo.fit(BlockModel(k), x, max_iter=200).bic) == 2


@pytest.mark.parametrize(
    ("x", "cause"),
    [(np.ones((3, 4)), "adjacency"), (2 * np.ones((3, 3)), "Row 0 holds 2"), (np.tri(3), "undirected")],
)
def test_a_bad_network_is_named(x, cause):
    with pytest.raises(emzoo.DataError, match=cause):
        emzoo.fit(BlockModel(2, directed=False), x)
