"""Jobs that share their evaluations of a potential."""

from functools import partial

import pytest
import torch

from emzoo.inference.pyro_methods.lockstep import in_lockstep


def job(points, potential):
    found = []
    for x in points:
        z = torch.tensor([x], requires_grad=True)
        value = potential(z)
        found.append((value.item(), torch.autograd.grad(value, z)[0].item()))
    return found


def test_jobs_of_different_lengths_get_their_own_answers_from_shared_calls():
    sizes = []

    def cube(z):
        sizes.append(len(z))
        return z[:, 0] ** 3, 3 * z**2

    found = in_lockstep([partial(job, x) for x in ([1.0, 2.0], [], [3.0, 4.0, 5.0])], cube)
    assert found == [[(1, 3), (8, 12)], [], [(27, 27), (64, 48), (125, 75)]] and sizes == [2, 2, 1]


def test_an_interrupt_unwinds_every_job_at_once():
    ended = []

    def waiting(potential):
        try:
            potential(torch.zeros(1))
        finally:
            ended.append(True)

    def interrupt(z):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_lockstep([waiting, waiting], interrupt)
    assert ended == [True, True]
