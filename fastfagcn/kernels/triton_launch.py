"""The Triton backend: this module has the methods of `interface.Kernels`."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.interface import Walk
from fastfagcn.kernels.native import Place
from fastfagcn.kernels.triton_edges import dot_edges, gather_rows
from fastfagcn.kernels.triton_nodes import prepare_nodes, sum_gate_gradient

_THREADS = 128
# By the size of an element. Left to itself, ptxas saves registers by fetching one row at a time.
_REGISTERS = {2: 96, 4: 64, 8: 128}
_NODES_PER_THREAD = 4
_MOST_PARTS = 1024


class _Shape(NamedTuple):
    stride: int  # the width, rounded up to 16 bytes
    tile: int
    tiles: int
    rows: int  # of a program, so that each thread has 16 bytes
    accumulator: Any


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@cache
def _shape(width: int, dtype: torch.dtype, tile_bytes: int) -> _Shape:
    per_thread = 16 // dtype.itemsize
    vectors = _ceil_div(width, per_thread)
    # At least two threads to a row: Triton gives a tensor with a value for each thread a layout of its own.
    group = min(max(1 << (vectors - 1).bit_length(), 2), tile_bytes // 16)
    accumulator = tl.float64 if dtype is torch.float64 else tl.float32
    return _Shape(
        vectors * per_thread, group * per_thread, _ceil_div(vectors, group), _THREADS // group, accumulator
    )


def _schedule(walk: Walk) -> tuple[int, tuple[Any, ...]]:
    """The number of items, and the leading arguments of the kernels that walk edges."""
    d = walk.direction
    num_items = d.num_chunks + d.rows - (d.num_hubs if d.ordered else 0)
    sizes = (
        d.rows,
        d.columns,
        num_items,
        num_items if d.ordered else d.num_chunks,
        d.num_hubs,
        d.num_chunks,
        d.longest,
    )
    largest_dropped = int(walk.dropout * 2**31) - 1  # one less than the threshold, so that it fits int32
    survivor = 1 / (1 - walk.dropout) if walk.dropout < 1 else 0.0
    return num_items, (
        *d[:4],
        walk.row_terms,
        walk.column_terms,
        walk.seed,
        *sizes,
        largest_dropped,
        survivor,
    )


def _prepare(
    walk: Walk, shape: _Shape, gate: Tensor | None, bias: Tensor | None, fills_terms: bool
) -> Tensor:
    """Fill the node terms if asked, and return the gathered matrix with aligned rows."""
    d, x = walk.direction, walk.gathered
    padded = x.new_empty(d.columns, shape.stride) if shape.stride != walk.width or x.data_ptr() % 16 else None
    rows = shape.rows * _NODES_PER_THREAD
    if fills_terms or padded is not None:
        terms = (
            (d.row_scale, d.column_scale, walk.row_terms, walk.column_terms) if fills_terms else (None,) * 4
        )
        prepare_nodes[(_ceil_div(max(d.rows, d.columns), rows),)](
            x,
            padded,
            gate,
            bias,
            *terms,
            d.rows,
            d.columns,
            walk.width,
            shape.stride,
            shape.tile,
            rows,
            shape.accumulator,
        )
    return x if padded is None else padded


def _gather(
    walk: Walk, shape: _Shape, gathered: Tensor, operands: tuple[Any, ...], row_gradients: Tensor | None
) -> None:
    d = walk.direction
    num_items, schedule = _schedule(walk)
    partials = gathered.new_empty((d.num_chunks, 2, shape.stride), dtype=accumulator_dtype(gathered.dtype))
    arguments = (*schedule, gathered, walk.weights, *operands, partials, row_gradients)
    for count, merge in ((num_items, False), (d.num_hubs, True)):
        if count:
            gather_rows[(_ceil_div(count, shape.rows), shape.tiles)](
                *arguments,
                walk.width,
                shape.stride,
                shape.tile,
                shape.rows,
                shape.accumulator,
                merge,
                "evict_first" if walk.streamed and not merge else "",
                maxnreg=_REGISTERS[gathered.itemsize],
            )


def forward(
    place: Place,
    walk: Walk,
    gate: Tensor | None,
    bias: Tensor | None,
    x0: Tensor | None,
    eps_tensor: Tensor | None,
    eps: float,
    out: Tensor,
    slopes: Tensor | None,
) -> None:
    shape = _shape(walk.width, out.dtype, walk.tile_bytes)
    gathered = _prepare(walk, shape, gate, bias, walk.row_terms is not None)
    _gather(walk, shape, gathered, (gate, x0, eps_tensor, eps, out, slopes, None, None), None)


def backward(
    place: Place,
    walk: Walk,
    gate: Tensor,
    x0: Tensor | None,
    eps_tensor: Tensor | None,
    eps: float,
    x: Tensor,
    slopes: Tensor,
    grad_x: Tensor,
    grad_x0: Tensor | None,
    grad_parameters: Tensor,
) -> None:
    shape, nodes = _shape(walk.width, x.dtype, walk.tile_bytes), walk.direction.rows
    row_gradients = gate.new_empty(2 if x0 is None else 3, shape.tiles, nodes)
    operands = (gate, x0, eps_tensor, eps, grad_x, slopes, x, grad_x0)
    _gather(walk, shape, _prepare(walk, shape, None, None, False), operands, row_gradients)
    rows = shape.rows * _NODES_PER_THREAD
    parts = min(_ceil_div(nodes, 2 * rows), _ceil_div(_MOST_PARTS, shape.tiles))
    sums = gate.new_empty(parts, grad_parameters.shape[0])
    sum_gate_gradient[(parts, shape.tiles)](
        x,
        gate,
        row_gradients,
        grad_x,
        sums,
        nodes,
        walk.width,
        shape.tile,
        rows,
        shape.accumulator,
        x0 is not None,
    )
    torch.sum(sums, 0, out=grad_parameters)


def edge_dot(place: Place, walk: Walk, left: Tensor, out: Tensor) -> None:
    shape = _shape(walk.width, left.dtype, walk.tile_bytes)
    num_items, schedule = _schedule(walk)
    dot_edges[(_ceil_div(num_items, shape.rows),)](
        *schedule, walk.gathered, left, out, walk.width, shape.tile, shape.rows, shape.accumulator
    )
