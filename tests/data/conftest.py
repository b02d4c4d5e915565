import pytest

from fastfagcn.data import load_dataset


@pytest.fixture
def load(tmp_path):
    """Loads an edge list and a node table that are given as text or bytes."""

    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    def run(edges, nodes=None, *, name="edges.csv", **options):
        table = None if nodes is None else write("nodes.csv", nodes)
        return load_dataset(write(name, edges), nodes=table, **options)

    return run


@pytest.fixture
def short_line_limit(monkeypatch):
    """Lowers the limit on a line's length, and with it the size of the parser's blocks."""
    for module in ("text_file", "delimited"):
        monkeypatch.setattr(f"fastfagcn.data.{module}.MAX_LINE_BYTES", 4096)
