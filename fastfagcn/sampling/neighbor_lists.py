"""Each node's neighbours, on the host. This is the only file that calls csrc/cpu/sampler.cpp.

A `Graph` needs 16 bytes an edge to build, all in memory. These lists keep 4, and may lie in a file.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from fastfagcn.checks import check_count, check_dense, checked_edge_index
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import MAX_SIZE, Structure, ordinary_tensors
from fastfagcn.host_memory import host_memory
from fastfagcn.kernels.layout import Csr
from fastfagcn.kernels.native import extension
from fastfagcn.kernels.sort_edges import SortedEdges, new_csr
from fastfagcn.sampling.scratch import HOST, scratch_tensor

_BLOCK_EDGES = 1 << 18


def checked_ids(name: str, ids: Tensor, num_nodes: int) -> Tensor:
    """A private int32 copy on the host, which native code may trust."""
    if ids.numel():
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= num_nodes:
            value = lowest if lowest < 0 else highest
            raise IndexError(f"{name} holds {value}, which is out of range for {num_nodes} nodes")
    return torch.empty(ids.shape, dtype=torch.int32, device=HOST).copy_(ids)  # `to` would keep PyG's `Index`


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
        edge_index = checked_edge_index(edge_index)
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
            self.neighbors, self.starts, self.degrees, None, 0, starts, neighbors, torch.get_num_threads()
        )
        self.starts, self.neighbors = starts, neighbors

    def of(self, node: int) -> Tensor:
        return self.neighbors[int(self.starts[node]) : int(self.starts[node + 1])]

    def draw(self, nodes: Tensor, fanout: int = -1, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Up to `fanout` neighbours of each node, one node after another, and the offsets between them."""
        degrees = self.degrees.index_select(0, nodes)
        slots = running_total(degrees if fanout < 0 else degrees.clamp(max=min(fanout, MAX_SIZE)))
        if (total := int(slots[-1])) + len(nodes) > MAX_SIZE:
            raise ValueError(f"the sample would have {total:,} edges; use a smaller batch or fanout")
        drawn, starts = nodes.new_empty(total), self.starts.index_select(0, nodes)
        extension.draw_neighbors(
            self.neighbors, starts, degrees, nodes, seed, slots, drawn, torch.get_num_threads()
        )
        return drawn, slots.int()

    def hop(self, targets: Tensor, fanout: int = -1, seed: int = 0) -> tuple[Tensor, Graph]:
        """The nodes and the graph of one layer, weighted so that its sums are unbiased."""
        sources, offsets = self.draw(targets, fanout, seed)
        boost = self.degrees.index_select(0, targets).double() / offsets.diff().clamp_(min=1)
        return self._relabel(targets, sources, offsets, boost)

    def pieces(self, target: Tensor, size: int) -> Iterator[tuple[Tensor, Graph]]:
        """Like `hop` with all neighbours of one target, but `size` of them at a time."""
        for sources in self.of(int(target)).split(size):
            yield self._relabel(target, sources.clone(), target.new_tensor([0, len(sources)]), 1.0)

    def _relabel(
        self, targets: Tensor, sources: Tensor, offsets: Tensor, boost: Tensor | float
    ) -> tuple[Tensor, Graph]:
        """The targets followed by the new sources, and the graph on those nodes. It overwrites `sources`."""
        nodes = targets.new_empty(len(targets) + min(len(sources), self.num_nodes))
        nodes[: len(targets)] = targets
        nodes = nodes[: extension.relabel(sources, nodes, len(targets))]
        scale = self.degrees.index_select(0, nodes).clamp_(min=1).double().rsqrt_()
        graph = _graph_of_rows(offsets, sources, len(nodes))
        return nodes, graph.with_scales(scale[: len(targets)] * boost, scale)


def _graph_of_rows(offsets: Tensor, sources: Tensor, num_nodes: int) -> Graph:
    """From CSR with no repeats. Transposing twice sorts it, much sooner than `Graph` sorts an edge list."""
    with ordinary_tensors():
        outgoing, incoming = (new_csr(rows, len(sources), HOST) for rows in (num_nodes, len(offsets) - 1))
        no_ids = sources.new_empty(0)  # The edges are numbered in their order.
        longest_outgoing = extension.transpose(Csr(offsets, sources, no_ids), outgoing)
        longest_incoming = extension.transpose(outgoing, incoming)
        edges = SortedEdges(incoming, outgoing, longest_incoming, longest_outgoing, False, False)
        return Graph.of_structure(Structure(edges))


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
