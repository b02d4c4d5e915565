"""Everything that decides the result of training. The command line makes its options from these fields."""

import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from fastfagcn.training.errors import SettingsError

PRESETS_FILE = Path(__file__).with_name("presets.json")
MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "fagcn": {},
    "sata": {"hidden": 64, "epochs": 200, "weight_decay": 5e-4},
}
# Settings must be finite in float32. A comparison with this limit refuses NaN too.
_LARGEST = 1e38
_NUMBER_KINDS: dict[type, Any] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
}


def _setting(default: Any, text: str, *, kind: type | None = None, **rules: Any) -> Any:
    """`rules` may hold `choices`, the bounds `least` and `most`, and the only `model` that uses the field."""
    return field(default=default, metadata={"help": text, "kind": kind or type(default), **rules})


@dataclass(frozen=True)
class Settings:
    """The checked settings of a training; docs/command-line.md describes each one."""

    model: str = _setting("fagcn", "the model to train", choices=tuple(MODEL_DEFAULTS))
    runs: int = _setting(1, "number of runs; run k has seed + k and split k", least=1, most=10_000)
    seed: int = _setting(0, "seed of the first run", least=0, most=2**62)
    epochs: int = _setting(500, "most epochs in a run", least=1)
    patience: int = _setting(200, "stop after this many epochs without a better one; 0 never stops", least=0)
    split: str = _setting(
        "auto",
        "the data's own splits, or 60/20/20 within each class; auto prefers the data's",
        choices=("auto", "public", "stratified"),
    )
    metric: str = _setting(
        "auto", "auto is ROC AUC for two classes, else accuracy", choices=("auto", "accuracy", "roc_auc")
    )
    select: str = _setting("metric", "what picks the best validation epoch", choices=("metric", "loss"))
    scaling: str = _setting(
        "auto",
        "rescale the features by rows or by columns; auto scales columns if their values are large",
        choices=("auto", "none", "rows", "columns"),
    )
    hidden: int = _setting(32, "width of the hidden layers", least=1, most=65_536)
    layers: int = _setting(2, "number of propagation layers", least=1, most=1024)
    dropout: float = _setting(0.5, "dropout probability", least=0, most=0.999)
    lr: float = _setting(0.01, "learning rate of Adam", least=0)
    weight_decay: float = _setting(5e-5, "weight decay of Adam", least=0)
    precision: str = _setting(
        "float32", "the 16-bit types train in mixed precision", choices=("float32", "bfloat16", "float16")
    )
    capture: bool = _setting(True, "on a GPU, replay each epoch as a CUDA graph; the result is the same")

    eps: float = _setting(0.3, "weight of the first embedding in each layer", model="fagcn")
    recompute: bool = _setting(False, "save memory by recomputing layers in the backward pass", model="fagcn")
    batch_size: int | None = _setting(
        None, "train on sampled mini-batches of this many nodes", kind=int, least=1, model="fagcn"
    )
    fanout: tuple[int, ...] | None = _setting(
        None, "neighbours sampled in each layer, such as 15,10; -1 takes all", kind=tuple, model="fagcn"
    )

    prune: bool = _setting(True, "weaken edges between dissimilar nodes", model="sata")
    augment: bool = _setting(True, "add edges between similar nodes, in quadratic time", model="sata")
    topology_start: str = _setting(
        "features", "where the topology embedding starts", choices=("features", "table"), model="sata"
    )
    direction: str = _setting(
        "undirected",
        "the way that messages flow along an edge",
        choices=("undirected", "source_to_target", "target_to_source"),
        model="sata",
    )
    loop_weight: float = _setting(1.0, "weight of a node's edge to itself", least=0, model="sata")
    topology_weight: float = _setting(0.25, "share of the topology in a pair's score", least=0, model="sata")
    added_weight: float = _setting(0.01, "factor on added edges", least=0, most=1, model="sata")
    threshold: float = _setting(0.5, "score above which an edge is added", least=0, model="sata")
    step_size: float = _setting(1.0, "size of the attribute update", least=0, model="sata")
    output_scale: float = _setting(4.0, "factor on the classifier's input", least=0, model="sata")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is not None or spec.default is not None:
                object.__setattr__(self, spec.name, _checked(spec, value))
        if self.fanout is not None:
            if self.batch_size is None:
                raise SettingsError("fanout samples the neighbours of a mini-batch: give batch_size too")
            if len(self.fanout) != self.layers:
                raise SettingsError(
                    f"fanout needs one number for each of the {self.layers} layers, got {len(self.fanout)}"
                )

    def last_epoch(self, best_epoch: int) -> int:
        """Where a run ends if no later epoch is better than `best_epoch`."""
        return min(self.epochs, best_epoch + self.patience) if self.patience else self.epochs

    def as_dict(self) -> dict[str, Any]:
        """The settings that this model uses."""
        return {spec.name: getattr(self, spec.name) for spec in fields(self) if _applies(spec, self.model)}

    def model_options(self) -> dict[str, Any]:
        """The settings that no other model uses."""
        return {spec.name: getattr(self, spec.name) for spec in fields(self) if _owner(spec) == self.model}


def _owner(spec: Field) -> str | None:
    return spec.metadata.get("model")


def _applies(spec: Field, model: str) -> bool:
    return _owner(spec) in (None, model)


def _checked(spec: Field, value: Any) -> Any:
    """The value as a plain Python object, which JSON can hold."""
    rules, kind = spec.metadata, spec.metadata["kind"]
    if kind is tuple:
        if not isinstance(value, list | tuple) or not all(
            isinstance(count, numbers.Integral) and (count == -1 or 0 < int(count) < 2**31) for count in value
        ):
            raise SettingsError(f"{spec.name} must list positive whole numbers or -1, got {value!r}")
        return tuple(map(int, value))
    if kind in _NUMBER_KINDS:
        accepted, description = _NUMBER_KINDS[kind]
        is_number = isinstance(value, accepted) and not isinstance(value, bool)
        if not is_number or not abs(value) <= _LARGEST:
            raise SettingsError(f"{spec.name} must be {description}, got {value!r}")
        if value < rules.get("least", -math.inf):
            raise SettingsError(f"{spec.name} must be at least {rules['least']}, got {value}")
        if value > rules.get("most", math.inf):
            raise SettingsError(f"{spec.name} must be at most {rules['most']}, got {value}")
        return kind(value)
    choices = rules.get("choices", (False, True))
    if not isinstance(value, kind) or value not in choices:
        raise SettingsError(f"{spec.name} must be one of {', '.join(map(str, choices))}, got {value!r}")
    return value


def presets() -> dict[str, dict[str, dict[str, Any]]]:
    """The settings of each preset, by model and then by name."""
    return json.loads(PRESETS_FILE.read_text(encoding="utf-8"))


def preset_settings(model: str, preset: str | None) -> dict[str, Any]:
    if preset is None:
        return {}
    known = presets().get(model, {})
    if preset not in known:
        raise SettingsError(f"{model} has no preset {preset!r}; choose from {', '.join(known)}")
    return known[preset]


def make_settings(options: Mapping[str, Any], preset: str | None = None) -> Settings:
    """Lay the options over the preset, and that over the model's defaults.

    >>> make_settings({"dropout": 0.1}, "cora").dropout
    0.1
    """
    specs = {spec.name: spec for spec in fields(Settings)}
    model = _checked(specs["model"], options.get("model", specs["model"].default))
    for name, value in options.items():
        if name not in specs:
            raise SettingsError(f"there is no setting {name!r}; choose from {', '.join(specs)}")
        if value is not None and not _applies(specs[name], model):
            owner = _owner(specs[name])
            raise SettingsError(f"{name} is a setting of the {owner} model, and {model} cannot use it")
    return Settings(**{**MODEL_DEFAULTS[model], **preset_settings(model, preset), **options})
