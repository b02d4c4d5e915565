"""Sparse-times-dense products and per-edge dot products. Each is the other's gradient, to any order."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import (
    FEATURE_DTYPES,
    accumulator_dtype,
    check_dense,
    check_floating,
    check_matrix,
    check_probability,
)
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import KERNELS, choose_backend
from fastfagcn.kernels.interface import Aggregate, EdgeDot, dot_each_edge, new_terms, plan_walk, run_gather
from fastfagcn.kernels.native import new_tensor, on_huge_pages
from fastfagcn.ops.dispatch import Backward, Gradients, define_op, kernels_can_take
from fastfagcn.ops.graph_handle import AnyLayout, resolved
from fastfagcn.ops.operands import (
    check_features,
    check_graph,
    check_placement,
    check_replay,
    check_rows,
    draw_seed,
    explicit_edges,
    with_dropout,
)
from fastfagcn.reference import sparse as reference
from fastfagcn.reference.gates import weigh_heads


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

    left is (m, F) and right (n, F), which gives (E,). With heads they are (m, H, C) and (n, H, C), which
    gives (E, H). The result is in float32, or in float64 for float64.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False)
    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> edge_dot(x, x, graph).tolist()
    [11.0]
    """
    check_graph(graph)
    check_dense("right", right)
    has_heads = right.dim() == 3
    _check_factors(left, right, graph, has_heads)
    backend = choose_backend(backend, right.device)
    return _edge_dot_op(_EdgeDot(left, right, graph.pattern(), backend, has_heads=has_heads))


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
    """(A + shift · I) x, or the same with the transpose. Only a square graph takes a shift.

    For the gradients of `edge_dot`, x may be (n, H, C) and the weights (E, H), with no scales and no shift.
    """

    x: Tensor
    weights: Tensor | None
    graph: AnyLayout
    backend: str
    seed: Tensor | None = None
    dropout: float = 0.0
    transpose: bool = False
    shift: float = 0.0

    @property
    def has_heads(self) -> bool:
        return self.weights is not None and self.weights.dim() == 2

    @property
    def num_rows(self) -> int:
        return self.graph.num_nodes if self.transpose else self.graph.num_targets


def _check_heads(name: str, x: Tensor, rows: int, graph: Graph | AnyLayout, like: Tensor) -> None:
    """Require (rows, H, C), with the heads, channels and dtype of `like`."""
    check_dense(name, x)
    if x.dim() != 3 or x.shape != (rows, *like.shape[1:]):
        raise ValueError(f"{name} must have shape {(rows, *like.shape[1:])}, got {tuple(x.shape)}")
    check_floating(name, x)
    if x.dtype is not like.dtype:
        raise TypeError(f"{name} must have dtype {like.dtype}, got {x.dtype}")
    check_placement(name, x, graph, x.shape[1])
    check_rows(name, graph, copies=x.shape[1])


def _check_spmm(call: Spmm) -> None:
    if call.has_heads:
        rows = call.graph.num_targets if call.transpose else call.graph.num_nodes
        _check_heads("x", call.x, rows, call.graph, like=call.x)
    else:
        check_features("x", call.x, call.graph, of_targets=call.transpose, batched=True)
    check_replay(call, call.x, call.weights)


def _spmm_reference(call: Spmm) -> Tensor:
    if call.weights is not None and call.has_heads:
        edge_index, _ = call.graph.list_weighted_edges(call.weights.dtype)
        edge_index = edge_index.flip(0) if call.transpose else edge_index
        out = weigh_heads(call.x, edge_index, with_dropout(call, call.weights), call.num_rows)
        return out.to(call.x.dtype)
    edge_index, weights = explicit_edges(call, call.weights, call.x)
    out = reference.spmm(call.x, edge_index.flip(0) if call.transpose else edge_index, weights, call.num_rows)
    return (out.add(call.x, alpha=call.shift) if call.shift else out).to(call.x.dtype)


def _new_product(call: Spmm) -> Tensor:
    if call.has_heads:
        return on_huge_pages(call.x.new_empty(call.num_rows, *call.x.shape[1:]))
    *batch, _, width = call.x.shape
    return on_huge_pages(call.x.new_empty(*batch, call.num_rows, width))


def _spmm(call: Spmm) -> Tensor:
    graph, x, out = resolved(call.graph), call.x, _new_product(call)
    graph, is_scaled = graph.transposed() if call.transpose else graph, graph.target_scale is not None
    if call.weights is not None and call.has_heads:  # They are edge scores that pass the identity gate.
        if call.weights.shape != (shape := (graph.num_edges, x.shape[1])):
            raise ValueError(f"weights must have shape {shape}, got {tuple(call.weights.shape)}")
        walk = plan_walk(
            graph,
            x,
            None,
            call.seed,
            call.dropout,
            heads=x.shape[1],
            gate="identity",
            edge_scores=call.weights,
        )
        run_gather(KERNELS[call.backend], Aggregate(walk, out))
        return out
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
            _EdgeDot(left, right, call.graph, backend, call.seed, call.dropout, call.has_heads)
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
    has_heads: bool = False  # The factors are then (nodes, H, C), and each head has a product of its own.


def _check_factors(
    left: Tensor, right: Tensor, graph: Graph | AnyLayout, has_heads: bool, batched: bool = False
) -> None:
    if has_heads:
        _check_heads("right", right, graph.num_nodes, graph, like=right)
        return _check_heads("left", left, graph.num_targets, graph, like=right)
    check_features("right", right, graph, batched=batched)
    check_matrix("left", left, graph.num_targets, right.shape[-1], like=right, batched=batched)


def _check_edge_dot(call: _EdgeDot) -> None:
    _check_factors(call.left, call.right, call.graph, call.has_heads, batched=True)
    check_replay(call, call.right, None)


def _edge_dot_reference(call: _EdgeDot) -> Tensor:
    if call.has_heads:
        edge_index, _ = call.graph.list_weighted_edges(accumulator_dtype(call.right.dtype))
        products = reference.edge_dot(call.left.transpose(0, 1), call.right.transpose(0, 1), edge_index)
        return with_dropout(call, products.t().contiguous())
    edge_index, factors = explicit_edges(call, None, call.right)
    products = factors * reference.edge_dot(call.left, call.right, edge_index)
    return products.sum_to_size(edge_index.shape[1])


def _new_dots(call: _EdgeDot) -> Tensor:
    shape = (call.graph.num_edges, call.right.shape[1]) if call.has_heads else (call.graph.num_edges,)
    return new_tensor(shape, accumulator_dtype(call.right.dtype), call.right.device)


def _edge_dot(call: _EdgeDot) -> Tensor:
    out, graph = _new_dots(call), resolved(call.graph)
    heads, gate = (call.right.shape[1], "identity") if call.has_heads else (None, None)
    walk = plan_walk(graph, call.right, None, call.seed, call.dropout, heads=heads, gate=gate)
    dot_each_edge(KERNELS[call.backend], EdgeDot(walk, call.left.contiguous(), out, call.has_heads))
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
