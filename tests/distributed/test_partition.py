"""The division of a graph, which needs no other process."""

import tracemalloc
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn import Graph
from fastfagcn.data.generate import community_edges, skewed_edges, uniform_edges
from fastfagcn.distributed import partition as module
from fastfagcn.distributed.partition import EdgeList
from tests.graphs import edge_lists

CPU = torch.device("cpu")


def edges_by_rank(edge_index, nodes, ranks, undirected=True):
    """For each rank: its own nodes, and its edges under their ids in the whole graph."""
    edges = EdgeList(edge_index.numpy(), nodes, undirected)
    partition = edges.partition(ranks, CPU)
    for rank, own in enumerate(partition.order.tensor_split(partition.bounds[1:-1])):
        local, _, wanted = edges.local_edges(partition, rank)
        ids = torch.cat([own, partition.order[wanted]])
        assert len(ids.unique()) == len(ids)
        assert (local[1] < len(own)).all()
        assert (local[0] >= len(own)).any() == (len(wanted) > 0)
        yield own, ids[local]


def counted(edge_index):
    return Counter(map(tuple, edge_index.t().tolist()))


@settings(max_examples=60)
@given(edge_lists(), st.integers(1, 6), st.booleans(), st.sampled_from([7, 1 << 18]))
def test_each_node_and_edge_has_one_rank(graph, ranks, undirected, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_BLOCK_EDGES", block)
        owns, edges = zip(*edges_by_rank(*graph, ranks, undirected), strict=True)
    assert sorted(torch.cat(owns).tolist()) == list(range(graph[1]))
    assert counted(torch.cat(edges, 1)) == counted(
        Graph.undirected(*graph).edge_index if undirected else graph[0]
    )


def test_ranks_get_equal_edges_rather_than_equal_nodes():
    edge_index = skewed_edges(3000, 60_000)
    by_degree = edge_index[1].bincount().argsort().argsort()
    owns, edges = zip(*edges_by_rank(by_degree[edge_index], 3000, 4, undirected=False), strict=True)
    assert all(abs(own.shape[1] - 15_000) < 750 for own in edges)
    assert len(owns[0]) > 3 * len(owns[3])


@pytest.mark.parametrize("directed", [False, True])
def test_communities_stay_together(directed):
    edge_index = community_edges(20_000, 400_000, community_size=200, directed=directed)
    owns, edges = zip(*edges_by_rank(edge_index, 20_000, 4), strict=True)
    cut = sum((~torch.isin(local[0], own)).sum() for own, local in zip(owns, edges, strict=True))
    # The planted communities cut 15% of the edges, and the shuffled ids 75%.
    assert cut / sum(local.shape[1] for local in edges) < 0.25


def test_a_rank_picks_its_edges_in_memory_for_its_own_share(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_EDGES", 1 << 12)
    edge_index = uniform_edges(3000, 600_000, dtype=torch.int32).numpy()
    edges = EdgeList(edge_index, 3000, undirected=True)
    tracemalloc.start()
    edges.local_edges(edges.partition(16, CPU), 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < edge_index.nbytes / 3
