"""Divides the nodes among ranks, and picks out one rank's edges.

The edge list is only ever read a block at a time, so it may be a memory map larger than any rank's memory.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfagcn.graph.locality import community_order
from fastfagcn.graph.structure import MAX_SIZE
from fastfagcn.kernels.layout import Csr
from fastfagcn.progress import counted

_BLOCK_EDGES = 1 << 18
_MOST_SLOTS = 32  # as many neighbours as `community_order` looks at
_SOURCE_MIX, _TARGET_MIX = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)


class Partition(NamedTuple):
    """Rank r owns the nodes `order[bounds[r]:bounds[r + 1]]`, and `loads[r]` listed edges lead into them."""

    order: Tensor
    bounds: Tensor
    loads: Tensor

    @classmethod
    def empty(cls, num_nodes: int, num_ranks: int) -> "Partition":
        return cls(
            torch.empty(num_nodes, dtype=torch.int32),
            torch.empty(num_ranks + 1, dtype=torch.int64),
            torch.empty(num_ranks, dtype=torch.int64),
        )


class LocalEdges(NamedTuple):
    """The edges into a rank's nodes, and the positions in the order of their sources on other ranks.

    `edge_index` numbers the rank's own nodes first, and then those `wanted` sources.
    """

    edge_index: Tensor
    weights: Tensor | None
    wanted: Tensor


class EdgeList:
    """A (2, E) array of edges, and perhaps their weights.

    If `undirected`, there are no weights, each edge counts in both directions and once, and loops never.
    """

    def __init__(
        self, edge_index: np.ndarray, num_nodes: int, undirected: bool, weights: Tensor | None = None
    ) -> None:
        self._edge_index, self.num_nodes, self._undirected = edge_index, num_nodes, undirected
        self._weights = weights

    def checksum(self) -> int:
        checksum = 0
        for block in self._blocks("comparing the ranks' edges"):
            checksum = zlib.crc32(np.ascontiguousarray(block, np.int64).data, checksum)
        for weights in () if self._weights is None else self._weights.split(_BLOCK_EDGES):
            checksum = zlib.crc32(weights.double().contiguous().numpy(force=True).data, checksum)
        return checksum

    def partition(self, num_ranks: int, device: torch.device) -> Partition:
        """Cut the community order into stretches with equally many edges. A node counts as one more."""
        order = community_order(self._sample(device))
        order = torch.arange(self.num_nodes) if order is None else order.cpu()
        degrees = np.zeros(self.num_nodes, np.int64)
        for _, targets in self._edges(self._undirected, "counting the edges"):
            np.add.at(degrees, targets, 1)
        before = torch.nn.functional.pad(torch.from_numpy(degrees)[order].cumsum(0), (1, 0))
        work = before + torch.arange(len(before))
        bounds = torch.searchsorted(work, torch.arange(num_ranks + 1) * work[-1] // num_ranks)
        return Partition(order.int(), bounds, before[bounds].diff())

    def local_edges(self, partition: Partition, rank: int) -> LocalEdges:
        first, end = partition.bounds[rank : rank + 2].tolist()
        positions = np.empty(self.num_nodes, np.int32)
        positions[partition.order.numpy()] = np.arange(self.num_nodes, dtype=np.int32)
        is_own = (positions >= first) & (positions < end)
        pairs = self._pairs_into(is_own, positions, int(partition.loads[rank]))
        weights = self._weights_into(is_own)
        is_wanted = np.zeros(self.num_nodes, bool)
        is_wanted[pairs[:, 0]] = True
        is_wanted[first:end] = False
        wanted = np.flatnonzero(is_wanted)
        # The positions are no longer needed, so their memory holds each node's local number.
        numbers = positions
        numbers[first:end] = np.arange(end - first)
        numbers[wanted] = np.arange(len(wanted)) + (end - first)
        return LocalEdges(torch.from_numpy(numbers[pairs]).t(), weights, torch.from_numpy(wanted))

    def _weights_into(self, is_own: np.ndarray) -> Tensor | None:
        """The weights of the edges that `_pairs_into` lists."""
        if self._weights is None:
            return None
        kept = [self._weights[:0]]
        for number, (_, targets) in enumerate(self._blocks("picking this rank's weights")):
            block = self._weights[number * _BLOCK_EDGES : (number + 1) * _BLOCK_EDGES]
            kept.append(block[torch.from_numpy(is_own[targets])])
        return torch.cat(kept)

    def _pairs_into(self, is_own: np.ndarray, positions: np.ndarray, count: int) -> np.ndarray:
        """A row of positions (source, target) for each edge whose target `is_own`."""
        pairs, filled = np.empty((count, 2), np.int32), 0
        for edges in self._edges(self._undirected, "picking this rank's edges"):
            kept = positions[edges.compress(is_own[edges[1]], axis=1)].T
            pairs[filled : filled + len(kept)] = kept
            filled += len(kept)
        if not self._undirected:
            return pairs
        # Unlike np.unique, this sorts in place.
        keys = pairs.view(np.int64).ravel()
        keys.sort()
        is_new = np.ones(count, bool)
        np.not_equal(keys[1:], keys[:-1], out=is_new[1:])
        return keys[is_new].view(np.int32).reshape(-1, 2)

    def _sample(self, device: torch.device) -> Csr:
        """Some neighbours of each node, in memory that does not grow with the edges.

        A hash of its two ends sends each edge to one of its target's slots, and the last to arrive stays.
        """
        nodes, vacant = max(self.num_nodes, 1), self.num_nodes
        slots = max(min(4 * self._edge_index.shape[1] // nodes, _MOST_SLOTS, MAX_SIZE // nodes), 1)
        table = np.full((self.num_nodes, slots), vacant, np.int32)
        for edges in self._edges(both_ways=True, purpose="sampling the neighbours"):
            sources, targets = edges.astype(np.uint32)
            hashes = (sources * _SOURCE_MIX + targets * _TARGET_MIX) >> 16
            table.put(targets * slots + hashes % slots, sources)
        table.sort(axis=1)
        is_taken = table != vacant
        offsets = np.pad(is_taken.sum(axis=1).cumsum(dtype=np.int32), (1, 0))
        no_ids = np.empty(0, np.int32)
        return Csr(*(torch.from_numpy(array).to(device) for array in (offsets, table[is_taken], no_ids)))

    def _edges(self, both_ways: bool, purpose: str) -> Iterator[np.ndarray]:
        for block in self._blocks(purpose):
            if both_ways:
                block = block.compress(block[0] != block[1], axis=1)
                yield block[::-1]
            yield block

    def _blocks(self, purpose: str) -> Iterator[np.ndarray]:
        for start in counted(range(0, self._edge_index.shape[1], _BLOCK_EDGES), purpose):
            yield self._edge_index[:, start : start + _BLOCK_EDGES]
