"""The sampler behind `fastfagcn.loader`: one subgraph for all layers, in PyG's form.

`NeighborSampler` draws anew for every node in every layer. PyG draws once for each node, in the hop after
the one that found it, so the nodes and the edges of a subgraph are both in the order of the hops.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    NegativeSampling,
    NodeSamplerInput,
    NumNeighbors,
    SamplerOutput,
)
from torch_geometric.typing import SparseTensor

from fastfagcn.checks import check_count, checked_edge_index
from fastfagcn.graph.structure import MAX_SIZE
from fastfagcn.sampling.edge_lists import directed_rows
from fastfagcn.sampling.node_ids import checked_ids, running_total
from fastfagcn.sampling.rows import Rows, relabel
from fastfagcn.sampling.sampler import draw_seed
from fastfagcn.sampling.scratch import HOST

SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
# An induced subgraph is picked from all edges into its nodes, about this many at a time.
_BLOCK_EDGES = 1 << 20


class SubgraphSampler(BaseSampler):
    """Samples a homogeneous `Data` as PyG's `NeighborSampler` does. Edge ids are those of `data`."""

    def __init__(
        self, data: Data, num_neighbors: Any, replace: bool = False, subgraph_type: Any = "directional"
    ) -> None:
        self.num_neighbors, self.replace = _checked_num_neighbors(num_neighbors), bool(replace)
        self.subgraph_type = getattr(subgraph_type, "value", subgraph_type)  # PyG also has an enum of them.
        if self.subgraph_type not in SUBGRAPH_TYPES:
            raise ValueError(f"subgraph_type must be one of {SUBGRAPH_TYPES}, got {subgraph_type!r}")
        self.exclude_target_edges = False
        edge_index, self.num_nodes = _edges_of(data), data.num_nodes
        if max(self.num_nodes, edge_index.shape[1]) > MAX_SIZE:
            raise ValueError(
                f"data has {self.num_nodes:,} nodes and {edge_index.shape[1]:,} edges, "
                f"but a loader holds at most {MAX_SIZE:,} of each"
            )
        self._rows = directed_rows(edge_index, self.num_nodes, drop_loops=False, numbered=True)

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> SamplerOutput:
        subgraph = self._sample(checked_ids("input_nodes", index.node, self.num_nodes))
        subgraph.metadata = (index.input_id, None)
        return subgraph

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> SamplerOutput:
        sources, targets, labels, count = index.row, index.col, index.label, index.row.numel()
        if neg_sampling is not None:
            negatives = math.ceil(count * neg_sampling.amount)
            if neg_sampling.is_binary():
                negative_sources = neg_sampling.sample(negatives, "src", self.num_nodes).cpu()
                labels = torch.ones(count, device=HOST) if labels is None else labels
                labels = torch.cat([labels, labels.new_zeros(negatives, *labels.shape[1:])])
            else:
                negative_sources = sources.repeat_interleave(neg_sampling.amount)
            sources = torch.cat([sources, negative_sources])
            targets = torch.cat([targets, neg_sampling.sample(negatives, "dst", self.num_nodes).cpu()])
        ends = checked_ids("edge_label_index", torch.stack([sources, targets]), self.num_nodes)
        seeds, pairs = ends.unique(return_inverse=True)
        # A negative pair that happens to be an edge is hidden too, or having an edge would mark a negative.
        hidden = (pairs.flatten(), ends.flip(0).flatten()) if self.exclude_target_edges else None
        subgraph = self._sample(seeds, hidden)
        if neg_sampling is None or neg_sampling.is_binary():
            subgraph.metadata = (index.input_id, pairs, labels, None)
        else:
            negative_targets = pairs[1, count:].view(count, neg_sampling.amount).squeeze(-1)
            subgraph.metadata = (index.input_id, pairs[0, :count], pairs[1, :count], negative_targets, None)
        return subgraph

    def _sample(self, seeds: Tensor, hidden: tuple[Tensor, Tensor] | None = None) -> SamplerOutput:
        """The subgraph around int32 `seeds`.

        `hidden` lists edges to sample as if they did not exist: the position of each one's target among the
        seeds, and the id of its source.
        """
        nodes, node_counts, seed = seeds, [seeds.numel()], draw_seed()
        hops: list[Rows] = []
        first = 0  # the first node that has not been given neighbours
        for hop, fanout in enumerate(self.num_neighbors or [0]):  # With no hop, an empty one gives no edges.
            rows = self._rows.select(nodes[first:])
            if hidden is not None and hop == 0:  # No later hop draws for a seed.
                rows = rows.without(*hidden)
            hops.append(rows.draw(fanout, seed + hop, replace=self.replace))
            first, nodes = nodes.numel(), relabel(hops[-1].neighbors, nodes, self.num_nodes)
            node_counts.append(nodes.numel() - first)
        if self.subgraph_type == "induced":
            return SamplerOutput(nodes.long(), *self._edges_among(nodes, hidden))
        subgraph = SamplerOutput(nodes.long(), *_listed(hops))
        if self.subgraph_type == "bidirectional":
            return subgraph.to_bidirectional()
        depth = len(self.num_neighbors)
        subgraph.num_sampled_nodes = node_counts[: depth + 1]
        subgraph.num_sampled_edges = [rows.neighbors.numel() for rows in hops[:depth]]
        return subgraph

    def _edges_among(self, nodes: Tensor, hidden: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
        """The sources, targets and ids of all edges between two of the nodes, but for the hidden ones."""
        load = running_total(self._rows.lengths.index_select(0, nodes))
        marks = torch.arange(0, int(load[-1]), max(_BLOCK_EDGES, len(nodes)), device=HOST)
        blocks = []
        for first, last in pairwise([0, *torch.searchsorted(load, marks[1:]).tolist(), len(nodes)]):
            rows = self._rows.select(nodes[first:last])
            rows = (rows if hidden is None else rows.without(hidden[0] - first, hidden[1])).draw()
            relabel(rows.neighbors, nodes, self.num_nodes)
            kept = (rows.neighbors < len(nodes)).nonzero().squeeze(1)
            targets = torch.searchsorted(rows.starts, kept, right=True) + (first - 1)
            assert rows.edge_ids is not None
            blocks.append((rows.neighbors[kept], targets, rows.edge_ids[kept]))
        return tuple(torch.cat(parts).long() for parts in zip(*blocks, strict=True))

    def __repr__(self) -> str:
        return f"SubgraphSampler(num_nodes={self.num_nodes}, num_neighbors={self.num_neighbors})"


def _listed(hops: Sequence[Rows]) -> tuple[Tensor, Tensor, Tensor]:
    """The int64 sources, targets and ids of the edges in rows that belong to nodes 0, 1, 2 and so on."""
    _, *parts = zip(*hops, strict=True)
    lengths, sources, edge_ids = (torch.cat(part).long() for part in parts)
    return sources, torch.repeat_interleave(lengths, output_size=sources.numel()), edge_ids


def _edges_of(data: Data) -> Tensor:
    """The edge list that PyG would sample, in the order of the edges' attributes."""
    if isinstance(matrix := getattr(data, "adj_t", None), SparseTensor):
        targets, sources, _ = matrix.coo()
        return torch.stack([sources, targets])
    for name in ("adj_t", "adj"):
        if name in data:
            raise NotImplementedError(
                f"data.{name} is not supported as a {type(data[name]).__name__}: "
                "give data an edge_index, or a torch_sparse.SparseTensor as adj_t"
            )
    if data.edge_index is None:
        return torch.empty(2, 0, dtype=torch.int64, device=HOST)
    return checked_edge_index(data.edge_index)


def _checked_num_neighbors(num_neighbors: Any) -> list[int]:
    counts = num_neighbors.values if isinstance(num_neighbors, NumNeighbors) else num_neighbors
    if not isinstance(counts, list | tuple):
        raise TypeError(f"num_neighbors must list one number for each hop, got {num_neighbors!r}")
    for count in counts:
        check_count("num_neighbors", count, -1)
    return list(map(int, counts))
