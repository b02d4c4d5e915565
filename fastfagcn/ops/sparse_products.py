"""Sparse-times-dense products and per-edge dot products. Each is the other's gradient, to any order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype, check_dense, check_matrix
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.interface import Aggregate, EdgeDot
from fastfagcn.kernels.native import Form
from fastfagcn.kernels.plan import WalkPlan
from fastfagcn.ops import operands
from fastfagcn.ops.dispatch import Gradients, define_op, kernels_can_take
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.ops.operands import check_graph, explicit_edges, terms_form, with_dropout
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
    layout, weights, backend, seed = operands.graph_operands("x", x, graph, dropout, backend)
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
    check_dense("left", left)
    check_dense("right", right)
    if right.dim() > 3:
        operands.check_heads("right", right, graph.num_nodes, graph)
    return _edge_dot_op(_Dots(left, right, graph.pattern(), choose_backend(backend, right.device)))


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


class SpmmFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, call: Spmm, plan: WalkPlan) -> Tensor:
        SpmmFunction.save(ctx, call)
        return _gather(call, plan)

    @staticmethod
    def save(ctx: Any, call: Spmm, *_: Any) -> None:
        x, weights, ctx.graph, ctx.backend, seed, *ctx.options = call
        ctx.save_for_backward(x if weights is not None and weights.requires_grad else None, weights, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weights, seed), (dropout, transpose, shift) = ctx.saved_tensors, ctx.options
        backend = ctx.backend if kernels_can_take(grad) else "reference"
        grad_x = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_x = spmm_op(Spmm(grad, weights, ctx.graph, backend, seed, dropout, not transpose, shift))
        if ctx.needs_input_grad[1]:  # Trained weights are final, so the graph has no scales.
            if x.dim() == 3 and weights.dim() == 1:  # a batch, which must not pass for heads
                x, grad = x.unsqueeze(0), grad.unsqueeze(0)
            left, right = (x, grad) if transpose else (grad, x)
            grad_weights = _edge_dot_op(_Dots(left, right, ctx.graph, backend, seed, dropout))
        return grad_x, grad_weights, None, None


def _check_spmm(call: Spmm) -> None:
    x, weights, graph = call.x, call.weights, call.graph
    if weights is not None and call.has_heads:
        operands.check_heads("x", x, graph.num_targets if call.transpose else graph.num_nodes, graph)
        operands.check_score("edge_weight", weights, graph.num_edges, "edge", x.shape[1:-1], x)
        weights = None
    else:
        operands.check_on_nodes("x", x, graph, of_targets=call.transpose, batched=True)
    operands.check_graph_operands(call, x, weights)


def _spmm_reference(call: Spmm) -> Tensor:
    if call.weights is not None and call.has_heads:
        edge_index, _ = call.graph.list_weighted_edges(call.weights.dtype)
        edge_index = edge_index.flip(0) if call.transpose else edge_index
        out = weigh_heads(call.x, edge_index, with_dropout(call, call.weights), call.num_rows)
        return out.to(call.x.dtype)
    edge_index, weights = explicit_edges(call, call.weights, call.x)
    out = reference.spmm(call.x, edge_index.flip(0) if call.transpose else edge_index, weights, call.num_rows)
    return (out.add(call.x, alpha=call.shift) if call.shift else out).to(call.x.dtype)


def _product_forms(call: Spmm) -> list[Form | None]:
    x, shape = call.x, [*call.x.shape]
    shape[0 if call.has_heads else -2] = call.num_rows
    return [(tuple(shape), x.dtype, x.device)]


def _plan_spmm(call: Spmm) -> WalkPlan:
    x, ((shape, *_),) = call.x, (forms := _product_forms(call))
    is_scaled = call.graph.target_scale is not None
    forms += [terms_form(x, *shape[:-1]), terms_form(x, *x.shape[:-1])] if is_scaled else [None, None]
    if call.has_heads:  # The weights are then edge scores that pass the identity gate.
        return WalkPlan(
            call, x, forms, heads=x.shape[1], gate="identity", scores_edges=True, transposed=call.transpose
        )
    return WalkPlan(call, x, forms, transposed=call.transpose)


def _gather(call: Spmm, plan: WalkPlan) -> Tensor:
    x, weights, graph, _, seed, _, _, shift = call
    (out, row_terms, column_terms), scores = plan.new_tensors(), None
    if weights is not None and plan.scores_edges:
        weights, scores = None, weights.contiguous()
    walk = plan.walk(graph, x, weights, seed, (row_terms, column_terms, None, scores))
    plan.gather(Aggregate(walk, out, x0=walk.gathered, eps=shift) if shift else Aggregate(walk, out))
    return out


class _Dots(NamedTuple):
    """Each edge's product, times its dropout factor. The graph has no scales.

    Factors of three dimensions have heads, each with a product of its own. Any more make a batch of matrices,
    whose products are summed.
    """

    left: Tensor
    right: Tensor
    graph: AnyLayout
    backend: str
    seed: Tensor | None = None
    dropout: float = 0.0


class EdgeDotFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, call: _Dots, plan: WalkPlan) -> Tensor:
        EdgeDotFunction.save(ctx, call)
        return _dot(call, plan)

    @staticmethod
    def save(ctx: Any, call: _Dots, *_: Any) -> None:
        left, right, ctx.graph, ctx.backend, seed, ctx.dropout = call
        ctx.save_for_backward(left, right, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (left, right, seed), needs = ctx.saved_tensors, ctx.needs_input_grad
        rest = grad, ctx.graph, ctx.backend if kernels_can_take(grad) else "reference", seed, ctx.dropout
        grad_left = spmm_op(Spmm(right, *rest)) if needs[0] else None
        return grad_left, spmm_op(Spmm(left, *rest, transpose=True)) if needs[1] else None, None, None


def _check_dots(call: _Dots) -> None:
    left, right, graph = call.left, call.right, call.graph
    if right.dim() == 3:
        operands.check_heads("right", right, graph.num_nodes, graph)
        if left.shape != (shape := (graph.num_targets, *right.shape[1:])):
            raise ValueError(f"left must have shape {shape}, got {tuple(left.shape)}")
        operands.check_heads("left", left, graph.num_targets, graph)
        if left.dtype is not right.dtype:
            raise TypeError(f"left must have dtype {right.dtype}, got {left.dtype}")
    else:
        operands.check_on_nodes("right", right, graph, batched=True)
        check_matrix("left", left, graph.num_targets, right.shape[-1], like=right, batched=True)
    operands.check_graph_operands(call, right, None)


def _dots_reference(call: _Dots) -> Tensor:
    if call.right.dim() == 3:
        edge_index, _ = call.graph.list_weighted_edges(accumulator_dtype(call.right.dtype))
        products = reference.edge_dot(call.left.transpose(0, 1), call.right.transpose(0, 1), edge_index)
        return with_dropout(call, products.t().contiguous())
    edge_index, factors = explicit_edges(call, None, call.right)
    products = factors * reference.edge_dot(call.left, call.right, edge_index)
    return products.sum_to_size(edge_index.shape[1])


def _dots_forms(call: _Dots) -> list[Form | None]:
    right, edges = call.right, call.graph.num_edges
    return [
        (
            (edges, right.shape[1]) if right.dim() == 3 else (edges,),
            accumulator_dtype(right.dtype),
            right.device,
        )
    ]


def _plan_dots(call: _Dots) -> WalkPlan:
    heads, gate = (call.right.shape[1], "identity") if call.right.dim() == 3 else (None, None)
    return WalkPlan(call, call.right, _dots_forms(call), heads=heads, gate=gate)


def _dot(call: _Dots, plan: WalkPlan) -> Tensor:
    (out,), walk = plan.new_tensors(), plan.walk(call.graph, call.right, None, call.seed, (None,) * 4)
    plan.dot(EdgeDot(walk, call.left.contiguous(), out, out.dim() == 2))
    return out


spmm_op = define_op("spmm", _gather, _product_forms, _check_spmm, _plan_spmm, SpmmFunction, _spmm_reference)
_edge_dot_op = define_op(
    "edge_dot", _dot, _dots_forms, _check_dots, _plan_dots, EdgeDotFunction, _dots_reference
)
