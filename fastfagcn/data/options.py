"""What the user says about a graph's tables, the same for every command and function."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

_LISTS = ("ends", "features", "ignore", "categorical", "unlabelled")


@dataclass(frozen=True)
class TableOptions:
    """Which column plays which part; `load_dataset` describes each. None leaves the choice to the reader.

    `categorical` lists columns, or maps each to categories that get a feature even if no row has them.
    `format_1` reads the data as it was read for a run folder of that format, whose checksum must still
    match: without edge weights, and without the rules that drop, refuse or ask about a column or a row.
    """

    nodes: str | os.PathLike[str] | None = None
    label: str | None = None
    id: str | None = None
    ends: Sequence[str] | None = None
    weight: str | None = None
    features: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    categorical: Mapping[str, Sequence[str]] | None = None
    unlabelled: Sequence[str] | None = None
    partial: bool | None = None
    format_1: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name == "nodes":
                value = os.fspath(value)
            elif name in _LISTS and not isinstance(value, Mapping):
                value = tuple(map(str, [value] if isinstance(value, str | int) else value))
                value = {column: [] for column in value} if name == "categorical" else value
            elif name in ("label", "id", "weight"):
                value = str(value)
            object.__setattr__(self, name, value)
        if self.ends is not None and (len(self.ends) != 2 or self.ends[0] == self.ends[1]):
            raise ValueError(f"ends must name two columns, the sources' and the targets', got {self.ends}")

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> "TableOptions":
        """Remove these options from a function's keyword arguments."""
        return cls(**{spec.name: arguments.pop(spec.name, None) for spec in fields(cls)})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def reads_weights(self) -> bool:
        return self.weight != "none" and not self.format_1
