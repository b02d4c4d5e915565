"""The graph that SATA is given, and the one that it learns."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import checked_edge_index
from fastfagcn.graph.graph import Graph

DIRECTIONS = ("source_to_target", "target_to_source", "undirected")
_TILE_SIDE = {"cpu": 1024, "cuda": 8192}


class LearnedGraph(NamedTuple):
    """A layer's weights before normalisation. Row 0 of an index is the node heard, row 1 the one that hears.

    Attributes:
        edge_index: (2, E), the edges of the prepared graph.
        kept_weight: (E,), from 0 for a pruned edge to 1 for one kept whole.
        added_edge_index: (2, A), pairs of distinct nodes that are not edges, strongest first.
        added_weight: (A,), all positive.
    """

    edge_index: Tensor
    kept_weight: Tensor
    added_edge_index: Tensor
    added_weight: Tensor


def prepare_graph(edge_index: Tensor, num_nodes: int, direction: str) -> Graph:
    """An unweighted graph without loops or repeated edges, marked with its direction."""
    edge_index = checked_edge_index(edge_index)
    if direction == "undirected":
        edge_index = Graph.undirected(edge_index, num_nodes).edge_index
    elif direction == "target_to_source":
        edge_index = edge_index.flip(0)
    # Building first checks the indices, those of the loops too.
    graph = Graph(edge_index, num_nodes, self_loops=False, normalize=False)
    is_loop = edge_index[0] == edge_index[1]
    if graph.has_duplicates or is_loop.any():
        sources, targets = graph.edge_index[:, ~is_loop]
        keys = (targets * num_nodes + sources).unique()
        graph = Graph(torch.stack([keys % num_nodes, keys // num_nodes]), num_nodes, None, False, False)
    # The mark follows the graph through `to` and pickling, but not through a change of weights.
    vars(graph)["sata_direction"] = direction
    return graph


def strongest_pairs(points: Tensor, graph: Graph, shift: float, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` pairs that are neither edges nor loops, with the largest positive p_i·p_j + shift."""
    pairs = torch.empty((2, 0), dtype=torch.int64, device=points.device)
    best = points.new_empty(0)
    if count == 0:
        return pairs, best
    side = _TILE_SIDE.get(points.device.type, _TILE_SIDE["cpu"])
    starts = range(0, len(points), side)
    # Edges are grouped by tile, so that each tile finds its own at once.
    edge_index = graph.edge_index
    tile_of_edge = edge_index[1] // side * len(starts) + edge_index[0] // side
    sizes = torch.bincount(tile_of_edge, minlength=len(starts) ** 2)
    tile_edges = iter(edge_index[:, tile_of_edge.argsort()].split(sizes.tolist(), dim=1))

    floor = -shift
    for top in starts:
        for left in starts:
            with torch.autocast(points.device.type, enabled=False):
                scores = points[top : top + side] @ points[left : left + side].T
            sources, targets = next(tile_edges)
            scores[targets - top, sources - left] = -torch.inf
            if top == left:
                scores.fill_diagonal_(-torch.inf)
            # Once the list is full, few rows have a pair that can still enter it.
            rows = (scores.amax(dim=1) > floor).nonzero()[:, 0]
            if len(rows) == 0:
                continue
            candidates = scores[rows].flatten()
            values, places = candidates.topk(min(count, int((candidates > floor).sum())))
            found = torch.stack([left + places % scores.shape[1], top + rows[places // scores.shape[1]]])
            best, order = torch.cat([best, values]).sort(descending=True, stable=True)
            best, pairs = best[:count], torch.cat([pairs, found], dim=1)[:, order[:count]]
            if len(best) == count:
                floor = best[-1].item()
    return pairs, best + shift
