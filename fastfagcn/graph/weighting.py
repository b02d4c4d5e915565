"""PyG's conventions for edge weights, in plain differentiable torch that repeats bit for bit."""

from typing import Literal

import torch
from torch import Tensor

from fastfagcn._compat import TRACING_TENSORS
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


def normalized_weights(edge_index: Tensor, weights: Tensor, num_nodes: int, name: str) -> Tensor:
    """Each weight over √(d_i d_j), with d the weighted in-degree. An error puts the node into `name`."""
    sources, targets = edge_index[0], edge_index[1]
    degrees = weighted_degrees(targets, weights, num_nodes)
    if is_readable(degrees) and (degrees < 0).any():
        row = int(degrees.argmin())
        raise ValueError(
            f"{name.format(row)} has the negative degree {degrees[row].item():g}, "
            "which cannot be normalised: use normalize=False for signed weights"
        )
    scale = inverse_sqrt(degrees)
    return scale[sources] * weights * scale[targets]


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on its values: not while tracing, nor under vmap, which hides a dimension."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta:
        return False
    return not isinstance(tensor, TRACING_TENSORS) and torch.func.debug_unwrap(tensor).dim() == tensor.dim()


def append_loops(edge_index: Tensor, num_loops: int) -> Tensor:
    """The edges, and then a loop for each of the first nodes."""
    return torch.cat([edge_index, torch.arange(num_loops, device=edge_index.device).expand(2, -1)], 1)


def replace_loops(edge_index: Tensor, num_loops: int) -> Tensor:
    """The edges that are not loops, and then a loop for each of the first nodes."""
    return append_loops(edge_index[:, edge_index[0] != edge_index[1]], num_loops)


def last_loop_positions(edge_index: Tensor, num_targets: int) -> Tensor:
    """Where each target's last loop is in the list, or -1. Of several loops, that one keeps its weight."""
    sources, targets = edge_index[0], edge_index[1].long()
    positions = torch.arange(edge_index.shape[1], device=edge_index.device).masked_fill(
        sources != targets, -1
    )
    return positions.new_full((num_targets,), -1).scatter_reduce(0, targets, positions, "amax")


def positions_with_loops(edge_index: Tensor, num_targets: int) -> Tensor:
    """Where each edge of a graph with self loops is in the given list, or -1 for a new loop."""
    others = (edge_index[0] != edge_index[1]).nonzero().squeeze(1)
    return torch.cat([others, last_loop_positions(edge_index, num_targets)])
