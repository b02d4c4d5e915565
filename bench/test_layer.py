"""One FAGCN layer on a prepared graph, beside its peers and beside two bare gathers."""

from functools import partial
from itertools import product

import pytest

import fastfagcn as ff

from .agreement import assert_dropped_out, assert_same
from .bare_gather import bare_gather
from .cases import LIMIT, OURS, Case
from .compiling import ONE_THREAD
from .graphs import HUGE
from .layer_peers import Layer, expected_answer, our_layer, peer_layer, tuned_graph, with_joined_gates
from .sparse_peers import SortedEdges

TRITON = f"{OURS} Triton"
ONE_GATHER, TWO_GATHERS = LIMIT + "bare gather", LIMIT + "2 bare gathers"

CPU_GRAPHS = ("texas", "cora", "pubmed", "squirrel", "arxiv-like")
GPU_GRAPHS = ("cora", "tolokers", "arxiv-like", "products-like", "reddit-like", "products-communities")
MORE_GRAPHS = ("citeseer", "actor", "chameleon", "photo", "tolokers", "fb100_cornell5", "cnr_2000")


def plan(scope):
    # Cases with the same inputs follow one another, to share them.
    for case in sorted(_cases(scope), key=lambda case: (case.dtype != "float32", case.width)):
        yield case, [OURS, *_peers(scope, case), ONE_GATHER if case.group == "forward" else TWO_GATHERS]


def _peers(scope, case):
    """Only the full set has, in every case, the peers that are slow to measure and far behind."""
    peers = ["PyG", "PyG compiled" + ("" if scope.on_gpu else ONE_THREAD), "composed", "bag"]
    if scope.name == "full" or case.group == "layer":
        peers += ["torch-scatter", "DGL"]
        if not scope.on_gpu and scope.name != "quick":
            peers.insert(1, "PyG compiled")
    if scope.name != "full" and scope.on_gpu and case.graph in HUGE:
        peers = ["PyG", "composed"] if case.group == "layer" else ["composed"]
    if scope.on_gpu and case.group in ("layer", "bfloat16"):
        peers.append(TRITON)
    return peers


def _cases(scope):
    small = "arxiv-like" if scope.on_gpu else "skewed"
    usual = scope.graphs(quick=[small], standard=CPU_GRAPHS, gpu=GPU_GRAPHS, full=MORE_GRAPHS)
    widths = scope.widths(quick=[32, 128], standard=[32, 128])
    for graph, width in product(usual, widths):
        yield Case("layer", graph, width)
    for graph, width in product(usual, scope.widths(quick=[128], standard=widths)):
        yield Case("dropout", graph, width, dropout=0.5)
    forward = scope.graphs(quick=[small], standard=CPU_GRAPHS, gpu=[small], full=usual)
    for graph, width in product(forward, scope.widths(quick=[128], standard=widths)):
        yield Case("forward", graph, width)
    on_gpu = [small, "products-like"]
    for graph in scope.graphs(quick=[small], standard=["pubmed", "squirrel"], gpu=on_gpu, full=usual):
        yield Case("bfloat16", graph, widths[-1], "bfloat16")
    if not scope.own_widths:
        others = scope.pick(standard=[16, 64, 100, 256, 512], gpu=[16, 512], full=[64, 100, 256])
        for graph, width in product(scope.graphs(standard=["pubmed"], gpu=[small]), others):
            yield Case("widths", graph, width)
        for graph, width in product(scope.graphs(standard=["squirrel"], gpu=[]), (256, 512)):
            yield Case("widths", graph, width)
    if not scope.own_graphs:
        kinds, large = ["uniform", "communities", "batch-of-1024"], ["arxiv-communities", "batch-of-1024"]
        for graph in scope.pick(quick=kinds[1:], standard=kinds, gpu=large, full=["arxiv-uniform", *large]):
            yield Case("structures", graph, widths[-1])
        for graph in scope.pick(full=["skewed-10k", "skewed-100k", "skewed-1M", "skewed-10M"]):
            yield Case("scaling", graph, widths[0])


@pytest.mark.plan.with_args(plan)
def test_layer(case, peer, edges, inputs, shared, measure):
    version = (case.width, case.dtype)

    def graph():
        return shared("graph", lambda: tuned_graph(edges, inputs), version)

    def sorted_edges():
        return shared("sorted edges", lambda: SortedEdges(edges))

    def check(result):
        expected = shared("answer", lambda: expected_answer(graph(), inputs), version)[: len(result)]
        if case.dropout:
            assert_dropped_out(result[:2], expected[:2])
        else:
            assert_same(with_joined_gates(result), expected, case.dtype)

    if peer == TRITON and not {"cuda", "triton"} <= set(ff.available_backends()):
        pytest.skip("only one GPU backend is installed")
    if peer == ONE_GATHER:
        return measure(bare_gather(sorted_edges().sources, inputs.x))
    if peer == TWO_GATHERS:
        there, back = (bare_gather(sorted_edges().sources, rows) for rows in (inputs.x, inputs.grad_out))
        return measure(lambda: (there(), back()))
    if peer in (OURS, TRITON):
        layer = our_layer(graph(), inputs, case.dropout, backend="triton" if peer == TRITON else None)
    else:
        layer = peer_layer(peer, sorted_edges(), inputs, case.dropout)
    run = Layer.forward_only if case.group == "forward" else Layer.forward_backward
    return measure(partial(run, layer, inputs), check=check)
