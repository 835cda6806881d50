"""The checker of the import rule catches every spelling of a forbidden import, and nothing else."""

import runpy
from pathlib import Path

import pytest

violations = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "check_imports.py"))["violations"]


def check(root, file, source):
    (root / file).parent.mkdir(parents=True)
    (root / file).write_text(source)
    return violations(root)


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("models/a.py", "import torch, emzoo_extras"),
        ("models/a.py", "from .b import c"),
        ("models/a.py", "from .. import distributions, errors"),
        ("models/__init__.py", "from ..errors import DataError"),
        ("inference/a.py", "from emzoo.distributions import InverseWishart"),
        ("inference/fast/a.py", "from ..families import normal"),
        ("inference/fast/__init__.py", "from ...errors import ModelError"),
        ("src/emzoo/front.py", "from . import inference, models"),
    ],
)
def test_allowed(tmp_path, file, source):
    assert check(tmp_path, file, source) == []


@pytest.mark.parametrize(
    ("file", "source", "name"),
    [
        ("models/a.py", "import emzoo", "emzoo"),
        ("models/a.py", "import emzoo.inference.em as em", "emzoo.inference.em"),
        ("models/a.py", "import inference", "inference"),
        ("models/a.py", "from emzoo import errors, fit", "emzoo.fit"),
        ("models/a.py", "from .. import *", "emzoo.*"),
        ("models/__init__.py", "from ..inference import em", "emzoo.inference.em"),
        ("inference/a.py", "def f(): from .. import models", "emzoo.models"),
        ("inference/a.py", "import emzoo.errors_extra", "emzoo.errors_extra"),
        ("inference/fast/a.py", "from ...datasets import load", "emzoo.datasets.load"),
        ("src/emzoo/distributions.py", "from .errors import DataError", "emzoo.errors.DataError"),
        ("src/emzoo/distributions/chain.py", "from .. import fit", "emzoo.fit"),
        ("src/emzoo/errors.py", "from . import models", "emzoo.models"),
    ],
)
def test_forbidden(tmp_path, file, source, name):
    [message] = check(tmp_path, file, source)
    assert message.startswith(f"{file}:1: ")
    assert message.endswith(f" may not import {name}")
