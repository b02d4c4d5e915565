"""PyG's conventions for edge weights, in plain differentiable torch that repeats bit for bit."""

from typing import Literal

import torch
from torch import Tensor

from fastfagcn.checks import scale_dtype

Normalization = bool | Literal["mean"]


def checked_normalization(normalize: Normalization) -> Normalization:
    if isinstance(normalize, str) and normalize != "mean":
        raise ValueError(f"normalize must be True, False or 'mean', got {normalize!r}")
    return normalize if isinstance(normalize, str) else bool(normalize)


def inverse_sqrt(degrees: Tensor) -> Tensor:
    """d^-1/2, or 0 for a degree of 0, with a finite gradient there."""
    isolated = degrees == 0
    return degrees.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)


def weighted_degrees(ends: Tensor, weights: Tensor, num_nodes: int) -> Tensor:
    """The sum of the weights at each node. `ends` is one row of an `edge_index`."""
    degrees = torch.zeros(num_nodes, dtype=scale_dtype(weights.device), device=weights.device)
    # Unlike index_add, this adds in a fixed order on a GPU; on the CPU it does so for float64.
    return degrees.index_put((ends,), weights.to(degrees.dtype), accumulate=True)


def positions_with_loops(edge_index: Tensor, num_targets: int) -> Tensor:
    """Where each edge of a graph with self loops is in the given list; for a new loop, the list's length.

    Of a node's given loops the last keeps its weight.
    """
    listed = edge_index.shape[1]
    is_loop = edge_index[0] == edge_index[1]
    loops = is_loop.nonzero().squeeze(1)
    last_loop = loops.new_full((num_targets,), listed)
    last_loop.scatter_reduce_(0, edge_index[0, loops].long(), loops, "amax", include_self=False)
    return torch.cat([(~is_loop).nonzero().squeeze(1), last_loop])
