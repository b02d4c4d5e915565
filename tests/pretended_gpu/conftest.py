import pytest

from tests.pretended_gpu import card


@pytest.fixture
def gpu(request):
    """The pretended card, with nothing noted yet. Mark a test that takes it `gpu`."""
    if not request.config.getoption("--pretend-gpu"):
        pytest.skip("needs --pretend-gpu")
    card.card.reset()
    yield card.card
    card.card.reset()
