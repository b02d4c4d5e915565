"""What a run folder records about its settings and its data: the contents of run.json."""

import json
import zlib
from dataclasses import dataclass, replace
from typing import Any

from fastfagcn.data.drift import Profile
from fastfagcn.data.encoder import Encoder
from fastfagcn.data.options import TableOptions
from fastfagcn.training.candidates import Choice
from fastfagcn.training.edges import WEIGHTINGS
from fastfagcn.training.metrics import METRIC_NAMES
from fastfagcn.training.runs.source import Source
from fastfagcn.training.scaling import Curve, FeatureScaling
from fastfagcn.training.settings import Settings


@dataclass(frozen=True)
class Manifest:
    """Features go through the `encoder` and then the `scaling`. `weighting` is one of `WEIGHTINGS`.

    The checksums tell whether data is still what the model was trained on, and the `profile` whether other
    data is like it. `choice` is that of `--model auto`.
    """

    settings: Settings
    metric: str
    name: str
    source: Source
    checksum: int
    ids_checksum: int
    num_nodes: int
    class_names: list[str]
    encoder: Encoder
    scaling: FeatureScaling
    weighting: str
    profile: Profile
    choice: Choice | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in [self.name, *self.class_names, self.source.data or ""]):
            raise TypeError("names and paths must be text")
        if self.metric not in METRIC_NAMES or self.weighting not in WEIGHTINGS:
            raise ValueError("unknown metric or weighting")
        if self.scaling.kind == "columns" and len(self.scaling.factor or ()) != self.num_features:
            raise ValueError(f"the scaling must have {self.num_features} entries")

    @property
    def num_features(self) -> int:
        return self.encoder.num_features

    @property
    def feature_names(self) -> list[str] | None:
        return self.encoder.feature_names

    def with_settings(self, settings: Settings) -> "Manifest":
        """For a candidate of the choice. All share one fitted scaling, unless they scale by rows."""
        scaling = FeatureScaling("rows") if settings.scaling == "rows" and self.num_features else self.scaling
        return replace(self, settings=settings, scaling=scaling)

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "settings": self.settings.as_dict(),
            "source": {**vars(self.source), "tables": self.source.tables.given()},
            "feature_names": self.feature_names,
            "encoder": self.encoder.to_json(),
            "scaling": vars(self.scaling),
            "profile": self.profile.to_json(),
            "choice": self.choice and self.choice.to_json(),
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Manifest":
        source, scaling = values["source"], values["scaling"]
        parts = {
            "settings": Settings(**values["settings"]),
            "source": Source(**{**source, "tables": TableOptions(**source["tables"])}),
            "encoder": Encoder.from_json(values["encoder"]),
            "scaling": FeatureScaling(**{**scaling, "curves": [Curve(*each) for each in scaling["curves"]]}),
            "profile": Profile.from_json(values["profile"]),
            "choice": values["choice"] and Choice.from_json(values["choice"]),
        }
        return cls(**{name: parts.get(name, values[name]) for name in cls.__dataclass_fields__})


def checksum_of(values: dict[str, Any]) -> int:
    """Of run.json, however it is laid out. The data's paths may be edited, as it has its own checksum."""
    source = values["source"]
    pathless = {**source, "data": None, "tables": {**source["tables"], "nodes": None}}
    return zlib.crc32(json.dumps({**values, "source": pathless, "crc32": None}, sort_keys=True).encode())
