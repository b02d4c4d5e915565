"""Registered ops that let a compiled or exported program take a raw `edge_index`.

A prepared graph has data-dependent sizes, so it cannot pass through a traced program. A handle passes
instead: a CPU tensor of one number, whose memory keeps the graph alive. The backward pass saves the handle,
and so sees the graph of the forward pass whatever has happened to `edge_index` or the cache since.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_matrix
from fastfagcn.graph.cache import CacheEntry, find_edge_index
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels import gather
from fastfagcn.ops.dispatch import needs_gradient
from fastfagcn.ops.fa_aggregate import backward_shapes, forward_shapes
from fastfagcn.ops.operands import backend_for, check_features, draw_seed, graph_operands, recheck_operands

# A replayed CUDA graph would skip the look-up, and go on using the first edges that it saw.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_entries: weakref.WeakValueDictionary[int, CacheEntry] = weakref.WeakValueDictionary()


@torch.library.custom_op("fastfagcn::graph_handle", mutates_args=(), tags=_TAGS)
def graph_handle(
    edge_index: Tensor, num_nodes: int, self_loops: bool, normalize: bool, reverse: bool
) -> Tensor:
    """Check and prepare the graph, or find it in the cache."""
    entry = find_edge_index(edge_index, num_nodes, self_loops, normalize, reverse)
    _entries[entry.serial] = entry
    handle = torch.tensor([entry.serial], device="cpu")
    handle.untyped_storage().keeps_alive = entry  # type: ignore[attr-defined]
    return handle


@graph_handle.register_fake
def _(edge_index: Tensor, *_: Any) -> Tensor:
    return edge_index.new_empty(1, dtype=torch.int64, device="cpu")


def _graph_of(handle: Tensor, weights: Tensor | None = None) -> Graph:
    entry = _entries.get(int(handle))
    if entry is None:
        raise RuntimeError(
            "the graph of this forward pass has been freed, because a saved-tensor hook copied its handle: "
            "pass a fastfagcn.Graph instead of edge_index, or raise fastfagcn.graph_cache.max_entries"
        )
    return entry.graph if weights is None else entry.graph.with_weights(weights)


@torch.library.custom_op("fastfagcn::handle_edge_index", mutates_args=(), tags=_TAGS)
def handle_edge_index(handle: Tensor, given: Tensor, self_loops: bool) -> Tensor:
    """`Graph.edge_index` for a handle that was made from `given` and `self_loops`."""
    return _graph_of(handle).edge_index


@handle_edge_index.register_fake
def _(handle: Tensor, given: Tensor, self_loops: bool) -> Tensor:
    num_edges = torch.library.get_ctx().new_dynamic_size() if self_loops else given.shape[1]
    return given.new_empty((2, num_edges), dtype=torch.int64)


def handle_fa_aggregate(
    x: Tensor,
    handle: Tensor,
    weights: Tensor | None,
    gate: Tensor,
    x0: Tensor | None,
    eps: float | Tensor,
    dropout: float,
    backend: str | None,
) -> Tensor:
    """`fa_aggregate` without a bias, on a handle's graph and, if there are any, these final weights."""
    if isinstance(eps, Tensor) and x0 is not None:
        x0, eps = (eps.reshape(()) * x0).to(x.dtype), 1.0
    dtype = accumulator_dtype(x.dtype)
    tensors = (x, gate.to(dtype), x0, None if weights is None else weights.to(dtype))
    for_training = needs_gradient(tensors)
    seed = draw_seed(dropout, x.device)
    return _forward(
        *tensors, seed, handle, float(eps), float(dropout), for_training, backend_for(backend, x)
    )[0]


@torch.library.custom_op("fastfagcn::handle_fa_aggregate", mutates_args=(), tags=_TAGS)
def _forward(
    x: Tensor,
    gate: Tensor,
    x0: Tensor | None,
    weights: Tensor | None,
    seed: Tensor | None,
    handle: Tensor,
    eps: float,
    dropout: float,
    for_training: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    graph = _graph_of(handle, weights)
    # An exported program can be replayed on other shapes, and the kernels trust these.
    check_features("x", x, graph)
    check_matrix("gate", gate, 2, x.shape[1])
    if x0 is not None:
        check_matrix("x_0", x0, x.shape[0], x.shape[1], like=x)
    weights, arrays, sizes = graph_operands(graph, x, backend)
    recheck_operands(x, arrays, backend, gate=gate)
    return gather.fa_aggregate(
        x, gate, None, x0, None, weights, seed, arrays, sizes, eps, dropout, for_training, backend
    )


@_forward.register_fake
def _(x: Tensor, gate: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return forward_shapes(x, x.shape[0], for_training=others[-2])


@torch.library.custom_op("fastfagcn::handle_fa_aggregate_backward", mutates_args=(), tags=_TAGS)
def _backward_kernel(
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    weights: Tensor | None,
    seed: Tensor | None,
    handle: Tensor,
    slopes: Tensor,
    target_terms: Tensor,
    source_terms: Tensor,
    eps: float,
    dropout: float,
    for_x0: bool,
    for_weights: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    weights, arrays, sizes = _graph_of(handle, weights).operands(gate.dtype)
    saved = (weights, seed, slopes, target_terms, source_terms)
    return gather.fa_aggregate_backward(
        grad, x, gate, None, None, *saved, arrays, sizes, eps, dropout, for_x0, for_weights, backend
    )


@_backward_kernel.register_fake
def _(grad: Tensor, x: Tensor, gate: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor, ...]:
    for_x0, for_weights, _ = others[-3:]
    return backward_shapes(x, gate, x.shape[0] if for_x0 else 0, weights.shape[0] if for_weights else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, gate, _, weights, seed, handle, ctx.eps, ctx.dropout, _, ctx.backend = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, gate, weights, seed, handle, *output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    _, _, for_x0, for_weights = needed = ctx.needs_input_grad[:4]
    grad_x, grad_x0, parameters, grad_weights = _backward_kernel(
        grad, *ctx.saved_tensors, ctx.eps, ctx.dropout, for_x0, for_weights, ctx.backend
    )
    gradients = (grad_x, parameters[:-2].view(2, -1), grad_x0, grad_weights)
    found = tuple(gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True))
    return found + 6 * (None,)


_forward.register_autograd(_backward, setup_context=_save)
