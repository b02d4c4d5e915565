"""Checks that turn arrays from any source into a `Dataset`.

Each takes `where`, the file and key to name in a message.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fastfagcn.data.dataset import MAX_COUNT, UNLABELLED, Dataset, Split
from fastfagcn.data.errors import DataError, check_room, reading, shown

MAX_CLASSES = 1 << 20
MAX_SPLITS = 10_000
WEIGHT_ADVICE = "an edge weight must be finite and not negative; --weight none counts all edges alike"
_BLOCK_VALUES = 1 << 22


def row_blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Slices of a few million values each, with their first rows, to keep temporaries small."""
    step = max(1, _BLOCK_VALUES // max(1, array[:1].size))
    for start in range(0, len(array), step):
        yield start, array[start : start + step]


def sample_size(dataset: Dataset) -> int:
    """How many nodes to look at in order to judge the features, which may be larger than memory."""
    return min(10_000, max(500, _BLOCK_VALUES // max(dataset.num_features, 1)))


def sample_rows(dataset: Dataset) -> np.ndarray:
    count = min(dataset.num_nodes, sample_size(dataset))
    return np.sort(np.random.default_rng(0).choice(dataset.num_nodes, count, replace=False))


def as_count(where: str, value: Any) -> int:
    value = np.asarray(value)
    if value.size != 1 or value.dtype.kind not in "iu" or not 0 <= value.item() <= MAX_COUNT:
        raise DataError(f"{where} must be one whole number from 0 to {MAX_COUNT}, got {value}")
    return int(value.item())


def as_indices(where: str, values: np.ndarray, limit: int, minimum: int = 0) -> np.ndarray:
    """`values` as they are, once they are known to be whole numbers in [minimum, limit)."""
    if values.size == 0:
        return values
    if values.dtype.kind not in "iub":
        raise DataError(f"{where} must hold whole numbers, got {values.dtype}")
    if values.min() < minimum or values.max() >= limit:
        place = np.unravel_index(np.argmax((values < minimum) | (values >= limit)), values.shape)
        raise DataError(
            f"{where}[{', '.join(map(str, place))}] is {values[place]}, outside {minimum} to {limit - 1}"
        )
    return values


def as_edge_index(where: str, edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.shape[1] > MAX_COUNT:
        raise DataError(f"{where} must have shape (2, edges), with under 2**31 edges, got {edge_index.shape}")
    return np.require(as_indices(where, edge_index, num_nodes), np.int32, "C")


def as_weights(where: str, weights: np.ndarray, num_edges: int) -> np.ndarray | None:
    """float32 edge weights, or None if all are 1."""
    if weights.shape not in ((num_edges,), (num_edges, 1)):
        raise DataError(
            f"{where} must hold one weight for each of the {num_edges} edges, got {weights.shape}"
        )
    _check_numeric(where, weights)
    weights = np.ascontiguousarray(_as_float32(weights)).reshape(num_edges)
    for edge in np.flatnonzero(unusable_weights(weights))[:1]:
        raise DataError(f"{where}[{edge}] is {weights[edge]}; {WEIGHT_ADVICE}")
    return None if (weights == 1).all() else weights


def unusable_weights(weights: np.ndarray) -> np.ndarray:
    """Models divide by sums of weights, or by their roots, so a negative one has no meaning."""
    return ~(np.isfinite(_as_float32(weights)) & (weights >= 0))


def as_csr(
    where: str, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: Sequence[int] | np.ndarray
) -> sparse.csr_array:
    """A CSR matrix with checked indices, since SciPy's routines read wherever they point."""
    if np.shape(shape) != (2,):
        raise DataError(f"{where}_shape must be two numbers, got {shape}")
    rows, columns = (as_count(f"{where}_shape", size) for size in shape)
    if indptr.shape != (rows + 1,) or data.ndim != 1 or data.shape != indices.shape:
        raise DataError(
            f"{where}: data {data.shape}, indices {indices.shape} and indptr {indptr.shape} "
            f"do not describe a CSR matrix of {rows} rows"
        )
    _check_numeric(f"{where}_data", data)
    as_indices(f"{where}_indices", indices, columns)
    as_indices(f"{where}_indptr", indptr, len(data) + 1)
    if indptr[0] != 0 or indptr[-1] != len(data) or (indptr[1:] < indptr[:-1]).any():
        raise DataError(f"{where}_indptr must rise from 0 to {len(data)}")
    return sparse.csr_array((_as_float32(data), indices, indptr), shape=(rows, columns))


def as_features(where: str, x: np.ndarray | sparse.sparray, num_nodes: int) -> np.ndarray | sparse.csr_array:
    """Finite float32 features; sparse ones as CSR with sorted, distinct columns."""
    if x.ndim == 1:
        x = x.reshape(-1, 1)
    if x.ndim != 2 or x.shape[0] != num_nodes:
        raise DataError(f"{where} must have one row for each of the {num_nodes} nodes, got shape {x.shape}")
    _check_numeric(where, x)
    if isinstance(x, np.ndarray):
        if x.dtype != np.float32:
            check_room(where, 4 * x.size)
        x = np.ascontiguousarray(_as_float32(x))
        for _ in feature_blocks(where, x):
            pass
        return x
    x = sparse.csr_array(_as_float32(x))
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    for entry in np.flatnonzero(~np.isfinite(x.data))[:1]:
        raise _not_finite(where, x.indptr.searchsorted(entry, "right") - 1, x.indices[entry], x.data[entry])
    return x


def feature_blocks(where: str, x: np.ndarray) -> Iterator[np.ndarray]:
    """Dense features as float32 blocks of rows, each checked to be finite."""
    _check_numeric(where, x)
    for start, block in row_blocks(x):
        block = _as_float32(block)
        if not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            raise _not_finite(where, start + row, column, block[row, column])
        yield block


def as_labels(where: str, y: np.ndarray, num_nodes: int, num_classes: int = MAX_CLASSES) -> np.ndarray:
    """int64 classes. NaN, as in the Open Graph Benchmark, means unlabelled, like -1."""
    if y.shape not in ((num_nodes,), (num_nodes, 1)):
        raise DataError(f"{where} must hold one class for each of the {num_nodes} nodes, got shape {y.shape}")
    y = y.reshape(num_nodes)
    if y.dtype.kind == "f":
        y = np.where(np.isnan(y), UNLABELLED, y)
        for node in np.flatnonzero((y != np.rint(y)) | (np.abs(y) > MAX_COUNT))[:1]:
            raise DataError(f"{where}[{node}] is {y[node]}, which is a quantity, not a class")
        y = y.astype(np.int64)
    return as_indices(where, y, num_classes, UNLABELLED).astype(np.int64, copy=False)


def as_names(where: str, names: np.ndarray, count: int | None = None) -> np.ndarray:
    """Distinct texts, as an object array."""
    if names.ndim != 1 or count not in (None, len(names)):
        raise DataError(f"{where} must list {count or 'the'} names, got shape {names.shape}")
    if names.dtype != object:
        with reading(where):
            names = names.astype(str).astype(object)
    seen: dict[str, int] = {}
    for place, name in enumerate(names):
        if seen.setdefault(name, place) != place:
            raise DataError(f"{where}[{place}] repeats {shown(name)}, which is entry {seen[name]}")
    return names


def find_splits(
    where: str, stored: Callable[[str], np.ndarray], keys: Collection[str], num_nodes: int
) -> list[Split]:
    """The splits that are `stored` under keys such as train_mask, valid_idx and idx_test."""
    masks: list[np.ndarray | None] = []
    for part in Split._fields:
        pattern = rf"{part}(ing|id|idation)?_(masks?|idx|ids|index|indices|nodes)|idx_{part}(id)?"
        found = [key for key in keys if re.fullmatch(pattern, key)]
        key = min(found, key=lambda key: ("mask" not in key, key), default="")
        masks.append(mask := stored(key) if key else None)
        if mask is not None and "mask" not in key and mask.dtype != bool:
            rows = np.atleast_2d(as_indices(f"{where}: {key}", mask, num_nodes)).astype(np.int64)
            check_room(f"{where}: {key}", len(rows) * num_nodes)
            masks[-1] = chosen = np.zeros((len(rows), num_nodes), bool)
            np.put_along_axis(chosen, rows, True, axis=1)
    return _splits_from_masks(where, masks, num_nodes)


def _splits_from_masks(where: str, masks: Sequence[np.ndarray | None], num_nodes: int) -> list[Split]:
    """Splits from training, validation and test masks of shape (n,), (splits, n) or (n, splits).

    An absent mask selects no node, and a training mask alone is no split.
    """
    if all(mask is None for mask in masks[1:]):
        return []
    parts = []
    for name, mask in zip(Split._fields, masks, strict=True):
        if mask is None:
            parts.append([np.empty(0, np.int64)])
            continue
        if mask.ndim not in (1, 2) or num_nodes not in mask.shape:
            raise DataError(f"{where}: the {name} mask has shape {mask.shape}, for {num_nodes} nodes")
        rows = np.atleast_2d(mask if mask.shape[-1] == num_nodes else mask.T)
        if len(rows) > MAX_SPLITS:
            raise DataError(
                f"{where}: the {name} mask has {len(rows)} splits, over the limit of {MAX_SPLITS}"
            )
        _check_numeric(f"{where}: the {name} mask", mask)
        if not ((mask == 0) | (mask == 1)).all():
            raise DataError(f"{where}: the {name} mask holds values other than 0 and 1")
        check_room(f"{where}: the {name} mask", 8 * int(np.count_nonzero(mask)))
        parts.append(list(map(np.flatnonzero, rows)))
    if len(counts := set(map(len, parts)) - {1}) > 1:
        raise DataError(f"{where}: the masks hold different numbers of splits, {list(map(len, parts))}")
    # Some data sets pair many training masks with one test mask.
    splits = [Split(*(part[k % len(part)] for part in parts)) for k in range(max(counts, default=1))]
    check_disjoint(where, splits)
    return splits


def check_disjoint(where: str, splits: Sequence[Split]) -> None:
    for number, split in enumerate(splits):
        uses = np.bincount(np.concatenate(split))
        if uses.max(initial=0) > 1:
            raise DataError(f"{where}: node {uses.argmax()} is in two parts of split {number}")


def checked_dataset(dataset: Dataset) -> Dataset:
    """A data set that was built by hand, in the types that training needs.

    Features that already have their type are not read, as they may be larger than memory.
    """
    where, x, y = dataset.name, dataset.x, dataset.y
    num_nodes = as_count(f"{where}: num_nodes", dataset.num_nodes)
    as_edge_index(f"{where}: edge_index", dataset.edge_index, num_nodes)
    is_ready = isinstance(x, np.ndarray | sparse.csr_array) and x.dtype == np.float32
    if x is not None and not (is_ready and x.shape[:-1] == (num_nodes,)):
        x = as_features(f"{where}: x", x if sparse.issparse(x) else np.asarray(x), num_nodes)
    if y is not None:
        y = as_labels(f"{where}: y", np.asarray(y), num_nodes, dataset.num_classes)
    if dataset.ids is not None and (
        len(dataset.ids) != num_nodes or not all(isinstance(text, str) for text in dataset.ids)
    ):
        raise DataError(f"{where}: ids must hold a text for each of the {num_nodes} nodes")
    splits = [as_split(f"{where}: splits[{k}]", split, num_nodes) for k, split in enumerate(dataset.splits)]
    check_disjoint(where, splits)
    if (weights := dataset.edge_weight) is not None:
        weights = as_weights(f"{where}: edge_weight", np.asarray(weights), dataset.num_edges)
    return replace(dataset, x=x, y=y, splits=splits, edge_weight=weights)


def as_split(where: str, split: Split, num_nodes: int) -> Split:
    parts = []
    for name, nodes in zip(Split._fields, map(np.asarray, split), strict=True):
        if nodes.ndim != 1 or nodes.dtype == bool:
            raise DataError(f"{where}.{name} must list node numbers; numpy.flatnonzero gives those of a mask")
        parts.append(as_indices(f"{where}.{name}", nodes, num_nodes) if len(nodes) else np.empty(0, np.int64))
    return Split(*parts)


def _check_numeric(where: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "fiub":
        raise DataError(f"{where} must hold real numbers, got {values.dtype}")


def _as_float32(values: Any) -> Any:
    # An overflow becomes infinite, and is then reported with its place.
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def _not_finite(where: str, row: int, column: int, value: float) -> DataError:
    return DataError(f"{where}[{row}, {column}] is {value}; features must be finite in float32")
