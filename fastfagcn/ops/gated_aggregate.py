"""The gather for FAGCN's whole family: given scores, several heads, other gates, and a term for each edge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_finite
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.interface import KEPT_DTYPES, Aggregate
from fastfagcn.kernels.native import contiguous
from fastfagcn.kernels.plan import Plan, Shapes
from fastfagcn.ops import operands
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate, needs_gradient
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.ops.operands import check_like, count_heads
from fastfagcn.ops.plans import kernels_can_take, restore_tensors, save_tensors
from fastfagcn.reference import gates as reference

Scores = Sequence[Tensor | None]  # of the targets, the sources and the edges
SCORE_NAMES = ("target_score", "source_score", "edge_score")


def gated_aggregate(
    values: Tensor,
    graph: Graph,
    target_score: Tensor | None,
    source_score: Tensor | None,
    *,
    gate: str = "tanh",
    edge_score: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """A sum over each node's incoming edges, weighted by a gate of their scores. For each head:

        out_i = Σ_{j→i} dropout(gate(target_score_i + source_score_j + edge_score_ji)) · w_ji · values_j

    Nothing is stored per edge but `edge_score` and its gradient, sums are in float32 or wider, and results
    repeat bit for bit. Gradients reach the values, all three scores and the graph's weights w.

    Args:
        values: (n, H, C) for H heads, or (n, C) for one, in float32, float64, bfloat16 or float16.
        graph: n sources and m targets. For attention alone, make it with `normalize=False`.
        target_score, source_score: (m, H) and (n, H), or for one head (m,) and (n,). Like `edge_score`, they
            have the dtype of the values or, if that has 16 bits, float32. A score that is None counts as 0.
        gate: "tanh", "sigmoid", "relu", "identity", or "softmax": of the leaky relu, over each target's
            edges, and before dropout and w. Like `torch.softmax` it keeps its result, which must not be
            edited in place.
        edge_score: (E, H) or (E,), aligned with `graph.edge_index`, which lists added loops too.
        negative_slope: of the softmax's leaky relu. At 1 the scores pass unchanged.
        dropout: the probability of dropping an edge from a head. Pass 0 to evaluate.
        backend: as in `fa_aggregate`.

    Returns:
        (m, H, C) or (m, C), in the dtype of the values.

    >>> graph, zeros = Graph(torch.tensor([[1], [0]]), 2, normalize=False), torch.zeros(2)
    >>> gated_aggregate(torch.tensor([[2.0], [4.0]]), graph, zeros, zeros, gate="softmax").tolist()
    [[3.0], [4.0]]
    """
    operands.check_graph(graph)
    if not isinstance(values, Tensor) or values.dim() < 2:
        operands.check_heads("values", values, graph.num_nodes, graph)
    scores = cast_scores(graph, values, (target_score, source_score, edge_score), gate, negative_slope)
    layout, weights, backend, seed = operands.graph_operands(
        "values", values, graph, dropout, backend, count_heads(values)
    )
    options = float(dropout), gate, float(negative_slope), needs_gradient(values, *scores, weights), backend
    fields: tuple[Any, ...] = (values, *scores, weights, layout, seed, *options)
    return _op(_Call(*fields))


def cast_scores(graph: Graph, like: Tensor, scores: Scores, gate: str, negative_slope: float) -> Scores:
    """Check the gate, and give the scores in the dtype of `like`'s sums."""
    if not isinstance(gate, str) or gate not in reference.GATES:
        got = repr(gate) if isinstance(gate, str) else type(gate).__name__
        raise ValueError(f"gate must be one of {reference.GATES}, got {got}")
    check_finite("negative_slope", negative_slope)
    if scores[2] is not None:
        _ = graph.num_edges  # A traced graph counts its edges only when it is asked to.
    named = zip(SCORE_NAMES, scores, strict=True)
    return [None if score is None else operands.widened_like_sums(name, score, like) for name, score in named]


def check_scores(graph: Graph | AnyLayout, like: Tensor, heads: Sequence[int], scores: Scores) -> None:
    targets, sources, edges = scores
    if targets is not None:
        check_like(
            "target_score", targets, (graph.num_targets, *heads), like, True, ", a row for each target"
        )
    if sources is not None:
        check_like("source_score", sources, (graph.num_nodes, *heads), like, True, ", a row for each source")
    if edges is not None:
        hint = ", a row for each edge of graph.edge_index, added loops included"
        check_like("edge_score", edges, (graph.num_edges, *heads), like, True, hint)


def as_columns(score: Tensor | None) -> Tensor | None:
    """A score with a column for each head, even if there is only one."""
    return score if score is None or score.dim() == 2 else score.unsqueeze(1)


class _Call(NamedTuple):
    values: Tensor
    target_score: Tensor | None
    source_score: Tensor | None
    edge_score: Tensor | None
    weights: Tensor | None
    graph: AnyLayout
    seed: Tensor | None
    dropout: float
    gate: str
    negative_slope: float
    for_training: bool
    backend: str


# The output, and for the backward pass the slopes, the softmax's terms, and the output before rounding.
# docs/kernels.md has the formulas.
_Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class GatedAggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Any, targets: Any, sources: Any, edges: Any, weights: Any, call: _Call, plan: Plan
    ) -> Tensor:
        return GatedAggregate.save(ctx, call, plan, _gather(call, plan))

    @staticmethod
    def save(ctx: Any, call: _Call, plan: Plan | None, results: _Results) -> Tensor:
        values, targets, sources, edges, weights, ctx.graph, seed, *ctx.options = call
        out, slopes, terms, unrounded_out = results
        kept = None if terms is None else out if unrounded_out is None else unrounded_out, slopes, terms
        return save_tensors(ctx, plan, out, (*kept, values, targets, sources, edges, weights, seed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (out, slopes, softmax_terms, *trained, seed), plan = restore_tensors(ctx, grad)
        call, needs = _Call._make((*trained, ctx.graph, seed, *ctx.options)), ctx.needs_input_grad
        if plan is None and (torch.is_grad_enabled() or not kernels_can_take(grad)):
            return differentiate(_reference, call, needs, grad)
        step = _GradientsCall(call, grad, out, slopes, softmax_terms, needs[3], needs[4])
        values, targets, sources, *of_edges = _gradients_op(step, plan)
        return values, targets if needs[1] else None, sources if needs[2] else None, *of_edges, None, None


def _check(call: _Call) -> None:
    operands.check_heads("values", call.values, call.graph.num_nodes, call.graph)
    check_scores(call.graph, call.values, call.values.shape[1:-1], call[1:4])
    if call.edge_score is not None:
        operands.check_edge_heads("edge_score", call.graph, count_heads(call.values))
    operands.check_graph_operands(call, call.values, call.weights)


def _reference(call: _Call) -> Tensor:
    values, has_heads = call.values, call.values.dim() == 3
    edge_index, weights = call.graph.list_weighted_edges(accumulator_dtype(values.dtype))
    weights = weights if call.weights is None else weights * call.weights
    targets, sources, edges = map(as_columns, (call.target_score, call.source_score, call.edge_score))
    if targets is None and sources is None and edges is None:
        edges = weights.new_zeros(weights.shape[0], count_heads(values))
    gates = reference.gate_coefficients(
        edge_index, call.graph.num_targets, targets, sources, edges, call.gate, call.negative_slope
    )
    weights = operands.with_dropout(call, gates * weights.unsqueeze(1))
    out = reference.weigh_heads(
        values if has_heads else values.unsqueeze(1), edge_index, weights, call.graph.num_targets
    )
    return (out if has_heads else out.squeeze(1)).to(values.dtype).contiguous()


def _plan(call: _Call) -> Plan:
    return Plan(call, call.values, True, call.gate, call.negative_slope)


def _new_results(call: _Call, shapes: Shapes | None = None) -> _Results:
    values, shapes = call.values, shapes or Shapes(call.graph, call.values, has_heads=True)
    new, is_softmax = shapes.new, call.gate == "softmax"
    has_slopes = call.for_training and call.target_score is not None  # Only its gradient reads them.
    is_rounded = call.for_training and is_softmax and values.itemsize == 2
    return (
        new(values, *shapes.targets),
        new(values, *shapes.targets, dtype=KEPT_DTYPES[values.dtype]) if has_slopes else None,
        new(values, *shapes.target_terms, dtype=shapes.sums) if is_softmax else None,
        new(values, *shapes.targets, dtype=shapes.sums) if is_rounded else None,
    )


def _gather(call: _Call, plan: Plan) -> _Results:
    out, slopes, softmax_terms, unrounded_out = results = _new_results(call, plan)
    targets, sources, edges = map(contiguous, call[1:4])
    walk = plan.walk(call, call.values, call.weights, (*plan.new_terms(out), softmax_terms, edges), False)
    work = Aggregate(
        walk, out, slopes, row_scores=targets, column_scores=sources, unrounded_out=unrounded_out
    )
    plan.gather(work)
    return results


class _GradientsCall(NamedTuple):
    call: _Call
    grad: Tensor
    out: Tensor | None
    slopes: Tensor | None
    softmax_terms: Tensor | None
    for_edge_score: bool
    for_weights: bool


# Those of the values, of the three scores and of the weights.
_Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def _check_gradients(step: _GradientsCall) -> None:
    operands.check_trained(call := step.call)
    _check(call)
    check_like(
        "the output's gradient", step.grad, (call.graph.num_targets, *call.values.shape[1:]), call.values
    )


def _new_gradients(step: _GradientsCall, shapes: Shapes | None = None) -> _Gradients:
    values, _, _, edges, weights, graph = step.call[:6]
    new = (shapes := shapes or Shapes(graph, values, has_heads=True)).new
    return (
        new(values, *shapes.sources),
        # The kernels write these two even for scores that are None.
        new(values, *shapes.targets[:-1], dtype=shapes.sums),
        new(values, *shapes.sources[:-1], dtype=shapes.sums),
        new(edges, *edges.shape) if step.for_edge_score and edges is not None else None,
        new(weights, *weights.shape) if step.for_weights and weights is not None else None,
    )


def _gather_gradients(step: _GradientsCall, plan: Plan) -> _Gradients:
    grad_values, grad_targets, grad_sources, grad_edges, grad_weights = found = _new_gradients(step, plan)
    call, grad, values = step.call, step.grad, step.call.values.contiguous()
    targets, sources, edges = map(contiguous, call[1:4])
    softmax_terms = None if step.softmax_terms is None else plan.new(step.softmax_terms, *plan.target_terms)
    if grad_edges is not None and call.seed is not None:  # Dropped edges may be left unwritten.
        grad_edges.zero_()
    work = Aggregate(
        plan.walk(call, grad, call.weights, (*plan.new_terms(grad)[::-1], softmax_terms, edges), True, True),
        out=grad_values,
        slopes=contiguous(step.slopes),
        x=values,
        row_scores=sources,
        column_scores=targets,
        grad_row_scores=grad_sources,
        grad_column_scores=grad_targets,
        grad_edge_scores=grad_edges,
        saved_out=contiguous(step.out),
        saved_softmax_terms=contiguous(step.softmax_terms),
    )
    plan.gather(work, grad_weights)
    return found


_gradients_op = define_op(
    "gated_aggregate_backward", _gather_gradients, _new_gradients, _check_gradients, lambda s: _plan(s.call)
)
_op = define_op("gated_aggregate", _gather, _new_results, _check, _plan, GatedAggregate, _reference)
