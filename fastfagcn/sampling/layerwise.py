"""A model's exact outputs, one layer and one block of nodes at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.checks import check_count, check_matrix
from fastfagcn.distributed.collectives import Peers
from fastfagcn.nn.fagcn import FAGCN
from fastfagcn.nn.node_inputs import check_labels, embed_nodes
from fastfagcn.nn.steps import check_conventions, check_model, checked_layer
from fastfagcn.progress import counted
from fastfagcn.sampling.feature_rows import FeatureRows
from fastfagcn.sampling.neighbor_lists import Drawn, NeighborLists
from fastfagcn.sampling.node_ids import checked_nodes, running_total
from fastfagcn.sampling.sampler import NeighborSampler, check_sampler
from fastfagcn.sampling.scratch import HOST, scratch_tensor

# A block reads or writes about this many numbers.
BLOCK_VALUES = 1 << 22
# Narrower rows count as this wide, since an edge's indices then take more memory than its row.
_MIN_WIDTH = 16


def layerwise_logits(
    model: Any,
    x: Any,
    sampler: NeighborSampler,
    nodes: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
) -> Tensor:
    """What the model gives on the whole graph in evaluation mode, with one block at a time on its device.

    Nothing is sampled, and a layer is computed only where a later one reads it. Three (n, hidden) arrays and
    the result stay on the host, in temporary files if memory is short.

    Args:
        model: as for `SampledModel`, on any device.
        x: (n, F) features on the host, in any form that `NeighborLoader` takes.
        sampler: the graph.
        nodes: the nodes to classify, as ids or as a mask; by default all.
        labels: for a model that reads them, each node's class or -1, on the CPU.
        batch_size: the most nodes in a block. With or without it, a block holds about 16 MiB of rows,
            unless it is one node with more neighbours than that.
        distributed: divide the blocks among the ranks of the default process group. Each gets the result.

    Returns:
        A row of logits for each of `nodes`, on the CPU.

    >>> sampler = NeighborSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
    >>> layerwise_logits(FAGCN(8, 16, 3), torch.randn(4, 8), sampler).shape
    torch.Size([4, 3])
    """
    check_model(model)
    check_sampler(sampler)
    check_conventions("sampler", sampler._lists.conventions, model)
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    features = FeatureRows.of(x, sampler.num_nodes)
    if labels is not None:
        check_labels(model, labels, sampler.num_nodes, HOST)
    if nodes is None:
        nodes = torch.arange(sampler.num_nodes, dtype=torch.int32, device=HOST)
    nodes = checked_nodes("nodes", nodes, sampler.num_nodes)
    with torch.no_grad(), _evaluating(model):
        return _LayerwisePass(model, sampler._lists, batch_size, distributed).logits(features, labels, nodes)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])
        for module, was_training in modes.items():  # Some may have been frozen in evaluation mode.
            module.training = was_training


def _as_bytes(rows: Tensor) -> np.ndarray:
    return rows.flatten().view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize).numpy()


def _rows_in_block(*widths: int) -> int:
    return max(BLOCK_VALUES // max(*widths, _MIN_WIDTH), 1)


class _LayerwisePass:
    """Each step is first tried on one node, to learn the width and the dtype of its rows."""

    def __init__(self, model: Any, lists: NeighborLists, batch_size: int | None, distributed: bool) -> None:
        self._model, self._lists = model, lists
        self._device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), HOST)
        self._peers = Peers(None, self._device) if distributed else None
        self._most_nodes = min(batch_size or BLOCK_VALUES, BLOCK_VALUES)
        # FAGCN's layer is a sum over the edges, so a hub's may come a piece at a time. A softmax or an
        # activation, and so any layer that we do not know, needs all of them at once.
        is_fagcns = getattr(model.propagate, "__func__", None) is FAGCN.propagate
        self._splits_hubs = is_fagcns and not lists.conventions.self_loops

    def logits(self, features: FeatureRows, labels: Tensor | None, nodes: Tensor) -> Tensor:
        needed = [nodes]
        for _ in range(self._model.num_layers):
            needed.append(self._with_neighbors(needed[-1]))
        h = h0 = self._embed(features, labels, needed.pop())
        for layer in range(self._model.num_layers):
            h = self._propagate(layer, h, h0, needed.pop())
        del h0
        return self._classify(h, nodes)

    def _embed(self, features: FeatureRows, labels: Tensor | None, nodes: Tensor) -> Tensor:
        def embed(block: Tensor) -> Tensor:
            x, degrees = features.take(block).to(self._device), self._rows(self._lists.degrees, block)
            h0 = embed_nodes(self._model, x, degrees, None if labels is None else self._rows(labels, block))
            check_matrix("the result of model.embed", h0, len(block))
            return h0

        like = embed(nodes[:1])
        blocks = nodes.split(min(_rows_in_block(features.width, like.shape[1]), self._most_nodes))
        return self._fill_rows("embedding", embed, blocks, like)

    def _propagate(self, layer: int, h: Tensor, h0: Tensor, nodes: Tensor) -> Tensor:
        def gather(block: Tensor, drawn: Drawn, start: Tensor) -> Tensor:
            read, graph = self._lists.layer(block, drawn)
            return checked_layer(self._model, layer, self._rows(h, read), start, graph.to(self._device))

        def propagate(block: Tensor) -> Tensor:
            start = self._rows(h0, block)
            if not (self._splits_hubs and self._is_hub(block, most_edges)):
                return gather(block, self._lists.draw(block), start)
            total = torch.zeros_like(start, dtype=torch.float64)
            for piece in self._lists.pieces(block, most_edges):
                total += gather(block, piece, start)
                start = torch.zeros_like(start)
            return total

        like = gather(nodes[:1], self._lists.draw(nodes[:1], fanout=1), self._rows(h0, nodes[:1]))
        most_edges = _rows_in_block(h.shape[1], h0.shape[1], like.shape[1])
        name = f"layer {layer + 1} of {self._model.num_layers}"
        return self._fill_rows(name, propagate, self._blocks(nodes, most_edges), like)

    def _classify(self, h: Tensor, nodes: Tensor) -> Tensor:
        like = self._model.classify(self._rows(h, nodes[:1]))
        logits = scratch_tensor((len(nodes), *like.shape[1:]), like.dtype)
        step = _rows_in_block(h.shape[1], like.numel())
        for block, out in zip(counted(nodes.split(step), "classifying"), logits.split(step), strict=True):
            out.copy_(self._model.classify(self._rows(h, block)))
        return logits

    def _blocks(self, nodes: Tensor, most_edges: int) -> list[Tensor]:
        """Cut the nodes into blocks of at most twice `most_edges` edges. A hub gets a block to itself."""
        degrees = self._lists.degrees.index_select(0, nodes)
        load = running_total(degrees.add(1).clamp_(max=most_edges))
        marks = torch.arange(0, int(load[-1]), most_edges, device=HOST)
        hubs = (degrees > most_edges).nonzero().squeeze(1)
        cuts = torch.cat([torch.searchsorted(load, marks), hubs, hubs + 1]).tolist()
        bounds = sorted({*cuts, *range(0, len(nodes), self._most_nodes), len(nodes)})
        return [nodes[first:last] for first, last in pairwise(bounds)]

    def _is_hub(self, block: Tensor, most_edges: int) -> bool:
        return int(self._lists.degrees[int(block[0])]) > most_edges

    def _with_neighbors(self, nodes: Tensor) -> Tensor:
        lists, most_edges = self._lists, _rows_in_block(_MIN_WIDTH)
        reached = torch.zeros(lists.num_nodes, dtype=torch.bool, device=HOST)
        reached[nodes] = True
        if lists.degrees.index_select(0, nodes).sum() > 4 * lists.num_nodes:
            reached.fill_(True)  # So many edges reach nearly every node, and taking all is quicker.
        else:
            for block in counted(self._blocks(nodes, most_edges), "finding the neighbours"):
                is_hub = self._is_hub(block, most_edges)
                for drawn in lists.pieces(block, most_edges) if is_hub else [lists.draw(block)]:
                    reached.numpy()[drawn.sources.numpy()] = True
        return reached.nonzero().squeeze(1).int()

    def _fill_rows(
        self, name: str, compute: Callable[[Tensor], Tensor], blocks: Sequence[Tensor], like: Tensor
    ) -> Tensor:
        """An array of n rows like those of `like`, which holds `compute(block)` in the rows of each block."""
        width, peers = like.shape[1], self._peers
        h = scratch_tensor((self._lists.num_nodes, width), like.dtype)
        rank, ranks = (0, 1) if peers is None else (peers.rank, peers.count)
        for first in counted(range(0, len(blocks), ranks), name):
            turn = blocks[first : first + ranks]
            results = [
                compute(block).to(like.dtype).contiguous()
                if sender == rank
                else like.new_empty(len(block), width)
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
