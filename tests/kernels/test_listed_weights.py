"""Weights in the order of a graph's lists give the same bits as weights that are looked up by edge id."""

from unittest.mock import patch

import pytest
import torch

import fastfagcn as ff
from fastfagcn.kernels import backends
from tests.backends import TARGETS
from tests.graphs import random_edges, visit_in_order, with_hubs


class Listing:
    """A backend that hands each call on to `kernels`, with its weights in list order."""

    def __init__(self, kernels):
        self.kernels, self.calls = kernels, 0

    def aggregate(self, executor, call):
        walk = call.walk
        if walk.weights is not None and not walk.weights_are_listed:
            listed = walk.weights[walk.adjacency.edge_ids]
            call = call._replace(walk=walk._replace(weights=listed, weights_are_listed=True))
            self.calls += 1
        self.kernels.aggregate(executor, call)

    def edge_dot(self, executor, call):
        self.kernels.edge_dot(executor, call)


def results(graph, dtype, dropout, backend):
    """Of every op that takes weights. These are trained, so that no op lists them itself."""
    torch.manual_seed(0)
    x, gate, weights, edge_score = leaves = [
        torch.randn(size, dtype=dtype).to(graph.device).requires_grad_()
        for size in ((graph.num_nodes, 6), (2, 6), (graph.num_edges,), (graph.num_edges, 2))
    ]
    graph, options = graph.with_weights(weights), {"dropout": dropout, "backend": backend}
    attended = ff.gated_aggregate(
        x.view(-1, 2, 3), graph, x[:, :2], None, gate="softmax", edge_score=edge_score, **options
    )
    outs = ff.spmm(x, graph, **options), ff.fa_aggregate(x, graph, gate, **options), attended.flatten(1)
    return *outs, *torch.autograd.grad(sum(outs).square().sum(), leaves)


@pytest.mark.parametrize(
    ("dtype", "dropout", "is_ordered"),
    [(torch.float32, 0.0, False), (torch.float64, 0.4, False), (torch.float32, 0.4, True)],
    ids=str,
)
@pytest.mark.parametrize("target", TARGETS)
def test_listed_weights_change_no_bit(target, dtype, dropout, is_ordered):
    nodes, edges, hub = (5, 8, 35) if target.is_slow else (700, 9000, 3000)
    edge_index = torch.cat([random_edges(nodes, edges)[0], with_hubs(5, hub)[0][:, : 2 * hub]], 1)
    with target.active():
        graph = ff.Graph(edge_index.to(target.device), nodes)
        if is_ordered:
            visit_in_order(graph, torch.randperm(nodes, device=target.device))
        expected = results(graph, dtype, dropout, target.backend)
        listing = Listing(backends.KERNELS[target.backend])
        with patch.dict(backends.KERNELS, {target.backend: listing}):
            actual = results(graph, dtype, dropout, target.backend)
    assert listing.calls == 6
    assert all(map(torch.equal, actual, expected))
