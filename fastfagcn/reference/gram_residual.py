"""UUᵀ − Ā in plain torch, as an n×n matrix."""

import torch
from torch import Tensor

from fastfagcn.reference.pairwise_matmul import pairwise_matmul


def dense_adjacency(edge_index: Tensor, weights: Tensor, num_nodes: int) -> Tensor:
    """Entry (i, j) is the total weight of the edges j→i."""
    return weights.new_zeros((num_nodes, num_nodes)).index_put(
        (edge_index[1], edge_index[0]), weights, accumulate=True
    )


def gram_residual_matmul(
    u: Tensor, adjacency: Tensor, v: Tensor, scale: float = 2.0, link: str | None = None
) -> Tensor:
    return scale * pairwise_matmul(u, u, v, link) - adjacency @ v


def gram_residual_loss(u: Tensor, adjacency: Tensor) -> Tensor:
    return torch.square(u @ u.T - adjacency).sum()
