"""Chooses the reader for a source. Readers are imported on use, since Arrow and PyG are slow to load."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastfagcn.data import pyg
from fastfagcn.data.alignment import align_features
from fastfagcn.data.arrays import checked_dataset
from fastfagcn.data.dataset import Dataset, Split
from fastfagcn.data.errors import DataError, reading, shown, some_of
from fastfagcn.data.npz import read_npz
from fastfagcn.data.options import TableOptions
from fastfagcn.data.prepared import MANIFEST, open_prepared
from fastfagcn.data.text_file import uncompressed_name
from fastfagcn.progress import stage

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".gpickle")
_UNSUPPORTED = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".npy", ".mat", ".json", ".gml", ".graphml", ".gexf")


def load_dataset(source: Any, *, skip: Collection[str] = (), **options: Any) -> Dataset:
    """Read a graph, or raise `DataError` naming the file and the place of the fault.

    Args:
        source: An edge list (delimited text, compressed or not; Parquet; Matrix Market), an .npz file,
            a Geom-GCN, MUSAE or prepared folder, the name of one of PyG's public data sets,
            a PyG `Data` object, or a `Dataset` to check.
        nodes: For an edge list, a table with the columns `id`, `label`, optionally `split`, and features.
        label: The label column, if it is not `label`.
        features: Read only these feature columns, in this order, as a trained model needs them.
            The label column may then be absent.
        skip: Any of "label" and "split", to leave out. A fault in them is then no reason to refuse a node
            table, an .npz file or a `Data` object.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> load_dataset(Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]])))
    Dataset('data', nodes=3, edges=2, features=2, classes=0, splits=0)
    """
    tables = TableOptions(**options)
    nodes, label, features = tables.nodes, tables.label, tables.features
    if not set(skip) <= {"label", "split"}:
        raise ValueError(f"skip must be a list of 'label', 'split' or both, got {skip!r}")
    if isinstance(source, str | os.PathLike):
        table = None if nodes is None else Path(nodes).expanduser()
        with stage(f"reading {shown(Path(source).name)}"), reading(source):
            dataset = _read_path(source, table, label, features, skip)
    else:
        _refuse_table_options(type(source).__name__, nodes, label)
        dataset = source if isinstance(source, Dataset) else pyg.from_pyg(source, skip)
    if "label" in skip:
        dataset = replace(dataset, y=None, class_names=[])
    if "split" in skip:
        dataset = replace(dataset, splits=[])
    if isinstance(source, Dataset):
        dataset = checked_dataset(dataset)
    return _with_labelled_splits(align_features(dataset, features))


def name_of_file(source: Any) -> str | None:
    """The name that a data set gets from its file, or None if `source` is no file."""
    is_file = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file()
    return uncompressed_name(Path(source)).stem if is_file else None


def _read_path(
    source: Any, nodes: Path | None, label: str | None, features: Sequence[str] | None, skip: Collection[str]
) -> Dataset:
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str) or pyg.public_key(source) not in pyg.PUBLIC:
            names = f", nor one of the public data sets {', '.join(sorted(pyg.PUBLIC))}"
            raise DataError(f"{source}: no such file or folder{'' if path.suffix else names}")
        _refuse_table_options(source, nodes, label)
        return pyg.load_public(pyg.public_key(source))
    if (path / MANIFEST).exists():
        _refuse_table_options(path, nodes, label)
        return open_prepared(path)
    if path.is_dir():
        return _read_folder(path, nodes, label)
    if path.suffix.lower() == ".npz":
        _refuse_table_options(path, nodes, label)
        return read_npz(path, skip)
    return _read_tables(path, nodes, label, features, skip)


def _read_folder(folder: Path, nodes: Path | None, label: str | None) -> Dataset:
    from fastfagcn.data import folders

    if (folder / folders.GEOM_GCN_EDGES).exists():
        _refuse_table_options(folder, nodes, label)
        return folders.read_geom_gcn(folder)
    found = folders.musae_edges(folder)
    if len(found) > 1:
        raise DataError(
            f"{folder}: holds several graphs ({some_of([path.name for path in found])}); "
            "name one, with its target file as the node table"
        )
    if not found:
        raise DataError(
            f"{folder}: is not a Geom-GCN, MUSAE or prepared folder; name the edge list and the node table"
        )
    _refuse_table_options(folder, nodes, None)
    return folders.read_musae(found[0], label)


def _read_tables(
    path: Path, nodes: Path | None, label: str | None, features: Sequence[str] | None, skip: Collection[str]
) -> Dataset:
    from fastfagcn.data import folders
    from fastfagcn.data.edge_list import read_edge_list
    from fastfagcn.data.matrix_market import read_matrix_market
    from fastfagcn.data.node_table import read_nodes

    for file in filter(None, (path, nodes)):
        suffix = uncompressed_name(file).suffix.lower()
        if suffix in _PICKLES:
            raise DataError(
                f"{file}: pickles can run code and are never loaded; save it as .npz or as tables"
            )
        if suffix in _UNSUPPORTED:
            raise DataError(f"{file}: {suffix} files cannot be read; save it as CSV, TSV or Parquet")
    if nodes is None and label is not None:
        raise DataError(f"{path}: the label column {label!r} needs a node table")
    if nodes and nodes.resolve() == folders.musae_targets(path).resolve() and folders.musae_features(path):
        return folders.read_musae(path, label)
    reader = read_matrix_market if uncompressed_name(path).suffix.lower() == ".mtx" else read_edge_list
    return reader(path, None if nodes is None else read_nodes(nodes, label, features, skip))


def _refuse_table_options(source: object, nodes: object, label: str | None) -> None:
    if nodes is not None or label is not None:
        option = "node table" if nodes is not None else "label column"
        raise DataError(f"{source}: brings its own nodes and labels, and takes no {option}")


def _with_labelled_splits(dataset: Dataset) -> Dataset:
    """A node without a label can be neither trained on nor scored, whatever its split says."""
    if (y := dataset.y) is None or y.min(initial=0) >= 0:
        return dataset
    return replace(
        dataset, splits=[Split(*(part[y[part] >= 0] for part in split)) for split in dataset.splits]
    )
