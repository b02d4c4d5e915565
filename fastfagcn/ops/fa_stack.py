"""Several FAGCN layers that share their residual, as one node of autograd's graph.

Apart, each layer would write a gradient of x for autograd to add up. Here the backward gathers hand that sum
on. The layers themselves are those of `fa_aggregate`, so the output and the dropout masks are the same.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastfagcn._compat import apply_outside_transforms, in_transform, release_saved_tensors, replaced
from fastfagcn.graph.graph import Graph
from fastfagcn.ops import fa_aggregate as layer
from fastfagcn.ops.dispatch import Gradients, differentiate
from fastfagcn.ops.plans import find_plan, kernels_can_take, restore_tensors, save_tensors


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
        layer.make_call(x, graph, gate, bias, x, eps, dropout, backend)
        for gate, bias in zip(gates, biases, strict=True)
    ]
    if calls and not in_transform() and all(map(_can_join, calls)):
        return _joined(calls, recompute, *_trained_in(calls))
    return _one_by_one(calls, x, recompute and torch.is_grad_enabled())


def _can_join(call: layer.Call) -> bool:
    """Whether it is a plain call in training, of which only x, the gate and the bias take gradients."""
    if call.eps_tensor is not None or (call.weights is not None and call.weights.requires_grad):
        return False
    return call.for_training and call.x0 is not None and call.backend != "reference" and bool(_plan_of(call))


def _plan_of(call: layer.Call) -> Any:
    return find_plan(call, layer.check, layer.make_plan)


def _one_by_one(calls: Sequence[layer.Call], x: Tensor, recompute: bool = False) -> Tensor:
    h, for_training = x, False
    for call in calls:
        for_training |= call.for_training  # A layer after a trained one must pass its gradient back.
        call = replaced(call, for_training=for_training)
        h = checkpoint(_apply, call, h, use_reentrant=False) if recompute else _apply(call, h)
    return h


def _apply(call: layer.Call, h: Tensor) -> Tensor:
    return layer.op(replaced(call, x=h))


def _trained_in(calls: Sequence[layer.Call]) -> list[Tensor | None]:
    return [calls[0].x, *[tensor for call in calls for tensor in (call.gate, call.bias)]]


class FaStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: list[layer.Call], recompute: bool, x: Tensor, *_: Tensor) -> Tensor:
        h, saved, ctx.layers = x, list[Tensor | None](), []
        for call in calls:
            call = call._replace(x=h, for_training=not recompute)
            h, *kept = layer.gather(call, _plan_of(call))
            saved += call.x, call.gate, call.bias, call.weights, call.seed, *kept
            ctx.layers.append((call.graph, call.dropout, call.eps, call.for_training, call.backend))
        return save_tensors(ctx, None, h, saved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        layers = _saved_layers(ctx, grad)
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            calls = [call for call, _ in layers]
            apart = partial(_apart, calls)
            return None, None, *differentiate(apart, _trained_in(calls), ctx.needs_input_grad[2:], grad)
        release_saved_tensors(ctx)  # Each layer's are then freed once it is done, as if it were alone.
        grad_x0, of_parameters = None, list[Tensor | None]()
        while layers:
            call, kept = layers.pop()
            if not call.for_training:
                call = call._replace(for_training=True)
                kept = layer.gather(call, layer.make_plan(call))[1:]
            step = layer.GradientsCall._make((call, grad, *kept, bool(layers), False, grad_x0, not layers))
            grad, grad_x0, parameters, _ = layer.gradients_op(step)
            del step  # or the next layer would run beside this one's tensors
            of_parameters[:0] = layer.split_parameters(parameters, call)[:2]
        return None, None, grad, *of_parameters


def _saved_layers(ctx: Any, grad: Tensor) -> list[tuple[layer.Call, Any]]:
    """Each layer's call, without x0, and its results but the first."""
    saved, layers = iter(restore_tensors(ctx, grad)[0]), []
    for graph, *options in ctx.layers:
        x, gate, bias, weights, seed, *kept = islice(saved, 8)
        layers.append((layer.Call(x, gate, bias, None, None, weights, graph, seed, *options), kept))
    return layers


def _apart(calls: list[layer.Call], trained: list[Tensor]) -> Tensor:
    """The stack as separate layers, whose gradients can be differentiated again, and batched."""
    x, *parameters = trained
    layers = zip(calls, parameters[::2], parameters[1::2], strict=True)
    return _one_by_one([call._replace(gate=g, bias=b, x0=x, for_training=True) for call, g, b in layers], x)


_joined = apply_outside_transforms(FaStack)
