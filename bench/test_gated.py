"""`gated_aggregate` beside its peers, and what heads, the softmax, an edge term and a batch each cost."""

from collections.abc import Callable
from functools import partial
from itertools import product

import pytest
import torch

import fastfagcn as ff
from fastfagcn.data.generate import uniform_edges

from .agreement import assert_same
from .cases import OURS, Case
from .compiling import ONE_THREAD
from .gated_peers import peer_gated_sum
from .layer_peers import EPS, our_layer, tuned_graph
from .sparse_peers import SortedEdges

PLAIN, TANH, NO_EDGE_TERM = f"{OURS} fa_aggregate", f"{OURS} tanh", f"{OURS} without it"
BLOCK_DIAGONAL = f"{OURS} block-diagonal"
GRAPHS = ("pubmed", "squirrel", "tolokers", "arxiv-like")
HEADS = {"1 head": 1, "3 heads": 3, "4 heads": 4, "8 heads": 8}
BASELINES = {"heads": PLAIN, "softmax": TANH, "edge-term": NO_EDGE_TERM}
# Batch dimensions, nodes and channels, as in forecasting traffic: samples, time steps, sensors.
BATCH_SHAPE, BATCH_EDGES = (32, 12, 207, 32), 1500


def plan(scope):
    peers = ["PyG compiled" + ("" if scope.on_gpu else ONE_THREAD), "DGL", "composed", "bag"]
    peers += ["PyG", "PyG compiled"] if scope.name == "full" and not scope.on_gpu else []
    graphs = scope.graphs(quick=["skewed"], standard=GRAPHS)
    for graph, width in product(graphs, scope.widths(quick=[64], standard=[64])):
        for (group, baseline), detail in product(
            BASELINES.items(), scope.pick(quick=["4 heads"], standard=HEADS)
        ):
            if width % HEADS[detail] == 0 and detail != "3 heads":
                rivals = peers if detail == "4 heads" and group != "edge-term" else []
                yield Case(group, graph, width, detail=detail), [OURS, baseline, *rivals]
    for graph, width in product(graphs, scope.widths(standard=[96])):
        if width % 3 == 0:
            yield Case("heads", graph, width, detail="3 heads"), [OURS, PLAIN]


@pytest.mark.plan.with_args(plan)
def test_gated(case, peer, edges, inputs, shared, measure):
    graph = shared("graph", lambda: tuned_graph(edges, inputs), (case.width, case.dtype))
    if peer == PLAIN:
        return measure(partial(our_layer(graph, inputs).forward_backward, inputs))
    heads = HEADS[case.detail]
    values, grad_out = (rows.detach().unflatten(1, (heads, -1)) for rows in (inputs.x, inputs.grad_out))
    leaves = [values, *(torch.randn_like(values[..., 0]) / 2**0.5 for _ in range(2))]
    if case.group == "edge-term" and peer == OURS:
        leaves.append(torch.randn(graph.num_edges, heads, device=values.device))
    gate = "softmax" if case.group == "softmax" and peer != TANH else "tanh"

    def ours(values, of_targets, of_sources, of_edges=None, backend=None):
        return ff.gated_aggregate(
            values, graph, of_targets, of_sources, gate=gate, edge_score=of_edges, backend=backend
        )

    def forward_backward(function):
        out = function(*(leaf.requires_grad_() for leaf in leaves))
        return out, *torch.autograd.grad(out, leaves, grad_out)

    function: Callable
    other: Callable
    if peer.startswith(OURS):
        function, other = ours, partial(ours, backend="reference")
    else:
        function, other = peer_gated_sum(peer, shared("sorted edges", lambda: SortedEdges(edges)), gate), ours
    return measure(
        partial(forward_backward, function), check=lambda found: assert_same(found, forward_backward(other))
    )


def batch_plan(scope):
    for operation in scope.pick(quick=["fa_aggregate"], standard=["fa_aggregate", "spmm", "FAConv"]):
        yield Case("batches", detail=f"{operation}, {BATCH_SHAPE}"), [OURS, BLOCK_DIAGONAL]


@pytest.mark.plan.with_args(batch_plan)
def test_batch(case, peer, device, measure):
    *_, nodes, width = BATCH_SHAPE
    x, grad_out = torch.randn(2, *BATCH_SHAPE, device=device)
    edge_index, conv = uniform_edges(nodes, BATCH_EDGES, device=device), ff.FAConv(width, EPS).to(device)
    gate = torch.randn(2, width, device=device).div(width).requires_grad_()
    operation = {
        "fa_aggregate": lambda x, graph: ff.fa_aggregate(x, graph, gate, x0=x, eps=EPS),
        "spmm": ff.spmm,
        "FAConv": lambda x, graph: conv(x, x, graph),
    }[case.detail.partition(",")[0]]

    def step_on(x, grad_out, edge_index):
        x, graph = x.detach().requires_grad_(), ff.Graph(edge_index, x.shape[-2]).tune(width)

        def step():
            out = operation(x, graph)
            return [result.view(-1, width) for result in (out, *torch.autograd.grad(out, x, grad_out))]

        return step

    starts = torch.arange(0, x[..., 0].numel(), nodes, device=device)
    joined = (edge_index[:, None] + starts[:, None]).flatten(1)
    steps = step_on(x, grad_out, edge_index), step_on(x.view(-1, width), grad_out.view(-1, width), joined)
    timed, other = steps if peer == OURS else reversed(steps)
    measure(timed, check=lambda found: assert_same(found, other()))
