"""Long data in memory are read in blocks, and give the fit that they give when read whole."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo.inference.data import memory, opening
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture, HiddenMarkov, PoissonMixture, StudentMixture

UNITS = 1500
STEPS = {"max_iter": 3, "tol": 0, "accelerate": False}
MIXTURES = [name for name, row in ROWS.items() if not isinstance(row.model, HiddenMarkov)]


@pytest.fixture
def in_blocks(monkeypatch):
    """`emzoo.fit` with blocks of 500 rows, and whether they were used."""

    def fit(*arguments, room=True, **options):
        made = []

        def stream(structure, partitions, seed, spare):
            made.append(opening.stream(structure, partitions, seed, spare if room else 0))
            return made[-1]

        with monkeypatch.context() as patch:
            for limit in "FEWEST_ROWS", "WHOLE_BYTES", "BLOCK_BYTES":
                patch.setattr(memory, limit, 0)
            patch.setattr(opening, "sample_size", lambda part: 40)
            patch.setattr(memory, "stream", stream)
            return emzoo.fit(*arguments, **options), bool(made)

    return fit


def blobs(rows=UNITS):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, 2)) + 6.0 * (np.arange(rows) % 3 == 0)[:, None]


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.slow
def test_the_search_ends_where_it_does_on_the_whole(name, in_blocks):
    row = ROWS[name]
    data, weights = row.data(UNITS), np.arange(UNITS) % 3
    fit, was_cut = in_blocks(row.model, *data, sample_weight=weights)
    whole = emzoo.fit(row.model, *data, sample_weight=weights)
    assert was_cut and fit.converged and fit.n_rows == weights.sum()
    assert fit.log_likelihood == pytest.approx(row.log_prob(fit.params, *data) @ weights, rel=1e-10)
    assert fit.log_likelihood == pytest.approx(whole.log_likelihood, abs=1e-4)
    assert_same_params(fit.params, whole.params, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("room", [True, False], ids=["kept", "read again"])
@pytest.mark.parametrize("method", ["map-em", "hard-em", "vb"])
@pytest.mark.parametrize("name", ["gaussian-full", "regression", "dawid-skene", "binomial"])
@pytest.mark.slow
def test_each_step_equals_the_wholes(name, method, room, in_blocks):
    row = ROWS[name]
    labels = np.where(np.arange(UNITS) % 7 == 0, np.arange(UNITS) % 2, -1)
    options = {"method": method, "init": row.wrong, "labels": labels, **STEPS}
    fit, was_cut = in_blocks(row.model, *row.data(UNITS), room=room, **options)
    whole = emzoo.fit(row.model, *row.data(UNITS), **options)
    assert was_cut
    np.testing.assert_allclose(fit.history, whole.history, rtol=1e-11)
    assert_same_params(fit.params, whole.params, rtol=1e-9, atol=1e-11)


def nested(x):
    kinds = pyro.param("kinds", torch.tensor([0.5, 0.5]), constraint=dist.constraints.simplex)
    shares = pyro.param("shares", torch.tensor([[0.7, 0.3], [0.2, 0.8]]), constraint=dist.constraints.simplex)
    means = pyro.param("means", torch.tensor([0.0, 5.0]))
    with pyro.plate("groups", len(x), dim=-2):
        kind = pyro.sample("kind", dist.Categorical(kinds))
        with pyro.plate("members", x.shape[1], dim=-1):
            z = pyro.sample("z", dist.Categorical(shares[kind]))
            pyro.sample("x", dist.Normal(means[z], 1.0), obs=x)


def test_nested_latents_are_cut_by_group(in_blocks):
    x = blobs()
    fit, was_cut = in_blocks(nested, x, init={"means": [0, 5]}, **STEPS)
    members = stats.norm.pdf(x[..., None], fit.params["means"]) @ fit.params["shares"].T
    assert was_cut
    assert fit.log_likelihood == pytest.approx(np.log(members.prod(1) @ fit.params["kinds"]).sum(), rel=1e-12)


@pytest.mark.slow
def test_a_search_on_some_groups_keeps_a_rare_kind():
    random = np.random.default_rng(0)
    is_rare = np.arange(4000) % 1000 == 999
    x = random.normal(size=(4000, 6)) + 50.0 * (is_rare[:, None] & (random.random((4000, 6)) < 0.8))
    fit = emzoo.fit(nested, x)
    np.testing.assert_allclose(np.sort(fit.params["means"]), [x[x < 25].mean(), x[x > 25].mean()])
    assert fit.params["kinds"].min() == pytest.approx(is_rare.mean(), rel=0.01)


def test_a_closed_form_that_the_answer_refutes_is_dropped_in_every_block(in_blocks):
    def notched(y):
        mean = pyro.param("mean", torch.tensor(0.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean + 0.5 * (1 - (mean - 40).abs()).clamp(min=0), 1.0), obs=y)

    y = blobs()[:, 0] + 38.2
    fit, was_cut = in_blocks(notched, y)
    assert was_cut and fit.log_likelihood == pytest.approx(stats.norm.logpdf(y, y.mean()).sum())


def regression(prior=lambda y: (0.0, 1.0), covariate=lambda y: 1.0, support=lambda y: (-99.0, 99.0)):
    def program(y):
        slope = pyro.sample("slope", dist.Normal(*prior(y)))
        scale = pyro.param(
            "scale", y.new_tensor(1.0), constraint=dist.constraints.interval(0.5, support(y)[1])
        )
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(slope * covariate(y), scale), obs=y)

    return program


@pytest.mark.parametrize(
    ("program", "can_be_cut"),
    [
        (regression(), True),
        (regression(prior=lambda y: (y.max(), 0.1)), False),
        (regression(prior=lambda y: (0.0, 1 / len(y))), False),
        (regression(covariate=lambda y: y.roll(1)), False),
        (regression(covariate=lambda y: y.mean()), False),
        (regression(covariate=lambda y: torch.arange(len(y)) / 100), False),
        (regression(covariate=lambda y: torch.arange(UNITS) / 100), False),
        (regression(covariate=lambda y: y.where(y.abs() > 1e-2, y.mean())), False),
        (regression(covariate=lambda y: {UNITS: 1.0}[len(y)]), False),
        (regression(support=lambda y: (0, y.std() / 2)), False),
    ],
    ids=["plain", "prior", "length", "lag", "mean", "trend", "closure", "a few rows", "any error", "bound"],
)
@pytest.mark.slow
def test_a_program_that_looks_at_all_its_rows_is_read_whole(program, can_be_cut, in_blocks):
    y = blobs()[:, 0]
    fit, was_cut = in_blocks(program, y, method="map-em", starts=1)
    assert was_cut == can_be_cut
    assert fit.objective[1] == pytest.approx(emzoo.fit(program, y, method="map-em", starts=1).objective[1])


@pytest.mark.slow
def test_messages_name_the_users_rows(in_blocks):
    counts = np.arange(UNITS) % 5.0
    with pytest.raises(emzoo.DataError, match="^Row 1234 "):
        in_blocks(PoissonMixture(2), np.where(np.arange(UNITS) == 1234, -1, counts))
    with pytest.raises(emzoo.DataError, match="probability 0 to row 1234[.]"):
        in_blocks(PoissonMixture(1), 1.0 * (np.arange(UNITS) == 1234), fixed={"rates": [0.0]})
    x = blobs()
    x[1234, 0] = -9999
    with pytest.warns(emzoo.FitWarning, match=r"row 1234\b"):
        assert in_blocks(GaussianMixture(1), x, missing=[])[1]
    with pytest.raises(emzoo.DataError, match=r"1500 rows \(judged by a sample of them\)"):
        in_blocks(GaussianMixture(2), np.arange(UNITS) * (np.arange(UNITS) % 2), init={"means": [[0], [700]]})


def test_merged_rows_are_not_named_as_one(in_blocks):
    with pytest.raises(emzoo.DataError, match="probability 0 to row 1234 and others like it"):
        in_blocks(PoissonMixture(1), 1.0 * (np.arange(UNITS) >= 1234), fixed={"rates": [0.0]})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_all_the_rows_order_components_that_have_no_statistics(seed, in_blocks):
    half = np.random.default_rng(0).standard_t(5, (UNITS // 2, 2))
    x = np.concatenate([half + [0.01, -30], half])
    fit, was_cut = in_blocks(StudentMixture(2), x, seed=seed, starts=8)
    assert was_cut and fit.params["means"][:, 1] == pytest.approx([0, -30], abs=0.2)


@pytest.mark.slow
def test_long_counts_shrink_to_their_distinct_values():
    counts = np.random.default_rng(0).poisson(4, 1_500_000)
    (part,) = prepare(PoissonMixture(2), (counts,))[1].problem(priors=False).compact().data
    values = part.factors[-1].value[0, 0, :, 0].long()
    np.testing.assert_array_equal(part.weights[values.argsort()], np.unique(counts, return_counts=True)[1])
    np.testing.assert_array_equal(counts[part.numbers], values)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_the_rows(seed):
    rows, size = (int(10**x) for x in np.random.default_rng(seed).uniform([3, 2.7], [8, 6]))
    lengths = memory.Blocks(memory.Partition([torch.zeros(1).expand(rows)]), size).lengths
    assert sum(lengths) == rows and 0 < min(lengths) <= max(lengths) <= 1.25 * size + 1
