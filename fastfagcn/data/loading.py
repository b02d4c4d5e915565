"""Chooses the reader for a source."""

from pathlib import Path
from typing import Any

from fastfagcn.data.dataset import Dataset
from fastfagcn.data.npz import read_npz


def load_dataset(source: Any, *, nodes: str | Path | None = None, label: str | None = None) -> Dataset:
    """Read a graph from an .npz file."""
    return read_npz(Path(source))
