"""FAGCN's exact outputs, one layer and one block of nodes at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.checks import check_count
from fastfagcn.distributed.collectives import Peers
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.fagcn import FAGCN
from fastfagcn.sampling.feature_rows import FeatureRows
from fastfagcn.sampling.neighbor_lists import NeighborLists, checked_nodes, running_total
from fastfagcn.sampling.sampler import NeighborSampler, check_model, check_sampler
from fastfagcn.sampling.scratch import HOST, scratch_tensor

# A block reads or writes about this many numbers.
BLOCK_VALUES = 1 << 22
# Narrower rows count as this wide, since an edge's indices then take more memory than its row.
_MIN_WIDTH = 16


def layerwise_logits(
    model: FAGCN,
    x: Any,
    sampler: NeighborSampler,
    nodes: Tensor | None = None,
    *,
    batch_size: int | None = None,
    distributed: bool = False,
) -> Tensor:
    """What the model gives on the whole graph in evaluation mode, with one block at a time on its device.

    Nothing is sampled, and a layer is computed only where a later one reads it. Three (n, hidden) arrays and
    the result stay on the host, in temporary files if memory is short.

    Args:
        model: on any device.
        x: (n, F) features on the host, in any form that `NeighborLoader` takes.
        sampler: the graph.
        nodes: the nodes to classify, as ids or as a mask; by default all.
        batch_size: the most nodes in a block. With or without it, a block holds about 16 MiB of rows.
        distributed: divide the blocks among the ranks of the default process group. Each gets the result.

    Returns:
        A row of logits for each of `nodes`, on the CPU.

    >>> sampler = NeighborSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
    >>> layerwise_logits(FAGCN(8, 16, 3), torch.randn(4, 8), sampler).shape
    torch.Size([4, 3])
    """
    check_model(model)
    check_sampler(sampler)
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    features = FeatureRows.of(x, sampler.num_nodes)
    if nodes is None:
        nodes = torch.arange(sampler.num_nodes, dtype=torch.int32, device=HOST)
    nodes = checked_nodes("nodes", nodes, sampler.num_nodes)
    with torch.no_grad(), _evaluating(model):
        return _LayerwisePass(model, sampler._lists, batch_size, distributed).logits(features, nodes)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def _as_bytes(rows: Tensor) -> np.ndarray:
    return rows.view(torch.uint8).numpy()


class _LayerwisePass:
    def __init__(self, model: FAGCN, lists: NeighborLists, batch_size: int | None, distributed: bool) -> None:
        self._model, self._lists = model, lists
        weight = model.decoder.weight
        self._device, self._dtype = weight.device, weight.dtype
        if torch.is_autocast_enabled(self._device.type) and weight.dtype is not torch.float64:
            self._dtype = torch.get_autocast_dtype(self._device.type)
        self._peers = Peers(None, self._device) if distributed else None
        self._most_nodes = min(batch_size or BLOCK_VALUES, BLOCK_VALUES)
        self._most_edges = self._rows_of_width(max(model.hidden_channels, _MIN_WIDTH), BLOCK_VALUES)

    def logits(self, features: FeatureRows, nodes: Tensor) -> Tensor:
        model = self._model
        needed = [nodes]
        for _ in range(model.num_layers):
            needed.append(self._with_neighbors(needed[-1]))

        def embed(block: Tensor) -> Tensor:
            return model.embed(features.take(block).to(self._device))

        width = max(features.width, model.hidden_channels)
        h = h0 = self._fill_rows(embed, needed.pop().split(self._rows_of_width(width, self._most_nodes)))
        for layer in range(model.num_layers):
            h = self._fill_rows(partial(self._propagate, layer, h, h0), self._blocks(needed.pop()))
        del h0
        classes = model.decoder.out_features
        logits = scratch_tensor((len(nodes), classes), self._dtype)
        step = self._rows_of_width(max(classes, model.hidden_channels), BLOCK_VALUES)
        for block, out in zip(nodes.split(step), logits.split(step), strict=True):
            out.copy_(model.classify(self._rows(h, block)))
        return logits

    @staticmethod
    def _rows_of_width(width: int, most: int) -> int:
        return max(min(BLOCK_VALUES // width, most), 1)

    def _blocks(self, nodes: Tensor) -> list[Tensor]:
        """Cut the nodes into blocks of at most twice `_most_edges` edges. A hub gets a block to itself."""
        degrees = self._lists.degrees.index_select(0, nodes)
        load = running_total(degrees.add(1).clamp_(max=self._most_edges))
        marks = torch.arange(0, int(load[-1]), self._most_edges, device=HOST)
        hubs = (degrees > self._most_edges).nonzero().squeeze(1)
        cuts = torch.cat([torch.searchsorted(load, marks), hubs, hubs + 1]).tolist()
        bounds = sorted({*cuts, *range(0, len(nodes), self._most_nodes), len(nodes)})
        return [nodes[first:last] for first, last in pairwise(bounds)]

    def _is_hub(self, block: Tensor) -> bool:
        return int(self._lists.degrees[int(block[0])]) > self._most_edges

    def _with_neighbors(self, nodes: Tensor) -> Tensor:
        num_nodes = self._lists.num_nodes
        reached = torch.zeros(num_nodes, dtype=torch.bool, device=HOST)
        reached[nodes] = True
        seen = 0
        for block in self._blocks(nodes):
            neighbors = self._lists.of(int(block[0])) if self._is_hub(block) else self._lists.draw(block)[0]
            reached.numpy()[neighbors.numpy()] = True
            seen += len(neighbors)
            if seen > 4 * num_nodes:  # Nearly every node is reached by now, so taking all is quicker.
                reached.fill_(True)
                break
        return reached.nonzero().squeeze(1).int()

    def _fill_rows(self, compute: Callable[[Tensor], Tensor], blocks: Sequence[Tensor]) -> Tensor:
        """An (n, hidden) array that holds `compute(block)` in the rows of each block."""
        width, peers = self._model.hidden_channels, self._peers
        h = scratch_tensor((self._lists.num_nodes, width), self._dtype)
        rank, ranks = (0, 1) if peers is None else (peers.rank, peers.count)
        for first in range(0, len(blocks), ranks):
            turn = blocks[first : first + ranks]
            results = [
                compute(block).to(self._dtype)
                if sender == rank
                else torch.empty(len(block), width, dtype=self._dtype, device=self._device)
                for sender, block in enumerate(turn)
            ]
            for sender, (block, rows) in enumerate(zip(turn, results, strict=True)):
                if peers is not None:
                    peers.broadcast(rows, sender)
                # NumPy is quicker here, as it copies whole rows. It has no bfloat16, hence the bytes.
                _as_bytes(h)[block.numpy()] = _as_bytes(rows.cpu())
        return h

    def _rows(self, h: Tensor, nodes: Tensor) -> Tensor:
        return h.index_select(0, nodes).to(self._device)

    def _propagate(self, layer: int, h: Tensor, h0: Tensor, block: Tensor) -> Tensor:
        def gather(nodes: Tensor, graph: Graph, start: Tensor) -> Tensor:
            return self._model.propagate(layer, self._rows(h, nodes), start, graph.to(self._device))

        start = self._rows(h0, block)
        if not self._is_hub(block):
            return gather(*self._lists.hop(block), start)
        # The layer is a sum over edges, so a hub's edges can come a piece at a time.
        total = torch.zeros_like(start, dtype=torch.float64)
        for nodes, graph in self._lists.pieces(block, self._most_edges):
            total += gather(nodes, graph, start)
            start = torch.zeros_like(start)
        return total
