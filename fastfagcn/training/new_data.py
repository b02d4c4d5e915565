"""What a run remembers of its training data, in order to read new data alike and to notice a change."""

from dataclasses import dataclass
from typing import Any

from fastfagcn.data import Dataset
from fastfagcn.data.dataset import Column


@dataclass(frozen=True)
class Encoding:
    """`columns` made the features from a node table. `weighted` tells whether the edges had weights."""

    columns: list[Column] | None = None
    weighted: bool = False

    @classmethod
    def of(cls, dataset: Dataset) -> "Encoding":
        return cls(dataset.columns, dataset.edge_weight is not None)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Encoding":
        columns = values["columns"] and [Column(**column) for column in values["columns"]]
        return cls(**{**values, "columns": columns})
