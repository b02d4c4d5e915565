"""Reads the folders in which Geom-GCN and MUSAE publish their graphs."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fastfagcn.data import arrays
from fastfagcn.data.alignment import find_columns
from fastfagcn.data.dataset import MAX_COUNT, Dataset
from fastfagcn.data.edge_list import read_edge_list
from fastfagcn.data.errors import DataError, shown, some_of
from fastfagcn.data.ids import Nodes, as_integers, node_ids
from fastfagcn.data.labels import add_labels
from fastfagcn.data.node_layout import read_node_table
from fastfagcn.data.npz import Archive
from fastfagcn.data.numeric import PLAIN
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.prepared import read_json
from fastfagcn.data.table import Table, first, matches

GEOM_GCN_EDGES = "out1_graph_edges.txt"
GEOM_GCN_NODES = "out1_node_feature_label.txt"

_MUSAE_LABELS = ("label", "mature", "mltarget", "pagetype", "target")


def read_geom_gcn(folder: Path, options: ReadOptions) -> Dataset:
    """An edge file, a node file, and any number of files named like texas_split_0.6_0.2_0.npz."""
    table = read_node_table(folder / GEOM_GCN_NODES)
    if len(table.names) != 3:
        raise DataError(
            f"{table.path}: needs the columns node_id, feature and label, not {some_of(table.names)}"
        )
    table, ids = _in_id_order(table, 0)
    graph = read_edge_list(folder / GEOM_GCN_EDGES, options, Nodes(table.path, ids))
    add_labels(graph, table, 2, options)
    for path in sorted(folder.glob("*_split_*.npz"), key=lambda path: (len(path.name), path.name)):
        with Archive(path) as archive:
            graph.splits += archive.splits(len(ids))
    return replace(graph, name=folder.resolve().name, x=_geom_gcn_features(table))


def musae_edges(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*edges.csv") if musae_targets(path).exists())


def musae_targets(edges: Path) -> Path:
    return edges.with_name(f"{_musae_stem(edges)}target.csv")


def musae_features(edges: Path) -> Path | None:
    stem = _musae_stem(edges)
    paths = (edges.with_name(name) for name in (f"{stem}features.json", f"{stem.rstrip('_')}.json"))
    return next(filter(Path.exists, paths), None)


def read_musae(edges: Path, options: ReadOptions) -> Dataset:
    """NAME_edges.csv, NAME_target.csv, and a JSON file that lists the features that each node has."""
    # In the Twitch graphs, "id" is the account, and "new_id" is the number that the edges use.
    id_keys = ("newid", "id")
    table = read_node_table(musae_targets(edges), id_keys)
    table, ids = _in_id_order(table, table.find(id_keys) or 0)
    dataset, column = read_edge_list(edges, options, Nodes(table.path, ids)), table.find(_MUSAE_LABELS)
    if options.label is not None:
        [column] = find_columns(table.path, table.names, [options.label])
    if column is not None:
        dataset.notes.append(f"nodes: label {shown(table.names[column])}; the features are the JSON file's")
        add_labels(dataset, table, column, options)
    path = musae_features(edges) or edges.with_name(f"{_musae_stem(edges)}features.json")
    name = _musae_stem(edges).rstrip("_") or edges.resolve().parent.name
    return replace(dataset, name=name, x=_musae_features(path, ids))


def _musae_stem(edges: Path) -> str:
    return edges.name.removesuffix("edges.csv")


def _in_id_order(table: Table, column: int) -> tuple[Table, pa.Array]:
    ids = node_ids(table, column)
    numbers = as_integers(ids)
    order = np.arange(len(ids)) if numbers is None else np.argsort(numbers)
    return table.take(order), ids.take(order)


def _geom_gcn_features(table: Table) -> sparse.csr_array:
    """Each cell lists either all values or, if the header gives their number, the positions of the ones."""
    amount = re.search(r"feature_amount:(\d{1,9})", table.names[1])
    lists = pc.split_pattern(table.text(1).combine_chunks(), ",")
    cells, offsets = lists.values, np.asarray(lists.offsets)

    def check(valid: np.ndarray, kind: str) -> None:
        if (cell := first(~valid)) is not None:
            row = int(offsets.searchsorted(cell, "right")) - 1
            raise table.error(row, 1, f"value {cell - offsets[row] + 1}, {shown(cells[cell])}, is not {kind}")

    if amount:
        check(matches(cells, r"^\d{1,9}$"), "a feature's position")
        return _ones_at(np.asarray(cells.cast(pa.int32())), offsets, int(amount[1]) + 1)
    check(matches(cells, f"^{PLAIN}$"), "a number")
    values, lengths = np.asarray(cells.cast(pa.float32())), np.diff(offsets)
    check(np.isfinite(values), "finite")
    if (row := first(lengths != lengths[0])) is not None:
        raise table.error(row, 1, f"has {lengths[row]} values, but {table.place(0)} has {lengths[0]}")
    return sparse.csr_array(values.reshape(len(table), -1))


def _musae_features(path: Path, ids: pa.Array) -> sparse.csr_array:
    lists = read_json(path)
    if not isinstance(lists, dict):
        raise DataError(f"{path}: must map each node's id to a list of features")
    rows: list[Any] = [lists.get(node) for node in ids.to_pylist()]
    for node, row in zip(ids, rows, strict=True):
        if not isinstance(row, list) or not all(type(k) is int and 0 <= k < MAX_COUNT for k in row):
            raise DataError(
                f"{path}: the features of node {shown(node)} are missing or not a list of positions"
            )
    if unknown := lists.keys() - set(ids.to_pylist()):
        raise DataError(f"{path}: node {shown(min(unknown))} is not among the targets")
    positions = np.array([position for row in rows for position in row], np.int32)
    return _ones_at(positions, np.cumsum([0, *map(len, rows)], dtype=np.int32), 0)


def _ones_at(positions: np.ndarray, offsets: np.ndarray, least_width: int) -> sparse.csr_array:
    shape = len(offsets) - 1, max(least_width, int(positions.max(initial=-1)) + 1)
    x = arrays.as_csr("features", np.ones(len(positions)), positions.copy(), offsets.copy(), shape)
    x.sum_duplicates()
    x.data[:] = 1
    return x
