"""GNN-SATA in plain torch, with n×n matrices, written as docs/sata.md states it."""

from typing import Any

import torch
from torch import Tensor


def unit_rows(x: Tensor) -> Tensor:
    """Each row divided by its length. Zero rows stay as they are."""
    squared = x.square().sum(dim=1, keepdim=True)
    return x / squared.masked_fill(squared == 0, 1).sqrt()


def learned_adjacency(
    u: Tensor, z: Tensor, adjacency: Tensor,
    *, prune: bool, augment: bool, topology_weight: float, added_weight: float, threshold: float,
) -> Tensor:  # fmt: skip
    """B, from the embeddings and a matrix of zeros and ones."""
    u, z = unit_rows(u), unit_rows(z)
    scores = u @ u.T + 2 * topology_weight * (z @ z.T - 1)
    kept = scores.clamp(0, 1) if prune else 1
    added = added_weight * (scores - threshold).relu() if augment else 0
    return adjacency * kept + (1 - adjacency) * added


def embeddings(
    x: Tensor,
    z: Tensor,
    adjacency: Tensor,
    weights: list[Tensor],
    *,
    loop_weight: float,
    step_size: float,
    **scoring: Any,
) -> tuple[Tensor, Tensor]:
    """U and Z after one layer for each of `weights`, from X and Z⁰. `scoring` goes to `learned_adjacency`."""
    u = x
    for index, weight in enumerate(weights):
        learned = learned_adjacency(u, z, adjacency, **scoring) if index else adjacency
        learned = learned + loop_weight * torch.eye(len(x), dtype=x.dtype, device=x.device)
        scale = learned.sum(dim=1).clamp_min(1e-3).rsqrt()
        normalized = scale[:, None] * learned * scale
        gram = unit_rows(u) @ unit_rows(u).T
        u = x - step_size * ((2 / len(x) * gram - normalized) @ u @ weight).relu()
        z = normalized @ z
    return u, z
