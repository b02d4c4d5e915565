"""Refuses a feature that is the label under another name: a model would learn nothing else."""

import numpy as np

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.dataset import Column
from fastfagcn.data.errors import some_of
from fastfagcn.data.options import TableOptions

# In fewer labelled rows than this, a column may follow the label by chance.
_MIN_ROWS = 20


def refuse_copies_of_the_label(dataset: Dataset, tables: TableOptions) -> None:
    """Only a table's columns are judged, and not those that the user has listed as the features."""
    x, y = dataset.x, dataset.y
    if not isinstance(x, np.ndarray) or y is None or tables.features is not None:
        return
    labelled, stop = np.flatnonzero(y >= 0), 0
    if len(labelled) < _MIN_ROWS or not np.ptp(y[labelled]):
        return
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
    if by_class and len(np.unique(np.hstack(list(by_class.values())), axis=0)) == count:
        raise DataError(
            f"{tables.nodes or dataset.name}, column {some_of(list(by_class))}: is a copy of the label, and "
            "would give the answer away; leave it out with --ignore, or insist on it with --features"
        )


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
