import dataclasses
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from old_fits import CASES
from scipy.stats import norm

import emzoo
from emzoo import DataError, ModelError, models
from emzoo.inference.methods import METHODS
from emzoo.models import GaussianMixture, PoissonMixture, ThreeCoin

FIXTURE = Path(__file__).parents[1] / "fixtures" / "exercise-9.3-v1.emzoo"
TOSSES = [1, 1, 0, 1, 0, 0, 1, 0, 1, 1]
COUNTS = np.array([0, 1, 0, 2, 1, 9, 12, 8, 11, 1, 0, 10])


def table(name):
    return emzoo.datasets.load(name)[list(emzoo.datasets.describe(name).columns)]


def zoo_cases():
    answers = table("carcinoma").replace({1: "no", 2: "是"})
    ratings = answers.iloc[::3].reset_index().melt("index")
    nodes, odd = [*"abcdefghijkl"], np.arange(12) % 2
    return [
        (models.TopicModel(2), pd.DataFrame([[9, 4, 0], [0, 5, 8], [6, 5, 3]] * 4, columns=[*"abc"])),
        (models.BlockModel(2), pd.DataFrame(1 * (odd[:, None] * odd > 0), nodes, nodes)),
        (ThreeCoin(), table("three-coin")),
        (GaussianMixture(2, "tied"), table("faithful")),
        (models.DirichletProcessMixture(2), table("faithful")),
        (models.StudentMixture(2), table("faithful")),
        (models.BinomialMixture(2), table("saxony").iloc[::30]),
        (PoissonMixture(2), table("earthquakes")),
        (models.ZeroInflatedPoisson(), table("biochemists")),
        (models.LatentClass(2, {"n/a": "poisson"}), answers.assign(**{"n/a": np.arange(118) % 5})),
        (models.RegressionMixture(2), table("tone")),
        (models.DawidSkene(), ratings),
        (models.HiddenMarkov(2, "categorical"), answers[["a"]]),
        (models.FactorAnalysis(1), table("airquality")),
        (models.FactorMixture(2), table("crabs")),
        (models.ItemResponse(), table("lsat6").replace({0: "no", 1: "yes"})),
        (models.LocalLevel(), table("nile")),
        (models.StateSpace(1), table("airquality")),
        (models.MixedModel("reaction ~ days", "subject"), table("sleepstudy")),
        (models.GrowthMixture(2, "reaction ~ days", "subject"), table("sleepstudy")),
    ]


IN_A_NEW_PROCESS = """
import pathlib, numpy as np, pandas as pd, emzoo
for path in pathlib.Path().glob("*.fit"):
    fit, data = emzoo.load(path), pd.read_parquet(path.with_suffix(".parquet"))
    data = data[data.columns[::-1]]
    questions = "predict", "augment", "log_prob"
    np.savez(path.stem, **{x: np.asarray(getattr(fit, x)(data)).astype(str) for x in questions})
"""


@pytest.mark.slow
def test_every_zoo_model_predicts_the_same_in_a_new_process(tmp_path):
    cases = {model.name: (emzoo.fit(model, data, starts=2, max_iter=15), data) for model, data in zoo_cases()}
    assert set(cases) == set(models.ZOO)
    for name, (fit, data) in cases.items():
        fit.save(tmp_path / f"{name}.fit")
        data.to_parquet(tmp_path / f"{name}.parquet")
        loaded = emzoo.load(tmp_path / f"{name}.fit")
        assert loaded.model == fit.model
        assert loaded.summary() == fit.summary()
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], cwd=tmp_path, check=True)
    for name, (fit, data) in cases.items():
        with np.load(tmp_path / f"{name}.npz") as answers:
            for question in ("predict", "augment", "log_prob"):
                expected = np.asarray(getattr(fit, question)(data)).astype(str)  # with every digit
                np.testing.assert_array_equal(answers[question], expected, err_msg=name)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_every_method_keeps_every_field(method, tmp_path):
    options = {"exact": {}, "nuts": {"max_iter": 5, "chains": 1}}.get(method, {"max_iter": 10})
    fit = emzoo.fit(ThreeCoin(), TOSSES, method=method, init={"pi": 0.4, "p": 0.6, "q": 0.7}, **options)
    fit.diagnostics["unknown"] = float("nan")
    fit.save(tmp_path / "coins")
    assert [path.name for path in tmp_path.iterdir()] == ["coins"]
    loaded = emzoo.load(tmp_path / "coins")
    assert loaded.model == fit.model and loaded.data is None and loaded.task is None
    for name in {field.name for field in dataclasses.fields(fit)} - {"binding", "data", "task"}:
        np.testing.assert_equal(getattr(loaded, name), getattr(fit, name), err_msg=name)
    assert loaded.summary() == fit.summary()


def test_the_first_format_still_loads():
    fit, y = emzoo.load(FIXTURE), table("exercise-9.3")["y"].to_numpy()
    # The two groups lie so far apart that the optimum is their own moments.
    groups = y[y < 0], y[y > 0]
    densities = sum(len(each) / 15 * norm.pdf(y, each.mean(), each.std()) for each in groups)
    np.testing.assert_allclose(fit.params["means"][:, 0], [each.mean() for each in groups], atol=0.02)
    assert fit.log_likelihood == pytest.approx(np.log(densities).sum(), abs=0.01)
    assert fit.log_prob(y).sum() == pytest.approx(fit.log_likelihood)
    assert fit.predict(y).tolist() == (y > 0).tolist()
    assert fit.standard_errors()["weights"] == pytest.approx(np.sqrt(2 * 13 / 15**3), abs=1e-3)


def counts_model(x, exposure, k=2, site="rates"):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(k)))
    rates = pyro.sample(site, dist.Gamma(2.0, 0.5).expand([k]).to_event(1))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Poisson(rates[z] * exposure), obs=x)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    data = pd.Series(COUNTS, name="count"), pd.Series(np.linspace(1, 1.2, 12), name="years")
    fit, path = emzoo.fit(counts_model, *data, starts=2), tmp_path_factory.mktemp("own") / "own.fit"
    fit.save(path)
    return fit, path, data


def test_a_function_is_passed_back_in(own, tmp_path):
    fit, path, data = own
    emzoo.load(path, model=counts_model).save(tmp_path / "again.fit")
    loaded = emzoo.load(tmp_path / "again.fit", model=counts_model)
    assert loaded.binding.names == [("count",), ("years",)]
    np.testing.assert_array_equal(loaded.predict_proba(*data), fit.predict_proba(*data))
    np.testing.assert_array_equal(loaded.sample(12, data[1]), fit.sample(12, data[1]))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (None, "counts_model, whose code is not saved"),
        (lambda x, exposure: counts_model(x, exposure, k=3), r"'weights' has shape \(3,\), not \(2,\)"),
        (lambda x, exposure: counts_model(x, exposure, site="speeds"), "weights, speeds, not weights, rates"),
        (lambda x: counts_model(x, 1), "fails on arguments"),
        (PoissonMixture(2), "does not match"),
        ("counts_model", "does not match"),
    ],
)
def test_another_model_is_refused(own, model, cause):
    with pytest.raises(ModelError, match=cause):
        emzoo.load(own[1], model=model)


def test_a_zoo_model_that_is_passed_must_match():
    assert emzoo.load(FIXTURE, GaussianMixture(2)).model == emzoo.load(FIXTURE).model
    for model, cause in [(GaussianMixture(3), "its k is 3, not 2"), (counts_model, "does not match")]:
        with pytest.raises(ModelError, match=cause):
            emzoo.load(FIXTURE, model)


@dataclasses.dataclass(frozen=True, repr=False)
class Scaled(PoissonMixture):
    transform: object = None

    def encode(self, *data):
        return (self.transform(super().encode(*data)[0]),)


def test_a_subclass_is_not_mistaken_for_its_zoo_model(tmp_path):
    model = Scaled(2, lambda x: 2 * x)
    fit = emzoo.fit(model, COUNTS, starts=2)
    fit.save(tmp_path / "own.fit")
    loaded = emzoo.load(tmp_path / "own.fit", model)
    assert loaded.model == fit.model
    np.testing.assert_array_equal(loaded.log_prob(COUNTS), fit.log_prob(COUNTS))
    for other in (None, PoissonMixture(2), dataclasses.replace(model, k=3)):
        with pytest.raises(ModelError, match="Pass"):
            emzoo.load(tmp_path / "own.fit", other)


def rewritten(source, folder, members=(), compression=zipfile.ZIP_STORED, **changes):
    with zipfile.ZipFile(source) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    content["fit.json"] = json.dumps(json.loads(content["fit.json"]) | changes)
    with zipfile.ZipFile(folder / "changed.fit", "w", compression) as archive:
        for name, each in (content | dict(members)).items():
            archive.writestr(name, each)
    return folder / "changed.fit"


def npy_header(shape, descr="<f8"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "newer emzoo"),
        ({"format": "other"}, "another format"),
        ({"method": "guess"}, "unknown method"),
        ({"params": ["a", "b", "c", "d"]}, "lacks 'params/3'"),
        ({"findings": 3}, "damaged"),
        ({"model": {"zoo": "future"}}, "'future', which this emzoo lacks"),
        ({"model": {"zoo": "gaussian", "settings": {"k": 10**9}}}, "damaged"),
        ({"members": {"fit.json": "[" * 100_000}}, "damaged"),
        ({"members": {"errors/0.npy": npy_header((1,)) + bytes(8)}}, "differ in shape"),
        ({"members": {"params/0.npy": npy_header((2,), "|O") + bytes(16)}}, "not float64"),
        ({"members": {"params/0.npy": npy_header((10**9,)) + bytes(16)}}, "does not match its size"),
        ({"members": {"params/0.npy": bytes(10**7)}, "compression": zipfile.ZIP_DEFLATED}, "compressed"),
    ],
)
def test_a_bad_file_is_refused_in_little_memory(changes, cause, tmp_path):
    path, load = rewritten(FIXTURE, tmp_path, **changes), emzoo.load
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=cause):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_file_cannot_ask_for_huge_stand_in_arguments(own, tmp_path):
    model = json.loads(zipfile.Path(own[1], "fit.json").read_text())["model"]
    model["trial"]["arguments"][0]["shape"] = [10**7]
    with pytest.raises(DataError, match="out of proportion"):
        emzoo.load(rewritten(own[1], tmp_path, model=model), counts_model)


def test_a_cut_or_flipped_byte_is_refused_or_harmless(tmp_path):
    whole, path, sound = FIXTURE.read_bytes(), tmp_path / "hurt.fit", emzoo.load(FIXTURE).summary()
    for at in range(0, len(whole), 13):
        path.write_bytes(whole[:at])
        with pytest.raises(DataError, match="damaged"):
            emzoo.load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert emzoo.load(path).summary() == sound
        except DataError as error:
            assert "damaged" in str(error)


def test_foreign_and_missing_files_are_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=COUNTS)
    with pytest.raises(DataError, match="not a fit saved by emzoo"):
        emzoo.load(tmp_path / "arrays.npz")
    with pytest.raises(DataError, match="No such file"):
        emzoo.load(tmp_path / "absent")


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    fit, path = emzoo.load(FIXTURE), tmp_path / "old.fit"
    path.write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_format_1_answers_as_it_did(name, tmp_path):
    (model, data), expected = CASES[name], json.loads((FIXTURE.parent / "answers-v1.json").read_text())[name]
    own = model if name == "function" else None
    first = emzoo.load(FIXTURE.parent / f"{name}-v1.emzoo", own)
    first.save(tmp_path / "again")
    for fit in first, emzoo.load(tmp_path / "again", own):
        np.testing.assert_allclose(fit.log_prob(*data)[:8], expected["log_prob"], atol=1e-8)
        assert fit.predict(*data)[:24].tolist() == expected["predict"]
        assert fit.bic == pytest.approx(expected["bic"]) and "±" in fit.summary()


def lifetimes(family, is_summed=False):
    def model(dose, y):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
        centres = pyro.sample("centres", dist.Normal(0.0, 9.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            if is_summed:
                mixture = dist.MixtureSameFamily(
                    dist.Categorical(weights).expand(y.shape), family(centres, dose[:, None])
                )
                pyro.sample("lifetime", mixture, obs=y)
            else:
                pyro.sample("y", family(centres[pyro.sample("z", dist.Categorical(weights))], dose), obs=y)

    return model


def log_normal(centre, dose):
    return dist.LogNormal(centre + dose, 0.3)


def test_load_notices_another_likelihood_but_not_another_wording(tmp_path):
    rng = np.random.default_rng(0)
    dose = np.arange(50) % 3
    y = rng.lognormal(dose + 3 * (np.arange(50) % 2), 0.3)
    fit = emzoo.fit(lifetimes(log_normal), dose, y, starts=4)
    fit.save(path := tmp_path / "fit")
    assert not any(f"{x:.12f}"[:9].encode() in path.read_bytes() for x in y)
    np.testing.assert_allclose(
        emzoo.load(path, lifetimes(log_normal, True)).log_prob(dose, y), fit.log_prob()
    )
    for other in (
        lambda centre, dose: dist.Normal(centre + dose, 0.3),
        lambda centre, dose: dist.LogNormal(centre + dose, 0.31),
        lambda centre, dose: dist.LogNormal(centre + dose**2, 0.3),
        lambda centre, dose: dist.Poisson(centre.exp()),
    ):
        with pytest.raises(ModelError, match="likelihood has changed"):
            emzoo.load(path, lifetimes(other))
