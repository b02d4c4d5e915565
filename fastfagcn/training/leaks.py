"""Refuses a feature that is the label under another name: a model would learn nothing else."""

import numpy as np

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.errors import some_of
from fastfagcn.data.options import TableOptions

# In fewer labelled rows than this, a column may follow the label by chance.
_MIN_ROWS = 20


def refuse_copies_of_the_label(dataset: Dataset, tables: TableOptions) -> None:
    """Only a table's columns are judged, and not those that the user has listed as the features."""
    x, y = dataset.x, dataset.y
    if not isinstance(x, np.ndarray) or y is None or tables.features is not None:
        return
    labelled, copies, stop = np.flatnonzero(y >= 0), [], 0
    if len(labelled) < _MIN_ROWS or not np.ptp(y[labelled]):
        return
    # A few rows clear nearly every column, so the features are seldom read in full.
    few = labelled[:: len(labelled) // _MIN_ROWS]
    for column in dataset.columns:
        start, stop = stop, stop + len(column.feature_names)
        if start < stop and all(_is_copy(x[rows, start:stop], y[rows]) for rows in (few, labelled)):
            copies.append(column.name)
    if copies:
        raise DataError(
            f"{tables.nodes or dataset.name}, column {some_of(copies)}: is a copy of the label, and would "
            "give the answer away; leave it out with --ignore, or insist on it with --features"
        )


def _is_copy(features: np.ndarray, y: np.ndarray) -> bool:
    """Whether all rows of a class have the same features, and no two classes do."""
    _, first_rows, classes = np.unique(y, return_index=True, return_inverse=True)
    of_class = features[first_rows]
    return bool((of_class[classes] == features).all()) and len(np.unique(of_class, axis=0)) == len(of_class)
