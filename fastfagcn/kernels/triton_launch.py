"""The Triton backend: this module has the methods of `interface.Kernels`."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.interface import GATE_KINDS, KEPT_DTYPES, Aggregate, EdgeDot, Walk
from fastfagcn.kernels.native import Executor
from fastfagcn.kernels.triton_edges import dot_edges, find_peaks, gather_rows
from fastfagcn.kernels.triton_nodes import differentiate_targets, prepare_nodes, sum_gate_gradient

_THREADS = 128
# By the size of an element. Left to itself, ptxas saves registers by fetching one row at a time.
_REGISTERS = {2: 96, 4: 64, 8: 128}
_MORE_REGISTERS = 32  # for the softmax and for batches
_NODES_PER_THREAD = 4
_EDGES_AT_A_PEAK = 8  # that `find_peaks` reads at a time
_MOST_PARTS = 1024


class _Shape(NamedTuple):
    stride: int  # the width, rounded up to 16 bytes
    tile: int
    tiles: int
    rows: int  # of a program, so that each thread has 16 bytes
    accumulator: Any


def _options(registers: int | None = None) -> dict[str, Any]:
    """For Triton's compiler. Newer versions fuse a multiplication with an addition only when asked."""
    if torch.version.hip is not None:  # The warps of AMD's MI cards have 64 threads, and there is no cap.
        return {"enable_fp_fusion": True, "num_warps": _THREADS // 64}
    return {"enable_fp_fusion": True, "num_warps": _THREADS // 32, "maxnreg": registers}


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


def _num_items(walk: Walk) -> int:
    adjacency = walk.adjacency
    return adjacency.num_chunks + adjacency.rows - (adjacency.num_hubs if adjacency.ordered else 0)


def _walk_arguments(walk: Walk, shape: _Shape) -> dict[str, Any]:
    """What all kernels that walk edges take."""
    adjacency, num_items = walk.adjacency, _num_items(walk)
    return {
        "offsets": adjacency.offsets,
        "neighbors": adjacency.neighbors,
        "edge_ids": adjacency.edge_ids,
        "work": adjacency.work,
        "row_terms": walk.row_terms,
        "column_terms": walk.column_terms,
        "row_softmax": None if walk.backward else walk.softmax_terms,
        "column_softmax": walk.softmax_terms if walk.backward else None,
        "edge_scores": walk.edge_scores,
        "seed": walk.seed,
        "batch": walk.batch,
        "edges": adjacency.edges,
        "rows": adjacency.rows,
        "columns": adjacency.columns,
        "num_items": num_items,
        "num_listed": num_items if adjacency.ordered else adjacency.num_chunks,
        "num_hubs": adjacency.num_hubs,
        "num_chunks": adjacency.num_chunks,
        "longest": adjacency.longest,
        "threshold": int(walk.dropout * 2**31) - 1,  # the largest hash that is dropped, which fits int32
        "survivor": 1 / (1 - walk.dropout) if walk.dropout < 1 else 0.0,
        "negative_slope": walk.negative_slope,
        "HEADS": walk.heads,
        "BATCHED": walk.batch > 1,
        "GATE": GATE_KINDS[walk.gate_kind],
        "WIDTH": walk.width,
        "TILE": shape.tile,
        "ROWS": shape.rows,
        "ACC": shape.accumulator,
    }


def _prepare(call: Aggregate, shape: _Shape) -> Tensor:
    """Fill the node terms if the call asks for that, and return the gathered matrix with aligned rows."""
    walk, adjacency, x = call.walk, call.walk.adjacency, call.walk.gathered
    planes, rows = walk.batch * walk.heads, shape.rows * _NODES_PER_THREAD
    is_aligned = shape.stride == walk.width and x.data_ptr() % 16 == 0
    padded = None if is_aligned else x.new_empty(adjacency.columns * planes, shape.stride)
    fills_terms = walk.row_terms is not None and (not walk.backward or call.gate is None)
    if fills_terms or padded is not None:
        terms = walk.row_scale, walk.column_scale, walk.row_terms, walk.column_terms
        scoring = *terms, call.gate, call.bias, call.row_scores, call.column_scores
        prepare_nodes[(_ceil_div(max(adjacency.rows, adjacency.columns) * planes, rows),)](
            x, padded, *(scoring if fills_terms else [None] * len(scoring)),
            planes, adjacency.rows, adjacency.columns,
            WIDTH=walk.width, STRIDE=shape.stride, TILE=shape.tile, ROWS=rows, ACC=shape.accumulator,
            HEADS=walk.heads, BATCHED=walk.batch > 1, **_options(),
        )  # fmt: skip
    if call.grad_column_scores is not None:
        count = adjacency.columns * planes
        differentiate_targets[(_ceil_div(count, rows),)](
            x, call.slopes, call.saved_out, call.saved_softmax_terms,
            walk.column_terms, walk.softmax_terms, call.grad_column_scores, count,
            WIDTH=walk.width, TILE=shape.tile, ROWS=rows, ACC=shape.accumulator, **_options(),
        )  # fmt: skip
    return x if padded is None else padded


def _gather(call: Aggregate, shape: _Shape, row_gradients: Tensor | None) -> None:
    walk, adjacency, gathered = call.walk, call.walk.adjacency, _prepare(call, shape)
    planes, dtype = walk.batch * walk.heads, accumulator_dtype(gathered.dtype)
    chunks, is_softmax = adjacency.num_chunks * planes, walk.softmax_terms is not None
    partials = gathered.new_empty((chunks, 2, shape.stride), dtype=dtype)
    softmax_partials = gathered.new_empty((chunks, 2), dtype=dtype) if is_softmax else None
    # First the items, and then the hubs, which merge their chunks.
    stages = [(_num_items(walk) * planes, False), (adjacency.num_hubs * planes, True)]
    stages = [(count, merge) for count, merge in stages if count]
    if is_softmax and not walk.backward:
        narrow = shape._replace(tile=_EDGES_AT_A_PEAK, rows=_THREADS // _EDGES_AT_A_PEAK)
        for count, merge in stages:
            find_peaks[(_ceil_div(count, narrow.rows),)](
                **_walk_arguments(walk, narrow), softmax_partials=softmax_partials, MERGE=merge, **_options()
            )
    for count, merge in stages:
        gather_rows[(_ceil_div(count, shape.rows), shape.tiles)](
            **_walk_arguments(walk, shape),
            gathered=gathered, weights=walk.weights, LISTED=walk.weights_are_listed, gate=call.gate,
            unrounded_out=call.unrounded_out,
            x0=call.x0, eps_tensor=call.eps_tensor, eps=call.eps, out=call.out, saved_slopes=call.slopes,
            x=call.x, grad_x0=call.grad_x0, earlier_grad_x0=call.earlier_grad_x0, X0_IS_X=call.x0_is_x,
            partials=partials, softmax_partials=softmax_partials, row_gradients=row_gradients,
            STRIDE=shape.stride, MERGE=merge, EVICTION="evict_first" if walk.streamed and not merge else "",
            **_options(_REGISTERS[gathered.itemsize] + _MORE_REGISTERS * (is_softmax or walk.batch > 1)),
        )  # fmt: skip


def aggregate(executor: Executor, call: Aggregate) -> None:
    shape = _shape(call.walk.width, call.out.dtype, call.walk.tile_bytes)
    if call.grad_parameters is not None:
        _differentiate_gate(call, shape, call.grad_parameters)
    elif call.grad_row_scores is None or shape.tiles == 1:
        _gather(call, shape, call.grad_row_scores)
    else:
        of_tiles = call.grad_row_scores.new_empty(shape.tiles, *call.grad_row_scores.shape)
        _gather(call, shape, of_tiles)
        torch.sum(of_tiles, 0, out=call.grad_row_scores)
    if call.x is not None and call.grad_edge_scores is not None:
        edge_dot(executor, EdgeDot(call.walk, call.x, call.grad_edge_scores, of_slopes=True))


def _differentiate_gate(call: Aggregate, shape: _Shape, grad_parameters: Tensor) -> None:
    walk, grad_x, nodes = call.walk, call.out, call.walk.adjacency.rows * call.walk.batch
    # A row of several tiles is completed by the second kernel, and until then may not fit float16.
    if shape.tiles > 1 and KEPT_DTYPES[grad_x.dtype] is not grad_x.dtype:
        call = call._replace(out=torch.empty_like(grad_x, dtype=KEPT_DTYPES[grad_x.dtype]))
    # The gradients of each node's score as a source and as a target, and its share of that of eps.
    row_gradients = grad_parameters.new_empty(2 if call.x0 is None else 3, shape.tiles, nodes)
    _gather(call, shape, row_gradients)
    rows = shape.rows * _NODES_PER_THREAD
    parts = min(_ceil_div(nodes, 2 * rows), _ceil_div(_MOST_PARTS, shape.tiles))
    sums = grad_parameters.new_empty(parts, grad_parameters.shape[0])
    sum_gate_gradient[(parts, shape.tiles)](
        call.x, call.gate, row_gradients, call.out, grad_x, sums, nodes,
        WIDTH=walk.width, TILE=shape.tile, ROWS=rows, ACC=shape.accumulator, FOR_EPS=call.x0 is not None,
        **_options(),
    )  # fmt: skip
    torch.sum(sums, 0, out=grad_parameters)


def edge_dot(executor: Executor, call: EdgeDot) -> None:
    walk = call.walk
    shape = _shape(walk.width, call.left.dtype, walk.tile_bytes)
    dot_edges[(_ceil_div(_num_items(walk), shape.rows),)](
        **_walk_arguments(walk, shape),
        gathered=walk.gathered, weights=walk.weights, LISTED=walk.weights_are_listed,
        left=call.left, out=call.out, OF_SLOPES=call.of_slopes, **_options(),
    )  # fmt: skip
