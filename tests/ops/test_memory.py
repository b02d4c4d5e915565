import sys
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastfagcn as ff
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.schedule import MAX_CHUNKS
from fastfagcn.ops.graph_handle import TracedGraph
from tests.graphs import random_edges

WIDTH = 64


def peak_bytes(function, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        function()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()


@pytest.mark.parametrize(("nodes", "edges"), [(50_000, 100_000), (50_000, 2_000_000), (4000, 2_000_000)])
def test_a_layer_holds_a_few_feature_matrices_whatever_the_edges(device, nodes, edges):
    graph = ff.Graph(*random_edges(nodes, edges)).to(device)
    x, x0, grad = (torch.randn(nodes, WIDTH, device=device, requires_grad=True) for _ in range(3))
    gate = torch.randn(2, WIDTH, device=device, requires_grad=True)
    chunks = max(graph.incoming.num_chunks, graph.outgoing.num_chunks)
    workspace = chunks * 2 * WIDTH * 4 + 2**16 * torch.get_num_threads()
    assert chunks <= MAX_CHUNKS

    def forward():
        return ff.fa_aggregate(x, graph, gate, x0=x0, eps=0.3, dropout=0.5)

    training = peak_bytes(lambda: torch.autograd.grad(forward(), (x, x0, gate), grad), device)
    assert 4 * x.nbytes <= training <= 5 * x.nbytes + workspace
    assert x.nbytes <= peak_bytes(torch.no_grad()(forward), device) <= 2 * x.nbytes + workspace


def test_a_call_keeps_neither_the_graph_nor_the_features(device):
    graph = ff.Graph(*random_edges(20, 50)).to(device)
    x = torch.randn(20, 8, device=device, requires_grad=True)
    ff.fa_aggregate(ff.spmm(x, graph), graph, torch.randn(2, 8, device=device)).sum().backward()
    watched = [weakref.ref(tensor) for tensor in (x, *graph.incoming[:3], *graph.outgoing[:3])]
    del graph, x
    assert not any(reference() is not None for reference in watched)


def test_large_results_and_gradients_are_ordinary_tensors():
    graph, x = ff.Graph(*random_edges(20_000, 50_000)), torch.randn(20_000, WIDTH, requires_grad=True)
    out = ff.fa_aggregate(x, graph, torch.randn(2, WIDTH))
    results = [out.detach(), *torch.autograd.grad(out, x, x.detach()), ff.spmm(x.detach(), graph)]
    expected, larger = [result.clone() for result in results], torch.ones(40_000, WIDTH)
    while results:
        grown, _ = results.pop(), expected.pop()
        assert torch.equal(torch.add(larger, 1, out=grown.resize_(0)), larger + 1)
        assert all(map(torch.equal, results, expected))


def test_freeing_runs_no_python_in_which_ctrl_c_would_be_lost(monkeypatch):
    monkeypatch.setattr("fastfagcn.graph.cache._MAX_ORPHAN_BYTES", 0)
    ff.graph_cache.clear()
    edge_index, x = random_edges(20_000, 50_000)[0], torch.randn(20_000, WIDTH, requires_grad=True)
    out = ff.fa_aggregate(
        x, TracedGraph(edge_index, Conventions(True, True), 20_000, None, -1), torch.randn(2, WIDTH)
    )
    assert ff.graph_cache.info().entries == 1
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    del edge_index, out
    sys.setprofile(None)
    assert called == [] and ff.graph_cache.info().entries == 0


def test_clearing_frees_the_cached_graphs():
    edge_index, x = random_edges(20, 50)[0], torch.ones(20, 4)
    ff.FAConv(4)(x, x, edge_index)
    assert ff.graph_cache.info().nbytes > 0
    ff.graph_cache.clear()
    assert ff.graph_cache.info().nbytes == 0


@pytest.mark.parametrize("gate", ["tanh", "softmax"])
def test_heads_store_nothing_for_each_edge(device, gate):
    graph = ff.Graph(*random_edges(8000, 2_000_000)).to(device)
    values, scores = (torch.randn(8000, *row, device=device, requires_grad=True) for row in ((4, 16), (4,)))

    def step():
        out = ff.gated_aggregate(values, graph, scores, scores, gate=gate, dropout=0.5)
        torch.autograd.grad(out, (values, scores), values)

    hubs = max(graph.incoming.num_chunks, graph.outgoing.num_chunks) * 2 * (WIDTH + 8) * 4
    assert peak_bytes(step, device) <= 4 * values.nbytes + hubs + 2**17 * torch.get_num_threads()
