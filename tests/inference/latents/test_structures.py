"""Every arrangement of latents that Pyro can enumerate, against sums written out in NumPy."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.indexing import Vindex
from scipy import special, stats
from user_models import (
    POSITIVE,
    REAL,
    SIMPLEX,
    UNIT,
    Case,
    bernoulli,
    case,
    check_optimum,
    check_queries,
    declared,
    forward,
    mix,
    normal,
    paths,
    poisson,
)

import emzoo

random = np.random.default_rng(1)
EVEN, STICKY = [0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]]


def two_causes(x, a, b, effects, s):
    with pyro.plate("rows", len(x)):
        u, v = pyro.sample("u", dist.Bernoulli(a)), pyro.sample("v", dist.Bernoulli(b))
        pyro.sample("x", dist.Normal(effects[0] + u * effects[1] + v * effects[2], s), obs=x)


def two_causes_sum(x, a, b, effects, s):
    states = np.array([[1, 0, 0], [1, 0, 1], [1, 1, 0], [1, 1, 1]])
    return mix(np.outer([1 - a, a], [1 - b, b]).ravel(), normal(x[:, None], states @ effects, s))


def parent_and_child(x, y, w, table, mu, rate):
    with pyro.plate("rows", len(x)):
        u = pyro.sample("u", dist.Categorical(w))
        v = pyro.sample("v", dist.Categorical(Vindex(table)[u, :]))
        pyro.sample("x", dist.Normal(mu[u], 1.0), obs=x)
        pyro.sample("y", dist.Poisson(rate[v]), obs=y)


def parent_and_child_joint(x, y, w, table, mu, rate):
    return (
        np.log(w[:, None] * table) + normal(x[:, None], mu, 1)[..., None] + poisson(y[:, None], rate)[:, None]
    )


def alleles(x, p, base, step):
    with pyro.plate("rows", len(x)):
        copies = pyro.sample("copies", dist.Binomial(2, p))
        pyro.sample("x", dist.Normal(base + step * copies, 0.5), obs=x)


def groups(x, w, mu):
    with pyro.plate("groups", len(x), dim=-2):
        z = pyro.sample("z", dist.Categorical(w))
        with pyro.plate("members", x.shape[1], dim=-1), pyro.poutine.mask(mask=~x.isnan()):
            pyro.sample("x", dist.Normal(mu[z], 1.0), obs=x.nan_to_num())


def ragged_groups(x, w, mu):
    for g in pyro.plate("groups", len(x)):
        z, seen = pyro.sample(f"z_{g}", dist.Categorical(w)), x[g][~x[g].isnan()]
        with pyro.plate(f"members_{g}", len(seen)):
            pyro.sample(f"x_{g}", dist.Normal(mu[z], 1.0), obs=seen)


def groups_sum(x, w, mu):
    return mix(w, normal(x[..., None], mu, 1).sum(1))


def two_levels(x, w, table, mu):
    with pyro.plate("groups", len(x), dim=-2):
        u = pyro.sample("u", dist.Categorical(w))
        with pyro.plate("members", x.shape[1], dim=-1):
            v = pyro.sample("v", dist.Categorical(table[u]))
            pyro.sample("x", dist.Normal(mu[v], 1.0), obs=x)


def two_levels_sum(x, w, table, mu):
    return mix(w, mix(table, normal(x[..., None, None], mu, 1)).sum(1))


def one_switch(x, w, mu):
    noisy = pyro.sample("noisy", dist.Bernoulli(0.3))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(w))
        pyro.sample("x", dist.Normal(mu[z], 1 + 0.1 * noisy), obs=x)


def one_switch_sum(x, w, mu):
    return mix([0.7, 0.3], np.array([mix(w, normal(x[:, None], mu, s)).sum() for s in (1, 1.1)]))


def one_sequence(x, moves, mu):
    z = 0
    for t in pyro.markov(range(len(x))):
        z = pyro.sample(f"z_{t}", dist.Categorical(moves[z]))
        mean = pyro.sample(f"mean_{t}", dist.Delta(mu[z]))
        pyro.sample(f"x_{t}", dist.Normal(mean, 1.0), obs=x[t])


def sequences(lengths, x, start, moves, mu):
    with pyro.plate("sequences", len(x)):
        z = None
        for t in pyro.markov(range(x.shape[1])):
            with pyro.poutine.mask(mask=t < lengths):
                z = pyro.sample(f"z_{t}", dist.Categorical(start if z is None else moves[z]))
                pyro.sample(f"x_{t}", dist.Normal(mu[z], 1.0), obs=x[:, t])


def emitted(lengths, x, mu):
    return normal(x[..., None], mu, 1) * (np.arange(x.shape[1]) < lengths[:, None])[..., None]


def discrete_hmm(lengths, x, moves, mu):
    seen = torch.arange(x.shape[1]) < lengths[:, None]
    emission = dist.Normal(mu, 1.0).expand((*x.shape, 2)).mask(seen[..., None])
    with pyro.plate("sequences", len(x)):
        pyro.sample("x", dist.DiscreteHMM(torch.tensor([0.0, -1.0]), moves.log(), emission), obs=x)


def seasons(season, x, moves, mu):
    pyro.sample("x", dist.DiscreteHMM(torch.zeros(2), moves[season].log(), dist.Normal(mu, 1.0)), obs=x)


def seasons_sum(season, x, moves, mu):
    return forward(moves[season[0]].mean(0), moves[season], normal(x[None, :, None], mu, 1))


def driven(push, x, logits, effect, mu):
    moves = logits + push[:, None, None] * effect * torch.tensor([0.0, 1.0])
    pyro.sample("x", dist.DiscreteHMM(torch.zeros(2), moves, dist.Normal(mu, 1.0)), obs=x)


def driven_sum(push, x, logits, effect, mu):
    moves = special.softmax(logits + push[:, None, None] * effect * [0, 1], -1)
    return forward(moves[0].mean(0), moves, normal(x[None, :, None], mu, 1))


def witnesses(x, w, mu):
    with pyro.plate("groups", len(x), dim=-2):
        u = pyro.sample("u", dist.Categorical(w))
        pyro.sample("first", dist.Normal(mu[u], 1.0), obs=x[:, :1])
        with pyro.plate("others", x.shape[1] - 1, dim=-1):
            v = pyro.sample("v", dist.Bernoulli(0.5))
            pyro.sample("rest", dist.Normal(mu[u] + v, 1.0), obs=x[:, 1:])


def witnesses_sum(x, w, mu):
    rest = mix(0.5, normal(x[:, 1:, None, None], mu[:, None] + [0, 1], 1)).sum(1)
    return mix(w, normal(x[:, :1], mu, 1) + rest)


def raters(item, rater, x, w, skill):
    table = torch.full((int(item.max()) + 1, len(skill)), torch.nan).index_put((item, rater), x + 0.0)
    with pyro.plate("items", len(table)):
        truth = pyro.sample("truth", dist.Bernoulli(w))[..., None]
        pyro.sample("x", dist.Bernoulli(truth * skill + (1 - truth) * (1 - skill)).to_event(1), obs=table)


def raters_sum(item, rater, x, w, skill):
    logs = bernoulli(x[:, None], np.stack([1 - skill, skill], 1)[rater])
    return mix([1 - w, w], np.stack([np.bincount(item, column) for column in logs.T], 1))


U = (random.random(150) < 0.4).astype(int)
V = (random.random(150) < 0.2 + 0.6 * U).astype(int)
MEMBERS = random.normal(3.0 * (random.random((40, 6)) < 0.1 + 0.8 * U[:40, None]))
RAGGED = np.where(np.arange(6) <= np.arange(40)[:, None] % 6, MEMBERS, np.nan)
CHAINS = random.normal(3.0 * paths(random, EVEN, [[0.85, 0.15], [0.2, 0.8]], 24, 8))
LENGTHS = 8 - np.arange(24) % 5
SERIES = CHAINS.ravel()
CONFLICT = random.normal(40.0 * np.c_[V[:40], U[:40], U[:40]])  # the first column often contradicts the rest
ITEM, RATER = np.divmod(random.permutation(400)[:360], 4)
RATINGS = (U[ITEM] == (random.random(360) < 0.8)).astype(int)
W, MU, MOVES = {"w": (SIMPLEX, EVEN)}, {"mu": (REAL, [1, 2])}, {"moves": (SIMPLEX, STICKY)}
TABLE = {"table": (SIMPLEX, STICKY)}

CASES = {
    "two-causes": case(
        two_causes,
        (random.normal(8 * U + 3 * V, 0.7),),
        {"a": (UNIT, 0.5), "b": (UNIT, 0.5), "effects": (REAL, [0.5, 7, 2]), "s": (POSITIVE, 1)},
        two_causes_sum,
    ),
    "parent-and-child": case(
        parent_and_child,
        (random.normal(3.0 * U), random.poisson(1 + 7 * V)),
        W | TABLE | MU | {"rate": (POSITIVE, [2, 5])},
        lambda *args: special.logsumexp(parent_and_child_joint(*args), (1, 2)),
    ),
    "binomial-latent": case(
        alleles,
        (random.normal(2.0 * (U + V), 0.5),),
        {"p": (UNIT, 0.5), "base": (REAL, 0.3), "step": (REAL, 1.7)},
        lambda x, p, a, b: mix(
            stats.binom.pmf([0, 1, 2], 2, p), normal(x[:, None], a + b * np.arange(3), 0.5)
        ),
    ),
    "padded-groups": case(groups, (RAGGED,), W | MU, groups_sum),
    "ragged-groups": case(ragged_groups, (RAGGED[:14],), W | MU, groups_sum),
    "two-levels": case(two_levels, (RAGGED,), W | TABLE | MU, two_levels_sum),
    "weighted-groups": case(
        two_levels, (MEMBERS,), W | TABLE | MU, two_levels_sum, options={"sample_weight": np.arange(40) % 3}
    ),
    "global-latent": case(one_switch, (SERIES,), W | MU, one_switch_sum),
    "markov": case(
        one_sequence,
        (SERIES[:20],),
        MOVES | MU,
        lambda x, a, mu: forward(a[0], a, normal(x[None, :, None], mu, 1)),
    ),
    "masked-markov": case(
        sequences,
        (LENGTHS, CHAINS),
        {"start": (SIMPLEX, EVEN)} | MOVES | MU,
        lambda lengths, x, start, moves, mu: forward(start, moves, emitted(lengths, x, mu)),
    ),
    "ragged-hmm": case(
        discrete_hmm,
        (LENGTHS, CHAINS),
        MOVES | MU,
        lambda lengths, x, moves, mu: forward(
            special.softmax([0, -1]) @ moves, moves, emitted(lengths, x, mu)
        ),
    ),
    "seasonal-hmm": case(
        seasons, (np.arange(80) // 5 % 2, SERIES[:80]), {"moves": (SIMPLEX, [STICKY] * 2)} | MU, seasons_sum
    ),
    "driven-hmm": case(
        driven,
        (random.normal(size=60), SERIES[:60]),
        {"logits": (REAL, [[1, 0], [0, 1]]), "effect": (REAL, 0.1)} | MU,
        driven_sum,
        {"logits", "effect"},
    ),
    "hundreds-of-nats": case(witnesses, (CONFLICT,), W | {"mu": (REAL, [0, 40])}, witnesses_sum),
    "long-table": case(
        raters, (ITEM, RATER, RATINGS), {"w": (UNIT, 0.5), "skill": (UNIT, [0.7] * 4)}, raters_sum
    ),
}
QUERIES = {
    "two-causes": {"site": "v"},
    "parent-and-child": {"site": "v"},
    "ragged-groups": {"covariates": False},
    "two-levels": {"site": "v"},
    "weighted-groups": {"site": "u"},
    "global-latent": {"site": "noisy"},
    "masked-markov": {"covariates": [0]},
    "ragged-hmm": {"covariates": [0]},
    "seasonal-hmm": {"covariates": [0]},
    "driven-hmm": {"covariates": [0]},
    "hundreds-of-nats": {"site": "u"},
    "long-table": {"covariates": False},
}
CASES["driven-hmm"].numerical = "newton"


@pytest.mark.parametrize("name", CASES)
def test_structure(name):
    check_optimum(CASES[name])
    check_queries(CASES[name], **QUERIES.get(name, {}))


@pytest.mark.parametrize(
    "name", ["parent-and-child", "two-levels", "masked-markov", "ragged-hmm", "long-table"]
)
@pytest.mark.slow
def test_the_search_needs_no_start(name):
    assert CASES[name].fitted(starts=12).log_likelihood > CASES[name].direct[0] - 1e-4


@pytest.mark.parametrize("name", ["ragged-groups", "masked-markov", "hundreds-of-nats"])
def test_pyro_finds_the_same_maximum(name):
    found = CASES[name].fitted(method="mle", init=CASES[name].init)
    assert found.log_likelihood == pytest.approx(CASES[name].direct[0], abs=1e-4)


def test_each_latent_has_its_own_marginal():
    each = CASES["parent-and-child"]
    joint = special.softmax(parent_and_child_joint(*each.data, *each.fit.params.values()), (1, 2))
    np.testing.assert_allclose(each.fit.predict_proba(site="u"), joint.sum(2), atol=1e-12)
    np.testing.assert_allclose(each.fit.predict_proba(site="v"), joint.sum(1), atol=1e-12)


def test_labels_by_site_enter_the_likelihood():
    each, rows = CASES["parent-and-child"], np.arange(150)
    labels = {"u": np.where(rows % 3, -1, U), "v": np.where(rows % 4, -1, V)}
    u, v = ((known[:, None] < 0) | (known[:, None] == [0, 1]) for known in labels.values())

    def likelihood(*args):
        return special.logsumexp(parent_and_child_joint(*args), (1, 2), u[:, :, None] & v[:, None])

    check_optimum(Case(each.program, each.data, each.start, likelihood, options={"labels": labels}))


@pytest.mark.parametrize("steps", [2, 6])
def test_a_markov_loop_equals_a_sum_over_all_paths(steps):
    fit, x = CASES["markov"].fit, np.array([0.2, 1.6, 1.4, 3.0, 1.3, 1.7])[:steps]
    moves, mu = fit.params.values()
    every = np.array(list(itertools.product([0, 1], repeat=steps)))
    before = np.c_[np.zeros(len(every), int), every[:, :-1]]
    joint = special.softmax((np.log(moves[before, every]) + normal(x, mu[every], 1)).sum(1))
    np.testing.assert_allclose(fit.predict_proba(x)[:, 1], joint @ every)
    np.testing.assert_allclose(fit.predict_proba(x, site="z_1")[:, 1], joint @ every[:, 1])
    assert fit.predict(x).tolist() == every[joint.argmax()].tolist()


def test_a_markov_loop_counts_its_observed_steps_in_bic():
    assert CASES["markov"].fit.n_rows == 20
    assert CASES["masked-markov"].fit.n_rows == LENGTHS.sum()


def test_a_fixed_cell_holds_and_the_others_are_at_their_maximum():
    each = CASES["two-levels"]
    fit = each.fitted(init=each.init, fixed={"mu": [0.0, np.nan]})
    rest = Case(
        None,
        each.data,
        W | TABLE | {"top": (REAL, 2)},
        lambda x, w, table, top: two_levels_sum(x, w, table, np.array([0, top])),
    )
    assert fit.params["mu"][0] == 0 and fit.n_params == rest.direct[1]
    assert fit.log_likelihood == pytest.approx(rest.direct[0], abs=1e-4)


def test_a_plate_of_one_row():
    def body(x, p):
        with pyro.plate("rows", 1):
            z = pyro.sample("z", dist.Bernoulli(0.25))
            pyro.sample("x", dist.Binomial(10, z * p + (1 - z) * 0.1), obs=x)

    fit = emzoo.fit(declared(body, {"p": (UNIT, 0.5)}), [8])
    joint = [0.75, 0.25] * stats.binom.pmf(8, 10, [0.1, 0.8])
    assert fit.params["p"] == pytest.approx(0.8)
    np.testing.assert_allclose(fit.predict_proba(), [joint / joint.sum()])
