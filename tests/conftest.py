import os

import pytest

os.environ.setdefault("MPLBACKEND", "agg")


@pytest.fixture(params=["never", "always"], ids=["torch", "compiled"])
def both_passes(request, monkeypatch):
    """Run a test on the torch pass and on the compiled one."""
    monkeypatch.setenv("EMZOO_COMPILED", request.param)
