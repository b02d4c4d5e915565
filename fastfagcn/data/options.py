"""What the user says about a graph's tables, the same for every command and function."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from fastfagcn.data.encoder import Encoder

_LISTS = ("ends", "features", "ignore", "categorical", "unlabelled")


@dataclass(frozen=True)
class TableOptions:
    """Which column plays which part; `load_dataset` describes each. None leaves the choice to the reader."""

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

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name == "nodes":
                value = os.fspath(value)
            elif name in _LISTS:
                value = tuple(map(str, [value] if isinstance(value, str | int) else value))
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
        values = {spec.name: getattr(self, spec.name) for spec in fields(TableOptions)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class ReadOptions(TableOptions):
    """All the arguments of `load_dataset` but the source, as the readers get them."""

    skip: Collection[str] = ()
    encoder: Encoder | None = None

    @property
    def asks(self) -> bool:
        """Whether a doubt stops the reading. Otherwise the likeliest reading is taken."""
        return "questions" not in self.skip

    @property
    def reads_weights(self) -> bool:
        return self.weight != "none"
