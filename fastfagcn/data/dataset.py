"""A graph with its features, labels and splits, as NumPy and SciPy values."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

UNLABELLED = -1
MAX_COUNT = 2**31 - 1


class Split(NamedTuple):
    """The nodes to train, validate and test on, as int64 indices."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Column:
    """How a column of a node table becomes features.

    Each of its `categories` gives a feature of 0 or 1, so an empty list leaves it out. Without them it gives
    its numbers, with `fill` in the gaps, and if it `marks_gaps` a second feature that is 1 there.
    """

    name: str
    categories: list[str] | None = None
    fill: float | None = None
    marks_gaps: bool = False

    def __post_init__(self) -> None:
        is_text = all(isinstance(text, str) for text in [self.name, *(self.categories or ())])
        if not is_text or not abs(self.fill or 0) <= float(np.finfo(np.float32).max):
            raise ValueError(f"column {self.name!r} needs text for names and a finite fill")

    @property
    def feature_names(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}={category}" for category in self.categories]
        return [self.name, f"{self.name} is missing"] if self.marks_gaps else [self.name]


@dataclass(eq=False)
class Dataset:
    """One graph of n nodes and E directed edges.

    Attributes:
        name: What reports call it.
        edge_index: int32 `(2, E)`; row 0 holds the sources and row 1 the targets.
        num_nodes: n.
        x: float32 `(n, F)` features, dense or CSR, or None.
        y: int64 `(n,)` classes, -1 for a node without a label, or None.
        ids: The nodes' ids as text, or None if they are 0 to n - 1.
        class_names: The name of each class; "0", "1", ... where the data gives none.
        feature_names: The name of each feature column, or None.
        splits: The splits that come with the data, if any.
        edge_weight: float32 `(E,)`, finite and not negative, or None if every edge weighs 1.
        columns: How a node table's columns became the features.
        notes: A few lines on what was read: which column plays which part, and what was left out.
    """

    name: str
    edge_index: np.ndarray
    num_nodes: int
    x: np.ndarray | sparse.csr_array | None = None
    y: np.ndarray | None = None
    ids: np.ndarray | None = None
    class_names: list[str] = field(default_factory=list)
    feature_names: list[str] | None = None
    splits: list[Split] = field(default_factory=list)
    edge_weight: np.ndarray | None = None
    columns: list[Column] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.y is not None and not self.class_names:
            self.class_names = [str(label) for label in range(self.y.max(initial=UNLABELLED) + 1)]

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1]

    @property
    def num_features(self) -> int:
        return 0 if self.x is None else self.x.shape[1]

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def table_columns(self) -> list[Column]:
        """The `columns`, or none if the features have been replaced since they were read."""
        names = [name for column in self.columns for name in column.feature_names]
        return self.columns if names == (self.feature_names or []) and len(names) == self.num_features else []

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, nodes={self.num_nodes}, edges={self.num_edges}, "
            f"features={self.num_features}, classes={self.num_classes}, splits={len(self.splits)})"
        )
