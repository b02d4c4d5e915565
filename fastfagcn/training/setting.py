"""One setting: its default, its help, and the values that it may take."""

import math
import numbers
from dataclasses import Field, field
from typing import Any

from fastfagcn.training.errors import SettingsError

# Settings must be finite in float32. A comparison with this limit refuses NaN too.
_LARGEST = 1e38
_NUMBER_KINDS: dict[type, Any] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
}


def setting(default: Any, text: str, *, kind: type | None = None, **rules: Any) -> Any:
    """A field of `Settings`.

    `rules` may hold `choices`, the bounds `least` and `most`, and what a model `needs` in order to use the
    setting, as the name of a flag of its `ModelKind`.
    """
    return field(default=default, metadata={"help": text, "kind": kind or type(default), **rules})


def checked(spec: Field, value: Any) -> Any:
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
