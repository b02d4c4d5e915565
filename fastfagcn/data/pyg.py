"""Converts PyG's `Data` objects, and fetches its public data sets by name."""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastfagcn.data import arrays
from fastfagcn.data.dataset import Dataset
from fastfagcn.data.errors import DataError
from fastfagcn.data.npz import graph_of_adjacency
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.prepared import MANIFEST, open_prepared, save_dataset

_FAMILIES = {
    "Planetoid": ["Cora", "CiteSeer", "PubMed"],
    "WikipediaNetwork": ["chameleon", "squirrel"],
    "WebKB": ["Cornell", "Texas", "Wisconsin"],
    "Amazon": ["Computers", "Photo"],
    "Coauthor": ["CS", "Physics"],
    "HeterophilousGraphDataset": ["Roman-empire", "Amazon-ratings", "Minesweeper", "Tolokers", "Questions"],
}
_SINGLES = ["Actor", "Flickr", "KarateClub", "Reddit", "WikiCS"]


def public_key(name: str) -> str:
    return name.casefold().replace("-", "_")


# Each name's class in torch_geometric.datasets, and its arguments after the folder.
PUBLIC: dict[str, tuple[str, tuple[str, ...]]] = {
    **{public_key(name): (family, (name,)) for family, names in _FAMILIES.items() for name in names},
    **{public_key(name): (name, ()) for name in _SINGLES},
}


def load_public(name: str) -> Dataset:
    """Have PyG fetch a data set once, and keep it in the prepared form.

    PyG unpickles what it finds in its cache, so it gets a fresh private folder each time.
    """
    folder = _cache_folder() / name
    if not (folder / MANIFEST).exists():
        dataset = replace(from_pyg(_fetch(name), ReadOptions()), name=name)
        try:
            save_dataset(dataset, folder)
        except (OSError, DataError) as error:
            # Another process may have got there first.
            if not (folder / MANIFEST).exists():
                raise DataError(
                    f"{name}: cannot be kept in {folder} ({error}); set FASTFAGCN_CACHE"
                ) from error
    return open_prepared(folder)


def from_pyg(data: Any, options: ReadOptions) -> Dataset:
    """Convert a `Data` object, or a PyG data set of one graph."""
    import torch_geometric.data as geometric

    if isinstance(data, geometric.Dataset):
        if len(data) != 1:
            raise DataError(f"{data}: holds {len(data)} graphs; pass one of them")
        data = data[0]
    if not isinstance(data, geometric.Data):
        raise TypeError(f"source must be a path, a name or a PyG Data object, got {type(data).__name__}")
    if data.edge_index is None and "adj_t" not in data:
        raise DataError("Data: has no edge_index")
    num_nodes, weights = arrays.as_count("Data.num_nodes", data.num_nodes), None
    if data.edge_index is None:
        graph = graph_of_adjacency(
            "Data.adj_t", sparse.coo_array(_array(data.adj_t)).T, options.reads_weights
        )
        edge_index, weights = graph.edge_index, graph.edge_weight
    else:
        edge_index = _array(data.edge_index)
    edge_index = arrays.as_edge_index("Data.edge_index", edge_index, num_nodes)
    if options.reads_weights and data.edge_weight is not None:
        weights = arrays.as_weights("Data.edge_weight", _array(data.edge_weight), edge_index.shape[1])
    x = None if data.x is None else arrays.as_features("Data.x", _array(data.x), num_nodes)
    y = (
        None
        if data.y is None or "label" in options.skip
        else arrays.as_labels("Data.y", _array(data.y), num_nodes)
    )
    keys = () if "split" in options.skip else data.keys()
    splits = arrays.find_splits("Data", lambda key: _array(data[key]), keys, num_nodes)
    notes = ["left out: 'edge_attr'; only 'edge_weight' weighs the edges"] if "edge_attr" in data else []
    return Dataset("data", edge_index, num_nodes, x, y, splits=splits, edge_weight=weights, notes=notes)


def _array(values: Any) -> Any:
    import torch

    if hasattr(values, "to_torch_sparse_coo_tensor"):
        values = values.to_torch_sparse_coo_tensor()
    if not isinstance(values, torch.Tensor):
        return values if sparse.issparse(values) else np.asarray(values)
    values = values.as_tensor() if hasattr(values, "as_tensor") else values
    values = values.detach().cpu()
    if values.dtype in (torch.float16, torch.bfloat16):
        values = values.float()
    if values.layout == torch.strided:
        return values.numpy()
    values = values.to_sparse_coo().coalesce()
    return sparse.coo_array((values.values().numpy(), tuple(values.indices().numpy())), shape=values.shape)


def _fetch(name: str) -> Any:
    from torch_geometric import datasets

    family, arguments = PUBLIC[name]
    if family == "KarateClub":
        return datasets.KarateClub()[0]
    options = {"is_undirected": True} if family == "WikiCS" else {}
    # Standard output may be a command's JSON.
    with tempfile.TemporaryDirectory() as root, redirect_stdout(sys.stderr):
        try:
            return getattr(datasets, family)(root, *arguments, **options)[0]
        except Exception as error:  # PyG lets the errors of several network libraries through.
            raise DataError(f"{name}: is not a file, and PyG could not download it ({error!r})") from error


def _cache_folder() -> Path:
    if folder := os.environ.get("FASTFAGCN_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastfagcn"
