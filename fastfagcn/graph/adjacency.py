"""One direction of a graph."""

from typing import NamedTuple

import torch
from torch import Tensor


class Adjacency(NamedTuple):
    """CSR with a work schedule. All tensors are int32.

    Row i is `neighbors[offsets[i]:offsets[i + 1]]`, in ascending order, and `edge_ids` gives those edges'
    positions in `Graph.edge_index`. `schedule.py` describes the other fields.
    """

    offsets: Tensor
    neighbors: Tensor
    edge_ids: Tensor
    work: Tensor
    num_hubs: int
    num_chunks: int
    longest: int


def list_edges(offsets: Tensor, neighbors: Tensor, edge_ids: Tensor) -> Tensor:
    """The int64 `edge_index` of the incoming direction, in order of edge id."""
    targets = torch.repeat_interleave(offsets.diff(), output_size=neighbors.shape[0])
    edge_index = torch.empty(2, neighbors.shape[0], dtype=torch.int64, device=neighbors.device)
    return edge_index.index_copy(1, edge_ids.long(), torch.stack([neighbors, targets]).long())
