import pytest
import torch

from tests.backends import TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    with request.param.active():
        yield request.param


@pytest.fixture
def nan_in_new_tensors():
    """In this mode `torch.empty` fills its result, so that anything a kernel leaves unwritten shows."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")
