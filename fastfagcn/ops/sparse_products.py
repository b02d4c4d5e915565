"""Sparse-times-dense products and per-edge dot products. Each is the other's gradient, to any order."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype, check_matrix, check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import KERNELS, choose_backend
from fastfagcn.kernels.interface import Aggregate, EdgeDot, dot_each_edge, new_terms, plan_walk, run_gather
from fastfagcn.kernels.native import new_tensor, on_huge_pages
from fastfagcn.ops.dispatch import Backward, Gradients, define_op, kernels_can_take
from fastfagcn.ops.graph_handle import AnyLayout, resolved
from fastfagcn.ops.operands import (
    check_features,
    check_graph,
    check_replay,
    draw_seed,
    explicit_edges,
)
from fastfagcn.reference import sparse as reference


def spmm(
    x: Tensor, graph: Graph, *, transpose: bool = False, dropout: float = 0.0, backend: str | None = None
) -> Tensor:
    """A x, that is out_i = Σ_{j→i} w_ji x_j, with gradients for x and the graph's weights.

    x is (..., n, F) and the result (..., m, F), or the other way round with `transpose`, which gives Aᵀ x.
    `dropout` is the probability of dropping an edge.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 1]]), 2, torch.tensor([2.0, 3.0]), False, False)
    >>> spmm(torch.tensor([[1.0], [10.0]]), graph).tolist()
    [[0.0], [32.0]]
    """
    check_graph(graph)
    check_features("x", x, graph, of_targets=transpose, batched=True)
    check_probability("dropout", dropout)
    backend, (layout, weights) = choose_backend(backend, x.device), graph.operands(x)
    seed = draw_seed(dropout, x.device)
    return spmm_op(Spmm(x, weights, layout, backend, seed, float(dropout), bool(transpose)))


def edge_dot(left: Tensor, right: Tensor, graph: Graph, *, backend: str | None = None) -> Tensor:
    """left_i · right_j for each edge j→i of `graph.edge_index`, whatever its weight.

    left is (m, F) and right (n, F). The result is (E,), in float32, or in float64 for float64.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False)
    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> edge_dot(x, x, graph).tolist()
    [11.0]
    """
    check_graph(graph)
    _check_factors(left, right, graph)
    return _edge_dot_op(_EdgeDot(left, right, graph.pattern(), choose_backend(backend, right.device)))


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


class Spmm(NamedTuple):
    """(A + shift · I) x, or the same with the transpose. Only a square graph takes a shift."""

    x: Tensor
    weights: Tensor | None
    graph: AnyLayout
    backend: str
    seed: Tensor | None = None
    dropout: float = 0.0
    transpose: bool = False
    shift: float = 0.0

    @property
    def num_rows(self) -> int:
        return self.graph.num_nodes if self.transpose else self.graph.num_targets


def _check_spmm(call: Spmm) -> None:
    check_features("x", call.x, call.graph, of_targets=call.transpose, batched=True)
    check_replay(call, call.x, call.weights)


def _spmm_reference(call: Spmm) -> Tensor:
    edge_index, weights = explicit_edges(call, call.weights, call.x)
    out = reference.spmm(call.x, edge_index.flip(0) if call.transpose else edge_index, weights, call.num_rows)
    return (out.add(call.x, alpha=call.shift) if call.shift else out).to(call.x.dtype)


def _new_product(call: Spmm) -> Tensor:
    *batch, _, width = call.x.shape
    return on_huge_pages(call.x.new_empty(*batch, call.num_rows, width))


def _spmm(call: Spmm) -> Tensor:
    graph, x, out = resolved(call.graph), call.x, _new_product(call)
    graph, is_scaled = graph.transposed() if call.transpose else graph, graph.target_scale is not None
    walk = plan_walk(
        graph,
        x,
        call.weights,
        call.seed,
        call.dropout,
        target_terms=new_terms(x, out.shape[:-1]) if is_scaled else None,
        source_terms=new_terms(x, x.shape[:-1]) if is_scaled else None,
    )
    gather = Aggregate(walk, out, x0=walk.gathered if call.shift else None, eps=call.shift)
    run_gather(KERNELS[call.backend], gather)
    return out


def _spmm_unread(call: Spmm) -> tuple[str, ...]:
    return () if call.weights is not None and call.weights.requires_grad else ("x",)


def _spmm_backward(step: Backward[Spmm]) -> Gradients:
    call, _, grad, needs = step
    backend = call.backend if kernels_can_take(grad) else "reference"
    gradients: Gradients = {}
    if "x" in needs:
        gradients["x"] = spmm_op(call._replace(x=grad, transpose=not call.transpose, backend=backend))
    if "weights" in needs:  # Trained weights are final, so the graph has no scales.
        left, right = (call.x, grad) if call.transpose else (grad, call.x)
        gradients["weights"] = _edge_dot_op(
            _EdgeDot(left, right, call.graph, backend, call.seed, call.dropout)
        )
    return gradients


class _EdgeDot(NamedTuple):
    """Each edge's product, times its dropout factor, and summed over any batch. The graph has no scales."""

    left: Tensor
    right: Tensor
    graph: AnyLayout
    backend: str
    seed: Tensor | None = None
    dropout: float = 0.0


def _check_factors(left: Tensor, right: Tensor, graph: Graph | AnyLayout, batched: bool = False) -> None:
    check_features("right", right, graph, batched=batched)
    check_matrix("left", left, graph.num_targets, right.shape[-1], like=right, batched=batched)


def _check_edge_dot(call: _EdgeDot) -> None:
    _check_factors(call.left, call.right, call.graph, batched=True)
    check_replay(call, call.right, None)


def _edge_dot_reference(call: _EdgeDot) -> Tensor:
    edge_index, factors = explicit_edges(call, None, call.right)
    products = factors * reference.edge_dot(call.left, call.right, edge_index)
    return products.sum_to_size(edge_index.shape[1])


def _new_dots(call: _EdgeDot) -> Tensor:
    return new_tensor((call.graph.num_edges,), accumulator_dtype(call.right.dtype), call.right.device)


def _edge_dot(call: _EdgeDot) -> Tensor:
    out, walk = _new_dots(call), plan_walk(resolved(call.graph), call.right, None, call.seed, call.dropout)
    dot_each_edge(KERNELS[call.backend], EdgeDot(walk, call.left.contiguous(), out))
    return out


def _edge_dot_backward(step: Backward[_EdgeDot]) -> Gradients:
    call, _, grad, needs = step
    backend = call.backend if kernels_can_take(grad) else "reference"
    for_left = Spmm(call.right, grad, call.graph, backend, call.seed, call.dropout)
    products = {"left": for_left, "right": for_left._replace(x=call.left, transpose=True)}
    return {name: spmm_op(products[name]) for name in needs}


spmm_op = define_op(
    "spmm",
    _spmm,
    fake=_new_product,
    reference=_spmm_reference,
    backward=_spmm_backward,
    unread=_spmm_unread,
    check=_check_spmm,
)
_edge_dot_op = define_op(
    "edge_dot",
    _edge_dot,
    fake=_new_dots,
    reference=_edge_dot_reference,
    backward=_edge_dot_backward,
    check=_check_edge_dot,
)
