"""`FAConv(x, x0, edge_index)` with default arguments beside PyG's, forward and backward."""

from collections.abc import Callable
from functools import cache, partial
from itertools import cycle

import pytest
import torch_geometric.nn

import fastfagcn as ff

from .agreement import assert_same
from .cases import OURS, Case
from .graphs import generated_edges
from .layer_peers import EPS, Inputs, Layer, expected_answer, load_gate, with_joined_gates
from .test_layer import CPU_GRAPHS


def plan_same_graph(scope):
    on_gpu = ["cora", "tolokers", "arxiv-like"]
    for graph in scope.graphs(
        quick=["skewed"], standard=CPU_GRAPHS, gpu=on_gpu, full=["reddit-like"] * scope.on_gpu
    ):
        for width in scope.widths(quick=[32], standard=[32, 128]):
            yield Case("drop-in", graph, width), [OURS, "PyG"]


def plan_new_graph(scope):
    quick = ["batch-of-32", "sampled-100k"]
    standard = ["batch-of-32", "sampled-10k", "sampled-100k", "sampled-1M", "skewed-10k", "skewed-1M"]
    for graph in scope.pick(quick, standard, full=["skewed-100k"]) if not scope.own_graphs else ():
        for width in scope.widths(quick=[64], standard=[64], full=[16, 256]):
            yield Case("new-graph", graph, width), [OURS, "PyG"]


def calls_of_conv(peer, case, device, graphs):
    """For each graph a call of one and the same FAConv, and a check of the first call's result."""
    inputs_for = cache(lambda num_nodes: Inputs.random(num_nodes, case.width, case.dtype, device))
    first = inputs_for(graphs[0].num_nodes)
    kind: Callable = ff.FAConv if peer == OURS else torch_geometric.nn.FAConv
    conv = kind(case.width, eps=EPS)
    gates = load_gate(conv, first.gate)

    def call_on(edges):
        inputs = inputs_for(edges.num_nodes)
        return partial(
            Layer(partial(conv, inputs.x, inputs.x0, edges.edge_index), gates).forward_backward, inputs
        )

    def check(result):
        graph = ff.Graph(graphs[0].edge_index, graphs[0].num_nodes)
        assert_same(with_joined_gates(result), expected_answer(graph, first))

    return [call_on(edges) for edges in graphs], check


@pytest.fixture(autouse=True)
def _empty_cache():
    yield
    ff.graph_cache.clear()


@pytest.mark.plan.with_args(plan_same_graph)
def test_same_graph(case, peer, device, edges, measure):
    (call,), check = calls_of_conv(peer, case, device, [edges])
    # A graph chooses its visiting order on its eighth use.
    measure(call, check=check, warm_ups=9 if peer == OURS else None)


@pytest.mark.plan.with_args(plan_new_graph)
def test_new_graph(case, peer, device, shared, measure):
    # The cache has forgotten each graph by the time that it comes round again.
    seeds = range(ff.graph_cache.max_entries + 2)
    graphs = shared("stream", lambda: [generated_edges(case.graph, device, seed=seed) for seed in seeds])
    calls, check = calls_of_conv(peer, case, device, graphs)
    stream = cycle(calls)
    measure(lambda: next(stream)(), check=check)
    assert ff.graph_cache.info().hits == 0
