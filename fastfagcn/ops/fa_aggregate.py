"""FAGCN's signed edge weights and their aggregation, in one pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import check_dense, check_matrix, check_number, check_scalar
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.interface import KEPT_DTYPES, Aggregate
from fastfagcn.kernels.native import Form, contiguous, form_of
from fastfagcn.kernels.plan import WalkPlan
from fastfagcn.ops import operands
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate, kernels_can_take, needs_gradient
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.ops.operands import check_like_sums, terms_form, widened_like_sums
from fastfagcn.ops.plans import find_backward_plan, save_with_plan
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
    return op(make_call(x, graph, gate, bias, x0, eps, dropout, backend))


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


def make_call(
    x: Tensor,
    graph: Graph,
    gate: Tensor,
    bias: Tensor | None,
    x0: Tensor | None,
    eps: float | Tensor,
    dropout: float,
    backend: str | None,
) -> Call:
    """The arguments as the kernel takes them. Their sizes are left for `check`."""
    layout, weights, backend, seed = operands.graph_operands("x", x, graph, dropout, backend)
    if graph.is_bipartite:
        operands.check_one_kind_of_node(graph)
    if not (isinstance(gate, Tensor) and gate.dtype is x.dtype is torch.float32):
        gate = widened_like_sums("gate", gate, x)
    bias, eps_tensor = None if bias is None else widened_like_sums("bias", bias, x), None
    if isinstance(eps, Tensor):
        check_scalar("eps", eps, eps.device if eps.dim() == 0 and eps.is_cpu else x.device)
        eps_tensor, eps = eps.to(x.device, gate.dtype), 0.0
    elif type(eps) is not float:
        check_number("eps", eps)
    if x0 is not None:
        if not isinstance(x0, Tensor) or x0.dtype is not x.dtype:
            check_dense("x0", x0)
            x0 = x0.to(x.dtype) if torch.is_autocast_enabled(x.device.type) else x0
        if eps_tensor is None and eps == 0:  # It will not be read, but a wrong one is still a mistake.
            operands.check_on_nodes("x", x, layout, batched=True)
            check_matrix("x0", x0, layout.num_targets, x.shape[-1], like=x, batched=True)
            x0 = None
    elif eps_tensor is not None or eps != 0:
        raise ValueError("x0 is needed unless eps is the number 0")
    trained = x, gate, bias, x0, eps_tensor, weights
    return Call(*trained, layout, seed, float(dropout), float(eps), needs_gradient(*trained), backend)


class Results(NamedTuple):
    """The output, and what the backward pass needs. docs/kernels.md has the formulas."""

    out: Tensor
    slopes: Tensor | None
    target_terms: Tensor
    source_terms: Tensor


class FaAggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, gate: Any, bias: Any, x0: Any, eps: Any, weights: Any, call: Call, plan: WalkPlan
    ) -> Tensor:
        results = gather(call, plan)
        FaAggregate.save(ctx, call, plan, results)
        return results.out

    @staticmethod
    def save(ctx: Any, call: Call, plan: WalkPlan | None, results: Results) -> None:
        x, gate, bias, x0, eps, weights, ctx.graph, seed, *ctx.options = call
        out, slopes, target_terms, source_terms = results
        x0 = x0 if eps is not None and eps.requires_grad else None  # Only the gradient of eps reads it.
        save_with_plan(
            ctx, plan, out, x, gate, bias, x0, eps, weights, seed, slopes, target_terms, source_terms
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, gate, bias, x0, eps, weights, seed, slopes, target_terms, source_terms = saved = ctx.saved_tensors
        call, needs = (
            Call(x, gate, bias, x0, eps, weights, ctx.graph, seed, *ctx.options),
            ctx.needs_input_grad,
        )
        for_x0, for_weights = needs[3], needs[5]
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            if for_x0 and x0 is None:  # It was not saved, and its gradient does not depend on it.
                call = call._replace(x0=x.new_zeros(grad.shape, requires_grad=True))
            return differentiate(_reference, call, needs, grad)
        step = GradientsCall(call, grad, slopes, target_terms, source_terms, for_x0, for_weights)
        plan = find_backward_plan(ctx, grad, saved, step, _plan_gradients)
        grad_x, grad_x0, parameters, grad_weights = gradients_op(step, plan)
        grad_gate, grad_bias, grad_eps = split_parameters(parameters, call)
        return grad_x, grad_gate, grad_bias, grad_x0, grad_eps, grad_weights, None, None


def check_gate(x: Tensor, gate: Tensor, bias: Tensor | None) -> None:
    if gate.shape != (2, x.shape[-1]):
        raise ValueError(f"gate must have shape (2, {x.shape[-1]}) to match x, got {tuple(gate.shape)}")
    check_like_sums("gate", gate, x)
    if bias is not None:
        check_scalar("bias", bias, x.device)
        check_like_sums("bias", bias, x)


def check(call: Call) -> None:
    x = call.x
    operands.check_on_nodes("x", x, call.graph, batched=True)
    check_gate(x, call.gate, call.bias)
    if call.x0 is not None:
        check_matrix("x0", call.x0, call.graph.num_targets, x.shape[-1], like=x, batched=True)
    if call.eps_tensor is not None:
        check_scalar("eps", call.eps_tensor, x.device)
        check_like_sums("eps", call.eps_tensor, x)
    operands.check_graph_operands(call, x, call.weights)


def _reference(call: Call) -> Tensor:
    edge_index, weights = operands.explicit_edges(call, call.weights, call.x)
    eps = call.eps if call.eps_tensor is None else call.eps_tensor
    return reference.fa_aggregate(
        call.x, edge_index, weights, call.graph.num_targets, call.gate, call.bias, call.x0, eps
    )


def _result_forms(call: Call) -> list[Form | None]:
    x, targets = call.x, call.graph.num_targets
    (*batch, sources, width), dtype, device = form_of(x)
    slopes = ((*batch, targets, width), KEPT_DTYPES[dtype], device) if call.for_training else None
    terms = terms_form(x, *batch, targets), terms_form(x, *batch, sources)
    return [((*batch, targets, width), dtype, device), slopes, *terms]


def make_plan(call: Call) -> WalkPlan:
    return WalkPlan(call, call.x, _result_forms(call), gate="tanh")


def gather(call: Call, plan: WalkPlan) -> Results:
    x, gate, bias, x0, eps_tensor, weights, graph, seed, _, eps, _, _ = call
    out, slopes, target_terms, source_terms = plan.new_tensors()
    walk = plan.walk(graph, x, weights, seed, (target_terms, source_terms, None, None))
    x0 = None if x0 is None else x0.contiguous()
    plan.gather(Aggregate(walk, out, slopes, gate.contiguous(), bias, x0, eps_tensor, eps))
    return Results(out, slopes, target_terms, source_terms)


class GradientsCall(NamedTuple):
    call: Call
    grad: Tensor
    slopes: Tensor
    target_terms: Tensor
    source_terms: Tensor
    for_x0: bool
    for_weights: bool
    # These two are for layers that share x0, as csrc/kernels.h explains.
    earlier_grad_x0: Tensor | None = None
    x0_is_x: bool = False


class _Gradients(NamedTuple):
    x: Tensor
    x0: Tensor | None
    parameters: Tensor  # of the gate, the bias and eps, in one row
    weights: Tensor | None


def split_parameters(row: Tensor, call: Call) -> Gradients:
    """The gradients of the gate, the bias and eps. Strided views are the cheapest way to cut the row."""
    width, bias, eps = call.gate.shape[1], call.bias, call.eps_tensor
    return (
        row.as_strided((2, width), (width, 1)),
        None if bias is None else row.as_strided(bias.shape, (1,) * bias.dim(), 2 * width),
        None if eps is None else row.as_strided(eps.shape, (1,) * eps.dim(), 2 * width + 1),
    )


def _gradient_forms(step: GradientsCall) -> list[Form | None]:
    x, weights = step.call.x, step.call.weights if step.for_weights else None
    parameters = (2 * x.shape[-1] + 2,), step.call.gate.dtype, x.device
    x0 = (step.grad.shape, x.dtype, x.device) if step.for_x0 else None
    return [form_of(x), x0, parameters, None if weights is None else form_of(weights)]


def _check_gradients(step: GradientsCall) -> None:
    kept = step.grad, step.slopes, step.target_terms, step.source_terms
    operands.check_saved(step.call, check, kept, _result_forms)


def _plan_gradients(step: GradientsCall) -> WalkPlan:
    return WalkPlan(step.call, step.grad, _gradient_forms(step), backward=True, gate="tanh")


def _gather_gradients(step: GradientsCall, plan: WalkPlan) -> _Gradients:
    call, grad, slopes, target_terms, source_terms, _, _, *shared_x0 = step
    grad_x, grad_x0, parameters, grad_weights = plan.new_tensors()
    x, terms = call.x.contiguous(), (source_terms.contiguous(), target_terms.contiguous(), None, None)
    walk = plan.walk(call.graph, grad, call.weights, call.seed, terms)
    given = slopes.contiguous(), call.gate.contiguous(), None, contiguous(call.x0), call.eps_tensor, call.eps
    plan.gather(Aggregate(walk, grad_x, *given, x, grad_x0, parameters, *shared_x0), grad_weights)
    return _Gradients(grad_x, grad_x0, parameters, grad_weights)


gradients_op = define_op(
    "fa_aggregate_backward", _gather_gradients, _gradient_forms, _check_gradients, _plan_gradients
)
op = define_op("fa_aggregate", gather, _result_forms, check, make_plan, FaAggregate, _reference)
