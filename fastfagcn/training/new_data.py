"""What a run remembers of its training data, in order to read new data alike and to notice a change."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastfagcn.data import DataError, Dataset, DataWarning
from fastfagcn.data.alignment import align_features, find_columns
from fastfagcn.data.columns import MAX_CATEGORIES
from fastfagcn.data.dataset import Column
from fastfagcn.data.errors import shown, some_of
from fastfagcn.data.options import TableOptions

# A feature is off the training scale if its typical size has changed this many times.
_FAR = 10.0
_SAMPLE_VALUES = 1 << 20


class Scale(NamedTuple):
    """Of a sample of a feature's values. `size` is the median magnitude of those that are not 0."""

    lowest: float
    median: float
    highest: float
    size: float

    def is_far_from(self, trained: "Scale") -> bool:
        width = trained.highest - trained.lowest
        has_moved = width > 0 and not trained.lowest - width <= self.median <= trained.highest + width
        small, large = sorted((self.size, trained.size))
        return has_moved or large >= _FAR * small > 0


@dataclass(frozen=True)
class Encoding:
    """What the features and edges of the training data were like.

    Attributes:
        columns: How a node table's columns became the features, and which were left out.
        weighted: Whether the edges had weights.
        scales: One for each feature, or none if the features were sparse.
    """

    columns: list[Column] = field(default_factory=list)
    weighted: bool = False
    scales: list[Scale] = field(default_factory=list)

    @classmethod
    def of(cls, dataset: Dataset) -> "Encoding":
        # Features that have only names are columns of numbers, for which a table can stand in later.
        scales = _scales(dataset)
        fills = [scale.median for scale in scales] or [0.0] * len(dataset.feature_names or ())
        named = [
            Column(name, fill=fill) for name, fill in zip(dataset.feature_names or (), fills, strict=False)
        ]
        return cls(_columns_of(dataset) or named, dataset.edge_weight is not None, scales)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Encoding":
        columns = [Column(**column) for column in values["columns"]]
        scales = [Scale(*map(float, scale)) for scale in values.get("scales", ())]
        return cls(**{**values, "columns": columns, "scales": scales})

    @property
    def used(self) -> list[Column]:
        return [column for column in self.columns if column.feature_names]

    def to_read(self, options: TableOptions, has_features: bool) -> TableOptions:
        """The options with which a new node table gives the columns that the model needs."""
        if options.nodes is None or (has_features and not self.used):
            return options
        categorical = {column.name: column.categories for column in self.used if column.categories}
        # The classes are known by now, so their column is not judged again.
        categorical[options.label or "label"] = []
        names = [column.name for column in self.used]
        return replace(options, features=names, categorical=categorical, ignore=None)

    def apply(self, dataset: Dataset, names: list[str] | None, count: int, options: TableOptions) -> Dataset:
        """The data with the model's `count` features, `names`, and a warning for each doubtful difference."""
        if dataset.edge_weight is not None and not self.weighted:
            _warn(f"{dataset.name}: the model was trained without edge weights, and does not use these")
            dataset = replace(dataset, edge_weight=None)
        elif self.weighted and dataset.edge_weight is None:
            _warn(f"{dataset.name}: the model was trained with edge weights, and all of these edges weigh 1")
        columns, where = _columns_of(dataset), options.nodes or dataset.name
        present = [column.name for column in columns] or dataset.feature_names or []
        known = {
            name.casefold()
            for name in (*(c.name for c in self.columns), *(names or ()), *(options.ignore or ()))
        }
        if (names or not count) and (unknown := [name for name in present if name.casefold() not in known]):
            _warn(f"{where}: the model does not know, and does not use, {some_of(unknown)}")
        if not count:
            return replace(dataset, x=None, feature_names=None, columns=[])
        if self.used and dataset.x is None and options.nodes is None:
            raise DataError(f"{where}: has no features; give its node table with --nodes")
        if columns and self.used:
            dataset = replace(
                dataset, x=self._encode(dataset, where), feature_names=names, columns=self.columns
            )
        dataset = align_features(dataset, names, count)
        self._warn_of_scales(dataset, where)
        return dataset

    def _encode(self, dataset: Dataset, where: object) -> Any:
        """The features again, with the categories and fills of training in place of the data's own."""
        own, x = [column for column in dataset.columns if column.feature_names], dataset.x
        places = find_columns(where, [column.name for column in own], [c.name for c in self.used])
        if own == self.used or x is None:
            return x
        if not any(column.categories or column.marks_gaps for column in (*own, *self.used)):
            # Features that may be larger than memory are not copied needlessly.
            return x if places == list(range(len(own))) else x[:, places]
        x = x.toarray() if isinstance(x, sparse.csr_array) else x
        blocks = np.split(x, np.cumsum([len(column.feature_names) for column in own[:-1]], dtype=int), axis=1)
        recoded = [
            _recode(f"{where}, column {shown(trained.name)}", blocks[place], own[place], trained)
            for place, trained in zip(places, self.used, strict=True)
        ]
        return np.hstack(recoded, dtype=np.float32)

    def _warn_of_scales(self, dataset: Dataset, where: object) -> None:
        pairs = enumerate(zip(_scales(dataset) if self.scales else (), self.scales, strict=False))
        flags = {name for column in self.used for name in column.feature_names if name != column.name}
        names = dataset.feature_names or [f"feature {number}" for number in range(dataset.num_features)]
        far = [
            (names[k], new, old) for k, (new, old) in pairs if names[k] not in flags and new.is_far_from(old)
        ]
        if far:
            name, new, old = far[0]
            _warn(
                f"{where}: far off the training scale: {some_of([name for name, _, _ in far])}; "
                f"{shown(name)} runs from {new.lowest:g} to {new.highest:g}, and did from {old.lowest:g} to "
                f"{old.highest:g}; has a unit changed?"
            )


def _columns_of(dataset: Dataset) -> list[Column]:
    """The data set's columns, unless its features have been replaced since they were read."""
    names = [name for column in dataset.columns for name in column.feature_names]
    return (
        dataset.columns
        if names == (dataset.feature_names or []) and len(names) == dataset.num_features
        else []
    )


def _recode(where: str, block: np.ndarray, own: Column, trained: Column) -> np.ndarray:
    """One column's features as `trained` makes them, from the `block` that `own` made."""
    if own.categories and trained.categories is None:
        raise DataError(
            f"{where}: held numbers in training, but holds text, such as {shown(own.categories[-1])}"
        )
    if trained.categories is not None:
        return _recode_categories(where, block, own, trained.categories)
    gaps = block[:, 1] == 1 if own.marks_gaps else np.zeros(len(block), bool)
    if gaps.any() and trained.fill is None:
        raise DataError(f"{where}: has gaps, and this run records no value for them; fill them in")
    if gaps.any() and not trained.marks_gaps:
        _warn(f"{where}: had no gaps in training; its usual value, {trained.fill:g}, fills {gaps.sum():,}")
    values = np.where(gaps, np.float32(trained.fill or 0), block[:, 0])
    return np.column_stack([values, gaps] if trained.marks_gaps else [values])


def _recode_categories(where: str, block: np.ndarray, own: Column, categories: list[str]) -> np.ndarray:
    if own.categories is None:
        raise DataError(f"{where}: held categories in training; read it as such, with --categorical")
    places = {category: place for place, category in enumerate(categories)}
    recoded, unseen = np.zeros((len(block), len(categories)), np.float32), []
    for category, flags in zip(own.categories, block.T, strict=True):
        if category in places:
            recoded[:, places[category]] = flags
        elif flags.any():
            unseen.append(category)
    # A list that was cut short left rare categories out in training too.
    if unseen and (len(categories) < MAX_CATEGORIES or not recoded.any()):
        rows = len(block) - np.count_nonzero(recoded)
        _warn(f"{where}: {rows:,} rows have a category that training did not see: {some_of(unseen)}")
    return recoded


def _scales(dataset: Dataset) -> list[Scale]:
    """From evenly spaced rows, since the features may be larger than memory."""
    if not isinstance(x := dataset.x, np.ndarray) or not x.size:
        return []
    sample = np.array(x[:: x.size // _SAMPLE_VALUES + 1].T, np.float64, order="C")
    lowest, median, highest = np.quantile(sample, [0, 0.5, 1], axis=1).tolist()
    sizes = [float(np.median(abs(row[row != 0]))) if row.any() else 0.0 for row in sample]
    return list(map(Scale, lowest, median, highest, sizes))


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)
