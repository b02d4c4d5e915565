"""Chooses the reader for a source. Readers are imported on use, since Arrow and PyG are slow to load."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastfagcn.data import pyg
from fastfagcn.data.alignment import align_features
from fastfagcn.data.arrays import checked_dataset
from fastfagcn.data.dataset import Dataset, Split
from fastfagcn.data.encoder import Encoder
from fastfagcn.data.errors import DataError, reading, shown, some_of
from fastfagcn.data.npz import read_npz
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.prepared import MANIFEST, open_prepared
from fastfagcn.data.text_file import uncompressed_name
from fastfagcn.progress import stage

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".gpickle")
_UNSUPPORTED = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".npy", ".mat", ".json", ".gml", ".graphml", ".gexf")


def load_dataset(
    source: Any, *, encoder: Encoder | None = None, skip: Collection[str] = (), **tables: Any
) -> Dataset:
    """Read a graph, or raise `DataError` naming the file and the place of the fault.

    Args:
        source: An edge list (delimited text, compressed or not; Parquet; Matrix Market), an .npz file,
            a Geom-GCN, MUSAE or prepared folder, the name of one of PyG's public data sets,
            a PyG `Data` object, or a `Dataset` to check.
        encoder: That of a trained model. The result then has exactly its features, and neither the columns
            nor the classes are judged again.
        skip: Any of "label" and "split", to leave out. A fault in them is then no reason to refuse a node
            table, an .npz file or a `Data` object. With "questions", doubts about the ids and the edges
            are settled by the likeliest reading; this is for data that a checksum will confirm.
        tables: `nodes`, a table of ids, labels, splits and features; `id`, `label`, `ends` and `weight`,
            which name columns; the lists `features`, `ignore`, `categorical` and `unlabelled`; and
            `partial`. `fastfagcn train --help` describes them.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> load_dataset(Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]])))
    Dataset('data', nodes=3, edges=2, features=2, classes=0, splits=0)
    """
    options = ReadOptions(**tables, skip=skip, encoder=encoder)
    if not set(skip) <= {"label", "split", "questions"}:
        raise ValueError(f"skip must be a list of any of 'label', 'split' and 'questions', got {skip!r}")
    if isinstance(source, str | os.PathLike):
        with stage(f"reading {shown(Path(source).name)}"), reading(source):
            dataset = _read_path(source, options)
    else:
        _refuse_options(type(source).__name__, options)
        dataset = source if isinstance(source, Dataset) else pyg.from_pyg(source, options)
    if not options.reads_weights:
        dataset = replace(dataset, edge_weight=None)
    if "label" in skip:
        dataset = replace(dataset, y=None, class_names=[])
    if "split" in skip:
        dataset = replace(dataset, splits=[])
    if isinstance(source, Dataset):
        dataset = checked_dataset(dataset)
    if not options.nodes:  # A node table has chosen its columns already.
        # A prepared table's column may have become several features, such as one for each category.
        spread = {column.name: column.feature_names for column in dataset.table_columns}
        wanted = options.features and [
            each for name in options.features for each in spread.get(name) or [name]
        ]
        dataset = align_features(dataset, wanted)
    if encoder is not None:
        dataset = encoder.apply(dataset, options.nodes or dataset.name, options.ignore or ())
    if (y := dataset.y) is not None and y.min(initial=0) < 0:
        # A node without a label can be neither trained on nor scored, whatever its split says.
        splits = [Split(*(part[y[part] >= 0] for part in split)) for split in dataset.splits]
        dataset = replace(dataset, splits=splits)
    return dataset


def name_of_file(source: Any) -> str | None:
    """The name that a data set gets from its file, or None if `source` is no file."""
    is_file = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file()
    return uncompressed_name(Path(source)).stem if is_file else None


def _read_path(source: Any, options: ReadOptions) -> Dataset:
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str) or pyg.public_key(source) not in pyg.PUBLIC:
            names = f", nor one of the public data sets {', '.join(sorted(pyg.PUBLIC))}"
            raise DataError(f"{source}: no such file or folder{'' if path.suffix else names}")
        _refuse_options(source, options)
        return pyg.load_public(pyg.public_key(source))
    if path.is_dir() and not (path / MANIFEST).exists():
        return _read_folder(path, options)
    if path.is_dir() or path.suffix.lower() == ".npz":
        _refuse_options(path, options)
        return open_prepared(path) if path.is_dir() else read_npz(path, options)
    return _read_tables(path, options)


def _read_folder(folder: Path, options: ReadOptions) -> Dataset:
    from fastfagcn.data import folders

    if (folder / folders.GEOM_GCN_EDGES).exists():
        _refuse_options(folder, options)
        return folders.read_geom_gcn(folder, options)
    found = folders.musae_edges(folder)
    if len(found) > 1:
        raise DataError(
            f"{folder}: holds several graphs ({some_of([path.name for path in found])}); "
            "name one, with its JSON file as the node table"
        )
    if not found:
        raise DataError(
            f"{folder}: is not a Geom-GCN, MUSAE or prepared folder; name the edge list and the node table"
        )
    _refuse_options(folder, options, "label", "categorical", "unlabelled")
    return folders.read_musae(found[0], options)


def _read_tables(path: Path, options: ReadOptions) -> Dataset:
    from fastfagcn.data import folders
    from fastfagcn.data.edge_list import read_edge_list
    from fastfagcn.data.matrix_market import read_matrix_market
    from fastfagcn.data.node_table import read_with_nodes

    nodes = None if options.nodes is None else Path(options.nodes).expanduser()
    if nodes and (lists := folders.musae_features(path)) and nodes.resolve() == lists.resolve():
        return folders.read_musae(path, options)
    for file in filter(None, (path, nodes)):
        suffix = uncompressed_name(file).suffix.lower()
        if suffix in _PICKLES:
            raise DataError(f"{file}: pickles can run code and are never loaded; save it as .npz or tables")
        if suffix in _UNSUPPORTED:
            raise DataError(f"{file}: {suffix} files cannot be read; save it as CSV, TSV or Parquet")
    reader = read_matrix_market if uncompressed_name(path).suffix.lower() == ".mtx" else read_edge_list
    if nodes is None:
        _refuse_options(path, options, "ends", "weight", reason="has no node table (--nodes)")
        return reader(path, options, None)
    return read_with_nodes(nodes, partial(reader, path, options), options)


def _refuse_options(
    source: object, options: ReadOptions, *allowed: str, reason: str = "brings its own nodes and labels"
) -> None:
    for name, value in options.given().items():
        if name not in (*allowed, "features") and (name, value) != ("weight", "none"):
            raise DataError(f"{source}: {reason}, and takes no --{name}")
