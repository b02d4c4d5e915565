"""What the user says about a graph's tables, the same for every command and function."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

_LISTS = ("ends", "features", "ignore", "categorical", "unlabelled")


@dataclass(frozen=True)
class TableOptions:
    """Which column plays which part; `load_dataset` describes each. None leaves the choice to the reader.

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
    categorical: Sequence[str] | None = None
    unlabelled: Sequence[str] | None = None
    partial: bool | None = None
    format_1: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in _LISTS:
                value = (value,) if isinstance(value, str | int) else tuple(value)
                value = tuple(map(str, value))
            elif name == "nodes":
                value = os.fspath(value)
            elif name not in ("partial", "format_1"):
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

    def over(self, earlier: "TableOptions") -> "TableOptions":
        """These options, with `earlier` ones where none is given."""
        return replace(earlier, **self.given())
