"""Refuses a column of a node table that gives away the label or the split."""

import re

import numpy as np

from fastfagcn.data.arrays import sample_size
from fastfagcn.data.dataset import Dataset
from fastfagcn.data.encoder import Categories, Cells, Encoder
from fastfagcn.data.errors import DataError, some_of
from fastfagcn.data.labels import PARTS
from fastfagcn.data.options import TableOptions
from fastfagcn.data.table import name_key

# In fewer labelled rows than this, a column may have one value for each class by chance.
_MIN_ROWS = 20
# A column that is only a strong feature can keep the classes apart by luck, unless the smaller ones have
# this many rows.
_MIN_ROWS_APART = 100
_AROUND_A_PART = re.compile("^(is|in|for)|(mask|set|split|flag)$")  # as in "is_train" and "test_mask"


def refuse_leaks(dataset: Dataset, options: TableOptions) -> None:
    """Only a table's columns are judged, and not those that the user has listed as the features."""
    if options.features is not None or not dataset.table_columns or dataset.x is None or dataset.y is None:
        return
    y, x, encoder = dataset.y, dataset.x, Encoder.of(dataset)
    # A column may hold the labels of the training rows alone, so those are also judged by themselves.
    of_training = [np.where(np.isin(np.arange(len(y)), split.train), y, -1) for split in dataset.splits[:1]]
    leave_out = "leave it out with --ignore" if options.nodes else "read its table again with --ignore"
    for labels in (y, *of_training):
        rows = _rows_by_class(labels, sample_size(dataset))
        cells = encoder.cells(x[rows])
        for names, fault in (
            (_copies_of_the_label(cells, y[rows]), "is a copy of the label, or gives it away;"),
            (_spellings_of_a_split(cells), "looks like a split; give that as one column named 'split', or"),
        ):
            if names:
                where = f"{options.nodes or dataset.name}, column {some_of(names)}"
                raise DataError(f"{where}: {fault} {leave_out}, or insist on it with --features")


def _rows_by_class(y: np.ndarray, count: int) -> np.ndarray:
    """About `count` labelled rows at most, sorted by class, with rare classes in full."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(y >= 0))
    rows = rows[np.argsort(y[rows], kind="stable")]
    rank_in_class = np.arange(len(rows)) - y[rows].searchsorted(y[rows])
    return rows[rank_in_class < max(count // (y.max(initial=0) + 1), _MIN_ROWS)]


def _spellings_of_a_split(columns: dict[str, Cells]) -> list[str]:
    """A column whose cells are the names of the parts, or else the columns that are named after parts."""
    for name, cells in columns.items():
        parts = {PARTS.get(cell) for cell in cells.names} - {-1} if isinstance(cells, Categories) else set()
        if None not in parts and parts > {0}:
            return [name]
    named = {name: PARTS.get(_AROUND_A_PART.sub("", name_key(name)), -1) for name in columns}
    named = {name: part for name, part in named.items() if part >= 0}
    # A single yes-or-no column such as "is_train" or "is_test" gives the split away. "is_valid" alone does
    # not count, since it often means something else.
    has_flag = any(part != 1 and len(np.unique(_numbers(columns[name]))) == 2 for name, part in named.items())
    return list(named) if has_flag or set(named.values()) > {0} else []


def _copies_of_the_label(columns: dict[str, Cells], y: np.ndarray) -> list[str]:
    """The columns that tell every class from every other: alone, or together as a one-hot label does."""
    y, found = np.unique(y, return_inverse=True)[1], []
    for name, cells in columns.items():
        numbers = _numbers(cells)
        gaps = np.isnan(numbers)
        # A column with gaps can give the label away in three ways: by its other values, by those with the gap
        # as one more value, or merely by where the gaps are.
        for values in [numbers, np.where(gaps, -np.inf, numbers), 1.0 * gaps] if gaps.any() else [numbers]:
            if (groups := _groups_of_classes(values, y, isinstance(cells, Categories))) is not None:
                found.append((name, groups))
    tell_all = found and np.unique([groups for _, groups in found], axis=1).shape[1] == y[-1] + 1
    return list(dict(found)) if tell_all else []


def _groups_of_classes(values: np.ndarray, y: np.ndarray, are_categories: bool) -> np.ndarray | None:
    """A group for each class, such that no two groups overlap in their values; None if it may be chance."""
    filled = ~np.isnan(values)
    sizes = np.bincount(y[filled], minlength=y.max(initial=0) + 1)
    if sizes.sum() < _MIN_ROWS or not sizes.all():
        return None
    values, y, starts, needed = values[filled], y[filled], sizes.cumsum() - sizes, 1
    if (values != values[starts][y]).any():
        needed = _MIN_ROWS_APART
        if are_categories:
            # Categories have no order, so each is replaced by the first class that has it. Its first row
            # then agrees by construction, and does not count as evidence.
            _, first_rows, codes = np.unique(values, return_index=True, return_inverse=True)
            values, needed = y[first_rows][codes], needed + len(first_rows)
    lowest, highest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    order = lowest.argsort()
    begins_a_group = np.append(False, lowest[order][1:] > np.maximum.accumulate(highest[order])[:-1])
    groups = begins_a_group.cumsum()[order.argsort()]
    return groups if len(y) - np.bincount(groups, sizes).max() >= needed else None


def _numbers(cells: Cells) -> np.ndarray:
    """The cells as numbers with NaN in the gaps, whatever they hold."""
    if not isinstance(cells, Categories):
        return cells
    return np.where((cells.codes == 0) & (cells.names[0] == ""), np.nan, cells.codes)
