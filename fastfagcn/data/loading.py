"""Chooses the reader for a source."""

from pathlib import Path
from typing import Any

from fastfagcn.data.dataset import Dataset
from fastfagcn.data.npz import read_npz
from fastfagcn.data.prepared import open_prepared


def load_dataset(source: Any, *, nodes: str | Path | None = None, label: str | None = None) -> Dataset:
    """Read a graph from an .npz file."""
    if Path(source).is_dir():
        return open_prepared(Path(source))
    return read_npz(Path(source))
