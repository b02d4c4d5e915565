"""One FAGCN layer on a prepared graph, beside its peers and beside two bare gathers."""

from functools import partial

import pytest

import fastfagcn as ff
from bench.agreement import assert_dropped_out, assert_same
from bench.bare_gather import bare_gather
from bench.cases import LIMIT, OURS, Case
from bench.layer_peers import Layer, expected_answer, our_layer, peer_layer, tuned_graph, with_joined_gates
from bench.sparse_peers import SortedEdges

TRITON = f"{OURS} Triton"
ONE_GATHER, TWO_GATHERS = LIMIT + "bare gather", LIMIT + "2 bare gathers"

CPU_GRAPHS = ("cora", "pubmed", "squirrel", "arxiv-like")
GPU_GRAPHS = ("cora", "tolokers", "arxiv-like", "products-like", "reddit-like", "products-communities")
MORE_GRAPHS = ("citeseer", "actor", "chameleon", "photo", "tolokers", "fb100_cornell5", "cnr_2000")


def plan(scope):
    cases = list(_cases(scope))
    # Cases with the same inputs follow one another, to share them.
    for case in sorted(cases, key=lambda case: (case.dtype != "float32", case.width)):
        peers = [OURS, "PyG", "PyG compiled", "composed", "bag", "torch-scatter", "DGL"]
        if scope.name != "full" and case.group != "layer":
            peers = [peer for peer in peers if peer not in _trailing_peers(scope)]
        if scope.on_gpu and case.group in ("layer", "bfloat16"):
            peers.append(TRITON)
        yield case, [*peers, ONE_GATHER if case.group == "forward" else TWO_GATHERS]


def _trailing_peers(scope):
    """Peers that cost much time and are far from the fastest; the "layer" group shows how far."""
    return ("torch-scatter", "DGL") if scope.on_gpu else ("PyG compiled", "torch-scatter", "DGL")


def _cases(scope):
    small = "arxiv-like" if scope.on_gpu else "skewed"
    usual = scope.graphs(quick=[small], standard=CPU_GRAPHS, gpu=GPU_GRAPHS, full=MORE_GRAPHS)
    widths = scope.widths(quick=[32, 128], standard=[32, 128])
    for graph in usual:
        for width in widths:
            yield Case("layer", graph, width)
            yield Case("dropout", graph, width, dropout=0.5)
            if not scope.on_gpu or scope.name != "standard" or scope.own_graphs or graph == small:
                yield Case("forward", graph, width)
    halved = scope.graphs(
        quick=[small], standard=["pubmed", "squirrel"], gpu=[small, "products-like"], full=usual
    )
    for graph in halved:
        yield Case("bfloat16", graph, widths[-1], "bfloat16")
    for graph in scope.graphs(quick=[small], standard=[small]) if not scope.own_widths else ():
        for width in scope.pick(
            quick=[16], standard=[16, 64, 100, 256, 512], gpu=[16, 512], full=[64, 100, 256]
        ):
            yield Case("widths", graph, width)
    if scope.own_graphs:
        return
    kinds = ["uniform", "communities", "batch-of-1024"]
    large_kinds = ["arxiv-communities", "batch-of-1024"]
    for graph in scope.pick(
        quick=kinds, standard=kinds, gpu=large_kinds, full=["arxiv-uniform", *large_kinds]
    ):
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
        return measure(bare_gather(sorted_edges(), inputs.x))
    if peer == TWO_GATHERS:
        there, back = (bare_gather(sorted_edges(), rows) for rows in (inputs.x, inputs.grad_out))
        return measure(lambda: (there(), back()))
    if peer in (OURS, TRITON):
        layer = our_layer(graph(), inputs, case.dropout, backend="triton" if peer == TRITON else None)
    else:
        layer = peer_layer(peer, sorted_edges(), inputs, case.dropout)
    run = Layer.forward_only if case.group == "forward" else Layer.forward_backward
    return measure(partial(run, layer, inputs), check=check)
