import pytest

from fastfagcn.data.generate import heterophilous_dataset


@pytest.fixture
def small():
    return heterophilous_dataset(120)
