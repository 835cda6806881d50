"""The pass on another device. With no GPU, a stand-in enforces CUDA's rule that devices must not mix."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import emzoo
from emzoo.inference.passes import linear
from emzoo.inputs import preparing
from emzoo.models import (
    DawidSkene,
    GaussianMixture,
    HiddenMarkov,
    LatentClass,
    RegressionMixture,
    StudentMixture,
)

aten = torch.ops.aten
META = torch.device("meta")


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=META, **layout)
        wrapper.held = held
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented

    def tolist(self):
        return self.held.tolist()


class StandInDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_away = any(isinstance(x, Elsewhere) for x in tensors)
        indexes = op in (
            aten.index.Tensor,
            aten.index_put_.default,
            aten.index_put.default,
            aten.copy_.default,
        )
        checked = [args[0], *args[2:3]] if indexes else tensors
        if is_away and any(type(x) is torch.Tensor and x.dim() for x in checked):
            raise AssertionError(f"{op} mixes devices")
        if kwargs.get("device") is not None:
            is_away, kwargs["device"] = torch.device(kwargs["device"]) == META, torch.device("cpu")
        plain_args, plain_kwargs = tree_map(
            lambda x: x.held if isinstance(x, Elsewhere) else x, (args, kwargs)
        )
        result = op(*plain_args, **plain_kwargs)
        if op._schema.is_mutable:
            return args[0]
        return tree_map(lambda x: Elsewhere(x) if is_away and isinstance(x, torch.Tensor) else x, result)


def grouped(x):
    weights = pyro.param("weights", torch.ones(2) / 2, constraint=dist.constraints.simplex)
    shares = pyro.param("shares", torch.ones(2, 2) / 2, constraint=dist.constraints.simplex)
    means = pyro.param("means", torch.zeros(2))
    with pyro.plate("groups", x.shape[0], dim=-2):
        group = pyro.sample("group", dist.Categorical(weights))
        with pyro.plate("members", x.shape[1], dim=-1):
            pyro.sample(
                "x", dist.Normal(means[pyro.sample("z", dist.Categorical(shares[group]))], 1.0), obs=x
            )


random = np.random.default_rng(0)
ROWS = random.normal(size=(60, 2)) + 5 * (np.arange(60) // 10 % 2)[:, None]
INCOMPLETE = np.where(random.random(ROWS.shape) < 0.1, np.nan, ROWS)
RATINGS = np.c_[np.arange(60) // 3, np.arange(60) % 3, ROWS[:, 0] > 2]
CASES = {
    "mixture": (GaussianMixture(2), [ROWS], {"sample_weight": np.arange(60) % 3}),
    "vb": (GaussianMixture(2), [ROWS], {"method": "vb"}),
    "missing cells": (GaussianMixture(2), [INCOMPLETE], {"method": "map-em", "labels": [0] + [-1] * 59}),
    "classes": (LatentClass(2, {1: "poisson"}), [ROWS.round().clip(0)], {"method": "hard-em"}),
    "regression": (RegressionMixture(2), [ROWS[:, 0], ROWS[:, 1]], {}),
    "raters": (DawidSkene(), [RATINGS], {}),
    "chain": (HiddenMarkov(2), [[ROWS[:25], ROWS[25:]]], {"sample_weight": [1, 2]}),
    "gradient": (StudentMixture(2), [ROWS[:, 0]], {"init": {"means": [[0], [5]], "degrees_of_freedom": 4}}),
    "nested": (grouped, [ROWS[:, 0].reshape(12, 5)], {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_another_device_gives_the_same_fit(case, monkeypatch):
    model, data, options = CASES[case]
    options = options | {"max_iter": 2, "starts": 1 if "init" in options else 2}
    site = {"site": "z"} if case == "nested" else {}

    def results(device):
        fit = emzoo.fit(model, *data, device=device, **options)
        return fit.log_likelihood, fit.predict_proba(*data, **site), fit.predict(*data, **site)

    expected = results("cpu")
    if torch.cuda.is_available():
        found = results("cuda")
    else:
        monkeypatch.setattr(preparing, "as_device", lambda _: META)
        monkeypatch.setitem(linear.MOST_STORED_FEATURES, "meta", 2**20)
        with StandInDevice():
            found = results("meta")
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


def test_the_stand_in_refuses_to_mix_devices():
    with StandInDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to(META) + torch.ones(2)
