"""Sorts an edge list by target, a block at a time, into arrays that may lie in temporary files."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.host_memory import host_memory
from fastfagcn.kernels.native import extension
from fastfagcn.progress import counted
from fastfagcn.sampling.node_ids import checked_ids, running_total
from fastfagcn.sampling.scratch import HOST, scratch_tensor

_BLOCK_EDGES = 1 << 18


class Rows(NamedTuple):
    """Node i's incoming edges are `entries[starts[i]:starts[i + 1]]`. `starts` is int64, `entries` int32."""

    starts: Tensor
    entries: Tensor


class _Block(NamedTuple):
    """Some edges, with int32 ends that are known to be in range, and their place in the whole list."""

    sources: Tensor
    targets: Tensor
    place: slice


class EdgeWeights:
    """A private copy of the sources and weights of a weighted graph, in the order of its edge list.

    Attributes:
        loops: with `self_loops`, the weight of each node's loop: that of its last given one, or 1.
        degrees: the sum of the weights into each node, in float64.
    """

    def __init__(self, edge_index: Tensor, num_nodes: int, edge_weight: Tensor, self_loops: bool) -> None:
        self.sources = scratch_tensor(edge_weight.shape, torch.int32)
        self.values = scratch_tensor(edge_weight.shape, accumulator_dtype(edge_weight.dtype))
        self.loops = self.values.new_full((num_nodes,), self_loops)
        self.degrees = torch.zeros(num_nodes, dtype=torch.float64, device=HOST)
        for block in _blocks(edge_index, num_nodes, "copying the weights"):
            self.sources[block.place] = block.sources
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

    def place(block: _Block, rows: range, cursors: Tensor, entries: Tensor | None) -> None:
        extension.place_ends(block.sources, block.targets, rows.start, rows.stop, cursors, entries, threads)

    listed = _counting_sort(edge_index, num_nodes, place)
    degrees = torch.empty(num_nodes, dtype=torch.int32, device=HOST)
    extension.drop_repeats(listed.entries, listed.starts, degrees, threads)
    # Drawing whole rows closes the gaps that the repeats left.
    starts = running_total(degrees)
    neighbors = scratch_tensor((int(starts[-1]),), torch.int32)
    extension.draw_neighbors(listed.entries, listed.starts, degrees, None, 0, starts, neighbors, threads)
    return Rows(starts, neighbors)


def directed_rows(edge_index: Tensor, num_nodes: int, *, drop_loops: bool, numbered: bool) -> Rows:
    """The sources of each node's incoming edges or, if `numbered`, those edges' places in the list."""

    def place(block: _Block, rows: range, cursors: Tensor, entries: Tensor | None) -> None:
        is_kept = (block.targets >= rows.start) & (block.targets < rows.stop)
        if drop_loops:
            is_kept &= block.sources != block.targets
        kept = is_kept.nonzero().squeeze(1)
        targets = block.targets.index_select(0, kept)
        if entries is not None:
            targets, order = targets.sort(stable=True)
            kept, sizes = kept.index_select(0, order), targets.unique_consecutive(return_counts=True)[1]
            # An edge goes after those of its target in earlier blocks, and those before it in this one.
            before = torch.arange(len(kept), device=HOST) - running_total(sizes)[:-1].repeat_interleave(sizes)
            values = (kept + block.place.start).int() if numbered else block.sources.index_select(0, kept)
            entries.index_copy_(0, cursors.index_select(0, targets) + before, values)
        cursors.index_add_(0, targets, torch.ones_like(kept))

    return _counting_sort(edge_index, num_nodes, place)


def _counting_sort(
    edge_index: Tensor, num_nodes: int, place: Callable[[_Block, range, Tensor, Tensor | None], None]
) -> Rows:
    """`place` advances the cursors of some rows past a block's entries, and may store those."""
    counts = torch.zeros(num_nodes, dtype=torch.int64, device=HOST)
    for block in _blocks(edge_index, num_nodes, "counting the edges"):
        place(block, range(num_nodes), counts, None)
    starts = running_total(counts)
    cursors, entries = counts.copy_(starts[:-1]), scratch_tensor((int(starts[-1]),), torch.int32)
    # Writes land all over the rows of one pass, so those must fit in the page cache.
    marks = torch.arange(0, len(entries), host_memory() // 2 // entries.itemsize, device=HOST)
    for first, last in pairwise(sorted({*torch.searchsorted(starts, marks).tolist(), num_nodes})):
        for block in _blocks(edge_index, num_nodes, "listing the neighbours"):
            place(block, range(first, last), cursors, entries)
    return Rows(starts, entries)


def _blocks(edge_index: Tensor, num_nodes: int, purpose: str) -> Iterator[_Block]:
    for start in counted(range(0, edge_index.shape[1], _BLOCK_EDGES), purpose):
        place = slice(start, start + _BLOCK_EDGES)
        sources, targets = checked_ids("edge_index", edge_index[:, place], num_nodes)
        yield _Block(sources, targets, place)
