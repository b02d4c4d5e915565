"""The gather for FAGCN's whole family: given scores, several heads, other gates, and a term for each edge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_finite
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.interface import KEPT_DTYPES, Aggregate
from fastfagcn.kernels.native import Form, contiguous, form_of
from fastfagcn.kernels.plan import WalkPlan
from fastfagcn.ops import operands
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate, kernels_can_take, needs_gradient
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.ops.operands import count_heads, terms_form
from fastfagcn.ops.plans import find_backward_plan, save_with_plan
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
    return _op(_Call._make((values, *scores, weights, layout, seed, *options)))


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
        operands.check_score("target_score", targets, graph.num_targets, "target", heads, like)
    if sources is not None:
        operands.check_score("source_score", sources, graph.num_nodes, "source", heads, like)
    if edges is not None:
        per = "edge of graph.edge_index, added loops included"
        operands.check_score("edge_score", edges, graph.num_edges, per, heads, like)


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


class _Results(NamedTuple):
    """The output, and what the backward pass needs. docs/kernels.md has the formulas."""

    out: Tensor
    slopes: Tensor | None
    softmax_terms: Tensor | None
    unrounded_out: Tensor | None


class GatedAggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Any,
        targets: Any,
        sources: Any,
        edges: Any,
        weights: Any,
        call: _Call,
        plan: WalkPlan,
    ) -> Tensor:
        results = _gather(call, plan)
        GatedAggregate.save(ctx, call, plan, results)
        return results.out

    @staticmethod
    def save(ctx: Any, call: _Call, plan: WalkPlan | None, results: _Results) -> None:
        values, targets, sources, edges, weights, ctx.graph, seed, *ctx.options = call
        out, slopes, softmax_terms, unrounded_out = results
        kept = None if softmax_terms is None else out if unrounded_out is None else unrounded_out
        save_with_plan(
            ctx, plan, out, values, targets, sources, edges, weights, seed, kept, slopes, softmax_terms
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *trained, seed, out, slopes, softmax_terms = saved = ctx.saved_tensors
        call, needs = _Call._make((*trained, ctx.graph, seed, *ctx.options)), ctx.needs_input_grad
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            return differentiate(_reference, call, needs, grad)
        step = _GradientsCall(call, grad, out, slopes, softmax_terms, needs[3], needs[4])
        plan = find_backward_plan(ctx, grad, saved, step, _plan_gradients)
        values, targets, sources, edges, weights = _gradients_op(step, plan)
        return (
            values,
            targets if needs[1] else None,
            sources if needs[2] else None,
            edges,
            weights,
            None,
            None,
        )


def _check(call: _Call) -> None:
    operands.check_heads("values", call.values, call.graph.num_nodes, call.graph)
    check_scores(call.graph, call.values, call.values.shape[1:-1], call[1:4])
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


def _result_forms(call: _Call) -> list[Form | None]:
    values, is_softmax = call.values, call.gate == "softmax"
    shape, dtype, device = (call.graph.num_targets, *values.shape[1:]), values.dtype, values.device
    has_slopes = call.for_training and call.target_score is not None  # Only its gradient reads them.
    return [
        (shape, dtype, device),
        (shape, KEPT_DTYPES[dtype], device) if has_slopes else None,
        terms_form(values, *shape[:-1]) if is_softmax else None,
        (shape, torch.float32, device) if is_softmax and call.for_training and dtype.itemsize == 2 else None,
    ]


def _plan_walk(call: _Call, results: list[Form | None], backward: bool = False) -> WalkPlan:
    """After the results, the plan makes room for the terms of the targets and of the sources."""
    values, counts = call.values, (call.graph.num_targets, call.graph.num_nodes)
    forms = results + [terms_form(values, count, *values.shape[1:-1]) for count in counts]
    gating = call.gate, call.negative_slope, call.edge_score is not None
    return WalkPlan(call, values, forms, backward, count_heads(values), *gating)


def _plan(call: _Call) -> WalkPlan:
    return _plan_walk(call, _result_forms(call))


def _gather(call: _Call, plan: WalkPlan) -> _Results:
    out, slopes, softmax_terms, unrounded_out, *terms = plan.new_tensors()
    targets, sources, edges = map(contiguous, call[1:4])
    walk = plan.walk(call.graph, call.values, call.weights, call.seed, (*terms, softmax_terms, edges))
    plan.gather(
        Aggregate(walk, out, slopes, row_scores=targets, column_scores=sources, unrounded_out=unrounded_out)
    )
    return _Results(out, slopes, softmax_terms, unrounded_out)


class _GradientsCall(NamedTuple):
    call: _Call
    grad: Tensor
    out: Tensor | None
    slopes: Tensor | None
    softmax_terms: Tensor | None
    for_edge_score: bool
    for_weights: bool


class _Gradients(NamedTuple):
    values: Tensor
    target_score: Tensor
    source_score: Tensor
    edge_score: Tensor | None
    weights: Tensor | None


def _gradient_forms(step: _GradientsCall) -> list[Form | None]:
    values, edges, weights = step.call.values, step.call.edge_score, step.call.weights
    return [
        form_of(values),
        # The kernels write these two even for scores that are None.
        *[(x.shape[:-1], accumulator_dtype(x.dtype), x.device) for x in (step.grad, values)],
        form_of(edges) if step.for_edge_score and edges is not None else None,
        form_of(weights) if step.for_weights and weights is not None else None,
    ]


def _kept_forms(call: _Call) -> list[Form | None]:
    """Those of the output's gradient, and of what `save` keeps of the results."""
    out, slopes, softmax_terms, unrounded_out = _result_forms(call)
    return [out, softmax_terms and (unrounded_out or out), slopes, softmax_terms]


def _check_gradients(step: _GradientsCall) -> None:
    operands.check_saved(step.call, _check, step[1:5], _kept_forms)


def _plan_gradients(step: _GradientsCall) -> WalkPlan:
    softmax_terms = None if step.softmax_terms is None else form_of(step.softmax_terms)
    return _plan_walk(step.call, [*_gradient_forms(step), softmax_terms], backward=True)


def _gather_gradients(step: _GradientsCall, plan: WalkPlan) -> _Gradients:
    call, (*found, softmax_terms, target_terms, source_terms) = step.call, plan.new_tensors()
    gradients, values = _Gradients(*found), call.values.contiguous()
    targets, sources, edges = map(contiguous, call[1:4])
    walk = plan.walk(
        call.graph, step.grad, call.weights, call.seed, (source_terms, target_terms, softmax_terms, edges)
    )
    if gradients.edge_score is not None and call.seed is not None:  # Dropped edges may be left unwritten.
        gradients.edge_score.zero_()
    work = Aggregate(
        walk,
        out=gradients.values,
        slopes=contiguous(step.slopes),
        x=values,
        row_scores=sources,
        column_scores=targets,
        grad_row_scores=gradients.source_score,
        grad_column_scores=gradients.target_score,
        grad_edge_scores=gradients.edge_score,
        saved_out=contiguous(step.out),
        saved_softmax_terms=contiguous(step.softmax_terms),
    )
    plan.gather(work, gradients.weights)
    return gradients


_gradients_op = define_op(
    "gated_aggregate_backward", _gather_gradients, _gradient_forms, _check_gradients, _plan_gradients
)
_op = define_op("gated_aggregate", _gather, _result_forms, _check, _plan, GatedAggregate, _reference)
