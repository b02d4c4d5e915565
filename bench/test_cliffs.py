"""The layer beside itself on a kindred input: a change of width or direction should cost little."""

from functools import partial
from unittest import mock

import pytest
import torch

from .agreement import WrongAnswer
from .cases import OURS, Case
from .graphs import generated_edges
from .layer_peers import Inputs, our_layer, tuned_graph

PADDED, UNDIRECTED, UNORDERED = f"{OURS} next multiple of 8", f"{OURS} undirected", f"{OURS} order off"
# These ratios are near 1, so they take more rounds to tell from noise.
PATIENCE = 3


def plan_odd_widths(scope):
    small = "arxiv-like" if scope.on_gpu else "skewed"
    dtypes = ["float32", "bfloat16"]
    for graph in scope.graphs(quick=[small], standard=["squirrel", small], gpu=[small], full=["arxiv-like"]):
        for dtype in scope.pick(quick=dtypes[:1], standard=dtypes[:1], gpu=dtypes, full=dtypes):
            for width in scope.widths(quick=[7, 100], standard=[7, 31, 33, 100, 127], full=[1, 257, 511]):
                if width % 8:
                    yield Case("odd-widths", graph, width, dtype), [OURS, PADDED]


def plan_directed(scope):
    small = "arxiv-like" if scope.on_gpu else "skewed"
    graphs = scope.pick(quick=[small], standard=["skewed", "arxiv-like"], gpu=["arxiv-like", "products-like"])
    for graph in graphs if not scope.own_graphs else ():
        for width in scope.widths(quick=[32], standard=[32, 128]):
            yield Case("directed", graph, width), [OURS, UNDIRECTED]


def plan_locality(scope):
    medium = ["arxiv-communities", "arxiv-like"]
    on_gpu = ["arxiv-communities", "products-like", "products-communities"]
    for graph in scope.graphs(quick=medium[:1], standard=medium, gpu=on_gpu, full=["cnr_2000", "skewed-10M"]):
        for width in scope.widths(quick=[128], standard=[32, 128]):
            yield Case("locality", graph, width), [OURS, UNORDERED]


def call_on(graph, inputs):
    return partial(our_layer(graph, inputs).forward_backward, inputs)


@pytest.mark.plan.with_args(plan_odd_widths)
def test_odd_width(case, peer, device, edges, measure):
    width = case.width if peer == OURS else case.width + -case.width % 8
    inputs = Inputs.random(edges.num_nodes, width, case.dtype, device)
    measure(call_on(tuned_graph(edges, inputs), inputs))


@pytest.mark.plan.with_args(plan_directed)
def test_directed(case, peer, device, edges, inputs, measure):
    graph = tuned_graph(generated_edges(case.graph, device, directed=True) if peer == OURS else edges, inputs)
    assert graph.is_symmetric == (peer == UNDIRECTED)
    measure(call_on(graph, inputs), patience=PATIENCE)


@pytest.mark.plan.with_args(plan_locality)
def test_locality(case, peer, edges, inputs, shared, measure):
    def both_calls():
        # As though no communities had been found: rows are still sorted by length within windows.
        with mock.patch("fastfagcn.graph.structure.community_order", return_value=None):
            unordered = tuned_graph(edges, inputs)
        return {OURS: call_on(tuned_graph(edges, inputs), inputs), UNORDERED: call_on(unordered, inputs)}

    def check(result):
        other = calls[UNORDERED if peer == OURS else OURS]()
        if not all(map(torch.equal, result, other)):
            raise WrongAnswer("the visiting order changed the result")

    calls = shared("ordered and not", both_calls, inputs)
    measure(calls[peer], check=check, patience=PATIENCE)
