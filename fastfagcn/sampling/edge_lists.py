"""Sorts an edge list by target, a block at a time, into arrays that may lie in temporary files."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.host_memory import host_memory
from fastfagcn.kernels.native import extension
from fastfagcn.progress import counted
from fastfagcn.sampling.node_ids import checked_ids, running_total
from fastfagcn.sampling.rows import Rows
from fastfagcn.sampling.scratch import HOST, scratch_tensor

_BLOCK_EDGES = 1 << 18


class _Block(NamedTuple):
    """Some edges, with int32 ends that are known to be in range, and their place in the whole list."""

    sources: Tensor
    targets: Tensor
    place: slice


class EdgeWeights:
    """A private copy of the weights of a weighted graph, in the order of its edge list.

    Attributes:
        loops: with `self_loops`, the weight of each node's loop: that of its last given one, or 1.
        degrees: the sum of the weights into each node, in float64.
    """

    def __init__(self, edge_index: Tensor, num_nodes: int, edge_weight: Tensor, self_loops: bool) -> None:
        self.values = scratch_tensor(edge_weight.shape, accumulator_dtype(edge_weight.dtype))
        self.loops = self.values.new_full((num_nodes,), self_loops)
        self.degrees = torch.zeros(num_nodes, dtype=torch.float64, device=HOST)
        for block in _blocks(edge_index, num_nodes, "copying the weights"):
            weights = self.values[block.place].copy_(edge_weight[block.place])
            if self_loops:
                is_loop = block.sources == block.targets
                # Unlike torch, NumPy promises that the last of a repeated index wins.
                self.loops.numpy()[block.targets[is_loop].numpy()] = weights[is_loop].numpy()
                weights = weights.masked_fill(is_loop, 0)
            self.degrees.index_add_(0, block.targets, weights.double())
        self.degrees += self.loops


def undirected_rows(edge_index: Tensor, num_nodes: int) -> Rows:
    """Each node's neighbours in either direction, once, and without itself."""
    threads = torch.get_num_threads()
    listed = _counting_sort(edge_index, num_nodes, both_ways=True, keeps_loops=False, numbered=False)
    extension.drop_repeats(listed, num_nodes, threads)
    # Drawing whole rows closes the gaps that the repeats left.
    starts = running_total(listed.lengths)
    rows = Rows(starts, listed.lengths, scratch_tensor((int(starts[-1]),), torch.int32))
    extension.draw_neighbors(listed, None, 0, False, rows, threads)
    return rows


def directed_rows(edge_index: Tensor, num_nodes: int, *, drop_loops: bool, numbered: bool) -> Rows:
    """The sources of each node's incoming edges and, if `numbered`, those edges' places in the list."""
    return _counting_sort(
        edge_index, num_nodes, both_ways=False, keeps_loops=not drop_loops, numbered=numbered
    )


def _counting_sort(
    edge_index: Tensor, num_nodes: int, *, both_ways: bool, keeps_loops: bool, numbered: bool
) -> Rows:
    """Each row keeps the order of the list. The starts end with the total."""
    cursors, threads = torch.zeros(num_nodes, dtype=torch.int64, device=HOST), torch.get_num_threads()

    def place(
        purpose: str, first: int, last: int, neighbors: Tensor | None = None, edge_ids: Tensor | None = None
    ) -> None:
        """Advance the cursors of some rows past their entries, and store those in the given arrays."""
        for block in _blocks(edge_index, num_nodes, purpose):
            edges = block.sources, block.targets, block.place.start, both_ways, keeps_loops
            extension.place_ends(*edges, first, last, cursors, neighbors, edge_ids, threads)

    place("counting the edges", 0, num_nodes)
    starts, lengths = running_total(cursors), cursors.int()
    cursors.copy_(starts[:-1])
    total = int(starts[-1])
    arrays = [scratch_tensor((total,), torch.int32) for _ in range(1 + numbered)]
    # Writes land all over the rows of one pass, so those must fit in the page cache.
    marks = torch.arange(0, total, host_memory() // 2 // sum(array.itemsize for array in arrays), device=HOST)
    for first, last in pairwise(sorted({*torch.searchsorted(starts, marks).tolist(), num_nodes})):
        place("listing the neighbours", first, last, *arrays)
    return Rows(starts, lengths, *arrays)


def _blocks(edge_index: Tensor, num_nodes: int, purpose: str) -> Iterator[_Block]:
    for start in counted(range(0, edge_index.shape[1], _BLOCK_EDGES), purpose):
        place = slice(start, start + _BLOCK_EDGES)
        sources, targets = checked_ids("edge_index", edge_index[:, place], num_nodes)
        yield _Block(sources, targets, place)
