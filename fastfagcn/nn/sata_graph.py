"""The graph that SATA is given, and the one that it learns."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.graph.conventions import Conventions, without_loops
from fastfagcn.graph.graph import Graph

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
    graph = Graph.by_conventions(edge_index, Conventions(direction=direction), num_nodes)
    sources, targets = without_loops(graph.edge_index)
    if graph.has_duplicates or len(sources) < graph.num_edges:
        keys = (targets * num_nodes + sources).unique()
        graph = Graph(torch.stack([keys % num_nodes, keys // num_nodes]), num_nodes, None, False, False)
    # The mark follows the graph through `to` and pickling, but not through a change of weights.
    vars(graph)["sata_direction"] = direction
    return graph


def draw_nodes(num_nodes: int, count: int, device: torch.device, at_random: bool) -> Tensor:
    """One node from each of `count` equal stretches of the ids. All nodes are equally likely.

    Where ids follow the classes, that varies less than a free draw does.
    """
    stretches = torch.arange(count, device=device)
    if at_random:
        offsets = torch.randint(num_nodes, (count,), device=device)
    else:  # Multiples of the golden ratio follow no period that the ids could have.
        offsets = stretches * 0x9E3779B1 % 2**32 * num_nodes // 2**32
    return (stretches * num_nodes + offsets) // count


def strongest_pairs(
    points: Tensor, graph: Graph, shift: float, count: int, sources: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Up to `count` pairs that are neither edges nor loops, with the largest positive p_i·p_j + shift.

    With `sources`, only pairs j→i are tried whose j is among them.
    """
    pairs = torch.empty((2, 0), dtype=torch.int64, device=points.device)
    best = points.new_empty(0)
    if count == 0:
        return pairs, best
    side = _TILE_SIDE.get(points.device.type, _TILE_SIDE["cpu"])
    nodes = torch.arange(len(points), device=points.device)
    sources = nodes if sources is None else sources.unique()
    tops, lefts = range(0, len(points), side), range(0, len(sources), side)
    # The edges and loops as columns and rows of the scores, grouped so that each tile finds its own at once.
    taken = torch.cat([graph.edge_index, nodes.expand(2, -1)], dim=1)
    taken[0] = torch.full_like(nodes, -1).index_copy_(0, sources, nodes[: len(sources)])[taken[0]]
    taken = taken[:, taken[0] >= 0]
    tile_of_pair = taken[1] // side * len(lefts) + taken[0] // side
    sizes = torch.bincount(tile_of_pair, minlength=len(tops) * len(lefts))
    taken_by_tile = iter(taken[:, tile_of_pair.argsort()].split(sizes.tolist(), dim=1))

    floor, keys = -shift, points[sources]
    for top in tops:
        for left in lefts:
            with torch.autocast(points.device.type, enabled=False):
                scores = points[top : top + side] @ keys[left : left + side].T
            columns, targets = next(taken_by_tile)
            scores[targets - top, columns - left] = -torch.inf
            # Once the list is full, few rows have a pair that can still enter it.
            rows = (scores.amax(dim=1) > floor).nonzero()[:, 0]
            if len(rows) == 0:
                continue
            candidates = scores[rows].flatten()
            values, places = candidates.topk(min(count, int((candidates > floor).sum())))
            found = torch.stack(
                [sources[left + places % scores.shape[1]], top + rows[places // scores.shape[1]]]
            )
            best, order = torch.cat([best, values]).sort(descending=True, stable=True)
            best, pairs = best[:count], torch.cat([pairs, found], dim=1)[:, order[:count]]
            if len(best) == count:
                floor = best[-1].item()
    return pairs, best + shift
