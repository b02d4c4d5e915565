"""Samples of the neighbourhoods of a few nodes, and a model on such a sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastfagcn.checks import check_count, check_dense, checked_edge_index
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.movable import Device, Movable, move
from fastfagcn.graph.structure import MAX_SIZE
from fastfagcn.graph.weighting import Normalization, checked_normalization
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.node_inputs import HIDDEN, check_labels, embed_nodes
from fastfagcn.nn.steps import (
    Conventions,
    check_constant_weights,
    check_conventions,
    check_model,
    checked_layer,
    run_layers,
)
from fastfagcn.sampling.neighbor_lists import NeighborLists
from fastfagcn.sampling.node_ids import checked_nodes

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
        conventions: the sampler's `self_loops` and `normalize`.
        degrees: how many edges lead into each of `nodes` in the whole graph, without added loops.
    """

    nodes: Tensor
    graphs: tuple[Graph, ...]
    x: Tensor | SparseFeatures | None = None
    share: float = 1.0
    conventions: Conventions | None = None
    degrees: Tensor | None = None
    # Once `nodes` has left the host, the copy that stayed behind. Fetching it back would wait for the device.
    _nodes_on_host: Tensor | None = field(default=None, repr=False)

    @property
    def seeds(self) -> Tensor:
        return self.nodes[: self.graphs[-1].num_targets]

    def of_nodes(self, values: Tensor) -> Tensor:
        """`values[nodes]` on the batch's device, without waiting for it. `values` may be on the host."""
        return self._rows_of(values, len(self.nodes))

    def of_seeds(self, values: Tensor) -> Tensor:
        """Like `of_nodes`, for the seeds alone."""
        return self._rows_of(values, self.graphs[-1].num_targets)

    def _rows_of(self, values: Tensor, count: int) -> Tensor:
        check_dense("values", values)
        nodes = self._nodes_on_host if values.is_cpu and self._nodes_on_host is not None else self.nodes
        return move(values[nodes[:count].to(values.device)], self.nodes.device, non_blocking=True)

    def to(self, device: Device, non_blocking: bool = False) -> MiniBatch:
        """This batch on `device`. With `non_blocking`, the host does not wait for a copy to a GPU."""

        def moved(part: Any) -> Any:
            if isinstance(part, Tensor):
                return move(part, device, non_blocking)
            return None if part is None else part.to(device, non_blocking)

        return replace(
            self,
            nodes=moved(self.nodes),
            graphs=tuple(map(moved, self.graphs)),
            x=moved(self.x),
            degrees=moved(self.degrees),
            _nodes_on_host=self.nodes if self.nodes.is_cpu else self._nodes_on_host,
        )


class NeighborSampler:
    """Holds a graph on the host and samples it, by default in FAGCN's conventions.

    A node with d incoming edges gets k = min(d, fanout) of them, uniformly and without replacement, and
    always the loop that `self_loops` gives it. Edges keep the weights that they have in the whole graph.

    Args:
        edge_index: as for `Graph`. It is read a block at a time, and may be memory-mapped.
        num_nodes: the number of nodes.
        edge_weight: constants of shape (E,), for a `directed` graph.
        directed: take the edges as `Graph` does. Otherwise each counts in both directions and once, and given
            loops are dropped.
        self_loops, normalize: as for `Graph`. GCN needs `self_loops=True`, and GAT `normalize=False` too.
        rescale: multiply the drawn edges' weights by d / k, so that a sum over them is unbiased. That is
            wrong for a softmax, which sums to 1 over the sample, so the default is `bool(normalize)`.

    >>> sampler = NeighborSampler(torch.tensor([[0, 0, 0, 0], [1, 2, 3, 4]]), 5)
    >>> batch = sampler.sample(torch.tensor([0]), [2], seed=1)
    >>> len(batch.nodes), batch.graphs[0].edge_weight.tolist()
    (3, [1.0, 1.0])
    """

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None = None,
        *,
        directed: bool = False,
        self_loops: bool = False,
        normalize: Normalization = True,
        rescale: bool | None = None,
    ) -> None:
        edge_index = checked_edge_index(edge_index)
        check_count("num_nodes", num_nodes)
        if num_nodes > MAX_SIZE:
            raise ValueError(f"num_nodes is {num_nodes:,}, but a sampler holds at most {MAX_SIZE:,} nodes")
        if directed and edge_index.shape[1] > MAX_SIZE:
            raise ValueError(
                f"edge_index has {edge_index.shape[1]:,} edges, but with directed=True at most {MAX_SIZE:,}"
            )
        conventions = Conventions(bool(self_loops), checked_normalization(normalize))
        if edge_weight is not None:
            if not directed:
                raise ValueError(
                    "edge_weight needs directed=True; list an undirected edge in both directions"
                )
            check_constant_weights(edge_weight, edge_index, normalize)
        rescale = bool(normalize if rescale is None else rescale)
        self._lists = NeighborLists(
            edge_index, int(num_nodes), edge_weight, conventions, directed=bool(directed), rescale=rescale
        )

    @property
    def num_nodes(self) -> int:
        return self._lists.num_nodes

    @property
    def num_edges(self) -> int:
        """Directed edges, added loops included. An undirected edge counts twice."""
        return self._lists.num_edges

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
        conventions, degrees = self._lists.conventions, self._lists.degrees.index_select(0, nodes)
        return MiniBatch(nodes.long(), tuple(reversed(graphs)), conventions=conventions, degrees=degrees)

    def __repr__(self) -> str:
        return f"NeighborSampler(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


class SampledModel(nn.Module):
    """Runs a model, whose weights it shares, on a `MiniBatch`. It may go inside `DistributedDataParallel`.

    The model is any module with `num_layers` and the steps `embed`, `propagate` and `classify`.

    >>> from fastfagcn import FAGCN
    >>> sampler = NeighborSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
    >>> batch, x = sampler.sample(torch.tensor([3, 1]), [15, 10]), torch.randn(4, 8)
    >>> SampledModel(FAGCN(8, 16, 3))(batch, x[batch.nodes]).shape
    torch.Size([2, 3])
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        check_model(model)
        self.model = model

    def forward(
        self, batch: MiniBatch, x: Tensor | SparseFeatures | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """The seeds' logits. `x` has a row for each of `batch.nodes`, and defaults to `batch.x`.

        `labels`, for a model that reads them, has the class of each of `batch.nodes`, or -1 where it is not
        to be known. The seeds' own are always hidden.
        """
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
        if batch.conventions is not None:
            check_conventions("the batch's sampler", batch.conventions, model)
        if labels is not None:
            check_labels(model, labels, len(batch.nodes), x.device)
            labels = labels.clone()
            labels[: len(batch.seeds)] = HIDDEN
        h0 = embed_nodes(model, x, batch.degrees, labels)
        return model.classify(run_layers(partial(checked_layer, model), h0, batch.graphs))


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
