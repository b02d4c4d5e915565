"""FAGCN's signed edge weights and their aggregation, in one pass."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_matrix, check_number, check_probability, check_scalar
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels import gather
from fastfagcn.ops.dispatch import (
    backward_needs_reference,
    differentiable_op,
    is_last_backward,
    needs_gradient,
    plain_op,
)
from fastfagcn.ops.operands import (
    backend_for,
    checked_gate,
    draw_seed,
    explicit_edges,
    graph_operands,
    recheck_operands,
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
        x: (n, F), in float32, float64, bfloat16 or float16.
        graph: n nodes, of which the first m are targets (usually all).
        gate: (2, F), in x's dtype or, for 16-bit x, in float32. Row 0 scores the target and row 1 the source.
        bias: one element, in a dtype that the gate may have.
        x0: (m, F), in x's dtype. Needed unless eps is the number 0.
        eps: a number, or a tensor with one element.
        dropout: the probability of dropping an edge. Pass 0 to evaluate.
        backend: "cpu", "cuda", "triton" or "reference"; by default the fastest for x's device.

    Returns:
        (m, F), in x's dtype.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False, normalize=False)
    >>> x, gate = torch.tensor([[2.0], [1.0]]), torch.tensor([[-99.0], [0.0]])
    >>> fa_aggregate(x, graph, gate, x0=x, eps=0.5).tolist()
    [[1.0], [-1.5]]
    """
    gate, bias = checked_gate(x, graph, gate, bias)
    check_probability("dropout", dropout)
    eps_tensor = None
    if isinstance(eps, Tensor):
        check_scalar("eps", eps, eps.device if eps.dim() == 0 and eps.is_cpu else x.device)
        eps_tensor, eps = eps.to(x.device, gate.dtype), 0.0
    else:
        check_number("eps", eps)
    if x0 is not None:
        if isinstance(x0, Tensor) and x0.dtype is not x.dtype and torch.is_autocast_enabled(x.device.type):
            x0 = x0.to(x.dtype)
        check_matrix("x0", x0, graph.num_targets, x.shape[1], like=x)
    if eps_tensor is None and eps == 0:
        x0 = None
    elif x0 is None:
        raise ValueError("x0 is needed unless eps is the number 0")

    backend = backend_for(backend, x)
    weights, arrays, sizes = graph_operands(graph, x, backend)
    seed = draw_seed(dropout, x.device)
    if backend == "reference":
        edge_index, weights = explicit_edges(weights, seed, arrays, dropout, x.dtype)
        eps = eps if eps_tensor is None else eps_tensor
        return reference.fa_aggregate(x, edge_index, weights, graph.num_targets, gate, bias, x0, eps)
    tensors = (x, gate, bias, x0, eps_tensor, weights)
    for_training = needs_gradient(tensors)
    return _aggregate(*tensors, seed, arrays, sizes, float(eps), float(dropout), for_training, backend)


def _recheck(*arguments: Any) -> None:
    x, gate, bias, x0, eps_tensor, weights, _, arrays, *_, backend = arguments
    recheck_operands(x, arrays, backend, gate=gate, bias=bias, eps=eps_tensor, edge_weight=weights)
    check_matrix("gate", gate, 2, x.shape[1])
    if x0 is not None:
        check_matrix("x0", x0, arrays[0].shape[0] - 1, x.shape[1], like=x)


def forward_shapes(x: Tensor, targets: int, for_training: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What the forward kernel returns, without values, for every op that calls it."""
    (sources, width), dtype = x.shape, accumulator_dtype(x.dtype)
    out, slopes = x.new_empty(targets, width), x.new_empty(targets if for_training else 0, width)
    return out, slopes, x.new_empty((targets, 2), dtype=dtype), x.new_empty((sources, 2), dtype=dtype)


def backward_shapes(x: Tensor, gate: Tensor, x0_rows: int, weights: int) -> tuple[Tensor, ...]:
    """The same for the backward kernel. A gradient that is not asked for has no rows."""
    width = x.shape[1]
    return (
        x.new_empty(x.shape),
        x.new_empty(x0_rows, width),
        gate.new_empty(2 * width + 2),
        gate.new_empty(weights),
    )


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, arrays, for_training = arguments[0], arguments[7], arguments[11]
    return forward_shapes(x, arrays[0].shape[0] - 1, for_training)


def _fake_backward(grad: Tensor, x: Tensor, gate: Tensor, *others: Any) -> tuple[Tensor, ...]:
    arrays, _, _, _, for_x0, for_weights, _ = others[-7:]
    return backward_shapes(x, gate, grad.shape[0] if for_x0 else 0, arrays[1].shape[0] if for_weights else 0)


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    x, gate, bias, x0, eps_tensor, weights, seed, *ctx.options, _, ctx.backend = arguments
    ctx.own_slopes = weakref.ref(results[1])
    trains_eps = eps_tensor is not None and eps_tensor.requires_grad
    ctx.save_for_backward(x, gate, bias, x0 if trains_eps else None, eps_tensor, weights, seed, *results[1:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, gate, bias, x0, eps_tensor, *others = saved = ctx.saved_tensors
    if torch.is_grad_enabled() or backward_needs_reference(grad):
        return _differentiable_backward(ctx, grad, saved)
    for_x, for_gate, for_bias, for_x0, for_eps, for_weights = ctx.needs_input_grad[:6]
    arguments = grad, x, gate, x0, eps_tensor, *others, *ctx.options, for_x0, for_weights, ctx.backend
    # Another tensor, which a saved-tensor hook may give back, is not ours to overwrite.
    spent = is_last_backward(ctx) and others[2] is ctx.own_slopes()
    grad_x, grad_x0, parameters, grad_weights = _backward_kernel(*arguments, spends_slopes=spent)
    width = x.shape[1]
    # The parameters lie in one row: gate, bias, eps. One strided view each is the cheapest way to cut it.
    return (
        grad_x if for_x else None,
        parameters.as_strided((2, width), (width, 1)) if for_gate else None,
        parameters.as_strided(bias.shape, (1,) * bias.dim(), 2 * width) if for_bias else None,
        grad_x0 if for_x0 else None,
        parameters.as_strided(eps_tensor.shape, (1,) * eps_tensor.dim(), 2 * width + 1) if for_eps else None,
        grad_weights if for_weights else None,
    )


def _differentiable_backward(ctx: Any, grad: Tensor, saved: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """The same gradients through the reference, for `create_graph=True` and batches of gradients."""
    x, gate, bias, x0, eps_tensor, weights, seed = saved[:7]
    arrays, _, eps, dropout = ctx.options
    needed, create_graph = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases give partial derivatives, even where one input was computed from another.
        inputs = {i: t.view_as(t) for i, t in ((0, x), (1, gate), (2, bias), (5, weights)) if needed[i]}
        edge_index, factors = explicit_edges(inputs.get(5, weights), seed, arrays, dropout, x.dtype)
        out = reference.fa_aggregate(
            inputs.get(0, x), edge_index, factors, grad.shape[0], inputs.get(1, gate), inputs.get(2, bias)
        )
    values = (
        torch.autograd.grad(out, list(inputs.values()), grad, create_graph=create_graph) if inputs else ()
    )
    gradients = dict(zip(inputs, values, strict=True))
    if needed[3]:
        gradients[3] = grad * (eps if eps_tensor is None else eps_tensor.reshape(()))
    if needed[4]:
        gradients[4] = (grad.to(gate.dtype) * x0).sum().reshape(eps_tensor.shape)
    return tuple(gradients.get(i) for i in range(6))


_backward_kernel = plain_op("fa_aggregate_backward", gather.fa_aggregate_backward, _fake_backward)
_aggregate = differentiable_op("fa_aggregate", gather.fa_aggregate, _fake_forward, _save, _backward, _recheck)
