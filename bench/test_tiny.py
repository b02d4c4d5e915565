"""What a call costs when its kernel costs nothing: Python's share, which every small graph pays."""

from functools import partial

import pytest
import torch

import fastfagcn as ff
from fastfagcn.ops.plans import PLANS

from .agreement import assert_same
from .cases import LIMIT, OURS, Case
from .layer_peers import EPS, Inputs, Layer, expected_answer, load_gate, our_layer, with_joined_gates

EMPTY = LIMIT + "empty Function"
UNPLANNED = ", new sizes"  # Every call is checked and planned, as it is on a new mini-batch.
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


PRODUCTS = {
    "spmm": lambda x, x0, graph, **options: ff.spmm(x, graph, **options),
    "edge_dot": ff.edge_dot,
}


def plan(scope):
    for interface in (
        scope.pick(standard=["fa_aggregate", "FAConv", *PRODUCTS]) if not scope.own_graphs else ()
    ):
        yield Case("tiny", width=WIDTH, detail=interface), [OURS, EMPTY]
        if interface != "FAConv":
            yield Case("tiny", width=WIDTH, detail=interface + UNPLANNED), [OURS, EMPTY]


@pytest.mark.plan.with_args(plan)
def test_tiny_call(case, peer, device, measure):
    inputs, edge_index = Inputs.random(NODES, WIDTH, case.dtype, device), torch.randint(NODES, (2, EDGES))
    x, x0, edge_index = inputs.x, inputs.x0, edge_index.to(device)
    graph, conv = ff.Graph(edge_index, NODES), ff.FAConv(WIDTH, eps=EPS)
    if peer == EMPTY:
        layer = Layer(lambda: _Empty.apply(x, x0, inputs.gate), (inputs.gate,))
        return measure(partial(layer.forward_backward, inputs))
    interface = case.detail.removesuffix(UNPLANNED)
    if interface in PRODUCTS:
        step, expected = _product_step(PRODUCTS[interface], x, x0, graph)
    else:
        drop_in = Layer(lambda: conv(x, x0, edge_index), load_gate(conv, inputs.gate))
        layer = drop_in if interface == "FAConv" else our_layer(graph, inputs)
        step, expected = partial(layer.forward_backward, inputs), expected_answer(graph, inputs)

    def unplanned_step():
        PLANS.clear()
        return step()

    return measure(
        step if interface == case.detail else unplanned_step,
        check=lambda result: assert_same(with_joined_gates(result), expected),
    )


def _product_step(product, x, x0, graph):
    """A forward and a backward pass, and what the reference gives for them."""
    grad, trained = torch.randn_like(product(x, x0, graph)), (x, x0) if product is ff.edge_dot else (x,)

    def step(backend=None):
        out = product(x, x0, graph, backend=backend)
        return out, *torch.autograd.grad(out, trained, grad)

    return step, step("reference")
