import os
from importlib import import_module

import pytest

os.environ.setdefault("MPLBACKEND", "agg")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """ArviZ 0.23 writes a file on its first import of the day, and fails if two processes do so at once."""
    import_module("arviz")


@pytest.fixture(params=["never", "always"], ids=["torch", "compiled"])
def both_passes(request, monkeypatch):
    """Run a test on the torch pass and on the compiled one."""
    monkeypatch.setenv("EMZOO_COMPILED", request.param)
