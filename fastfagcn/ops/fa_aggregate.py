"""FAGCN's signed edge weights and their aggregation, in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import (
    check_dense,
    check_matrix,
    check_number,
    check_probability,
    check_scalar,
)
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import KERNELS, choose_backend
from fastfagcn.kernels.interface import KEPT_DTYPES, Aggregate, EdgeDot, dot_each_edge, plan_walk, run_gather
from fastfagcn.kernels.native import on_huge_pages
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
    check_features,
    check_graph,
    check_like_sums,
    check_one_kind_of_node,
    check_replay,
    draw_seed,
    explicit_edges,
    widened_like_sums,
)
from fastfagcn.reference import sparse as reference


def fa_aggregate(
    x: Tensor,
    graph: Graph,
    gate: Tensor,
    bias: Tensor | None = None,
    x0: Tensor | None = None,
    eps: float | Tensor = 0.0,
    dropout: float = 0.0,
    *,
    backend: str | None = None,
) -> Tensor:
    """out_i = eps · x0_i + Σ_{j→i} dropout(tanh(gate[0] · x_i + gate[1] · x_j + bias)) · w_ji · x_j

    Nothing is stored per edge, sums are in float32 or wider, and results repeat bit for bit.
    Gradients reach x, gate, bias, x0, a tensor eps and the graph's weights w.

    Args:
        x: (..., n, F), in float32, float64, bfloat16 or float16.
        graph: n nodes, of which the first m are targets (usually all).
        gate: (2, F), in x's dtype or, for 16-bit x, in float32. Row 0 scores the target and row 1 the source.
        bias: one element, in a dtype that the gate may have.
        x0: (..., m, F), in x's dtype. Needed unless eps is the number 0.
        eps: a number, or a tensor with one element.
        dropout: the probability of dropping an edge. Pass 0 to evaluate.
        backend: "cpu", "cuda", "triton" or "reference"; by default the fastest for x's device.

    Returns:
        (..., m, F), in x's dtype. Each matrix of a batch has a dropout mask of its own.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False, normalize=False)
    >>> x, gate = torch.tensor([[2.0], [1.0]]), torch.tensor([[-99.0], [0.0]])
    >>> fa_aggregate(x, graph, gate, x0=x, eps=0.5).tolist()
    [[1.0], [-1.5]]
    """
    return op(checked_call(x, graph, gate, bias, x0, eps, dropout, backend))


def checked_call(
    x: Tensor,
    graph: Graph,
    gate: Tensor,
    bias: Tensor | None,
    x0: Tensor | None,
    eps: float | Tensor,
    dropout: float,
    backend: str | None,
) -> "Call":
    gate, bias = checked_gate(x, graph, gate, bias)
    check_probability("dropout", dropout)
    if isinstance(eps, Tensor):
        check_scalar("eps", eps, eps.device if eps.dim() == 0 and eps.is_cpu else x.device)
    else:
        check_number("eps", eps)
    if x0 is not None:
        if isinstance(x0, Tensor) and x0.dtype is not x.dtype and torch.is_autocast_enabled(x.device.type):
            x0 = x0.to(x.dtype)
        _check_residual(x, graph, x0)
    elif isinstance(eps, Tensor) or eps != 0:
        raise ValueError("x0 is needed unless eps is the number 0")
    return make_call(x, graph, gate, bias, x0, eps, dropout, backend)


def checked_gate(x: Tensor, graph: Graph, gate: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Check these arguments, and return the gate and the bias in the dtype of the sums."""
    check_graph(graph)
    check_one_kind_of_node(graph)
    check_features("x", x, graph, batched=True)
    gate, bias = widened_like_sums(gate, x), None if bias is None else widened_like_sums(bias, x)
    _check_gate(x, gate, bias)
    return gate, bias


def _check_gate(x: Tensor, gate: Tensor, bias: Tensor | None) -> None:
    check_dense("gate", gate)
    if gate.shape != (2, x.shape[-1]):
        raise ValueError(f"gate must have shape (2, {x.shape[-1]}) to match x, got {tuple(gate.shape)}")
    check_like_sums("gate", gate, x)
    if bias is not None:
        check_scalar("bias", bias, x.device)
        check_like_sums("bias", bias, x)


def _check_residual(x: Tensor, graph: Graph | AnyLayout, x0: Tensor) -> None:
    check_matrix("x0", x0, graph.num_targets, x.shape[-1], like=x, batched=True)


def make_call(
    x: Tensor,
    graph: Graph,
    gate: Tensor,
    bias: Tensor | None,
    x0: Tensor | None,
    eps: float | Tensor,
    dropout: float,
    backend: str | None,
) -> "Call":
    """The call of `op`, from arguments that are checked, with the gate and the bias already cast."""
    eps_tensor = None
    if isinstance(eps, Tensor):
        eps_tensor, eps = eps.to(x.device, gate.dtype), 0.0
    elif eps == 0:
        x0 = None
    backend, (layout, weights) = choose_backend(backend, x.device), graph.operands(x)
    trained = x, gate, bias, x0, eps_tensor, weights
    seed, for_training = draw_seed(dropout, x.device) if dropout else None, needs_gradient(*trained)
    return Call(*trained, layout, seed, float(dropout), float(eps), for_training, backend)


class Call(NamedTuple):
    x: Tensor
    gate: Tensor
    bias: Tensor | None
    x0: Tensor | None
    eps_tensor: Tensor | None  # takes the place of `eps`
    weights: Tensor | None
    graph: AnyLayout
    seed: Tensor | None
    dropout: float
    eps: float
    for_training: bool
    backend: str


class Results(NamedTuple):
    """The output, and what the backward pass needs. docs/kernels.md has the formulas."""

    out: Tensor
    slopes: Tensor | None
    target_terms: Tensor
    source_terms: Tensor


def _check_replay(call: Call) -> None:
    check_features("x", call.x, call.graph, batched=True)
    _check_gate(call.x, call.gate, call.bias)
    if call.x0 is not None:
        _check_residual(call.x, call.graph, call.x0)
    if call.eps_tensor is not None:
        check_like_sums("eps", call.eps_tensor, call.x)
    check_replay(call, call.x, call.weights)


def _reference(call: Call) -> Tensor:
    edge_index, weights = explicit_edges(call, call.weights, call.x)
    eps = call.eps if call.eps_tensor is None else call.eps_tensor
    return reference.fa_aggregate(
        call.x, edge_index, weights, call.graph.num_targets, call.gate, call.bias, call.x0, eps
    )


def _new_results(call: Call) -> Results:
    x, gate, targets = call.x, call.gate, call.graph.num_targets
    *batch, sources, width = x.shape
    like_slopes = gate if KEPT_DTYPES[x.dtype] is torch.float32 else x
    return Results(
        on_huge_pages(x.new_empty(*batch, targets, width)),
        on_huge_pages(like_slopes.new_empty(*batch, targets, width)) if call.for_training else None,
        gate.new_empty(*batch, targets, 2),
        gate.new_empty(*batch, sources, 2),
    )


def forward(call: Call) -> Results:
    results = _new_results(call)
    walk = plan_walk(
        resolved(call.graph),
        call.x,
        call.weights,
        call.seed,
        call.dropout,
        gate="tanh",
        target_terms=results.target_terms,
        source_terms=results.source_terms,
    )
    x0 = None if call.x0 is None else call.x0.contiguous()
    gate = call.gate.contiguous()
    gather = Aggregate(walk, results.out, results.slopes, gate, call.bias, x0, call.eps_tensor, call.eps)
    run_gather(KERNELS[call.backend], gather)
    return results


def unread(call: Call) -> tuple[str, ...]:
    trains_eps = call.eps_tensor is not None and call.eps_tensor.requires_grad
    return ("out",) if trains_eps else ("out", "x0")


def _backward(step: Backward[Call]) -> Gradients:
    call, results, grad, needs = step
    if torch.is_grad_enabled() or not kernels_can_take(grad):
        if "x0" in needs and call.x0 is None:  # It was not saved, and its gradient does not depend on it.
            call = call._replace(x0=call.x.new_zeros(grad.shape, requires_grad=True))
        return differentiate(_reference, step._replace(call=call))
    return gradients_by_kernels(call, results, grad, "x0" in needs, "weights" in needs)


def gradients_by_kernels(
    call: Call,
    results: Results,
    grad: Tensor,
    for_x0: bool,
    for_weights: bool = False,
    earlier_grad_x0: Tensor | None = None,
    x0_is_x: bool = False,
) -> Gradients:
    """The last two arguments are for layers that share x0, as csrc/kernels.h explains."""
    if results.slopes is None:
        raise RuntimeError(
            "fa_aggregate was traced with no input requiring a gradient, so it cannot be trained"
        )
    kept = results.slopes, results.target_terms, results.source_terms
    found = _gradients_op(_GradientsCall(call, grad, *kept, for_x0, for_weights, earlier_grad_x0, x0_is_x))
    gradients = {"x": found.x, "x0": found.x0, "weights": found.weights}
    # One strided view each is the cheapest way to cut the parameters' row.
    width, parameters = grad.shape[-1], found.parameters
    gradients["gate"] = parameters.as_strided((2, width), (width, 1))
    if (bias := call.bias) is not None:
        gradients["bias"] = parameters.as_strided(bias.shape, (1,) * bias.dim(), 2 * width)
    if (eps := call.eps_tensor) is not None:
        gradients["eps_tensor"] = parameters.as_strided(eps.shape, (1,) * eps.dim(), 2 * width + 1)
    return gradients


class _GradientsCall(NamedTuple):
    call: Call
    grad: Tensor
    slopes: Tensor
    target_terms: Tensor
    source_terms: Tensor
    for_x0: bool
    for_weights: bool
    earlier_grad_x0: Tensor | None
    x0_is_x: bool


class _Gradients(NamedTuple):
    x: Tensor
    x0: Tensor | None
    parameters: Tensor  # of the gate, the bias and eps, in one row
    weights: Tensor | None


def _new_gradients(step: _GradientsCall) -> _Gradients:
    x, weights = step.call.x, step.call.weights if step.for_weights else None
    shape = x.shape
    return _Gradients(
        on_huge_pages(x.new_empty(*shape)),
        on_huge_pages(x.new_empty(*step.grad.shape)) if step.for_x0 else None,
        step.call.gate.new_empty(2 * shape[-1] + 2),
        None if weights is None else on_huge_pages(weights.new_empty(*weights.shape)),
    )


def _gradients(step: _GradientsCall) -> _Gradients:
    call, gradients = step.call, _new_gradients(step)
    kernels, x = KERNELS[call.backend], call.x.contiguous()
    walk = plan_walk(
        resolved(call.graph),
        step.grad,
        call.weights,
        call.seed,
        call.dropout,
        backward=True,
        gate="tanh",
        target_terms=step.target_terms,
        source_terms=step.source_terms,
    )
    gather = Aggregate(
        walk,
        out=gradients.x,
        slopes=step.slopes.contiguous(),
        gate=call.gate.contiguous(),
        x0=None if call.x0 is None else call.x0.contiguous(),
        eps_tensor=call.eps_tensor,
        eps=call.eps,
        x=x,
        grad_x0=gradients.x0,
        grad_parameters=gradients.parameters,
        earlier_grad_x0=step.earlier_grad_x0,
        x0_is_x=step.x0_is_x,
    )
    run_gather(kernels, gather)
    if gradients.weights is not None:
        dot_each_edge(kernels, EdgeDot(walk._replace(weights=None), x, gradients.weights))
    return gradients


_gradients_op = define_op("fa_aggregate_backward", _gradients, fake=_new_gradients)
op = define_op(
    "fa_aggregate",
    forward,
    fake=_new_results,
    reference=_reference,
    backward=_backward,
    unread=unread,
    check=_check_replay,
)
