"""Between an op's arguments as a NamedTuple, which may nest others, and the flat list of a registered op.

A field annotated `AnyLayout` is a `Layout` in one registered op and a `Handle` in another.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

from fastfagcn.ops.graph_handle import AnyLayout, Handle, layout_of

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.device: "Device",
}


@cache
def _fields_of(record_type: type, graph_type: type) -> dict[str, Any]:
    hints = get_type_hints(record_type)
    return {name: graph_type if kind == AnyLayout else kind for name, kind in hints.items()}


def leaves_of(record_type: type, graph_type: type) -> dict[str, str]:
    """The name and schema type of each flat argument. A nested one is named `outer_inner`."""
    leaves = {}
    for name, kind in _fields_of(record_type, graph_type).items():
        if kind in _SCHEMA_TYPES:
            leaves[name] = _SCHEMA_TYPES[kind]
        else:
            leaves |= {f"{name}_{inner}": leaf for inner, leaf in leaves_of(kind, graph_type).items()}
    return leaves


def schema_of(call_type: type, graph_type: type, results_type: type) -> str:
    arguments = ", ".join(f"{kind} {name}" for name, kind in leaves_of(call_type, graph_type).items())
    return (
        f"({arguments}) -> ({', '.join(map(_SCHEMA_TYPES.__getitem__, get_args(results_type) or [Tensor]))})"
    )


def flatten(record: Any) -> list[Any]:
    return [leaf for field in record for leaf in (flatten(field) if isinstance(field, tuple) else (field,))]


def unflatten(record_type: type, graph_type: type, leaves: Iterator[Any], resolve: bool = False) -> Any:
    """With `resolve`, which needs real tensors, a handle is replaced by the graph that it stands for."""
    fields = []
    for kind in _fields_of(record_type, graph_type).values():
        fields.append(next(leaves) if kind in _SCHEMA_TYPES else unflatten(kind, graph_type, leaves, resolve))
    return layout_of(*fields[:2]) if resolve and record_type is Handle else record_type(*fields)


def has_handle(record: Any) -> bool:
    return isinstance(record, Handle) or any(isinstance(part, tuple) and has_handle(part) for part in record)
