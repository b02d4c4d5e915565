"""Samples of the neighbourhoods of a few nodes, and FAGCN on such a sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fastfagcn.checks import check_count
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.movable import Device, Movable
from fastfagcn.nn.fagcn import FAGCN
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.sampling.neighbor_lists import NeighborLists, checked_nodes

# Each hop's seed is this far from the last. A loader's steps have consecutive seeds, which must not collide.
_HOP_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True, eq=False)
class MiniBatch(Movable):
    """Some nodes to classify, the seeds, with all that a model reads to do so.

    Attributes:
        nodes: int64 ids in the whole graph, seeds first. The graphs number nodes by their position here.
        graphs: one for each layer, first layer first. The targets of each are the nodes of the next, and
            those of the last are the seeds.
        x: the features of `nodes`, if the batch comes from a loader that has them.
        share: this batch's part of the seeds of its step, which is below 1 if ranks divide the step.
    """

    nodes: Tensor
    graphs: tuple[Graph, ...]
    x: Tensor | SparseFeatures | None = None
    share: float = 1.0

    @property
    def seeds(self) -> Tensor:
        return self.nodes[: self.graphs[-1].num_targets]

    def to(self, device: Device, non_blocking: bool = False) -> MiniBatch:
        x = None if self.x is None else self.x.to(device, non_blocking=non_blocking)
        graphs = tuple(graph.to(device) for graph in self.graphs)
        return replace(self, nodes=self.nodes.to(device, non_blocking=non_blocking), graphs=graphs, x=x)


class NeighborSampler:
    """Holds a graph on the host in FAGCN's conventions (undirected, no duplicates or loops), and samples it.

    A node i of degree d_i gets k_i = min(d_i, fanout) of its neighbours, uniformly and without replacement.
    The edge j→i then weighs (d_i / k_i) / √(d_i d_j), with the whole graph's degrees, so that the expected
    sum over a sample is the sum over all neighbours.

    Args:
        edge_index: as for `Graph`. It is read a block at a time, and may be memory-mapped.
        num_nodes: the number of nodes.

    >>> sampler = NeighborSampler(torch.tensor([[0, 0, 0, 0], [1, 2, 3, 4]]), 5)
    >>> batch = sampler.sample(torch.tensor([0]), [2], seed=1)
    >>> len(batch.nodes), batch.graphs[0].edge_weight.tolist()
    (3, [1.0, 1.0])
    """

    def __init__(self, edge_index: Tensor, num_nodes: int) -> None:
        self._lists = NeighborLists(edge_index, num_nodes)

    @property
    def num_nodes(self) -> int:
        return self._lists.num_nodes

    @property
    def num_edges(self) -> int:
        """Directed edges, two for each pair of neighbours."""
        return len(self._lists.neighbors)

    def sample(self, seeds: Tensor, fanout: Sequence[int], *, seed: int | None = None) -> MiniBatch:
        """Sample for a model of `len(fanout)` layers. Several threads may call this at once.

        Args:
            seeds: the nodes to classify, as ids or as a mask.
            fanout: how many neighbours each node gets, from the seeds outwards; -1 takes all.
            seed: by default drawn from torch's generator. A node's neighbours in a hop depend on this
                alone: not on the other seeds, nor on the number of threads.
        """
        nodes, fanout = checked_nodes("seeds", seeds, self.num_nodes), checked_fanout(fanout)
        seed = draw_seed() if seed is None else seed
        check_count("seed", seed)
        graphs = []
        for hop, most in enumerate(fanout):
            nodes, graph = self._lists.hop(nodes, most, (int(seed) + hop * _HOP_STRIDE) % 2**64)
            graphs.append(graph)
        return MiniBatch(nodes.long(), tuple(reversed(graphs)))

    def __repr__(self) -> str:
        return f"NeighborSampler(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


class SampledFAGCN(nn.Module):
    """Runs a `FAGCN`, whose weights it shares, on a `MiniBatch`. It may go inside `DistributedDataParallel`.

    >>> sampler = NeighborSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
    >>> batch, x = sampler.sample(torch.tensor([3, 1]), [15, 10]), torch.randn(4, 8)
    >>> SampledFAGCN(FAGCN(8, 16, 3))(batch, x[batch.nodes]).shape
    torch.Size([2, 3])
    """

    def __init__(self, model: FAGCN) -> None:
        super().__init__()
        check_model(model)
        self.model = model

    def forward(self, batch: MiniBatch, x: Tensor | SparseFeatures | None = None) -> Tensor:
        """The seeds' logits. `x` has a row for each of `batch.nodes`, and defaults to `batch.x`."""
        if not isinstance(batch, MiniBatch):
            raise TypeError(f"batch must be a MiniBatch, got {type(batch).__name__}")
        model, x = self.model, batch.x if x is None else x
        if len(batch.graphs) != model.num_layers:
            raise ValueError(
                f"batch was sampled for {len(batch.graphs)} layers, but the model has {model.num_layers}: "
                "fanout needs one number for each"
            )
        if x is None or x.shape[0] != len(batch.nodes):
            found = "none" if x is None else f"{x.shape[0]} rows"
            raise ValueError(f"x must hold the features of the {len(batch.nodes)} batch.nodes, got {found}")
        h = h0 = model.embed(x)
        for layer, graph in enumerate(batch.graphs):
            h0 = h0[: graph.num_targets]
            h = model.propagate(layer, h, h0, graph)
        return model.classify(h)


def check_model(model: object) -> None:
    if not isinstance(model, FAGCN):
        raise TypeError(f"model must be a FAGCN, got {type(model).__name__}")


def check_sampler(sampler: object) -> None:
    if not isinstance(sampler, NeighborSampler):
        raise TypeError(f"sampler must be a NeighborSampler, got {type(sampler).__name__}")


def checked_fanout(fanout: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(fanout, list | tuple) or not fanout:
        raise TypeError(f"fanout must list one number for each layer, got {fanout!r}")
    for count in fanout:
        check_count("fanout", count, -1)
    if 0 in fanout:
        raise ValueError(f"fanout must list positive numbers or -1, got {fanout!r}")
    return tuple(map(int, fanout))


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
