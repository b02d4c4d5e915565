"""Sparse-times-dense products and per-edge dot products. Each is the other's gradient, to any order."""

from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype, check_matrix, check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels import gather
from fastfagcn.ops.dispatch import backward_needs_reference, differentiable_op
from fastfagcn.ops.operands import (
    backend_for,
    check_features,
    check_graph,
    draw_seed,
    explicit_edges,
    graph_operands,
    recheck_operands,
)
from fastfagcn.reference import sparse as reference


def spmm(
    x: Tensor, graph: Graph, *, transpose: bool = False, dropout: float = 0.0, backend: str | None = None
) -> Tensor:
    """A x, that is out_i = Σ_{j→i} w_ji x_j, with gradients for x and the graph's weights.

    x is (n, F) and the result (m, F), or the other way round with `transpose`, which gives Aᵀ x.
    `dropout` is the probability of dropping an edge.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 1]]), 2, torch.tensor([2.0, 3.0]), False, False)
    >>> spmm(torch.tensor([[1.0], [10.0]]), graph).tolist()
    [[0.0], [32.0]]
    """
    check_features("x", x, graph, of_targets=transpose)
    check_probability("dropout", dropout)
    backend = backend_for(backend, x)
    weights, arrays, sizes = graph_operands(graph, x, backend)
    seed = draw_seed(dropout, x.device)
    return shifted_spmm(x, weights, seed, arrays, sizes, bool(transpose), float(dropout), backend, 0.0)


def edge_dot(left: Tensor, right: Tensor, graph: Graph, *, backend: str | None = None) -> Tensor:
    """left_i · right_j for each edge j→i of `graph.edge_index`, whatever its weight.

    left is (m, F) and right (n, F). The result is (E,), in float32, or in float64 for float64.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False)
    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> edge_dot(x, x, graph).tolist()
    [11.0]
    """
    check_features("right", right, graph)
    check_matrix("left", left, graph.num_targets, right.shape[1], like=right)
    return _edge_dot(left, right, None, *graph.pattern(), 0.0, backend_for(backend, right))


def row_sums(graph: Graph, *, dtype: torch.dtype = torch.float32, backend: str | None = None) -> Tensor:
    """The sum of the weights into each target, shape (m,), with their gradient.

    >>> row_sums(Graph(torch.tensor([[0], [1]]), 2, normalize=False)).tolist()
    [1.0, 2.0]
    """
    check_graph(graph)
    if dtype not in FEATURE_DTYPES:
        raise TypeError(f"dtype must be float32, float64, bfloat16 or float16, got {dtype}")
    return spmm(
        torch.ones(graph.num_nodes, 1, dtype=dtype, device=graph.device), graph, backend=backend
    ).squeeze(1)


def _num_rows(arrays: list[Tensor], transpose: bool) -> int:
    return arrays[4 if transpose else 0].shape[0] - 1


def shifted_spmm(
    x: Tensor,
    weights: Tensor | None,
    seed: Tensor | None,
    arrays: list[Tensor],
    sizes: list[int],
    transpose: bool,
    dropout: float,
    backend: str,
    shift: float,
) -> Tensor:
    """`spmm` plus shift · x, on checked operands."""
    if backend != "reference":
        return _spmm_kernel(x, weights, seed, arrays, sizes, transpose, dropout, backend, shift)
    edge_index, factors = explicit_edges(weights, seed, arrays, dropout, x.dtype)
    edge_index = edge_index.flip(0) if transpose else edge_index
    out = reference.spmm(x, edge_index, factors, _num_rows(arrays, transpose))
    return (out.add(x, alpha=shift) if shift else out).to(x.dtype)


def _edge_dot(
    left: Tensor,
    right: Tensor,
    seed: Tensor | None,
    arrays: list[Tensor],
    sizes: list[int],
    dropout: float,
    backend: str,
) -> Tensor:
    """With a seed, times the dropout factors. `arrays` has no scales, since trained weights are final."""
    if backend != "reference":
        return _edge_dot_kernel(left, right, seed, arrays, sizes, dropout, backend)
    edge_index, factors = explicit_edges(None, seed, arrays, dropout, left.dtype)
    return factors * reference.edge_dot(left, right, edge_index)


def _recheck_spmm(x: Tensor, *others: Any) -> None:
    weights, _, arrays, _, _, _, backend = others[:7]
    recheck_operands(x, arrays, backend, edge_weight=weights)


def _fake_spmm(x: Tensor, *others: Any) -> Tensor:
    _, _, arrays, _, transpose = others[:5]
    return x.new_empty(_num_rows(arrays, transpose), x.shape[1])


def _save_spmm(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    x, weights, seed, *ctx.options = arguments
    ctx.save_for_backward(x if weights is not None and weights.requires_grad else None, weights, seed)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, seed = ctx.saved_tensors
    arrays, sizes, transpose, dropout, backend, shift = ctx.options
    backend = "reference" if backward_needs_reference(grad) else backend
    grad_x = grad_weights = None
    if ctx.needs_input_grad[0]:
        grad_x = shifted_spmm(grad, weights, seed, arrays, sizes, not transpose, dropout, backend, shift)
    if ctx.needs_input_grad[1]:
        left, right = (x, grad) if transpose else (grad, x)
        grad_weights = _edge_dot(left, right, seed, arrays, sizes, dropout, backend)
    return grad_x, grad_weights


def _recheck_edge_dot(left: Tensor, right: Tensor, *others: Any) -> None:
    _, arrays, *_, backend = others
    recheck_operands(right, arrays, backend)
    check_matrix("left", left, like=right)


def _fake_edge_dot(left: Tensor, right: Tensor, seed: Tensor | None, arrays: list[Tensor], *_: Any) -> Tensor:
    return left.new_empty(arrays[1].shape[0], dtype=accumulator_dtype(left.dtype))


def _save_edge_dot(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    left, right, seed, *ctx.options = arguments
    ctx.save_for_backward(left, right, seed)


def _edge_dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, seed = ctx.saved_tensors
    arrays, sizes, dropout, backend = ctx.options
    backend = "reference" if backward_needs_reference(grad) else backend
    return tuple(
        shifted_spmm(other, grad, seed, arrays, sizes, transpose, dropout, backend, 0.0) if needed else None
        for other, transpose, needed in zip((right, left), (False, True), ctx.needs_input_grad, strict=False)
    )


_spmm_kernel = differentiable_op("spmm", gather.spmm, _fake_spmm, _save_spmm, _spmm_backward, _recheck_spmm)
_edge_dot_kernel = differentiable_op(
    "edge_dot", gather.edge_dot, _fake_edge_dot, _save_edge_dot, _edge_dot_backward, _recheck_edge_dot
)
