"""Sparse-times-dense products and per-edge dot products. Each is the other's gradient, to any order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype, check_dense
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.interface import Aggregate, EdgeDot
from fastfagcn.kernels.layout import ListedLayout
from fastfagcn.kernels.plan import Plan, Shapes
from fastfagcn.ops import operands
from fastfagcn.ops.dispatch import Gradients, define_op
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.ops.operands import check_graph, check_like, explicit_edges, with_dropout
from fastfagcn.ops.plans import kernels_can_take, restore_tensors, save_tensors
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
    layout, weights, backend, seed = operands.graph_operands("x", x, graph, dropout, backend, 1, True)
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


class SpmmFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, call: Spmm, plan: Plan) -> Tensor:
        return SpmmFunction.save(ctx, call, plan, _gather(call, plan))

    @staticmethod
    def save(ctx: Any, call: Spmm, plan: Plan | None, out: Tensor) -> Tensor:
        x, weights, ctx.graph, ctx.backend, seed, *ctx.options = call
        reads_x = weights is not None and weights.requires_grad
        return save_tensors(ctx, plan, out, (x if reads_x else None, weights, seed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        ((x, weights, seed), plan), (dropout, transpose, shift) = restore_tensors(ctx, grad), ctx.options
        same = ctx.graph, ctx.backend if plan or kernels_can_take(grad) else "reference", seed, dropout
        grad_x = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_x = spmm_op(Spmm(grad, weights, *same, not transpose, shift), plan)
        if ctx.needs_input_grad[1]:  # Trained weights are final, so the graph has no scales.
            if x.dim() == 3 and weights.dim() == 1:  # a batch, which must not pass for heads
                x, grad = x.unsqueeze(0), grad.unsqueeze(0)
            grad_weights = _edge_dot_op(_Dots(x, grad, *same) if transpose else _Dots(grad, x, *same), plan)
        return grad_x, grad_weights, None, None


def _check_spmm(call: Spmm) -> None:
    x, weights, graph = call.x, call.weights, call.graph
    if weights is not None and call.has_heads:
        operands.check_heads("x", x, graph.num_targets if call.transpose else graph.num_nodes, graph)
        check_like("edge_weight", weights, (graph.num_edges, *x.shape[1:-1]), x, of_sums=True)
        operands.check_edge_heads("edge_weight", graph, x.shape[1])
        weights = None
    else:
        operands.check_on_nodes("x", x, graph, of_targets=call.transpose, batched=True)
    operands.check_graph_operands(call, x, weights)


def _spmm_reference(call: Spmm) -> Tensor:
    rows = call.graph.num_nodes if call.transpose else call.graph.num_targets
    if call.weights is not None and call.has_heads:
        edge_index, _ = call.graph.list_weighted_edges(call.weights.dtype)
        edge_index = edge_index.flip(0) if call.transpose else edge_index
        out = weigh_heads(call.x, edge_index, with_dropout(call, call.weights), rows)
        return out.to(call.x.dtype)
    edge_index, weights = explicit_edges(call, call.weights, call.x)
    out = reference.spmm(call.x, edge_index.flip(0) if call.transpose else edge_index, weights, rows)
    return (out.add(call.x, alpha=call.shift) if call.shift else out).to(call.x.dtype)


def _plan_spmm(call: Spmm) -> Plan:
    """Weights that have heads are edge scores which pass the identity gate."""
    return Plan(call, call.x, call.has_heads, "identity" if call.has_heads else None)


def _new_product(call: Spmm, shapes: Shapes | None = None) -> Tensor:
    shapes = shapes or Shapes(call.graph, call.x, call.has_heads)
    return shapes.new(call.x, *shapes.sources if call.transpose else shapes.targets)


def _gather(call: Spmm, plan: Plan) -> Tensor:
    x, weights, graph, _, _, _, transpose, shift = call
    out, scores = _new_product(call, plan), None
    has_listed_scales = weights is None and type(graph) is ListedLayout
    looks_up_scales = graph.target_scale is not None and not has_listed_scales  # type: ignore[union-attr]
    terms = plan.new_terms(x) if looks_up_scales else (None, None)
    if weights is not None and call.has_heads:
        scores, weights = weights.contiguous(), None
    walk = plan.walk(call, x, weights, (terms[::-1] if transpose else terms) + (None, scores), transpose)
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

    @property
    def has_heads(self) -> bool:
        return self.right.dim() == 3


class EdgeDotFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, call: _Dots, plan: Plan) -> Tensor:
        return EdgeDotFunction.save(ctx, call, plan, _dot(call, plan))

    @staticmethod
    def save(ctx: Any, call: _Dots, plan: Plan | None, out: Tensor) -> Tensor:
        left, right, ctx.graph, ctx.backend, seed, ctx.dropout = call
        return save_tensors(ctx, plan, out, (left, right, seed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        ((left, right, seed), plan), needs = restore_tensors(ctx, grad), ctx.needs_input_grad
        same = ctx.graph, ctx.backend if plan or kernels_can_take(grad) else "reference", seed, ctx.dropout
        grad_left = spmm_op(Spmm(right, grad, *same), plan) if needs[0] else None
        return grad_left, spmm_op(Spmm(left, grad, *same, True), plan) if needs[1] else None, None, None


def _check_dots(call: _Dots) -> None:
    left, right, graph = call.left, call.right, call.graph
    if call.has_heads:
        operands.check_heads("right", right, graph.num_nodes, graph)
        operands.check_edge_heads("the result", graph, right.shape[1])
    else:
        operands.check_on_nodes("right", right, graph, batched=True)
    check_like("left", left, Shapes(graph, right, call.has_heads).targets, right)
    operands.check_graph_operands(call, right, None)


def _dots_reference(call: _Dots) -> Tensor:
    if call.has_heads:
        edge_index, _ = call.graph.list_weighted_edges(accumulator_dtype(call.right.dtype))
        products = reference.edge_dot(call.left.transpose(0, 1), call.right.transpose(0, 1), edge_index)
        return with_dropout(call, products.t().contiguous())
    edge_index, factors = explicit_edges(call, None, call.right)
    products = factors * reference.edge_dot(call.left, call.right, edge_index)
    return products.sum_to_size(edge_index.shape[1])


def _plan_dots(call: _Dots) -> Plan:
    """The plan of the `spmm` that is its gradient, so that each can run on the other's."""
    return Plan(call, call.right, call.has_heads, "identity" if call.has_heads else None)


def _new_dots(call: _Dots, shapes: Shapes | None = None) -> Tensor:
    shapes = shapes or Shapes(call.graph, call.right, call.has_heads)
    heads = shapes.sources[1:2] if call.has_heads else ()
    return shapes.new(call.right, call.graph.num_edges, *heads, dtype=shapes.sums)


def _dot(call: _Dots, plan: Plan) -> Tensor:
    out, walk = _new_dots(call, plan), plan.walk(call, call.right, None, (None,) * 4, False)
    plan.dot(EdgeDot(walk, call.left.contiguous(), out, out.dim() == 2))
    return out


spmm_op = define_op("spmm", _gather, _new_product, _check_spmm, _plan_spmm, SpmmFunction, _spmm_reference)
_edge_dot_op = define_op(
    "edge_dot", _dot, _new_dots, _check_dots, _plan_dots, EdgeDotFunction, _dots_reference
)
