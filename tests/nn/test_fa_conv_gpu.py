"""FAConv with CUDA graphs and streams."""

import gc

import pytest
import torch

import fastfagcn as ff
from tests.fa_conv_cases import (
    NODES,
    WIDTH,
    assert_all_match,
    assert_like_pyg,
    features,
    results,
    small_case,
    twins,
)
from tests.graphs import random_edges, with_hubs
from tests.tolerance import assert_matches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", [None, "triton"])
@pytest.mark.parametrize("options", [{}, {"flow": "target_to_source"}, {"normalize": False}])
def test_agrees_with_pyg(backend, options):
    edge_index, nodes = with_hubs()
    layers = twins(device="cuda", **options)
    layers[0].backend = backend
    x, x_0 = (features(nodes, WIDTH, device="cuda") for _ in range(2))
    weights = features(edge_index.shape[1], device="cuda") if "normalize" in options else None
    assert layers[0].which_path(x).fused
    assert_like_pyg(layers, x, x_0, edge_index.cuda(), weights, attention=True)


def detached_results(conv, *arguments):
    return [tensor.detach() for tensor in results(conv, *arguments)]


def warm_up(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()


@pytest.mark.parametrize("cached", [False, True], ids=["Graph", "cached"])
def test_capture_and_replay_outlive_the_graph(cached):
    (ours, theirs), (x, x_0, edge_index) = twins(device="cuda", cached=cached), small_case(device="cuda")
    arguments = [x, x_0, edge_index if cached else ff.Graph(edge_index, NODES)]
    warm_up(lambda: results(ours, *arguments))
    recording = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        recorded = detached_results(ours, *arguments)
    arguments.clear()
    ours._cached_edge_index = None
    ff.graph_cache.clear()
    gc.collect()
    litter = [torch.full((64,), -1, dtype=torch.int32, device="cuda") for _ in range(200)]
    x.data.normal_()
    recording.replay()
    assert_all_match(recorded, results(theirs, x, x_0, edge_index))
    assert all((block == -1).all() for block in litter)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_of_a_raw_edge_index_is_refused_clearly():
    layers, case = twins(device="cuda"), small_case(device="cuda")
    warm_up(lambda: layers[0](*case))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cached=True"):
        layers[0](*case)
    assert_like_pyg(layers, *case)


@pytest.mark.parametrize("cached", [False, True])
def test_reduce_overhead_never_replays_a_stale_graph(cached):
    torch.compiler.reset()
    (ours, theirs), (x, x_0, edge_index) = twins(device="cuda", cached=cached), small_case(device="cuda")
    ours(x, x_0, edge_index)
    theirs(x, x_0, edge_index)
    model = torch.compile(lambda *arguments: ours(*arguments).sin(), mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        edge_index.random_(NODES)
        runs = []
        for out in (model(x, x_0, edge_index), theirs(x, x_0, edge_index).sin()):
            runs.append([out.detach().clone(), torch.autograd.grad(out.sum(), x)[0].clone()])
        assert_all_match(*runs)
    torch.compiler.reset()


def test_a_graph_prepared_on_one_busy_stream_serves_another_and_may_be_evicted():
    edge_index, nodes = random_edges(20_000, 400_000)
    (ours, theirs), x = twins(device="cuda"), features(nodes, WIDTH, device="cuda").detach()
    edge_index, streams, outs = edge_index.cuda(), [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    ff.graph_cache.clear()
    with torch.no_grad():
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
                outs.append(ours(x, x, edge_index))
        assert ff.graph_cache.info()[:2] == (1, 1)
        ff.graph_cache.clear()
        with torch.cuda.stream(streams[0]):
            litter = [torch.zeros(420_000, dtype=torch.int32, device="cuda") for _ in range(8)]
        torch.cuda.synchronize()
        for out in outs:
            assert_matches(out, theirs(x, x, edge_index))
    assert not any(block.any() for block in litter)


def test_a_kept_graph_never_waits_for_the_gpu():
    conv, case = twins(device="cuda", cached=True, dropout=0.5)[0], small_case(device="cuda")
    for _ in range(2):
        results(conv, *case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            out = results(conv, *case)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()
