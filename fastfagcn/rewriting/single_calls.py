"""Dropout and `torch.sparse` products, each of which is replaced by itself.

They need no trace, so a mode of torch finds them in code that runs as written. That is the only way to reach
a sparse matrix, which the tracer cannot follow.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastfagcn._compat import in_transform, innermost_function_mode, is_checkpointed, never_start_a_trace_in
from fastfagcn.checks import FEATURE_DTYPES, MAX_WIDTH, PLAIN_TYPES
from fastfagcn.graph.cache import graph_cache
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.sparse_matrices import LAYOUT_NAMES, stored_edges, stored_parts
from fastfagcn.kernels.layout import MAX_SIZE
from fastfagcn.kernels.streams import is_capturing
from fastfagcn.ops import feature_dropout
from fastfagcn.ops.sparse_products import spmm
from fastfagcn.rewriting import indices
from fastfagcn.rewriting.findings import note, note_fused, users_line

FEWEST_TO_DROP = 4096  # For fewer numbers, torch's dropout is as quick.


def dropout(x: Tensor, p: float, training: bool, line: str | None = None) -> Tensor:
    """Code that is recomputed must draw the same mask both times, and so keeps torch's."""
    is_large = type(x) in PLAIN_TYPES and x.is_cpu and x.numel() >= FEWEST_TO_DROP
    # Torch's result keeps the strides of x, on which a later `view` may depend.
    has_kernel = is_large and x.layout is torch.strided and x.is_contiguous()
    may_be_recomputed = not torch.is_grad_enabled() or is_checkpointed()
    if not (training and has_kernel and type(p) is float and 0 < p < 1) or may_be_recomputed:
        return functional.dropout(x, p, training)
    note(True, "dropout draws its mask in the same pass", line or _callers_line())
    return feature_dropout.dropout(x, p)


@torch.compiler.disable
def _dropout(function: Any, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
    return None if inplace or not training else dropout(input, p, training)


@torch.compiler.disable
def _product(function: Any, matrix: Any, x: Any = None, reduce: Any = "sum", **options: Any) -> Tensor | None:
    if options or type(matrix) not in PLAIN_TYPES or matrix.layout not in LAYOUT_NAMES:
        return None
    if type(x) not in PLAIN_TYPES or x.layout is not torch.strided:
        return None
    if (obstacle := _obstacle_to_product(function, matrix, x, reduce)) is not None:
        note(False, obstacle, _callers_line())
        return None
    major, minor, values = stored_parts(matrix)
    if values.shape[0] < indices.FEWEST_EDGES or max(*matrix.shape, values.shape[0]) > MAX_SIZE:
        note(False, f"the matrix has under {indices.FEWEST_EDGES} entries, or too many", _callers_line())
        return None
    graph = graph_cache.find((major, minor), _prepare, LAYOUT_NAMES[matrix.layout], *matrix.shape).graph
    note_fused("the sparse product runs as spmm", _callers_line())
    out = spmm(x, graph.with_weights(values))
    return out if reduce == "sum" else out / major.diff().clamp(min=1).unsqueeze(1)


def _obstacle_to_product(function: Any, matrix: Tensor, x: Tensor, reduce: str) -> str | None:
    is_matrix = matrix.dim() == x.dim() == 2 and not matrix.dense_dim() and matrix.shape[1] == x.shape[0]
    is_alike = matrix.dtype is x.dtype and matrix.device == x.device and (x.is_cpu or x.is_cuda)
    if not (is_matrix and is_alike and x.dtype in FEATURE_DTYPES and x.shape[1] <= MAX_WIDTH):
        return "the kernels take two floating-point matrices of one dtype"
    if reduce != "sum" and (reduce != "mean" or matrix.layout is not torch.sparse_csr):
        return f"reduce={reduce!r} has no kernel"
    if torch.is_autocast_enabled(x.device.type) or is_capturing(x.device) or in_transform():
        return "autocast, a capture or a transform is active"
    if is_checkpointed():
        return "checkpointing would recompute it with torch's product"
    if not (torch.is_grad_enabled() and (x.requires_grad or matrix.requires_grad)):
        return (
            None if matrix.is_sparse else "without a backward pass, torch's product of this layout is as fast"
        )
    is_from_values = type(matrix.grad_fn).__name__.startswith("SparseCoo")
    if matrix.requires_grad and not (matrix.is_sparse and (function is torch.sparse.mm or is_from_values)):
        return "torch gives this matrix a gradient outside its entries: use torch.sparse.mm on a COO matrix"
    return None


def _prepare(major: Tensor, minor: Tensor, layout: str, rows: int, columns: int) -> Graph:
    return Graph.by_conventions(stored_edges(major, minor, layout), Conventions(), columns, rows)


def _callers_line() -> str:
    frame, places = inspect.currentframe(), list[tuple[str, int]]()
    while frame is not None and len(places) < 12:
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return users_line(tuple(places))


_PRODUCTS = torch.sparse.mm, torch.spmm, torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {functional.dropout: _dropout} | dict.fromkeys(
    _PRODUCTS, _product
)


@torch.compiler.disable
def _differentiate(function: Any, args: Any, kwargs: Any) -> Any:
    """If `forward` takes a gradient, the tracer must not follow it into the kernels' backward passes."""
    return function(*args, **kwargs)


class SingleCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is torch.autograd.grad or func is Tensor.backward:
            return _differentiate(func, args, kwargs)
        if args and (replacement := _REPLACEMENTS.get(func)) is not None:
            out = replacement(func, *args, **kwargs)
            if out is not None:
                return out
        return func(*args, **kwargs)


never_start_a_trace_in(SingleCalls.__torch_function__)


@contextmanager
def outside_single_calls() -> Iterator[None]:
    """The mode adds a microsecond to each of torch's calls, which rewritten code need not pay."""
    if not isinstance(mode := innermost_function_mode(), SingleCalls):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
