"""FAGCN's signed edge weights and their aggregation, in one pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import check_dense, check_number, check_scalar
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.interface import KEPT_DTYPES, Aggregate
from fastfagcn.kernels.native import contiguous
from fastfagcn.kernels.plan import Plan, Shapes
from fastfagcn.ops import operands
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate, needs_gradient
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.ops.operands import check_like, widened_like_sums
from fastfagcn.ops.plans import kernels_can_take, restore_tensors, save_tensors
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
            check_like("x0", x0, Shapes(layout, x).targets, x)
            x0 = None
    elif eps_tensor is not None or eps != 0:
        raise ValueError("x0 is needed unless eps is the number 0")
    trains = needs_gradient(x, gate, bias, x0, eps_tensor, weights)
    return Call(
        x, gate, bias, x0, eps_tensor, weights, layout, seed, float(dropout), float(eps), trains, backend
    )


# The output, and for the backward pass the slopes and the terms of the targets and of the sources.
# docs/kernels.md has the formulas.
Results = tuple[Tensor, Tensor | None, Tensor, Tensor]


class FaAggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, gate: Any, bias: Any, x0: Any, eps: Any, weights: Any, call: Call, plan: Plan
    ) -> Tensor:
        return FaAggregate.save(ctx, call, plan, gather(call, plan))

    @staticmethod
    def save(ctx: Any, call: Call, plan: Plan | None, results: Results) -> Tensor:
        (x, gate, bias, x0, eps, weights, ctx.graph, seed), ctx.options = call[:8], call[8:]
        x0 = x0 if eps is not None and eps.requires_grad else None  # Only the gradient of eps reads it.
        return save_tensors(ctx, plan, results[0], (*results[1:], x, gate, bias, x0, eps, weights, seed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (slopes, targets, sources, x, gate, bias, x0, eps, weights, seed), plan = restore_tensors(ctx, grad)
        call = tuple.__new__(Call, (x, gate, bias, x0, eps, weights, ctx.graph, seed, *ctx.options))
        needs = ctx.needs_input_grad
        for_x0, for_weights = needs[3], needs[5]
        if plan is None and (torch.is_grad_enabled() or not kernels_can_take(grad)):
            if for_x0 and x0 is None:  # It was not saved, and its gradient does not depend on it.
                call = call._replace(x0=x.new_zeros(grad.shape, requires_grad=True))
            return differentiate(_reference, call, needs, grad)
        step = GradientsCall(call, grad, slopes, targets, sources, for_x0, for_weights)
        grad_x, grad_x0, parameters, grad_weights = gradients_op(step, plan)
        grad_gate, grad_bias, grad_eps = split_parameters(parameters, call)
        return grad_x, grad_gate, grad_bias, grad_x0, grad_eps, grad_weights, None, None


def check_gate(x: Tensor, gate: Tensor, bias: Tensor | None) -> None:
    check_like("gate", gate, (2, x.shape[-1]), x, of_sums=True, hint=" to match x")
    if bias is not None:
        check_scalar("bias", bias, x.device)
        check_like("bias", bias, bias.shape, x, of_sums=True)


def check(call: Call) -> None:
    x, gate, bias, x0, eps, weights, graph = call[:7]
    operands.check_on_nodes("x", x, graph, batched=True)
    check_gate(x, gate, bias)
    if x0 is not None:
        check_like("x0", x0, (*x.shape[:-2], graph.num_targets, x.shape[-1]), x)
    if eps is not None:
        check_scalar("eps", eps, x.device)
        check_like("eps", eps, eps.shape, x, of_sums=True)
    operands.check_graph_operands(call, x, weights)


def _reference(call: Call) -> Tensor:
    edge_index, weights = operands.explicit_edges(call, call.weights, call.x)
    eps = call.eps if call.eps_tensor is None else call.eps_tensor
    return reference.fa_aggregate(
        call.x, edge_index, weights, call.graph.num_targets, call.gate, call.bias, call.x0, eps
    )


def make_plan(call: Call) -> Plan:
    return Plan(call, call.x, gate="tanh")


def _new_results(call: Call, shapes: Shapes | None = None) -> Results:
    x, gate, shapes = call.x, call.gate, shapes or Shapes(call.graph, call.x)
    new, like_slopes = shapes.new, gate if KEPT_DTYPES[x.dtype] is torch.float32 else x
    slopes = new(like_slopes, *shapes.targets) if call.for_training else None
    return new(x, *shapes.targets), slopes, new(gate, *shapes.target_terms), new(gate, *shapes.source_terms)


def gather(call: Call, plan: Plan) -> Results:
    x, gate, bias, x0, eps_tensor, weights, _, _, _, eps, _, _ = call
    out, slopes, target_terms, source_terms = results = _new_results(call, plan)
    walk = plan.walk(call, x, weights, (target_terms, source_terms, None, None), False)
    x0 = None if x0 is None else x0.contiguous()
    plan.gather(Aggregate(walk, out, slopes, gate.contiguous(), bias, x0, eps_tensor, eps))
    return results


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


# Those of x, of x0, of the gate, the bias and eps in one row, and of the weights.
_Gradients = tuple[Tensor, Tensor | None, Tensor, Tensor | None]


def split_parameters(row: Tensor, call: Call) -> Gradients:
    """The gradients of the gate, the bias and eps. Strided views are the cheapest way to cut the row."""
    width, bias, eps = call.gate.shape[1], call.bias, call.eps_tensor
    return (
        row.as_strided((2, width), (width, 1)),
        None if bias is None else row.as_strided(bias.shape, (1,) * bias.dim(), 2 * width),
        None if eps is None else row.as_strided(eps.shape, (1,) * eps.dim(), 2 * width + 1),
    )


def _check_gradients(step: GradientsCall) -> None:
    operands.check_trained(call := step.call)
    check(call)
    check_like("the output's gradient", step.grad, Shapes(call.graph, call.x).targets, call.x)


def _new_gradients(step: GradientsCall, shapes: Shapes | None = None) -> _Gradients:
    call, shapes = step.call, shapes or Shapes(step.call.graph, step.call.x)
    new, x, weights = shapes.new, call.x, call.weights
    return (
        new(x, *shapes.sources),
        new(x, *shapes.targets) if step.for_x0 else None,
        new(call.gate, 2 * shapes.sources[-1] + 2),
        new(weights, *weights.shape) if step.for_weights and weights is not None else None,
    )


def _gather_gradients(step: GradientsCall, plan: Plan) -> _Gradients:
    call, grad, slopes, target_terms, source_terms, _, _, earlier_grad_x0, x0_is_x = step
    grad_x, grad_x0, parameters, grad_weights = gradients = _new_gradients(step, plan)
    terms = source_terms.contiguous(), target_terms.contiguous(), None, None
    walk = plan.walk(call, grad, call.weights, terms, True, True)
    given = slopes.contiguous(), call.gate.contiguous(), None, contiguous(call.x0), call.eps_tensor, call.eps
    work = Aggregate(walk, grad_x, *given, call.x.contiguous(), grad_x0, parameters, earlier_grad_x0, x0_is_x)
    plan.gather(work, grad_weights)
    return gradients


gradients_op = define_op(
    "fa_aggregate_backward", _gather_gradients, _new_gradients, _check_gradients, lambda s: make_plan(s.call)
)
op = define_op("fa_aggregate", gather, _new_results, check, make_plan, FaAggregate, _reference)
