"""Where a run's data came from, how to read it again, and whether it is still the same."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastfagcn.data import Dataset, load_dataset
from fastfagcn.data.arrays import row_blocks
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.loading import name_of_file
from fastfagcn.data.options import TableOptions
from fastfagcn.progress import stage
from fastfagcn.training.errors import RunFolderError, SettingsError


def open_data(data: Any, tables: TableOptions, **how: Any) -> Dataset:
    """Read the data, or generate a small heterophilous graph if there is none."""
    if data is not None:
        return load_dataset(data, **tables.given(), **how)
    if names := list(tables.given()):
        raise SettingsError(f"{names[0]} describes the tables of an edge list: name that file too")
    return heterophilous_dataset()


@dataclass(frozen=True)
class Source:
    """The arguments of `open_data`. `kind` is "file", "name", "generated" or "memory"."""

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

    def arguments_for(self, folder: Path, data: Any, tables: TableOptions) -> tuple[Any, TableOptions]:
        """The data that the user gives now, with training's options where they apply; or else this source."""
        if data is None and not tables.given():
            if self.kind == "memory":
                raise RunFolderError(f"{folder} was trained on data that is in no file: pass the data again")
            return self.data, self.tables
        kept = self.tables.given()
        if tables.nodes is None:
            is_edge_list = name_of_file(data) is not None and Path(data).suffix.lower() != ".npz"
            names = ["ends", "weight"] if is_edge_list else ["weight"] * (self.tables.weight == "none")
            names += [] if self.tables.nodes else ["features"]
            kept = {name: kept[name] for name in names if name in kept}
        return data, TableOptions(**{**kept, **tables.given()})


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


def ids_checksum(ids: Iterable[str] | None, num_nodes: int) -> int:
    """A CRC of the nodes' ids, in order."""
    return zlib.crc32("\n".join([str(num_nodes)] if ids is None else ids).encode(errors="replace"))
