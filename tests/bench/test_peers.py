import pytest
import torch

import fastfagcn as ff
from bench import pairwise_loss_peers
from bench.agreement import WrongAnswer, assert_dropped_out, assert_same
from bench.bare_gather import bare_gather
from bench.graphs import Edges
from bench.layer_peers import Inputs, our_layer, peer_layer, with_joined_gates
from bench.model_peers import HandWrittenFAGCN, HandWrittenResidual
from bench.sparse_peers import BagProducts, SortedEdges
from tests.tolerance import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
PEERS = ["PyG", "composed", "bag", "torch-scatter", "DGL"]
NODES = 2000


@pytest.fixture
def edges(device):
    """Directed, with loops, repeated edges and isolated nodes."""
    edge_index = torch.randint(NODES - 10, (2, 5 * NODES))
    return Edges(
        torch.cat([edge_index, edge_index[:, :50], torch.arange(5).repeat(2, 1)], 1).to(device), NODES
    )


def reference(edges, inputs):
    exact = inputs.to(torch.float64)
    graph = ff.Graph(edges.edge_index, NODES)
    return our_layer(graph, exact, backend="reference").forward_backward(exact)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("peer", PEERS)
def test_peer_computes_the_layer(peer, dtype, edges, device):
    inputs = Inputs.random(NODES, 12, dtype, device)
    found = with_joined_gates(peer_layer(peer, SortedEdges(edges), inputs, 0.0).forward_backward(inputs))
    assert_same(found, reference(edges, inputs), dtype)


@pytest.mark.parametrize("peer", PEERS)
def test_peer_drops_edges(peer, edges, device):
    inputs = Inputs.random(NODES, 12, "float32", device)
    found = peer_layer(peer, SortedEdges(edges), inputs, 0.5).forward_backward(inputs)
    assert_dropped_out(found[:2], reference(edges, inputs)[:2])


@pytest.mark.parametrize(
    ("model_type", "peer_type"), [(ff.FAGCN, HandWrittenFAGCN), (ff.ResidualFAGCN, HandWrittenResidual)]
)
def test_hand_written_models_have_our_gradients(model_type, peer_type, edges, device):
    ours, x = model_type(5, 8, 3, 2, dropout=0.0).to(device), torch.randn(NODES, 5, device=device)
    peer = peer_type(ours, edges, "bag")
    found = torch.autograd.grad(peer(x).square().sum(), list(peer.parameters()))
    assert_same(found, torch.autograd.grad(ours(x, edges.edge_index).square().sum(), list(ours.parameters())))


def test_bag_dot_products_in_parts(edges, device, monkeypatch):
    monkeypatch.setattr("bench.sparse_peers._MOST_BAG_EDGES", 1000)
    ordered, (left, right) = SortedEdges(edges), torch.randn(2, NODES, 5, device=device)
    sources, targets = ordered.edge_index
    assert_matches(
        BagProducts(ordered).edge_dot(left, right), (left[targets].double() * right[sources]).sum(1)
    )


def test_bare_gather_reads_every_edge_once(edges, device):
    ordered, x = SortedEdges(edges), torch.rand(NODES, 5, device=device)
    assert_matches(bare_gather(ordered.sources, x)().sum(0), x[ordered.edge_index[0]].double().sum(0))


def test_triton_gather_sums_runs(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    pytest.importorskip("triton")
    from bench.bare_gather_triton import sum_runs

    x, sources = torch.rand(20, 100, device=device), torch.randint(20, (93,), device=device)
    expected = (
        x.double().new_zeros(20, 100).index_add_(0, torch.arange(93, device=device) // 5, x[sources].double())
    )
    assert_matches(sum_runs(x, sources.int(), 5), expected)


def test_checks_refuse_other_answers():
    expected = torch.randn(NODES, 8)
    for wrong in (expected * 1.01, expected[1:], expected * torch.nan):
        with pytest.raises(WrongAnswer):
            assert_same(wrong, expected)
    unscaled = expected * (torch.rand_like(expected) < 0.5)
    assert_dropped_out(2 * unscaled, expected)
    for wrong in (expected, unscaled):
        with pytest.raises(WrongAnswer):
            assert_dropped_out(wrong, expected)


@pytest.mark.parametrize("kind", ["cross-entropy", "q is k", "q is not k"])
def test_chunked_peers_compute_the_losses(kind, device):
    q, k = (torch.randn(150, 5, device=device, requires_grad=True) for _ in range(2))
    k, graph = (
        k if kind == "q is not k" else q,
        ff.Graph.undirected(torch.randint(150, (2, 400)).to(device), 150),
    )
    if kind == "cross-entropy":
        found = pairwise_loss_peers.cross_entropy("chunks of 64", q, graph.edge_index, 9.0)()
        loss = ff.gram_bce_loss(q, graph, 9.0)
    else:
        found = pairwise_loss_peers.logsumexp("chunks of 64", q, k)()
        loss = ff.pairwise_logsumexp(q, k, skip_diagonal=k is q).mean()
    assert_same(found, (loss, *torch.autograd.grad(loss, [q] if k is q else [q, k])))
