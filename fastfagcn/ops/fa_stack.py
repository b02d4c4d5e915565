"""Several FAGCN layers that share their residual, as one node of autograd's graph.

Apart, each layer would write a gradient of x for autograd to add up. Here the backward gathers hand that sum
on. The layers themselves are those of `fa_aggregate`, so the output and the dropout masks are the same.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastfagcn._compat import apply_outside_transforms, release_saved_tensors
from fastfagcn.graph.graph import Graph
from fastfagcn.ops import fa_aggregate as layer
from fastfagcn.ops.dispatch import kernels_can_take, takes_direct_route
from fastfagcn.ops.saving import Saving

_saving = Saving(layer.forward, layer.unread)


def fa_stack(
    x: Tensor,
    graph: Graph,
    gates: Sequence[Tensor],
    biases: Sequence[Tensor],
    eps: float | Tensor,
    dropout: float,
    *,
    recompute: bool = False,
    backend: str | None = None,
) -> Tensor:
    """h ← fa_aggregate(h, graph, gate, bias, x, eps, dropout) for each gate and bias, starting from h = x.

    With `recompute`, a layer keeps only its input, and runs again in the backward pass.
    """
    if graph.num_targets != graph.num_nodes:
        raise ValueError(f"graph must have all its nodes as targets, got {graph}")
    calls = [
        layer.checked_call(x, graph, gate, bias, x, eps, dropout, backend)
        for gate, bias in zip(gates, biases, strict=True)
    ]
    if calls and all(map(_can_join, calls)):
        return _joined(calls, recompute, x, *[tensor for call in calls for tensor in (call.gate, call.bias)])
    return _one_by_one(calls, x, recompute and torch.is_grad_enabled())


def _can_join(call: layer.Call) -> bool:
    """Whether it is a plain call in training, of which only x, the gate and the bias take gradients."""
    if call.eps_tensor is not None or (call.weights is not None and call.weights.requires_grad):
        return False
    return call.for_training and call.x0 is not None and takes_direct_route(call)


def _one_by_one(calls: Sequence[layer.Call], x: Tensor, recompute: bool = False) -> Tensor:
    h, for_training = x, False
    for call in calls:
        for_training |= call.for_training  # A layer after a trained one must pass its gradient back.
        call = call._replace(for_training=for_training)
        h = checkpoint(_apply, call, h, use_reentrant=False) if recompute else _apply(call, h)
    return h


def _apply(call: layer.Call, h: Tensor) -> Tensor:
    return layer.op(call._replace(x=h))


class FaStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: list[layer.Call], recompute: bool, x: Tensor, *_: Tensor) -> Tensor:
        h, saved, ctx.notes = x, [], []
        for call in calls:
            call = call._replace(x=h, for_training=not recompute)
            results = layer.forward(call)
            tensors, note = _saving.part(call, results)
            saved += tensors
            ctx.notes.append(note)
            h = results.out
        ctx.save_for_backward(*saved)
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layers = _saved_layers(ctx)
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            return None, None, *_differentiate([call for call, _ in layers], grad, ctx.needs_input_grad[2:])
        release_saved_tensors(ctx)  # Each layer's are then freed once it is done, as if it were alone.
        grad_x0, of_parameters = None, list[Tensor | None]()
        while layers:
            call, results = layers.pop()
            if not call.for_training:
                # The output is not needed again, so another tensor takes its place and it is freed.
                results = layer.forward(call._replace(for_training=True))._replace(out=call.x)
            gradients = layer.gradients_by_kernels(
                call, results, grad, for_x0=bool(layers), earlier_grad_x0=grad_x0, x0_is_x=not layers
            )
            grad, grad_x0 = cast(Tensor, gradients["x"]), gradients["x0"]
            of_parameters[:0] = gradients["gate"], gradients["bias"]
        return None, None, grad, *of_parameters


def _saved_layers(ctx: Any) -> list[tuple[layer.Call, layer.Results]]:
    saved, count = ctx.saved_tensors, len(_saving.names)
    return [_saving.join(saved[i * count : (i + 1) * count], note) for i, note in enumerate(ctx.notes)]


def _differentiate(calls: list[layer.Call], grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients by way of the separate layers, whose own can be differentiated again, and batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases give partial derivatives, even where two layers share a gate.
        given = [calls[0].x, *[tensor for call in calls for tensor in (call.gate, call.bias)]]
        x, *parameters = inputs = [tensor.view_as(tensor) for tensor in given if tensor is not None]
        layers = zip(calls, parameters[::2], parameters[1::2], strict=True)
        out = _one_by_one(
            [call._replace(gate=gate, bias=bias, x0=x, for_training=True) for call, gate, bias in layers], x
        )
    wanted = [tensor for tensor, is_needed in zip(inputs, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph))
    return [next(found) if is_needed else None for is_needed in needs]


_joined = apply_outside_transforms(FaStack)
