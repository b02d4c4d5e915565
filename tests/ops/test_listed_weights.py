"""A graph that is reused keeps its constant weights in the order of its lists, and no result changes."""

import copy
import pickle
from functools import partial

import pytest
import torch

import fastfagcn as ff
from tests.graphs import random_edges, with_hubs


def weighted(device="cpu", edges=None, **options):
    edge_index, nodes = edges or with_hubs()
    weights = torch.rand(edge_index.shape[1], device=device)
    return ff.Graph(edge_index.to(device), nodes, weights, **options), weights


def use(graph, times=3):
    x = torch.arange(4.0 * graph.num_nodes, device=graph.device).view(-1, 4)
    return [ff.spmm(x, graph) for _ in range(times)][-1]


@pytest.mark.parametrize("normalize", [False, True])
def test_results_and_gradients_keep_every_bit(target, normalize):
    graph, _ = weighted(target.device, random_edges(5, 12) if target.is_slow else None, normalize=normalize)
    x, gate = (torch.randn(n, 8, device=target.device, requires_grad=True) for n in (graph.num_nodes, 2))
    for op in (
        lambda graph, **options: ff.spmm(x, graph, **options),
        lambda graph, **options: ff.spmm(x, graph, transpose=True, dropout=0.5, **options),
        lambda graph, **options: ff.fa_aggregate(x, graph, gate, **options),
        lambda graph, **options: ff.gated_aggregate(x, graph, x[:, 0], x[:, 1], gate="softmax", **options),
    ):
        new, runs = copy.copy(graph), []
        for _ in range(3):
            torch.manual_seed(0)
            out = op(new, backend=target.backend)
            runs.append((out, *torch.autograd.grad(out, x, x)))
        assert new.nbytes == graph.nbytes + 8 * graph.num_edges
        assert all(map(torch.equal, runs[0], runs[2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 8, 48])
@pytest.mark.parametrize("options", [{}, {"transpose": True}, {"dropout": 0.5}])
@pytest.mark.parametrize(
    ("make", "bytes_an_edge"),
    [(ff.Graph.undirected, 4), (ff.Graph, 8), (partial(ff.Graph, normalize="mean"), 8)],
    ids=["symmetric", "directed", "mean"],
)
def test_listed_scales_keep_every_bit(make, bytes_an_edge, options, width, dtype):
    hubs, nodes = with_hubs()
    graph, runs = make(torch.cat([hubs, random_edges(nodes, 50)[0]], 1), nodes), []
    x, size = torch.randn(2, nodes, width, dtype=dtype, requires_grad=True), graph.nbytes
    for _ in range(3):
        torch.manual_seed(0)
        out = ff.spmm(x, graph, **options)
        runs.append((out, *torch.autograd.grad(out, x, x)))
    assert graph.nbytes == size + bytes_an_edge * graph.num_edges
    assert all(map(torch.equal, runs[0], runs[2]))


def test_only_spmm_in_float32_sums_gets_listed_scales():
    graph = ff.Graph(*with_hubs())
    x, gate, size = torch.randn(graph.num_nodes, 4), torch.randn(2, 4), graph.nbytes

    def others():
        return ff.fa_aggregate(x, graph, gate), ff.spmm(x.double(), graph), ff.APPNP(2, 0.3)(x, graph)

    *_, before = (others() for _ in range(3))
    assert graph.nbytes == size
    use(graph)
    assert graph.nbytes > size and all(map(torch.equal, others(), before))


def test_only_a_reused_graph_with_its_own_constant_weights_takes_more_memory(device):
    graph, weights = weighted(device, self_loops=False, normalize=False)
    trained = ff.Graph(graph.edge_index, graph.num_nodes, weights.clone().requires_grad_(), False, False)
    for same, times in ((graph, 2), (trained, 5), (graph.with_weights(weights), 5)):
        before = same.nbytes
        use(same, times)
        assert same.nbytes == before


def test_no_edit_meets_a_stale_copy():
    graph, weights = weighted(self_loops=False, normalize=False)
    borrowing = graph.with_weights(weights)
    expected = use(graph)
    assert torch.equal(use(borrowing), expected)
    weights.numpy()[:] *= 2
    graph.edge_weight.zero_()
    assert torch.equal(use(borrowing), 2 * expected) and torch.equal(use(graph), expected)
    assert torch.equal(graph.edge_weight, weights / 2)
    assert torch.equal(use(graph.with_weights(weights)), 2 * expected)


def test_copies_and_pickles_leave_the_listed_weights_behind(device):
    graph, _ = weighted()
    size, expected = len(pickle.dumps(graph)), use(graph)
    assert len(pickle.dumps(graph)) < size + 4 * graph.num_edges
    for other in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph), graph.to(device)):
        torch.testing.assert_close(use(other).cpu(), expected)


def test_a_layer_that_changes_the_weights_does_not_get_the_listed_ones():
    graph, _ = weighted(self_loops=False, normalize=False)
    layer, x = ff.APPNP(2, 0.3, add_self_loops=False, normalize=False), torch.randn(graph.num_nodes, 4)
    first, *_, last = (layer(x, graph) for _ in range(4))
    assert torch.equal(first, last)


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_uses", [2, 3])
def test_a_capture_makes_no_copy_and_keeps_one_that_it_uses(earlier_uses):
    graph, _ = weighted("cuda")
    expected, size, recording = use(graph, earlier_uses), graph.nbytes, torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        recorded = use(graph)
    assert graph.nbytes == size
    del graph
    recording.replay()
    assert torch.equal(recorded, expected)
