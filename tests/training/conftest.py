import math
import sys

import pytest

import fastfagcn as ff
from fastfagcn.data.generate import heterophilous_dataset
from tests.ranks import loopback, on_ranks  # noqa: F401


@pytest.fixture
def small():
    return heterophilous_dataset(120)


@pytest.fixture
def every_epoch_is_saved(monkeypatch):
    module = sys.modules[ff.train.__module__]
    monkeypatch.setattr(module, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(module, "CHECKPOINT_SHARE", math.inf)
