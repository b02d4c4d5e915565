"""The edges of a graph and of its transpose, each once."""

from itertools import pairwise

import torch
from torch import Tensor

from fastfagcn.graph.structure import Structure
from fastfagcn.kernels.layout import Adjacency

_BLOCK_EDGES = 1 << 22  # bounds the temporary memory


def merge_directions(structure: Structure) -> Tensor:
    """An int32 `edge_index`, sorted by target and source."""
    sides = [structure.incoming] if structure.is_symmetric else [structure.incoming, structure.outgoing]
    offsets = structure.incoming.offsets.long() + structure.outgoing.offsets
    marks = torch.arange(0, int(offsets[-1]), 2 * _BLOCK_EDGES, device=offsets.device)
    bounds = sorted({0, *torch.searchsorted(offsets, marks).tolist(), offsets.shape[0] - 1})
    capacity = len(sides) * structure.incoming.edges
    merged = torch.empty(2, capacity, dtype=torch.int32, device=offsets.device)
    count = 0
    for first, last in pairwise(bounds):
        keys = torch.cat([_keys(side, first, last) for side in sides])
        keys = (keys if structure.is_symmetric else keys.sort().values).unique_consecutive()
        merged[0, count : count + len(keys)] = keys & 0x7FFFFFFF
        merged[1, count : count + len(keys)] = keys >> 31
        count += len(keys)
    return merged[:, :count]


def _keys(adjacency: Adjacency, first: int, last: int) -> Tensor:
    offsets = adjacency.offsets[first : last + 1]
    rows = torch.arange(first, last, device=offsets.device).repeat_interleave(offsets.diff())
    return rows << 31 | adjacency.neighbors[int(offsets[0]) : int(offsets[-1])]
