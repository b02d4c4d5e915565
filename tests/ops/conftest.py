import pytest

from tests.backends import TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    with request.param.active():
        yield request.param
