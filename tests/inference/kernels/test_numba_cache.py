"""A damaged or read-only cache, or numba switched off, costs time and nothing else."""

import os
import subprocess
import sys
import tempfile

import numba
import numpy as np
import pytest

from emzoo.inference.kernels.compiling import kernel


def new_kernel():
    """As a new process sees it: nothing is compiled yet."""

    def double(array):
        array[0] *= 2

    return kernel(double)


def run(compiled):
    """Whether the kernel came from the cache."""
    array = np.full(1, 21.0)
    compiled(array)
    assert array[0] == 42
    return bool(compiled.stats.cache_hits)


def flip_a_bit_of_the_code(content):
    at = content.index(b"\x7fELF") + 80 if b"\x7fELF" in content else len(content) // 2
    return content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda x: x[: len(x) // 2], lambda _: b"not a pickle", flip_a_bit_of_the_code]
)
@pytest.mark.slow
def test_a_damaged_cache_is_written_again(cache, pattern, damage):
    assert not run(new_kernel())
    (path,) = cache.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert not run(new_kernel())
    assert run(new_kernel())


def test_a_cache_that_can_be_neither_read_nor_replaced_is_passed_over(cache):
    run(new_kernel())
    (index,) = cache.rglob("*.nbi")
    index.unlink()
    index.mkdir()  # Unlike a file's permissions, this stops root too.
    assert not run(new_kernel())


def test_a_folder_that_stops_taking_files_is_passed_over(cache, monkeypatch):
    def refuse(**_):
        raise PermissionError

    compiled = new_kernel()
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert not run(compiled)
    assert not list(cache.rglob("*.nb?"))


FIT_LARGE_DATA = """
import numpy as np, emzoo
from emzoo.models import GaussianMixture, HiddenMarkov
x = np.random.default_rng(0).normal(size=25_000)
x[12_500:] += 20
for model, rows in (GaussianMixture(2), x), (HiddenMarkov(2), x[11_000:14_000]):
    labels = emzoo.fit(model, rows, starts=2).predict(rows)
    assert np.array_equal(labels == labels[-1], rows > 10)
"""


@pytest.mark.slow
def test_large_fits_run_with_the_compiler_switched_off():
    subprocess.run(
        [sys.executable, "-c", FIT_LARGE_DATA], check=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}
    )
