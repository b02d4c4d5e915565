"""Each node's neighbours, on the host. This is the only file that calls csrc/cpu/sampler.cpp.

A `Graph` needs 16 bytes an edge to build, all in memory. These lists keep 4, and may lie in a file.
"""

from itertools import pairwise

import torch
from torch import Tensor

from fastfagcn.checks import check_count, check_dense, check_edge_index
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import MAX_SIZE
from fastfagcn.graph.weighting import inverse_sqrt
from fastfagcn.kernels.native import extension
from fastfagcn.training.sampling.scratch import HOST, host_memory, scratch_tensor

_BLOCK_EDGES = 1 << 18


def checked_ids(name: str, ids: Tensor, num_nodes: int) -> Tensor:
    """A private int32 copy on the host, which native code may trust."""
    if ids.numel():
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= num_nodes:
            value = lowest if lowest < 0 else highest
            raise IndexError(f"{name} holds {value}, which is out of range for {num_nodes} nodes")
    return ids.to(HOST, torch.int32, copy=True, memory_format=torch.contiguous_format)


def checked_nodes(name: str, nodes: Tensor, num_nodes: int) -> Tensor:
    """Like `checked_ids`, for a list of nodes or a mask over all of them."""
    check_dense(name, nodes)
    if nodes.dtype not in (torch.int64, torch.int32, torch.bool):
        raise TypeError(f"{name} must be int64, int32 or a bool mask, got {nodes.dtype}")
    is_mask = nodes.dtype is torch.bool
    if nodes.dim() != 1 or (is_mask and len(nodes) != num_nodes):
        raise ValueError(
            f"{name} must have shape ({num_nodes if is_mask else 'k'},), got {tuple(nodes.shape)}"
        )
    return checked_ids(name, nodes.nonzero().squeeze(1) if is_mask else nodes, num_nodes)


def running_total(counts: Tensor) -> Tensor:
    """int64 sums of the first 0, 1, ..., len(counts) counts."""
    totals = counts.new_zeros(len(counts) + 1, dtype=torch.int64)
    totals[1:] = counts
    return totals.cumsum_(0)


class NeighborLists:
    """The graph made undirected, with no duplicates or loops. Methods take nodes from `checked_ids`."""

    def __init__(self, edge_index: Tensor, num_nodes: int) -> None:
        check_edge_index(edge_index)
        check_count("num_nodes", num_nodes)
        if num_nodes > MAX_SIZE:
            raise ValueError(f"num_nodes is {num_nodes:,}, but a sampler holds at most {MAX_SIZE:,} nodes")
        self.num_nodes = int(num_nodes)
        self.starts, self.neighbors = _list_both_ends(edge_index, self.num_nodes)
        self.degrees = torch.empty(self.num_nodes, dtype=torch.int32, device=HOST)
        extension.drop_repeats(self.neighbors, self.starts, self.degrees, torch.get_num_threads())
        # Drawing whole rows closes the gaps that the repeats left.
        starts = running_total(self.degrees)
        neighbors = scratch_tensor((int(starts[-1]),), torch.int32)
        extension.draw_neighbors(
            self.neighbors,
            self.starts,
            self.degrees,
            None,
            0,
            starts,
            neighbors,
            None,
            torch.get_num_threads(),
        )
        self.starts, self.neighbors = starts, neighbors

    def of(self, node: int) -> Tensor:
        return self.neighbors[int(self.starts[node]) : int(self.starts[node + 1])]

    def draw(self, nodes: Tensor, fanout: int = -1, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Up to `fanout` edges into each node, as (neighbour, position in `nodes`), and how many each got."""
        degrees = self.degrees.index_select(0, nodes)
        counts = degrees if fanout < 0 else degrees.clamp(max=min(fanout, MAX_SIZE))
        slots = running_total(counts)
        if (total := int(slots[-1])) + len(nodes) > MAX_SIZE:
            raise ValueError(f"the sample would have {total:,} edges; use a smaller batch or fanout")
        edges, starts = nodes.new_empty(2, total), self.starts.index_select(0, nodes)
        extension.draw_neighbors(
            self.neighbors, starts, degrees, nodes, seed, slots, edges[0], edges[1], torch.get_num_threads()
        )
        return edges, counts

    def hop(self, targets: Tensor, fanout: int = -1, seed: int = 0) -> tuple[Tensor, Graph]:
        """The nodes and the graph of one layer, weighted so that its sums are unbiased."""
        edges, counts = self.draw(targets, fanout, seed)
        boost = self.degrees.index_select(0, targets).double() / counts.clamp(min=1)
        return self.relabel(edges, targets, boost)

    def relabel(self, edges: Tensor, targets: Tensor, boost: Tensor | float = 1.0) -> tuple[Tensor, Graph]:
        """The targets followed by the new sources of drawn edges, and the edges as a graph on those nodes."""
        nodes = targets.new_empty(len(targets) + min(edges.shape[1], self.num_nodes))
        nodes[: len(targets)] = targets
        nodes = nodes[: extension.relabel(edges[0], nodes, len(targets))]
        graph = Graph(edges, len(nodes), self_loops=False, normalize=False, num_targets=len(targets))
        scale = inverse_sqrt(self.degrees.index_select(0, nodes).double())
        return nodes, graph.with_scales(scale[: len(targets)] * boost, scale)


def _list_both_ends(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """CSR of the edges and their reverses, repeats included, by a counting sort."""

    def place(first: int, last: int, cursors: Tensor, neighbors: Tensor | None) -> None:
        for block in edge_index.split(_BLOCK_EDGES, 1):
            sources, targets = checked_ids("edge_index", block, num_nodes)
            extension.place_ends(sources, targets, first, last, cursors, neighbors, torch.get_num_threads())

    counts = torch.zeros(num_nodes, dtype=torch.int64, device=HOST)
    place(0, num_nodes, counts, None)
    starts = running_total(counts)
    cursors, neighbors = counts.copy_(starts[:-1]), scratch_tensor((int(starts[-1]),), torch.int32)
    # Writes land all over the rows of one pass, so those must fit in the page cache.
    marks = torch.arange(0, len(neighbors), host_memory() // 2 // neighbors.itemsize, device=HOST)
    for first, last in pairwise(sorted({*torch.searchsorted(starts, marks).tolist(), num_nodes})):
        place(first, last, cursors, neighbors)
    return starts, neighbors
