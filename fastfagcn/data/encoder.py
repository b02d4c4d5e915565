"""Turns the cells of a table's columns into features, in the same way for training and for new data."""

from collections.abc import Collection, Iterator, Mapping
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
        # A column of categories sets one feature in each row.
        nonzeros = sum(1 if isinstance(each, Categories) else np.mean(each != 0) for each in cells.values())
        return cls(columns, count, bool(nonzeros < _SPARSE_SHARE * count))

    @classmethod
    def of(cls, dataset: Dataset) -> "Encoder":
        """The encoder that made the features of `dataset`."""
        columns, x = dataset.table_columns, dataset.x
        if not columns and dataset.feature_names and x is not None:
            # A table may stand in for these features later, and its gaps then need a value.
            fills = [0.0] * x.shape[1] if issparse(x) else np.median(x[sample_rows(dataset)], axis=0).tolist()
            columns = [Column(name, fill=fills[k]) for k, name in enumerate(dataset.feature_names)]
        return cls(columns, dataset.num_features, issparse(x))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Encoder":
        """Raises `ValueError` or `TypeError` unless `to_json` could have given `values`."""
        if "columns" not in values:
            raise ValueError("the columns are missing")
        encoder = cls(**{**values, "columns": [Column(**column) for column in values["columns"]]})
        as_count("num_features", encoder.num_features)
        if not isinstance(encoder.sparse, bool):
            raise TypeError(f"sparse must be true or false, got {encoder.sparse!r}")
        if encoder.columns and len(encoder.feature_names or ()) != encoder.num_features:
            raise ValueError(f"the columns do not give {encoder.num_features} features")
        return encoder

    @property
    def used(self) -> list[Column]:
        return [column for column in self.columns if column.categories != []]

    @property
    def feature_names(self) -> list[str] | None:
        return [name for column in self.columns for name in column.feature_names] or None

    def transform(self, cells: Mapping[str, Cells], where: object) -> np.ndarray | csr_array:
        """The features, from the cells of each column by name. Messages begin with `where`."""
        some = next(iter(cells.values()))
        rows = len(some.codes if isinstance(some, Categories) else some)
        if not self.sparse:
            check_room(where, 4 * rows * self.num_features)
            x, every_row = np.zeros((rows, self.num_features), np.float32), np.arange(rows)
            for features, values in self._entries(cells, where):
                x[every_row, features] = values
            return x
        # Every row has the same number of entries, until the zeros among them are removed.
        width = sum(1 + column.marks_gaps for column in self.used)
        check_room(where, 8 * rows * width)
        starts = np.arange(rows + 1, dtype="int32" if rows * width <= MAX_COUNT else "int64") * width
        data, indices = np.empty(rows * width, np.float32), np.empty(rows * width, starts.dtype)
        for entry, (features, values) in enumerate(self._entries(cells, where)):
            indices[entry::width], data[entry::width] = features, values
        matrix = csr_array((data, indices, starts), shape=(rows, self.num_features))
        matrix.eliminate_zeros()
        return matrix

    def _entries(self, cells: Mapping[str, Cells], where: object) -> Iterator[tuple[Any, np.ndarray]]:
        """Pairs of a feature, or one for each row, and each row's value there."""
        start, names, wanted = 0, list(cells), [column.name for column in self.used]
        for column, found in zip(self.used, find_columns(where, names, wanted), strict=True):
            values, place = cells[names[found]], f"{where}, column {shown(column.name)}"
            if column.categories is not None:
                codes = _category_codes(place, column.categories, values)
                yield start + np.maximum(codes, 0), codes >= 0
            else:
                numbers, gaps = _filled_numbers(place, column, values)
                yield from [(start, numbers), (start + 1, gaps)] if column.marks_gaps else [(start, numbers)]
            start += len(column.feature_names)

    def cells(self, x: Any) -> dict[str, Cells]:
        """The cells of each `used` column, as far as the features `x` that this encoder made show them."""
        cells: dict[str, Cells] = {}
        x, stop = x.tocsc() if issparse(x) else x, 0
        for column in self.used:
            start, stop = stop, stop + len(column.feature_names)
            block = x[:, start:stop]
            if column.categories is not None:
                codes = (block @ np.arange(1, stop - start + 1, dtype=np.float32)).clip(0, stop - start)
                cells[column.name] = Categories(codes.astype(np.int32) - 1, column.categories)
            else:
                block = block.toarray() if issparse(block) else block
                cells[column.name] = np.where(column.marks_gaps & (block[:, -1] == 1), np.nan, block[:, 0])
        return cells

    def apply(self, dataset: Dataset, where: object, ignored: Collection[str]) -> Dataset:
        """`dataset` with exactly these features, and a warning for other columns unless `ignored`."""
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
            # The data set was read without this encoder, so it may have other categories and means.
            x = self.transform(own.cells(dataset.x), where)
        else:
            x = align_features(dataset, self.feature_names, self.num_features).x
        return replace(dataset, x=x, feature_names=self.feature_names, columns=self.columns)


def _fit_column(name: str, cells: Cells) -> Column:
    if isinstance(cells, Categories):
        by_frequency = sorted(zip((-np.bincount(cells.codes)).tolist(), cells.names, strict=True))
        return Column(name, sorted(category for _, category in by_frequency[:MAX_CATEGORIES]))
    filled = cells[~np.isnan(cells)]
    mean = np.float32(filled.sum(dtype=np.float64) / max(len(filled), 1))
    return Column(name, fill=float(mean), marks_gaps=len(filled) < len(cells))


def _filled_numbers(where: str, column: Column, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The numbers with their gaps filled, and where the gaps were."""
    if isinstance(cells, Categories):
        raise DataError(f"{where}: held numbers in training, but holds text: {some_of(cells.names)}")
    gaps = np.isnan(cells)
    if gaps.any() and column.fill is None:
        raise DataError(f"{where}: has gaps, and this run records no value for them; fill them in")
    if gaps.any() and not column.marks_gaps:
        warn(f"{where}: had no gaps in training; its usual value, {column.fill:g}, fills {gaps.sum():,}")
    return np.where(gaps, np.float32(column.fill or 0), cells), gaps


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
