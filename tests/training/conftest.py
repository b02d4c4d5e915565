import math

import pytest

from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.training import fit
from tests.ranks import loopback, on_ranks  # noqa: F401


@pytest.fixture
def small():
    return heterophilous_dataset(120)


@pytest.fixture
def every_epoch_is_saved(monkeypatch):
    monkeypatch.setattr(fit, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(fit, "CHECKPOINT_SHARE", math.inf)
