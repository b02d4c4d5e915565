"""The three .npz layouts: PyG's key names, Platonov et al.'s and Shchur et al.'s."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from scipy import sparse

from fastfagcn.data import arrays
from fastfagcn.data.dataset import MAX_COUNT, Dataset, Split
from fastfagcn.data.edges import both_directions
from fastfagcn.data.errors import DataError, check_room, reading, some_of
from fastfagcn.data.options import ReadOptions


class Archive(NpzFile):
    """The arrays of an .npz file, read one by one, so that pickled entries that nobody needs do no harm."""

    def __init__(self, path: Path) -> None:
        self.path, self._bytes_read, self.keys_read = path, 0, set[str]()
        with reading(path):
            super().__init__(path, allow_pickle=False)  # type: ignore[arg-type]

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self.files:
            raise DataError(f"{self.path}: has no array {key!r}; it holds {self.files}")
        assert self.zip is not None
        self.keys_read.add(key)
        entries = (entry for entry in self.zip.infolist() if entry.filename.removesuffix(".npy") == key)
        self._bytes_read += max(entry.file_size for entry in entries)
        check_room(self.place(key), self._bytes_read)
        with reading(self.place(key)):
            try:
                return np.asarray(super().__getitem__(key))
            except RuntimeError as error:  # How zipfile reports an encrypted entry.
                raise ValueError(error) from error
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise DataError(
                    f"{self.place(key)} holds pickled objects, which are never loaded; "
                    "save it as numbers, or as text with .astype(str)"
                ) from None

    def place(self, key: str) -> str:
        return f"{self.path}: {key}"

    def first(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self), None)

    def csr(self, prefix: str) -> sparse.csr_array:
        parts = (self[f"{prefix}_{part}"] for part in ("data", "indices", "indptr", "shape"))
        return arrays.as_csr(self.place(prefix), *parts)

    def splits(self, num_nodes: int) -> list[Split]:
        return arrays.find_splits(str(self.path), self.__getitem__, self.files, num_nodes)


def read_npz(path: Path, options: ReadOptions) -> Dataset:
    with Archive(path) as archive:
        x_key = archive.first("x", "node_features", "attr_matrix", "x_data", "attr_data")
        y_key = None if "label" in options.skip else archive.first("y", "node_labels", "labels")
        x = y = ids = None
        if x_key:
            x = archive.csr(x_key.removesuffix("_data")) if x_key.endswith("_data") else archive[x_key]
        if y_key:
            y = archive[y_key]
        rows = next((values.shape[0] for values in (x, y) if values is not None and values.ndim), None)
        graph = _read_edges(archive, rows, options.reads_weights)
        num_nodes = graph.num_nodes

        class_names = []
        if "class_names" in archive and "label" not in options.skip:
            class_names = list(arrays.as_names(archive.place("class_names"), archive["class_names"]))
        if "node_names" in archive:
            ids = arrays.as_names(archive.place("node_names"), archive["node_names"], num_nodes)
        if x_key and x is not None:
            x = arrays.as_features(archive.place(x_key.removesuffix("_data")), x, num_nodes)
        if y_key and y is not None:
            y = arrays.as_labels(archive.place(y_key), y, num_nodes, len(class_names) or arrays.MAX_CLASSES)
        graph.splits = [] if "split" in options.skip else archive.splits(num_nodes)
        if unread := sorted(set(archive.files) - archive.keys_read):
            graph.notes.append(f"left out: {some_of(unread)}")
        return replace(graph, name=path.stem, x=x, y=y, ids=ids, class_names=class_names)


def _read_edges(archive: Archive, num_nodes: int | None, reads_weights: bool) -> Dataset:
    key = archive.first("edges", "adj_data") if "edge_index" not in archive else None
    if key == "adj_data":
        return graph_of_adjacency(archive.place("adj"), archive.csr("adj"), reads_weights)
    where = archive.place(key or "edge_index")
    edge_index = archive["edges"].T if key else archive["edge_index"]
    if "num_nodes" in archive:
        num_nodes = arrays.as_count(archive.place("num_nodes"), archive["num_nodes"])
    elif num_nodes is None:
        num_nodes = int(arrays.as_indices(where, edge_index, MAX_COUNT).max()) + 1 if edge_index.size else 0
    edge_index = arrays.as_edge_index(where + (".T" if key else ""), edge_index, num_nodes)
    weights = None
    if reads_weights and (weight_key := archive.first("edge_weight", "edge_weights")):
        weights = arrays.as_weights(archive.place(weight_key), archive[weight_key], edge_index.shape[1])
    # Platonov et al. list an undirected edge once, and tell their directed graphs only by the file's name.
    if key and "directed" not in archive.path.stem.split("_"):
        if weights is None:
            return Dataset("", both_directions(edge_index, num_nodes), num_nodes)
        links = edge_index[0] != edge_index[1]
        edge_index, weights = (
            np.hstack([edge_index, edge_index[::-1, links]]),
            np.append(weights, weights[links]),
        )
    return Dataset("", edge_index, num_nodes, edge_weight=weights)


def graph_of_adjacency(where: str, adjacency: sparse.sparray, reads_weights: bool) -> Dataset:
    """An edge i→j for each non-zero entry (i, j), which is its weight."""
    rows, columns = adjacency.shape
    if rows != columns:
        raise DataError(f"{where}: an adjacency matrix must be square, got {rows} x {columns}")
    num_nodes = arrays.as_count(f"{where}: the number of rows", rows)
    edge_index = arrays.as_edge_index(where, np.stack(adjacency.nonzero()), num_nodes)
    entries = adjacency.data[adjacency.data != 0]
    weights = arrays.as_weights(f"{where}: entries", entries, len(entries)) if reads_weights else None
    return Dataset("", edge_index, num_nodes, edge_weight=weights)
