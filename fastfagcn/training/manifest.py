"""What a run folder records about its settings and its data."""

import zlib
from dataclasses import asdict, dataclass, field, replace
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastfagcn.data import Dataset
from fastfagcn.data.arrays import row_blocks
from fastfagcn.data.loading import name_of_file
from fastfagcn.data.options import TableOptions
from fastfagcn.progress import stage
from fastfagcn.training.candidates import Choice
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.metrics import METRICS
from fastfagcn.training.new_data import Encoding
from fastfagcn.training.settings import Settings


@dataclass(frozen=True)
class Source:
    """How to read the training data again. `kind` is "file", "name", "generated" or "memory"."""

    kind: str
    data: str | None = None
    tables: TableOptions = field(default_factory=TableOptions)

    @classmethod
    def of(cls, data: Any, tables: TableOptions) -> "Source":
        if data is None:
            return cls("generated", None, tables)
        if not isinstance(data, str | PathLike):
            return cls("memory", None, tables)
        if not Path(data).expanduser().exists():
            return cls("name", str(data), tables)
        data, nodes = (path and str(Path(path).expanduser().absolute()) for path in (data, tables.nodes))
        return cls("file", data, replace(tables, nodes=nodes))

    def options_for(self, data: Any, tables: TableOptions) -> TableOptions:
        """The options of training that also apply to `data`, under those given now."""
        kept = self.tables.given()
        if tables.nodes is None:
            is_edge_list = name_of_file(data) is not None and Path(data).suffix.lower() != ".npz"
            names = ["ends", "weight"] if is_edge_list else ["weight"] * (self.tables.weight == "none")
            names += ["format_1"] if self.tables.nodes else ["format_1", "features"]
            kept = {name: kept[name] for name in names if name in kept}
        return TableOptions(**{**kept, **tables.given()})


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
    encoding: Encoding
    choice: Choice | None = None
    fingerprint: int | None = None

    def __post_init__(self) -> None:
        texts = [*self.class_names, *(self.feature_names or ()), self.source.kind, self.source.data or ""]
        if not all(isinstance(text, str) for text in [self.name, *texts]):
            raise TypeError("names and paths must be text")
        if self.metric not in METRICS or self.scaling.kind not in ("none", "rows", "columns"):
            raise ValueError("unknown metric or scaling")
        columns = [self.feature_names, self.scaling.shift]
        if self.scaling.kind == "columns":
            columns.append(self.scaling.factor or [])
        if any(len(values) != self.num_features for values in columns if values is not None):
            raise ValueError(f"feature_names and scaling must have {self.num_features} entries")
        encoded = [name for column in self.encoding.columns for name in column.feature_names]
        if encoded != list(self.feature_names or ()):
            raise ValueError("the encoding's columns must give the feature_names")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The arguments of `build_model` after the settings."""
        return self.num_nodes, self.num_features, len(self.class_names)

    def to_json(self) -> dict[str, Any]:
        choice = self.choice and self.choice.to_json()
        return {**asdict(self), "settings": self.settings.as_dict(), "choice": choice}

    @classmethod
    def from_json(cls, values: dict[str, Any], version: int) -> "Manifest":
        if version == 1:
            values = _from_format_1(values)
        parts = {
            "settings": Settings(**values["settings"]),
            "source": Source(**{**values["source"], "tables": TableOptions(**values["source"]["tables"])}),
            "scaling": FeatureScaling(**values["scaling"]),
            "encoding": Encoding.from_json(values["encoding"]),
            "choice": Choice.from_json(values["choice"]) if values.get("choice") else None,
        }
        return cls(**{**values, **parts})


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew only columns of numbers. Where it centred them, its shifts are their means."""
    source, names = dict(values["source"]), values["feature_names"]
    tables = {"nodes": source.pop("nodes", None), "label": source.pop("label", None), "format_1": True}
    means = values["scaling"].get("shift") or repeat(None)
    columns = [{"name": name, "fill": mean} for name, mean in zip(names or (), means, strict=False)]
    settings = {**values["settings"], "balance": False}
    return {
        **values,
        "settings": settings,
        "source": {**source, "tables": tables},
        "encoding": {"columns": columns},
    }


@stage("taking the data's checksum")
def data_checksum(dataset: Dataset) -> int:
    """A CRC of the edges, their weights, the features, labels and splits, read in place."""
    x = dataset.x
    features = [x.indptr, x.indices, x.data] if isinstance(x, sparse.csr_array) else [x]
    checksum = 0
    for array in [*dataset.edge_index, dataset.edge_weight, *features, dataset.y, *sum(dataset.splits, ())]:
        for _, block in () if array is None else row_blocks(array):
            checksum = zlib.crc32(np.ascontiguousarray(block).data, checksum)
    return checksum


def ids_checksum(dataset: Dataset) -> int:
    """A CRC of the nodes' ids, in order."""
    ids = [str(dataset.num_nodes)] if dataset.ids is None else dataset.ids
    return zlib.crc32("\n".join(ids).encode(errors="replace"))
