"""The gather for FAGCN's whole family: given scores, several heads, other gates, and a term for each edge."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_dense, check_finite, check_floating, check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import KERNELS, choose_backend
from fastfagcn.kernels.interface import (
    KEPT_DTYPES,
    Aggregate,
    EdgeDot,
    Walk,
    dot_each_edge,
    new_terms,
    plan_walk,
    run_gather,
)
from fastfagcn.kernels.native import new_tensor
from fastfagcn.ops.dispatch import (
    Backward,
    Gradients,
    define_op,
    differentiate,
    kernels_can_take,
    needs_gradient,
)
from fastfagcn.ops.graph_handle import AnyLayout, resolved
from fastfagcn.ops.operands import (
    check_graph,
    check_like_sums,
    check_placement,
    check_replay,
    check_rows,
    draw_seed,
    widened_like_sums,
    with_dropout,
)
from fastfagcn.reference import gates as reference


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
    check_graph(graph)
    _check_values(values, graph)
    heads = values.shape[1:-1]
    scores = checked_scores(
        graph, values, heads, target_score, source_score, edge_score, gate, negative_slope
    )
    check_probability("dropout", dropout)
    backend, (layout, weights) = (
        choose_backend(backend, values.device),
        graph.operands(values, _count_heads(values)),
    )
    trained = values, *scores, weights
    call = _Call(
        *trained,
        graph=layout,
        seed=draw_seed(dropout, values.device),
        dropout=float(dropout),
        gate=gate,
        negative_slope=float(negative_slope),
        for_training=needs_gradient(*trained),
        backend=backend,
    )
    return _op(call)


def _check_values(values: Tensor, graph: Graph | AnyLayout) -> None:
    check_dense("values", values)
    if values.dim() not in (2, 3) or values.shape[0] != graph.num_nodes:
        nodes = graph.num_nodes
        raise ValueError(f"values must have shape ({nodes}, H, C) or ({nodes}, C), got {tuple(values.shape)}")
    check_floating("values", values)
    check_placement("values", values, graph, _count_heads(values))
    check_rows("values", graph, copies=_count_heads(values))


def checked_scores(
    graph: Graph,
    like: Tensor,
    heads: tuple[int, ...],
    target_score: Tensor | None,
    source_score: Tensor | None,
    edge_score: Tensor | None,
    gate: str,
    negative_slope: float,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Check the arguments that decide the gates, and return the scores in the dtype of `like`'s sums."""
    if not isinstance(gate, str) or gate not in reference.GATES:
        got = repr(gate) if isinstance(gate, str) else type(gate).__name__
        raise ValueError(f"gate must be one of {reference.GATES}, got {got}")
    check_finite("negative_slope", negative_slope)
    target_score, source_score, edge_score = (
        None if score is None else widened_like_sums(score, like)
        for score in (target_score, source_score, edge_score)
    )
    _check_scores(graph, like, heads, target_score, source_score, edge_score)
    return target_score, source_score, edge_score


def _check_scores(
    graph: Graph | AnyLayout,
    like: Tensor,
    heads: tuple[int, ...],
    target_score: Tensor | None,
    source_score: Tensor | None,
    edge_score: Tensor | None,
) -> None:
    expected = [("target_score", target_score, graph.num_targets, "target")]
    expected.append(("source_score", source_score, graph.num_nodes, "source"))
    if edge_score is not None:
        expected.append(
            ("edge_score", edge_score, graph.num_edges, "edge of graph.edge_index, added loops included")
        )
    for name, score, count, per in expected:
        if score is None:
            continue
        check_dense(name, score)
        if score.shape != (count, *heads):
            raise ValueError(
                f"{name} must have shape {(count, *heads)}, a row for each {per}, got {tuple(score.shape)}"
            )
        check_like_sums(name, score, like)


def _count_heads(values: Tensor) -> int:
    return values.shape[1] if values.dim() == 3 else 1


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


def _check_replay(call: _Call) -> None:
    values, graph = call.values, resolved(call.graph)
    _check_values(values, graph)
    _check_scores(graph, values, values.shape[1:-1], call.target_score, call.source_score, call.edge_score)
    check_replay(call, values, call.weights)


def _reference(call: _Call) -> Tensor:
    values, has_heads = call.values, call.values.dim() == 3
    edge_index, weights = call.graph.list_weighted_edges(accumulator_dtype(values.dtype))
    weights = weights if call.weights is None else weights * call.weights
    targets, sources, edges = map(as_columns, (call.target_score, call.source_score, call.edge_score))
    if targets is None and sources is None and edges is None:
        edges = weights.new_zeros(weights.shape[0], _count_heads(values))
    gates = reference.gate_coefficients(
        edge_index, call.graph.num_targets, targets, sources, edges, call.gate, call.negative_slope
    )
    weights = with_dropout(call, gates * weights.unsqueeze(1))
    out = reference.weigh_heads(
        values if has_heads else values.unsqueeze(1), edge_index, weights, call.graph.num_targets
    )
    return (out if has_heads else out.squeeze(1)).to(values.dtype).contiguous()


def _new_results(call: _Call) -> _Results:
    values = call.values
    shape = (call.graph.num_targets, *values.shape[1:])
    has_slopes = call.for_training and call.target_score is not None  # Only its gradient reads them.
    is_rounded = call.for_training and call.gate == "softmax" and values.itemsize == 2
    return _Results(
        out=new_tensor(shape, values.dtype, values.device),
        slopes=new_tensor(shape, KEPT_DTYPES[values.dtype], values.device) if has_slopes else None,
        softmax_terms=new_terms(values, shape[:-1]) if call.gate == "softmax" else None,
        unrounded_out=new_tensor(shape, torch.float32, values.device) if is_rounded else None,
    )


def _plan_walk(call: _Call, gathered: Tensor, softmax_terms: Tensor | None, backward: bool = False) -> Walk:
    graph, heads = resolved(call.graph), gathered.shape[1:-1]
    return plan_walk(
        graph,
        gathered,
        call.weights,
        call.seed,
        call.dropout,
        backward=backward,
        heads=_count_heads(gathered),
        gate=call.gate,
        negative_slope=call.negative_slope,
        target_terms=new_terms(gathered, (graph.num_targets, *heads)),
        source_terms=new_terms(gathered, (graph.num_nodes, *heads)),
        softmax_terms=softmax_terms,
        edge_scores=call.edge_score,
    )


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _forward(call: _Call) -> _Results:
    results = _new_results(call)
    gather = Aggregate(
        _plan_walk(call, call.values, results.softmax_terms),
        out=results.out,
        slopes=results.slopes,
        row_scores=_contiguous(call.target_score),
        column_scores=_contiguous(call.source_score),
        unrounded_out=results.unrounded_out,
    )
    run_gather(KERNELS[call.backend], gather)
    return results


def _unread(call: _Call) -> tuple[str, ...]:
    return () if call.gate == "softmax" and call.values.itemsize > 2 else ("out",)


def _backward(step: Backward[_Call]) -> Gradients:
    call, results, grad, needs = step
    if torch.is_grad_enabled() or not kernels_can_take(grad):
        return differentiate(_reference, step)
    if not call.for_training:
        raise RuntimeError(
            "gated_aggregate was traced with no input requiring a gradient, so it cannot be trained"
        )
    out = results.out if results.unrounded_out is None else results.unrounded_out
    kept = out, results.slopes, results.softmax_terms
    gradients = _gradients_op(_GradientsCall(call, grad, *kept, "edge_score" in needs, "weights" in needs))
    return {name: getattr(gradients, name) for name in needs}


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


def _new_gradients(step: _GradientsCall) -> _Gradients:
    def like(tensor: Tensor) -> Tensor:
        return new_tensor(tensor.shape, tensor.dtype, tensor.device)

    call, device = step.call, step.call.values.device
    dtype = accumulator_dtype(call.values.dtype)
    return _Gradients(
        values=like(call.values),
        # The kernels write these two even for scores that are None.
        target_score=new_tensor(step.grad.shape[:-1], dtype, device),
        source_score=new_tensor(call.values.shape[:-1], dtype, device),
        edge_score=like(call.edge_score) if step.for_edge_score and call.edge_score is not None else None,
        weights=like(call.weights) if step.for_weights and call.weights is not None else None,
    )


def _gradients(step: _GradientsCall) -> _Gradients:
    call, gradients = step.call, _new_gradients(step)
    kernels, values, saved_terms = KERNELS[call.backend], call.values.contiguous(), step.softmax_terms
    softmax_terms = None if saved_terms is None else new_terms(values, step.grad.shape[:-1])
    walk = _plan_walk(call, step.grad, softmax_terms, backward=True)
    gather = Aggregate(
        walk,
        out=gradients.values,
        slopes=_contiguous(step.slopes),
        x=values,
        row_scores=_contiguous(call.source_score),
        column_scores=_contiguous(call.target_score),
        grad_row_scores=gradients.source_score,
        grad_column_scores=gradients.target_score,
        grad_edge_scores=gradients.edge_score,
        saved_out=_contiguous(step.out),
        saved_softmax_terms=_contiguous(saved_terms),
    )
    if gradients.edge_score is not None and call.seed is not None:  # Dropped edges may be left unwritten.
        gradients.edge_score.zero_()
    run_gather(kernels, gather)
    if gradients.weights is not None:
        dot_each_edge(kernels, EdgeDot(walk._replace(weights=None), values, gradients.weights))
    return gradients


_gradients_op = define_op("gated_aggregate_backward", _gradients, fake=_new_gradients)
_op = define_op(
    "gated_aggregate",
    _forward,
    fake=_new_results,
    reference=_reference,
    backward=_backward,
    unread=_unread,
    check=_check_replay,
)
