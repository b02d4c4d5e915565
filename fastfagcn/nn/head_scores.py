"""The attention scores of several heads, as matrix products."""

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype


def head_scores(values: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """For each of the (1, H, C) vectors, its dot products with the (n, H, C) values, as (n, H).

    One block-diagonal product reads the values once, and makes nothing of their size.
    """
    stacked, (_, heads, channels) = torch.stack(vectors), vectors[0].shape
    own_head = torch.eye(heads, dtype=stacked.dtype, device=stacked.device).unsqueeze(2)
    blocks = (stacked * own_head).reshape(len(vectors) * heads, heads * channels)
    # With the nodes in rows instead, MKL takes four times as long over this product and its gradients.
    return wide_product(blocks, values.flatten(1).t()).t().split(heads, 1)


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in float32 or wider even under autocast, since the softmax magnifies a score's error."""
    dtype = accumulator_dtype(torch.promote_types(left.dtype, right.dtype))
    left, right = left.to(dtype), right.to(dtype)
    if left.is_meta or not torch.is_autocast_enabled(left.device.type):
        return left @ right
    with torch.autocast(left.device.type, enabled=False):
        return left @ right
