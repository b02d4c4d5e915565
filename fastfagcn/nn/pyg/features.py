"""Node features as a layer takes them: their checks, and their batch dimensions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import FEATURE_DTYPES, check_dense


def check_features(x: Tensor, node_dim: int) -> None:
    if isinstance(x, (tuple, list)):
        raise TypeError(
            "x must be one tensor: this layer does not support bipartite input (x_source, x_target), "
            "so in a heterogeneous model it can only join nodes of one type"
        )
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.dtype not in FEATURE_DTYPES:
        check_dense("x", x)
        raise TypeError(f"x must be float32, float64, bfloat16 or float16, got {x.dtype}")
    if x.dim() < 2 or not (node_dim == -2 or 0 <= node_dim < x.dim() - 1):
        raise ValueError(
            f"x must have nodes in dimension node_dim={node_dim}, which is -2 or not negative, "
            f"and channels last, got shape {tuple(x.shape)}"
        )


def over_batch(function: Callable[..., Any], node_dim: int, x: Tensor, other: Tensor | None) -> list[Any]:
    """Call `function` on each (n, F) matrix of `x` and `other`. Results are arranged like x, or None."""
    batch_shape = x.movedim(node_dim, -2).shape[:-2]

    def matrices(tensor: Tensor) -> list[Tensor]:
        batch = tensor.movedim(node_dim, -2).flatten(0, -3)
        return list(batch.unbind()) or [batch.sum(0)]  # an empty batch needs one call for the results' shapes

    def stacked(results: tuple[Tensor, ...]) -> Tensor:
        return torch.stack(results)[: batch_shape.numel()].unflatten(0, batch_shape).movedim(-2, node_dim)

    xs = matrices(x)
    calls = map(function, xs, [None] * len(xs) if other is None else matrices(other))
    return [None if results[0] is None else stacked(results) for results in zip(*calls, strict=True)]
