"""What a run folder records about its settings and its data."""

import zlib
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastfagcn.data import Dataset
from fastfagcn.data.arrays import row_blocks
from fastfagcn.progress import stage
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.metrics import METRICS
from fastfagcn.training.settings import Settings


@dataclass(frozen=True)
class Source:
    """How to read the training data again. `kind` is "file", "name", "generated" or "memory"."""

    kind: str
    data: str | None = None
    nodes: str | None = None
    label: str | None = None

    @classmethod
    def of(cls, data: Any, nodes: Any, label: str | None) -> "Source":
        if data is None:
            return cls("generated")
        if not isinstance(data, str | PathLike):
            return cls("memory")
        if not Path(data).expanduser().exists():
            return cls("name", str(data))
        data, nodes = (path and str(Path(path).expanduser().absolute()) for path in (data, nodes))
        return cls("file", data, nodes, label)


@dataclass(frozen=True)
class Manifest:
    """The contents of run.json. The checksums tell whether data is still what the model was trained on."""

    settings: Settings
    metric: str
    name: str
    source: Source
    checksum: int
    ids_checksum: int
    num_nodes: int
    num_features: int
    class_names: list[str]
    feature_names: list[str] | None
    scaling: FeatureScaling

    def __post_init__(self) -> None:
        texts = [*self.class_names, *(self.feature_names or ()), *filter(None, vars(self.source).values())]
        if not all(isinstance(text, str) for text in [self.name, *texts]):
            raise TypeError("names and paths must be text")
        if self.metric not in METRICS or self.scaling.kind not in ("none", "rows", "columns"):
            raise ValueError("unknown metric or scaling")
        columns = [self.feature_names, self.scaling.shift]
        if self.scaling.kind == "columns":
            columns.append(self.scaling.factor or [])
        if any(len(values) != self.num_features for values in columns if values is not None):
            raise ValueError(f"feature_names and scaling must have {self.num_features} entries")

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "settings": self.settings.as_dict()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Manifest":
        parts = {"settings": Settings, "source": Source, "scaling": FeatureScaling}
        return cls(**{**values, **{key: kind(**values[key]) for key, kind in parts.items()}})


@stage("taking the data's checksum")
def data_checksum(dataset: Dataset) -> int:
    """A CRC of the edges, features, labels and splits, read in place."""
    x = dataset.x
    features = [x.indptr, x.indices, x.data] if isinstance(x, sparse.csr_array) else [x]
    checksum = 0
    for array in [*dataset.edge_index, *features, dataset.y, *sum(dataset.splits, ())]:
        for _, block in () if array is None else row_blocks(array):
            checksum = zlib.crc32(np.ascontiguousarray(block).data, checksum)
    return checksum


def ids_checksum(dataset: Dataset) -> int:
    """A CRC of the nodes' ids, in order."""
    ids = [str(dataset.num_nodes)] if dataset.ids is None else dataset.ids
    return zlib.crc32("\n".join(ids).encode(errors="replace"))
