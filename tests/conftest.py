import importlib
import os

import numpy as np
import pytest
from hypothesis import settings
from support import TESTS

os.environ.setdefault("KERAS_BACKEND", "torch")
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def example(monkeypatch):
    """Imports an example by its name."""
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    return importlib.import_module
