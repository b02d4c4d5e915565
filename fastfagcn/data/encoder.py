"""Turns the cells of a table's columns into features, in the same way for training and for new data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_array, issparse

from fastfagcn.data.alignment import align_features, find_columns
from fastfagcn.data.arrays import as_count, sample_rows
from fastfagcn.data.dataset import MAX_COUNT, Column, Dataset
from fastfagcn.data.errors import DataError, check_room, shown, some_of, warn

MAX_CATEGORIES = 100
# Features are stored as CSR if a smaller share of them than this is not zero.
_SPARSE_SHARE = 0.2


class Categories(NamedTuple):
    """Each row's place among `names`, or -1 if its value is none of them. A gap has the name ""."""

    codes: np.ndarray
    names: list[str]


# One column: float32 numbers with NaN in the gaps, or categories.
Cells: TypeAlias = np.ndarray | Categories


@dataclass(frozen=True)
class Encoder:
    """How a model's features are made.

    Attributes:
        columns: The columns that give the features, and those that were left out. Features that have
            only names count as columns of numbers, and features without names have no columns.
        num_features: How many features there are.
        sparse: Whether the features of a table are stored as CSR.
    """

    columns: list[Column]
    num_features: int
    sparse: bool

    @classmethod
    def fit(cls, cells: Mapping[str, Cells]) -> "Encoder":
        """Learn each column's mean, for its gaps, or its most frequent categories."""
        columns = [_fit_column(name, values) for name, values in cells.items()]
        count = sum(len(column.feature_names) for column in columns)
        # A column of categories sets one feature in each row. A gap sets two: the mean and its mark.
        filled = sum(
            1 if isinstance(c, Categories) else np.mean(c != 0) + np.isnan(c).mean() for c in cells.values()
        )
        return cls(columns, count, bool(filled < _SPARSE_SHARE * count))

    @classmethod
    def of(cls, dataset: Dataset) -> "Encoder":
        """The encoder that made the features of `dataset`."""
        columns, x = dataset.table_columns, dataset.x
        if not columns and dataset.feature_names and x is not None:
            # A table may stand in for these features later, and its gaps then need a value.
            fills = [0.0] * x.shape[1] if issparse(x) else np.median(x[sample_rows(dataset)], axis=0).tolist()
            columns = [
                Column(name, fill=fill) for name, fill in zip(dataset.feature_names, fills, strict=True)
            ]
        return cls(columns, dataset.num_features, issparse(x))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Encoder":
        """Raises `ValueError` or `TypeError` unless `to_json` could have given `values`."""
        stored: Any = cls(**values)
        columns = [Column(**column) for column in stored.columns]
        encoder = cls(columns, as_count("num_features", stored.num_features), stored.sparse)
        if not isinstance(encoder.sparse, bool):
            raise TypeError(f"sparse must be true or false, got {encoder.sparse!r}")
        if columns and len(encoder.feature_names or ()) != encoder.num_features:
            raise ValueError(f"the columns do not give {encoder.num_features} features")
        return encoder

    @property
    def used(self) -> list[Column]:
        return [column for column in self.columns if column.categories != []]

    @property
    def feature_names(self) -> list[str] | None:
        return [name for column in self.columns for name in column.feature_names] or None

    def transform(self, cells: Sequence[Cells], where: object) -> np.ndarray | csr_array:
        """The features, from the cells of each `used` column. Messages begin with `where`."""
        rows = len(cells[0].codes if isinstance(cells[0], Categories) else cells[0])
        if not self.sparse:
            check_room(where, 4 * rows * self.num_features)
            x, every_row = np.zeros((rows, self.num_features), np.float32), np.arange(rows)
            for features, values in self._entries(cells, where):
                x[every_row, features] = values
            return x
        # Every row has the same number of entries, until the zeros among them are removed.
        width = sum(1 + column.marks_gaps for column in self.used)
        check_room(where, 8 * rows * width)
        starts = np.arange(0, rows * width + 1, width, np.int32 if rows * width <= MAX_COUNT else np.int64)
        data, indices = np.empty(rows * width, np.float32), np.empty(rows * width, starts.dtype)
        for entry, (features, values) in enumerate(self._entries(cells, where)):
            indices[entry::width], data[entry::width] = features, values
        matrix = csr_array((data, indices, starts), shape=(rows, self.num_features))
        matrix.eliminate_zeros()
        return matrix

    def _entries(self, cells: Sequence[Cells], where: object) -> Iterator[tuple[Any, np.ndarray]]:
        """Pairs of a feature, or one for each row, and each row's value there."""
        start = 0
        for column, values in zip(self.used, cells, strict=True):
            place = f"{where}, column {shown(column.name)}"
            if column.categories is not None:
                codes = _category_codes(place, column.categories, values)
                yield start + np.maximum(codes, 0), codes >= 0
            else:
                yield start, _filled_numbers(place, column, values)
                if column.marks_gaps:
                    yield start + 1, np.isnan(values)
            start += len(column.feature_names)

    def cells(self, x: Any) -> Iterator[Cells]:
        """The cells of each `used` column, as far as the features `x` that this encoder made show them."""
        x, stop = x.tocsc() if issparse(x) else x, 0
        for column in self.used:
            start, stop = stop, stop + len(column.feature_names)
            block = x[:, start:stop]
            if column.categories is not None:
                codes = (block @ np.arange(1, stop - start + 1, dtype=np.float32)).clip(0, stop - start)
                yield Categories(codes.astype(np.int32) - 1, column.categories)
            else:
                block = block.toarray() if issparse(block) else block
                yield np.where(column.marks_gaps & (block[:, -1] == 1), np.float32(np.nan), block[:, 0])

    def apply(self, dataset: Dataset, where: object, ignored: Collection[str]) -> Dataset:
        """`dataset` with exactly these features, and a warning about its other columns that are not `ignored`."""
        own = Encoder(dataset.table_columns, dataset.num_features, issparse(dataset.x))
        known = {*(column.name for column in self.columns), *(self.feature_names or ()), *ignored}
        known = set(map(str.casefold, known))
        present = [column.name for column in own.columns] or dataset.feature_names or []
        unknown = [name for name in present if name.casefold() not in known]
        if unknown and (self.used or not self.num_features):
            warn(f"{where}: the model does not know, and does not use, {some_of(unknown)}")
        is_coded = any(column.categories or column.marks_gaps for column in (*own.used, *self.used))
        if not self.num_features:
            x = None
        elif self.used and dataset.x is None:
            raise DataError(f"{where}: has no features; give its node table with --nodes")
        elif own.used and self.used and is_coded and (own.used, own.sparse) != (self.used, self.sparse):
            # The table behind this data set is gone, and its features were made with other categories or means.
            places = find_columns(where, [c.name for c in own.used], [c.name for c in self.used])
            cells = list(own.cells(dataset.x))
            x = self.transform([cells[place] for place in places], where)
        else:
            x = align_features(dataset, self.feature_names, self.num_features).x
        return replace(dataset, x=x, feature_names=self.feature_names, columns=self.columns)


def _fit_column(name: str, cells: Cells) -> Column:
    if isinstance(cells, Categories):
        frequent = sorted(zip((-np.bincount(cells.codes)).tolist(), cells.names, strict=True))[
            :MAX_CATEGORIES
        ]
        return Column(name, sorted(category for _, category in frequent))
    filled = cells[~np.isnan(cells)]
    mean = np.float32(filled.sum(dtype=np.float64) / max(len(filled), 1))
    return Column(name, fill=float(mean), marks_gaps=len(filled) < len(cells))


def _filled_numbers(where: str, column: Column, cells: Cells) -> np.ndarray:
    if isinstance(cells, Categories):
        raise DataError(
            f"{where}: held numbers in training, but holds text, such as {shown(max(cells.names))}"
        )
    gaps = np.isnan(cells)
    if gaps.any() and column.fill is None:
        raise DataError(f"{where}: has gaps, and this run records no value for them; fill them in")
    if gaps.any() and not column.marks_gaps:
        warn(f"{where}: had no gaps in training; its usual value, {column.fill:g}, fills {gaps.sum():,}")
    return np.where(gaps, np.float32(column.fill or 0), cells)


def _category_codes(where: str, categories: list[str], cells: Cells) -> np.ndarray:
    """Each row's place among `categories`, or -1."""
    if not isinstance(cells, Categories):
        raise DataError(f"{where}: held categories in training; read it as such, with --categorical")
    places = {category: place for place, category in enumerate(categories)}
    codes = np.array([*(places.get(name, -1) for name in cells.names), -1], np.int32)[cells.codes]
    # If the list was cut short, training left rare categories without a feature too.
    if codes.min() < 0 and (len(categories) < MAX_CATEGORIES or codes.max() < 0):
        unseen = some_of(sorted(set(cells.names) - set(categories)))
        warn(f"{where}: {np.sum(codes < 0):,} rows have a category that training did not see: {unseen}")
    return codes
