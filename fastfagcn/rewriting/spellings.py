"""The ways in which torch lets a program write one operation.

The readers only rearrange arguments, under torch's names, so they take traced nodes and tensors alike.
"""

import builtins
import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from fastfagcn._compat import BUILT_IN_FUNCTIONS

_NAMESPACES = (torch, Tensor, functional, operator, torch.linalg, torch.special, torch.fft, builtins, math)
_SYNONYMS = {
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "expit": "sigmoid",
    "multiply": "mul",
    "negative": "neg",
    "radd": "add",
    "rdiv": "rtruediv",
    "rmul": "mul",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
}
_IN_PLACE_OPERATORS = {f"i{name}" for name in dir(operator) if hasattr(operator, f"__i{name}__")}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def operation(node: Node) -> tuple[str | None, bool]:
    """The usual name of what a node computes, if it is one of torch's own, and whether it works in place."""
    if node.op == "call_method":
        name = str(node.target)
    elif node.op != "call_function":
        return None, False
    elif str(node.target).startswith(("aten.", "fastfagcn.")):
        # Registered ops take other arguments than the functions of the same name, so no rule may match them.
        name = str(node.target).split(".")[1]
        return f"op {name}", name.endswith("_")
    elif not (name := _public_name(node.target)):
        return None, False
    is_keyword = getattr(operator, name, None) is node.target  # as in `operator.and_`
    in_place = name.endswith("_") and not name.endswith("__") and not is_keyword
    name = name.strip("_")
    if name in _IN_PLACE_OPERATORS:
        name, in_place = name[1:], True
    return _SYNONYMS.get(name, name), in_place or name in ("setitem", "setattr") or _says_in_place(node)


@lru_cache(maxsize=1024)
def _public_name(function: Any) -> str:
    """The name under which torch offers a function, or "".

    That is not always its `__name__`: `torch.linalg.norm` calls itself `linalg_norm`, and PyG wraps
    `index_select`.
    """
    own = getattr(function, "__name__", "")
    if any(getattr(home, own, None) is function for home in (*_NAMESPACES, BUILT_IN_FUNCTIONS)):
        return own
    return next((name for home in _NAMESPACES for name, value in vars(home).items() if value is function), "")


def _says_in_place(node: Node) -> bool:
    names = getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool(given.get("inplace"))


def keywords(node: Node) -> dict[str, Any]:
    """A node's keywords, with torch's names for NumPy's."""
    return {_KEYWORDS.get(name, name): value for name, value in node.kwargs.items()}


class Gather(NamedTuple):
    input: Any
    dim: Any
    index: Any
    is_spread: bool = False  # The index has the result's shape, instead of being a vector.


class Scatter(NamedTuple):
    input: Any
    dim: Any
    index: Any
    source: Any
    is_spread: bool
    reduce: str = "sum"
    include_self: bool = True


def _subscript(input: Any, key: Any) -> Gather | None:
    """x[j], x[j, :], x[:, j] or x[..., j, :]."""
    keys = key if isinstance(key, tuple) else (key,)
    places = [at for at, key in enumerate(keys) if key is not ... and not _is_whole(key)]
    if len(places) != 1 or not isinstance(keys[place := places[0]], (Tensor, Node)):
        return None
    return Gather(input, place - len(keys) if any(key is ... for key in keys[:place]) else place, keys[place])


def _is_whole(key: Any) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> Gather | None:
    is_plain = padding_idx is max_norm is None and not scale_grad_by_freq and not sparse
    return Gather(weight, 0, input) if is_plain else None


GATHERS: dict[str, Callable[..., Gather | None]] = {
    "getitem": _subscript,
    "index_select": lambda input, dim, index: Gather(input, dim, index),
    "gather": lambda input, dim, index: Gather(input, dim, index, True),
    "take_along_dim": lambda input, indices, dim: Gather(input, dim, indices, True),
    "embedding": _embedding,
}

SCATTERS: dict[str, Callable[..., Scatter | None]] = {
    "index_add": lambda input, dim, index, source: Scatter(input, dim, index, source, False),
    "scatter_add": lambda input, dim, index, src: Scatter(input, dim, index, src, True),
    "scatter": lambda input, dim, index, src, reduce: (
        Scatter(input, dim, index, src, True) if reduce == "add" else None
    ),
    "index_reduce": lambda input, dim, index, source, reduce, include_self=True: Scatter(
        input, dim, index, source, False, reduce, include_self
    ),
    "scatter_reduce": lambda input, dim, index, src, reduce, include_self=True: Scatter(
        input, dim, index, src, True, reduce, include_self
    ),
    "index_put": lambda input, indices, values, accumulate=False: (
        Scatter(input, 0, indices[0], values, False) if accumulate and len(indices) == 1 else None
    ),
}


def read(readers: dict[str, Callable[..., Any]], node: Any) -> Any:
    """The `Gather` or `Scatter` of nodes that a node stands for, or None."""
    if not isinstance(node, Node) or (name := operation(node)[0]) not in readers:
        return None
    try:
        return readers[name](*node.args, **keywords(node))
    except TypeError:  # It has an option, such as `out`, that the reader does not know.
        return None
