"""Everything that decides the result of training. The command line makes its options from these fields."""

import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any

from fastfagcn.training.errors import SettingsError
from fastfagcn.training.models import AUTO, CUSTOM, MODELS, ModelKind, setting

PRESETS_FILE = Path(__file__).with_name("presets.json")
# Settings must be finite in float32. A comparison with this limit refuses NaN too.
_LARGEST = 1e38
_NUMBER_KINDS: dict[type, Any] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
}


def _with_the_models_own(cls: type) -> type:
    """Add a field for each setting that a row of the table of models brings."""
    for kind in MODELS.values():
        for name, spec in kind.settings.items():
            cls.__annotations__[name] = spec.metadata["kind"]
            setattr(cls, name, spec)
    return cls


@dataclass(frozen=True)
@_with_the_models_own
class Settings:
    """The checked settings of a training; `fastfagcn train --help` describes each one."""

    model: str = setting(
        "fagcn",
        "the model to train; auto tries a few, and keeps the best on validation",
        choices=tuple(MODELS),
    )
    runs: int = setting(1, "number of runs; run k has seed + k and split k", least=1, most=10_000)
    seed: int = setting(0, "seed of the first run", least=0, most=2**62)
    epochs: int = setting(500, "most epochs in a run", least=1)
    patience: int = setting(200, "stop after this many epochs without a better one; 0 never stops", least=0)
    split: str = setting(
        "auto",
        "the data's own splits, or 60/20/20 within each class; auto prefers the data's",
        choices=("auto", "public", "stratified"),
    )
    metric: str = setting(
        "auto",
        "auto is ROC AUC for two classes, or if one has nine tenths of the nodes; else accuracy",
        choices=("auto", "accuracy", "roc_auc"),
    )
    select: str = setting("metric", "what picks the best validation epoch", choices=("metric", "loss"))
    balance: bool = setting(True, "predict rare classes that would be missed, as far as validation supports")
    scaling: str = setting(
        "auto",
        "rescale the features by rows or by columns; auto standardises columns, lopsided ones by rank",
        choices=("auto", "none", "rows", "columns"),
    )
    hidden: int = setting(32, "width of the hidden layers", least=1, most=65_536, needs="is_built_in")
    layers: int = setting(2, "number of propagation layers", least=1, most=1024, needs="is_built_in")
    dropout: float = setting(0.5, "dropout probability", least=0, most=0.999, needs="is_built_in")
    lr: float = setting(0.01, "learning rate of Adam", least=0)
    weight_decay: float = setting(5e-5, "weight decay of Adam", least=0)
    precision: str = setting(
        "float32", "the 16-bit types train in mixed precision", choices=("float32", "bfloat16", "float16")
    )
    capture: bool = setting(
        True, "on a GPU, replay each epoch as a CUDA graph; the result is the same", needs="is_built_in"
    )
    recompute: bool = setting(
        False, "save memory by recomputing layers in the backward pass", needs="can_recompute"
    )
    batch_size: int | None = setting(
        None, "train on sampled mini-batches of this many nodes", kind=int, least=1, needs="is_layered"
    )
    fanout: tuple[int, ...] | None = setting(
        None, "neighbours sampled in each layer, such as 15,10; -1 takes all", kind=tuple, needs="is_layered"
    )

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is not None or spec.default is not None:
                object.__setattr__(self, spec.name, _checked(spec, value))
        if conflict := self.kind.conflict(self):
            raise SettingsError(conflict)
        if self.fanout is not None:
            if self.batch_size is None:
                raise SettingsError("fanout samples the neighbours of a mini-batch: give batch_size too")
            if len(self.fanout) != self.layers:
                raise SettingsError(
                    f"fanout needs one number for each of the {self.layers} layers, got {len(self.fanout)}"
                )

    @property
    def kind(self) -> ModelKind:
        """The model's row in the table."""
        return MODELS[self.model]

    @property
    def reads_labels(self) -> bool:
        """Whether the model takes known labels as input."""
        return self.kind.reads_labels(self)

    def last_epoch(self, best_epoch: int) -> int:
        """Where a run ends if no later epoch is better than `best_epoch`."""
        return min(self.epochs, best_epoch + self.patience) if self.patience else self.epochs

    def as_dict(self) -> dict[str, Any]:
        """The settings that this model uses."""
        return {spec.name: getattr(self, spec.name) for spec in fields(self) if self.model in users_of(spec)}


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


def users_of(spec: Field) -> list[str]:
    """The models that a field of `Settings` applies to."""
    owners = [name for name, kind in MODELS.items() if spec.name in kind.settings]
    flag = spec.metadata.get("needs")
    return owners or [name for name, kind in MODELS.items() if flag is None or getattr(kind, flag)]


def presets() -> dict[str, dict[str, dict[str, Any]]]:
    """The settings of each preset, by model and then by name."""
    return json.loads(PRESETS_FILE.read_text(encoding="utf-8"))


def preset_settings(model: str, preset: str | None) -> dict[str, Any]:
    if preset is None:
        return {}
    known = presets().get(model, {})
    if preset not in known:
        choices = f"choose from {', '.join(known)}" if known else "it has none"
        raise SettingsError(f"{model} has no preset {preset!r}; {choices}")
    return known[preset]


def named_model(options: Mapping[str, Any], preset: str | None = None) -> str | None:
    """The model that the user names, or means by a preset or by an option that only it has."""
    if options.get("model") not in (None, AUTO):
        return options["model"]
    for spec in fields(Settings):
        if options.get(spec.name) is not None and len(users := users_of(spec)) == 1:
            return users[0]
    return None if preset is None else Settings.model


def take_user_model(options: dict[str, Any]) -> Any:
    """If the option `model` is the user's own, return it and leave the name of its row in its place."""
    if not callable(user_model := options.get("model")):
        return None
    options["model"] = CUSTOM
    return user_model


def make_settings(options: Mapping[str, Any], preset: str | None = None) -> Settings:
    """Lay the options over the preset, and that over the model's defaults. By default it is FAGCN.

    >>> make_settings({"dropout": 0.1}, "cora").dropout
    0.1
    """
    specs = {spec.name: spec for spec in fields(Settings)}
    model = _checked(specs["model"], named_model(options, preset) or Settings.model)
    for name, value in options.items():
        if name not in specs:
            raise SettingsError(f"there is no setting {name!r}; choose from {', '.join(specs)}")
        if value is not None and model not in (users := users_of(specs[name])):
            raise SettingsError(
                f"{name} is a setting of {', '.join(users)}, and the {model} model cannot use it"
            )
    return Settings(**{**MODELS[model].defaults, **preset_settings(model, preset), **options, "model": model})
