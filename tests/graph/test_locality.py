import pytest
import torch

import fastfagcn as ff
from fastfagcn.data.generate import community_edges, skewed_edges
from fastfagcn.graph.locality import community_order

NODES, EDGES = 60_000, 900_000


def test_planted_communities_are_brought_together(device):
    edge_index = community_edges(NODES, EDGES, device=device, community_size=300)
    order = community_order(ff.Graph(edge_index, NODES).incoming)
    assert torch.equal(order.sort().values, torch.arange(NODES, device=device))
    source, target = order.argsort()[edge_index]
    assert ((source - target).abs() < 2048).float().mean() > 0.4  # 0.07 in the shuffled order


def test_no_order_where_it_would_not_help(device):
    assert community_order(ff.Graph(skewed_edges(NODES, EDGES, device=device), NODES).incoming) is None
    nodes = torch.arange(NODES, device=device).repeat(10)
    band = torch.stack([nodes, (nodes + torch.randint_like(nodes, 50)) % NODES])
    assert community_order(ff.Graph(band, NODES).incoming) is None


@pytest.mark.parametrize("directed", [False, True])
def test_a_reused_graph_tunes_itself_and_no_bit_changes(device, directed, monkeypatch):
    monkeypatch.setattr("fastfagcn.graph.structure.cache_bytes", lambda device: 0)
    graph = ff.Graph(
        community_edges(NODES, EDGES, device=device, directed=directed, community_size=300), NODES
    )
    x, gate = torch.randn(NODES, 8, device=device, requires_grad=True), torch.randn(2, 8, device=device)
    outs = [ff.fa_aggregate(x, graph, gate)]
    assert graph.incoming.work.numel() == 0
    outs += [ff.fa_aggregate(x, graph, gate) for _ in range(8)]
    assert graph.incoming.work.numel() == graph.outgoing.work.numel() == 4 * NODES
    assert torch.equal(outs[0], outs[-1])
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (outs[0], outs[-1])))


@pytest.mark.parametrize(("edges", "searches"), [(1, 0), (2 * NODES, 0), (6 * NODES, 1)])
def test_no_order_is_sought_where_few_edges_share_a_row(edges, searches, monkeypatch):
    sought = []
    monkeypatch.setattr("fastfagcn.graph.structure.cache_bytes", lambda device: 0)
    monkeypatch.setattr("fastfagcn.graph.structure.community_order", sought.append)
    ff.Graph(torch.randint(NODES, (2, edges)), NODES).tune(4)
    assert len(sought) == searches


@pytest.mark.parametrize(("row_bytes", "calls"), [(16384, 2), (512, 4), (64, 8)])
def test_the_order_is_sought_once_the_calls_have_cost_as_much(row_bytes, calls, monkeypatch):
    sought = []
    monkeypatch.setattr("fastfagcn.graph.structure.cache_bytes", lambda device: 0)
    monkeypatch.setattr("fastfagcn.graph.structure.community_order", sought.append)
    graph = ff.Graph(torch.randint(1000, (2, 10_000)), 1000, self_loops=False)
    for call in range(1, 20):
        graph.note_use(row_bytes)
        assert len(sought) == (call >= calls)
