"""A graph as the kernels read it. csrc/ has structs of the same names, whose fields are filled by name."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

MAX_SIZE = 2**31 - 2**10  # nodes or edges: indices are 32-bit, and kernels count a little past the end


class Csr(NamedTuple):
    """Row i is `neighbors[offsets[i]:offsets[i + 1]]`, in ascending order. All three are int32."""

    offsets: Tensor
    neighbors: Tensor
    edge_ids: Tensor  # each edge's position in `Graph.edge_index`


class Adjacency(NamedTuple):
    """One direction of a graph: a `Csr`, its sizes, and the schedule that graph/schedule.py describes."""

    offsets: Tensor
    neighbors: Tensor
    edge_ids: Tensor
    work: Tensor
    rows: int
    columns: int
    edges: int
    num_hubs: int
    num_chunks: int
    longest: int  # a row with more edges than this is a hub
    ordered: bool = False  # whether `work` lists every row, in the order in which they are visited
    is_local: bool = False  # whether rows that are visited together gather many of the same columns

    def list_edges(self) -> Tensor:
        """Each edge's column and row, as int64 of shape (2, E), in order of edge id."""
        rows = torch.repeat_interleave(self.offsets.diff(), output_size=self.edges)
        listed = self.neighbors.new_empty((2, self.edges), dtype=torch.int64)
        return listed.index_copy_(1, self.edge_ids.long(), torch.stack([self.neighbors, rows]).long())


class Layout(NamedTuple):
    """Both directions of a graph. With scales, the edge j→i weighs target_scale[i] · source_scale[j]."""

    incoming: Adjacency
    outgoing: Adjacency
    target_scale: Tensor | None = None
    source_scale: Tensor | None = None

    @property
    def num_nodes(self) -> int:
        return self.incoming.columns

    @property
    def num_targets(self) -> int:
        return self.incoming.rows

    @property
    def num_edges(self) -> int:
        return self.incoming.edges

    @property
    def device(self) -> torch.device:
        return self.incoming.offsets.device

    def transposed(self) -> Layout:
        return Layout(self.outgoing, self.incoming, self.source_scale, self.target_scale)

    def list_weighted_edges(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`edge_index`, and the weight that the scales give each edge."""
        sources, targets = edge_index = self.incoming.list_edges()
        if self.target_scale is None or self.source_scale is None:
            return edge_index, torch.ones_like(sources, dtype=dtype)
        return edge_index, (self.target_scale[targets] * self.source_scale[sources]).to(dtype)


class ListedLayout(Layout):
    """A layout that also has one tensor of constant weights in the order of each direction's lists.

    A kernel then reads them in turn, where it would look each one up by its edge's id. If `weights` is None,
    what is listed is the scale of each edge's column. These are attributes rather than fields, so a
    registered op never sees them.
    """

    weights: Tensor | None
    listed_weights: tuple[Tensor, ...]  # for the incoming and the outgoing lists
