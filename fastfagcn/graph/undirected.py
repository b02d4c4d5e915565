"""The edges of a graph and of its transpose, each once."""

from itertools import pairwise

import torch
from torch import Tensor

from fastfagcn.kernels.layout import Csr
from fastfagcn.kernels.sort_edges import SortedEdges

_BLOCK_EDGES = 1 << 22  # bounds the temporary memory


def merge_directions(edges: SortedEdges) -> Tensor:
    """An int32 `edge_index`, sorted by target and source."""
    sides = [edges.incoming] if edges.is_symmetric else [edges.incoming, edges.outgoing]
    offsets = edges.incoming.offsets.long() + edges.outgoing.offsets
    marks = torch.arange(0, int(offsets[-1]), 2 * _BLOCK_EDGES, device=offsets.device)
    bounds = sorted({0, *torch.searchsorted(offsets, marks).tolist(), offsets.shape[0] - 1})
    capacity = len(sides) * len(edges.incoming.neighbors)
    merged = torch.empty(2, capacity, dtype=torch.int32, device=offsets.device)
    count = 0
    for first, last in pairwise(bounds):
        keys = torch.cat([_keys(side, first, last) for side in sides])
        keys = (keys if edges.is_symmetric else keys.sort().values).unique_consecutive()
        merged[0, count : count + len(keys)] = keys & 0x7FFFFFFF
        merged[1, count : count + len(keys)] = keys >> 31
        count += len(keys)
    return merged[:, :count]


def _keys(side: Csr, first: int, last: int) -> Tensor:
    offsets = side.offsets[first : last + 1]
    rows = torch.arange(first, last, device=offsets.device).repeat_interleave(offsets.diff())
    return rows << 31 | side.neighbors[int(offsets[0]) : int(offsets[-1])]
