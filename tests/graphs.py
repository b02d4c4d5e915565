"""Small graphs with awkward features, as (edge_index, num_nodes)."""

import torch
from hypothesis import strategies as st

from fastfagcn.graph.schedule import set_visiting_order


def random_edges(nodes, edges, seed=0, targets=None):
    generator = torch.Generator().manual_seed(seed)
    ends = [
        torch.randint(max(count, 1), (edges,), generator=generator) for count in (nodes, targets or nodes)
    ]
    return torch.stack(ends), nodes


def both_ways(edge_index, nodes):
    return torch.cat([edge_index, edge_index.flip(0)], 1), nodes


def star(leaves):
    """Node 0 sends to and receives from every other."""
    return both_ways(
        torch.stack([torch.arange(1, leaves + 1), torch.zeros(leaves, dtype=torch.long)]), leaves + 1
    )


def with_hubs(nodes=40, degree=1100):
    """Node 1 receives and node 2 sends `degree` edges, most of them repeated."""
    edge_index, _ = random_edges(nodes, 2 * degree + 100)
    edge_index[1, :degree], edge_index[0, degree : 2 * degree] = 1, 2
    return edge_index, nodes


def visit_in_order(graph, order):
    structure = graph._structure
    structure.incoming = set_visiting_order(graph.incoming, order[order < graph.num_targets], True)
    structure.outgoing = set_visiting_order(graph.outgoing, order[order < graph.num_nodes], True)


AWKWARD = {
    "no nodes": (torch.zeros(2, 0, dtype=torch.long), 0),
    "no edges": (torch.zeros(2, 0, dtype=torch.long), 5),
    "isolated nodes": (random_edges(6, 9)[0], 20),
    "duplicates and loops": (torch.tensor([[0, 0, 0, 1, 1, 2, 2, 3], [1, 1, 1, 1, 1, 0, 2, 0]]), 4),
    "symmetric": both_ways(*random_edges(30, 90)),
    "directed": random_edges(37, 200),
    "hubs": with_hubs(),
}


@st.composite
def edge_lists(draw, most_nodes=24, most_edges=120):
    nodes = draw(st.integers(1, most_nodes))
    graph = random_edges(nodes, draw(st.integers(0, most_edges)), draw(st.integers(0, 2**16)))
    return both_ways(*graph) if draw(st.booleans()) else graph
