"""Refuses a table's feature that is really the label or the split under another name."""

import re

import numpy as np

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.dataset import Column
from fastfagcn.data.errors import some_of
from fastfagcn.data.labels import PARTS
from fastfagcn.data.options import TableOptions
from fastfagcn.data.table import name_key

# In fewer labelled rows than this, a column may follow the label by chance.
_MIN_ROWS = 20
_AROUND_A_PART = re.compile("^(is|in)|(mask|set)$")  # as in "is_train" and "test_mask"


def refuse_false_features(dataset: Dataset, tables: TableOptions) -> None:
    """Only a table's columns are judged, and not those that the user has listed as the features."""
    if tables.features is not None:
        return
    for names, fault in (
        (_copies_of_the_label(dataset), "is a copy of the label, and would give the answer away;"),
        (_spellings_of_a_split(dataset), "looks like a split; give that as one column named 'split', or"),
    ):
        if names:
            raise DataError(
                f"{tables.nodes or dataset.name}, column {some_of(names)}: {fault} "
                "leave it out with --ignore, or insist on it with --features"
            )


def _spellings_of_a_split(dataset: Dataset) -> list[str]:
    """A column whose cells are the names of the parts, or else a column named for each part."""
    used = [column for column in dataset.columns if column.feature_names]
    for column in used:
        parts = {PARTS.get(cell) for cell in column.categories or ()} - {-1}
        if None not in parts and parts > {0}:
            return [column.name]
    named = {column.name: PARTS.get(_AROUND_A_PART.sub("", name_key(column.name)), -1) for column in used}
    masks = {name: part for name, part in named.items() if part >= 0}
    return list(masks) if set(masks.values()) > {0} else []


def _copies_of_the_label(dataset: Dataset) -> list[str]:
    x, y = dataset.x, dataset.y
    if not isinstance(x, np.ndarray) or y is None:
        return []
    labelled, stop = np.flatnonzero(y >= 0), 0
    if len(labelled) < _MIN_ROWS or not np.ptp(y[labelled]):
        return []
    # A few rows clear nearly every column, so the features are seldom read in full.
    few, count = labelled[:: len(labelled) // _MIN_ROWS], len(np.unique(y[labelled]))
    by_class: dict[str, np.ndarray] = {}
    for column in dataset.columns:
        start, stop = stop, stop + len(column.feature_names)
        for gap in (None, *_gap_features(column)) if start < stop else ():
            if _of_each_class(x[few, start:stop], y[few], gap) is None:
                continue
            values = _of_each_class(x[labelled, start:stop], y[labelled], gap, _MIN_ROWS)
            if values is not None and len(values) == count and np.ptp(values, axis=0).any():
                by_class[column.name] = values
    # Columns may tell the classes apart only together, as those of a one-hot label do.
    are_copies = by_class and len(np.unique(np.hstack(list(by_class.values())), axis=0)) == count
    return list(by_class) if are_copies else []


def _gap_features(column: Column) -> list[int]:
    """Which of the column's features is 1 in its gaps, if any is."""
    return [1] if column.marks_gaps else [k for k, name in enumerate(column.categories or ()) if not name]


def _of_each_class(features: np.ndarray, y: np.ndarray, gap: int | None, least: int = 0) -> np.ndarray | None:
    """Each class's features, if all its rows have the same. Rows with the feature `gap` do not count."""
    if gap is not None:
        features, y = features[features[:, gap] == 0], y[features[:, gap] == 0]
    _, first_rows, classes = np.unique(y, return_index=True, return_inverse=True)
    of_class = features[first_rows]
    return of_class if len(y) >= least and (of_class[classes] == features).all() else None
