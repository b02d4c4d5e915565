import gc
import multiprocessing
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastfagcn as ff
from fastfagcn.graph import cache
from fastfagcn.graph.cache import GraphCache, same_contents
from tests.graphs import random_edges

NODES = 50


def edges(seed, count=200, device="cpu"):
    return random_edges(NODES, count, seed)[0].to(device)


def find(graphs, edge_index, nodes=NODES):
    return graphs.find((edge_index,), ff.Graph, nodes, None, False).graph


def test_equal_contents_hit_whatever_their_address_or_strides(device):
    graphs, edge_index = GraphCache(), edges(0, device=device)
    first = find(graphs, edge_index)
    for same in (edge_index, edge_index.clone(), edge_index.t().contiguous().t()):
        assert find(graphs, same) is first
    assert graphs.info() == (3, 1, 1, first.nbytes + edge_index.nbytes)
    assert find(graphs, edge_index, NODES + 1) is not first


@pytest.mark.parametrize("count", [1, 200, 300_000])
def test_one_changed_number_is_a_miss(device, count):
    graphs, edge_index = GraphCache(), edges(0, count, device)
    for row, column in ((0, 0), (1, count // 2), (1, -1)):
        find(graphs, edge_index)
        edge_index.data[row, column] = (edge_index[row, column] + 1) % NODES  # unseen by the version counter
        assert torch.equal(find(graphs, edge_index).edge_index, edge_index)
    assert graphs.info().entries == 1


def test_equal_bytes_in_another_order_are_a_miss():
    graphs, square = GraphCache(), torch.tensor([[0, 1], [2, 3]])
    find(graphs, square)
    assert torch.equal(find(graphs, square.t()).edge_index, square.t())


def test_a_call_compares_with_one_entry_at_most(monkeypatch):
    compared = []
    monkeypatch.setattr(cache, "same_contents", lambda *pair: compared.append(1) or same_contents(*pair))
    graphs, lists = GraphCache(), [edges(seed) for seed in range(10)]
    for edge_index in 2 * lists:
        compared.clear()
        assert torch.equal(find(graphs, edge_index).edge_index, edge_index) and len(compared) <= 1
    assert graphs.info()[:2] == (10, 10)


def test_the_least_recently_used_graph_goes_first():
    graphs, lists = GraphCache(max_entries=2), [edges(seed) for seed in range(3)]
    first = find(graphs, lists[0])
    second = weakref.ref(find(graphs, lists[1]))
    for edge_index in (lists[0], lists[2]):
        find(graphs, edge_index)
    assert second() is None and find(graphs, lists[0]) is first and graphs.info().entries == 2


def test_the_limit_in_bytes_holds_and_one_giant_evicts_nothing():
    graphs, lists = GraphCache(max_bytes=30_000), [edges(seed) for seed in range(10)]
    for edge_index in lists:
        find(graphs, edge_index)
        assert 0 < graphs.info().nbytes <= 30_000
    before = graphs.info()[2:]
    assert find(graphs, edges(0, 5000)).num_edges == 5000 and graphs.info()[2:] == before


@pytest.mark.parametrize("limit", ["max_entries", "max_bytes"])
def test_a_limit_of_zero_keeps_nothing(limit):
    graphs, edge_index = GraphCache(**{limit: 0}), edges(0)
    assert find(graphs, edge_index) is not find(graphs, edge_index) and graphs.info() == (0, 2, 0, 0)


def test_a_graph_outlives_its_tensor_until_the_next_miss_unless_it_is_large(monkeypatch):
    graphs, pairs = GraphCache(), edges(0).t().contiguous()
    kept = find(graphs, pairs.t())
    assert find(graphs, edges(1)) is find(graphs, edges(1))
    monkeypatch.setattr(cache, "_MAX_ORPHAN_BYTES", 1000)
    last = edges(2)
    find(graphs, last)
    assert graphs.info().entries == 2 and find(graphs, pairs.t()) is kept
    del last
    assert graphs.info().entries == 1


def test_layers_share_one_graph_and_no_weights_are_cached():
    ff.graph_cache.clear()
    x, edge_index = torch.randn(NODES, 4), edges(0)
    weights = torch.rand(200, requires_grad=True)
    for _ in range(3):
        ff.FAConv(4, normalize=False)(x, x, edge_index, weights).sum().backward()
    assert ff.graph_cache.info()[:3] == (2, 1, 1)
    weights = weakref.ref(weights)
    assert weights() is None


def test_threads_share_the_cache_and_a_layer(device, monkeypatch):
    monkeypatch.setattr(ff.graph_cache, "max_entries", 3)
    conv, x = ff.FAConv(4).to(device), torch.randn(NODES, 4, device=device, requires_grad=True)
    lists = [edges(seed, device=device) for seed in range(6)]

    def step(edge_index):
        out = conv(x, x, edge_index)
        return torch.cat([out, *torch.autograd.grad(out.square().sum(), x)])

    expected, interval = [step(edge_index) for edge_index in lists], sys.getswitchinterval()
    ff.graph_cache.clear()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            calls = [
                (pool.submit(step, lists[i % 6].clone() if i % 5 else lists[i % 6]), i % 6)
                for i in range(600)
            ]
            assert all(torch.equal(call.result(), expected[which]) for call, which in calls)
    finally:
        sys.setswitchinterval(interval)
    info = ff.graph_cache.info()
    assert info.hits + info.misses == 600 and info.entries <= 3


def test_memory_is_flat_over_10_000_graphs(device):
    conv, x = ff.FAConv(4).to(device), torch.randn(NODES, 4, device=device)

    def held_after(calls):
        for call in range(calls):
            conv(x, x, torch.randint(NODES, (2, 100 + call % 100), device=device)).sum().backward()
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        return ff.graph_cache.info().nbytes + on_gpu, sys.getallocatedblocks()

    ff.graph_cache.clear()
    (early_bytes, early_blocks), (late_bytes, late_blocks) = held_after(500), held_after(9500)
    assert ff.graph_cache.info()[1:3] == (10_000, 1)
    assert late_bytes < early_bytes + 4096 and late_blocks < early_blocks + 1000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_thread_of_its_parent():
    holding, finished = threading.Event(), threading.Event()

    def hold():
        with ff.graph_cache._lock:
            holding.set()
            finished.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=ff.graph_cache.info, daemon=True)
    child.start()
    finished.set()
    child.join(20)
    assert child.exitcode == 0
