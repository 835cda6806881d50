"""Starts that run side by side do not disturb each other."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from emzoo.inference import problem as problems
from emzoo.inference.em import EM
from emzoo.inference.search.iteration import advance
from emzoo.inference.search.runs import Limits, Runs
from emzoo.inference.search.starts import Starts
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture

STARTS = 6


@pytest.fixture
def em():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2)) + rng.choice([[0, 0], [4, 0], [0, 5]], 300)
    return EM(prepare(GaussianMixture(3), [x])[1].problem(priors=False))


@pytest.mark.parametrize("at_a_time", [STARTS, 2])
def test_each_start_ends_where_it_would_alone(em, at_a_time, monkeypatch):
    origins = Starts(em, seed=0).fresh(STARTS)
    monkeypatch.setattr(problems, "BATCH_CELLS", 8 * em.problem.space.size * at_a_time)
    together = advance(Runs(em, origins, Limits()))
    alone = [advance(Runs(em, origin[None], Limits())) for origin in origins]
    assert together.converged.all()
    assert_allclose(together.state, torch.cat([each.state for each in alone]), atol=1e-5)


def test_a_start_that_has_converged_takes_no_more_steps(em, monkeypatch):
    runs, stepped, step = Runs(em, Starts(em, seed=0).fresh(STARTS), Limits()), [], em.step
    monkeypatch.setattr(em, "step", lambda state: stepped.append(len(state)) or step(state))
    advance(runs)
    assert runs.now.steps.min() < runs.now.steps.max()
    assert sum(stepped) == runs.now.steps.sum()
