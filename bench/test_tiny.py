"""What a call costs when its kernel costs nothing: Python's share, which every small graph pays."""

import pytest
import torch

import fastfagcn as ff

from .agreement import assert_same
from .cases import LIMIT, OURS, Case
from .layer_peers import EPS, Inputs, Layer, expected_answer, load_gate, our_layer, with_joined_gates

EMPTY = LIMIT + "empty Function"
NODES, EDGES, WIDTH = 8, 16, 8


class _Empty(torch.autograd.Function):
    """It takes a layer's operands, keeps what a layer must, and returns tensors that it has not filled."""

    @staticmethod
    def forward(ctx, x, x0, gate):
        ctx.save_for_backward(x, gate)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return torch.empty_like(x), torch.empty_like(grad), torch.empty_like(gate)


def plan(scope):
    for interface in scope.pick(standard=["fa_aggregate", "FAConv"]) if not scope.own_graphs else ():
        yield Case("tiny", width=WIDTH, detail=interface), [OURS, EMPTY]


@pytest.mark.plan.with_args(plan)
def test_tiny_call(case, peer, device, measure):
    inputs, edge_index = Inputs.random(NODES, WIDTH, case.dtype, device), torch.randint(NODES, (2, EDGES))
    x, x0, edge_index = inputs.x, inputs.x0, edge_index.to(device)
    graph, conv = ff.Graph(edge_index, NODES), ff.FAConv(WIDTH, eps=EPS)
    if peer == EMPTY:
        layer = Layer(lambda: _Empty.apply(x, x0, inputs.gate), (inputs.gate,))
        return measure(lambda: layer.forward_backward(inputs))
    if case.detail == "FAConv":
        layer = Layer(lambda: conv(x, x0, edge_index), load_gate(conv, inputs.gate))
    else:
        layer = our_layer(graph, inputs)
    return measure(
        lambda: layer.forward_backward(inputs),
        check=lambda result: assert_same(with_joined_gates(result), expected_answer(graph, inputs)),
    )
