"""The prepared form of a data set: a folder of .npy files that opens memory-mapped."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastfagcn.data import arrays
from fastfagcn.data.atomic import replacing
from fastfagcn.data.dataset import Column, Dataset, Split
from fastfagcn.data.errors import DataError, reading, shown
from fastfagcn.progress import stage

MANIFEST = "dataset.json"
VERSION = 2

_FORMAT = "fastfagcn-dataset"
_FIELDS: dict[str, Any] = {
    "name": str,
    "num_nodes": int,
    "num_edges": int,
    "num_features": int,
    "num_splits": int,
    "features": str | None,
    "has_labels": bool,
    "has_ids": bool,
    "class_names": list,
    "feature_names": list | None,
    "has_weights": bool,
    "columns": list,
    "notes": list,
}
_ABSENT_IN_VERSION_1: dict[str, Any] = {"has_weights": False, "columns": [], "notes": []}


def save_dataset(dataset: Dataset, folder: str | Path) -> None:
    """Write `dataset` to a new or empty folder, which `load_dataset` opens without reading the features.

    The folder appears only when it is complete. Dense features are copied a block at a time,
    so `dataset.x` may be a `numpy.memmap` larger than memory.
    """
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DataError(f"{folder}: already exists; remove it or choose another name")
    num_nodes, x = arrays.as_count("num_nodes", dataset.num_nodes), dataset.x
    manifest = {
        "format": _FORMAT,
        "version": VERSION,
        "name": dataset.name,
        "num_nodes": num_nodes,
        "num_edges": dataset.num_edges,
        "num_features": dataset.num_features,
        "num_splits": len(dataset.splits),
        "features": None if x is None else "csr" if sparse.issparse(x) else "dense",
        "has_labels": dataset.y is not None,
        "has_ids": dataset.ids is not None,
        "class_names": list(dataset.class_names),
        "feature_names": None if dataset.feature_names is None else list(dataset.feature_names),
        "has_weights": dataset.edge_weight is not None,
        "columns": list(map(vars, dataset.columns)),
        "notes": dataset.notes,
    }
    with stage(f"writing {shown(folder.name)}"), replacing(folder) as draft:
        draft.mkdir()
        np.save(draft / "edge_index.npy", arrays.as_edge_index("edge_index", dataset.edge_index, num_nodes))
        if dataset.edge_weight is not None:
            np.save(draft / "edge_weight.npy", np.asarray(dataset.edge_weight, np.float32).ravel())
        if sparse.issparse(x):
            matrix: Any = arrays.as_features("x", x, num_nodes)
            for part in ("data", "indices", "indptr"):
                np.save(draft / f"x_{part}.npy", getattr(matrix, part))
        elif x is not None:
            _save_blocks(draft / "x.npy", x.shape, arrays.feature_blocks("x", x))
        if dataset.y is not None:
            np.save(draft / "y.npy", arrays.as_labels("y", dataset.y, num_nodes))
        if dataset.ids is not None:
            (draft / "ids.json").write_text(json.dumps(list(map(str, dataset.ids))))
        for number, split in enumerate(dataset.splits):
            for part, nodes in arrays.as_split(f"splits[{number}]", split, num_nodes)._asdict().items():
                np.save(draft / f"split{number}_{part}.npy", nodes.astype(np.int64))
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        try:
            open_prepared(draft)
        except DataError as error:
            raise DataError(f"cannot save {str(error).replace(str(draft), str(folder))}") from None


def open_prepared(folder: Path) -> Dataset:
    """Map a prepared folder read-only. Everything is checked except the features' values."""
    manifest = _read_manifest(folder / MANIFEST)
    num_nodes = manifest["num_nodes"]
    shape = (num_nodes, manifest["num_features"])

    def mapped(name: str, shape: tuple[int, ...] | None, *dtypes: str) -> tuple[str, np.ndarray]:
        path = folder / f"{name}.npy"
        with reading(path):
            array = np.lib.format.open_memmap(path, mode="r")
        if array.dtype not in dtypes or array.shape != (shape or (array.size,)):
            raise DataError(
                f"{path}: holds {array.dtype} of shape {array.shape}, "
                f"but {MANIFEST} calls for {dtypes[0]} of shape {shape or '(any,)'}"
            )
        return str(path), array

    edge_index = arrays.as_indices(*mapped("edge_index", (2, manifest["num_edges"]), "int32"), num_nodes)
    x = y = ids = weights = None
    splits = []
    if manifest["has_weights"]:
        weights = arrays.as_weights(*mapped("edge_weight", None, "float32"), manifest["num_edges"])
    if manifest["features"] == "dense":
        x = mapped("x", shape, "float32")[1]
    elif manifest["features"] == "csr":
        indices, indptr = (mapped(name, None, "int32", "int64")[1] for name in ("x_indices", "x_indptr"))
        x = arrays.as_csr(str(folder / "x"), mapped("x_data", None, "float32")[1], indices, indptr, shape)
    if manifest["has_labels"]:
        y = arrays.as_labels(*mapped("y", (num_nodes,), "int64"), num_nodes, len(manifest["class_names"]))
    if manifest["has_ids"]:
        ids = _checked_names(str(folder / "ids.json"), read_json(folder / "ids.json"), num_nodes)
    for number in range(manifest["num_splits"]):
        parts = (mapped(f"split{number}_{part}", None, "int64") for part in Split._fields)
        splits.append(Split(*(arrays.as_indices(*part, num_nodes) for part in parts)))
    arrays.check_disjoint(str(folder), splits)
    names = manifest["class_names"], manifest["feature_names"]
    dataset = Dataset(manifest["name"], edge_index, num_nodes, x, y, ids, *names, splits, weights)
    dataset.columns, dataset.notes = manifest["columns"], list(map(str, manifest["notes"]))
    return dataset


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise DataError(f"{path}: was not written by save_dataset")
    if manifest.get("version") not in (1, VERSION):
        raise DataError(
            f"{path}: has format version {shown(manifest.get('version'))}; only 1 and {VERSION} can be read"
        )
    manifest = _ABSENT_IN_VERSION_1 | manifest
    for key, kind in _FIELDS.items():
        if key not in manifest or not isinstance(manifest[key], kind):
            raise DataError(f"{path}: {key} is missing or has the wrong type")
        if kind is int:
            arrays.as_count(f"{path}: {key}", manifest[key])
    if manifest["features"] not in (None, "dense", "csr"):
        raise DataError(f'{path}: features must be "dense", "csr" or null')
    _checked_names(f"{path}: class_names", manifest["class_names"], None)
    if manifest["feature_names"] is not None:
        _checked_names(f"{path}: feature_names", manifest["feature_names"], manifest["num_features"])
    try:
        manifest["columns"] = [Column(**column) for column in manifest["columns"]]
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: its columns are damaged ({error})") from None
    return manifest


def _checked_names(where: str, names: Any, count: int | None) -> np.ndarray:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DataError(f"{where} must be a list of strings")
    return arrays.as_names(where, np.array(names, dtype=object), count)


def _save_blocks(path: Path, shape: tuple[int, ...], blocks: Iterable[np.ndarray]) -> None:
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for block in blocks:
            block.tofile(file)
