"""A model's first step, dropout and a linear map, for dense or sparse input features."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from fastfagcn.graph.graph import Graph
from fastfagcn.graph.movable import Device, Movable
from fastfagcn.ops.feature_dropout import dropout
from fastfagcn.ops.sparse_products import spmm


class SparseFeatures(Movable):
    """A constant sparse (n, F) matrix, prepared once so that a model multiplies it with our kernels.

    Models take it in place of `x`. They take a `torch.sparse` tensor too, but prepare that on every call.

    >>> SparseFeatures(torch.eye(3).to_sparse()).shape
    torch.Size([3, 3])
    """

    def __init__(self, matrix: Tensor) -> None:
        if not isinstance(matrix, Tensor) or matrix.layout is torch.strided:
            raise TypeError("matrix must be a torch.sparse tensor")
        if matrix.dim() != 2 or matrix.dense_dim():
            raise ValueError(
                f"matrix must have shape (n, F), with both dimensions sparse, got {tuple(matrix.shape)}"
            )
        entries = matrix.to_sparse_coo().coalesce()
        self.shape = matrix.shape
        rows, columns = self.shape
        try:
            self.matrix = Graph.bipartite(entries.indices().flip(0), columns, rows, entries.values(), False)
        except IndexError:
            raise IndexError(
                f"the sparse features have an index outside their shape {(rows, columns)}"
            ) from None

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    def to(self, device: Device, non_blocking: bool = False) -> SparseFeatures:
        moved = copy.copy(self)
        moved.matrix = self.matrix.to(device, non_blocking)
        return moved


def dropout_linear(x: Tensor | SparseFeatures, linear: nn.Linear, p: float) -> Tensor:
    """linear(dropout(x, p)). Pass p = 0 to evaluate."""
    if not isinstance(x, (Tensor, SparseFeatures)):
        raise TypeError(f"x must be a tensor or SparseFeatures, got {type(x).__name__}")
    if len(x.shape) != 2 or x.shape[1] != linear.in_features:
        raise ValueError(f"x must have shape (n, {linear.in_features}), got {tuple(x.shape)}")
    device_type = x.device.type
    if x.device != linear.weight.device:
        raise ValueError(f"x is on {x.device}, but the model is on {linear.weight.device}")
    autocast = torch.is_autocast_enabled(device_type)
    if isinstance(x, Tensor) and x.layout is torch.strided:
        if x.dtype is not linear.weight.dtype and not (autocast and x.is_floating_point()):
            raise TypeError(f"x must have the model's dtype {linear.weight.dtype}, got {x.dtype}")
        return linear(dropout(x, p))
    features = x if isinstance(x, SparseFeatures) else SparseFeatures(x)
    out = spmm(linear.weight.t(), features.matrix, dropout=p)
    if linear.bias is not None:
        out = out.add_(linear.bias)
    return out.to(torch.get_autocast_dtype(device_type)) if autocast else out
