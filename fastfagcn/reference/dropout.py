"""The dropout mask that every backend computes: a hash of a 64-bit seed and the edge's id."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def dropout_factors(num_edges: int, seed: Tensor, dropout: float, dtype: torch.dtype) -> Tensor:
    """0 for a dropped edge and 1 / (1 − dropout) for a kept one."""
    ids = torch.arange(num_edges, device=seed.device)
    # The factors are written as signed words, so that no product overflows int64.
    mixed = ((ids + seed) & _WORD) * (0x9E3779B1 - 2**32) & _WORD
    mixed = (mixed ^ (mixed >> 16) ^ (seed >> 32)) * 0x7FEB352D & _WORD
    mixed = (mixed ^ (mixed >> 15)) * (0x846CA68B - 2**32) & _WORD
    kept = (mixed ^ (mixed >> 16)) >> 1 >= int(dropout * 2**31)
    return kept.to(dtype) * (1 / (1 - dropout) if dropout < 1 else 0.0)
