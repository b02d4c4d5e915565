import pytest

from fastfagcn.rewriting import indices


@pytest.fixture
def any_size(monkeypatch):
    """Small graphs, which are quick to test, are fused too."""
    monkeypatch.setattr(indices, "FEWEST_EDGES", 2)
