"""Sparse input features, and a model's first step: dropout and a linear map."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fastfagcn.checks import check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.movable import Device, Movable
from fastfagcn.ops.feature_dropout import dropout
from fastfagcn.ops.sparse_products import spmm

_ADVICE = "it passes only through dropout and a linear layer, whose result is a dense tensor"


class SparseFeatures(Movable):
    """A constant sparse (n, F) matrix, prepared once so that a model multiplies it with our kernels.

    It can take the place of `x` in any model that begins with a linear layer, torch's or PyG's, or with
    dropout and then such a layer. Our own models take a `torch.sparse` tensor too, but prepare that on every
    call.

    >>> words = SparseFeatures(torch.eye(3).to_sparse())
    >>> nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 8))(words).shape
    torch.Size([3, 8])
    """

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = Graph.from_sparse(matrix)
        self.shape = matrix.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.edge_weight.dtype

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def to(self, device: Device, non_blocking: bool = False) -> SparseFeatures:
        return self._with_matrix(self.matrix.to(device, non_blocking))

    def _with_matrix(self, matrix: Graph) -> SparseFeatures:
        other = object.__new__(SparseFeatures)
        other.matrix, other.shape = matrix, self.shape
        return other

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch calls this in place of any of its functions that is given `SparseFeatures`."""
        if function is nn.functional.dropout:
            return _dropout(*args, **(kwargs or {}))
        if function is nn.functional.linear and not any(isinstance(other, cls) for other in args[1:]):
            return _linear(*args, **(kwargs or {}))
        raise TypeError(f"{getattr(function, '__name__', function)} cannot take SparseFeatures: {_ADVICE}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"SparseFeatures has no attribute {name!r}: {_ADVICE}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"SparseFeatures cannot be indexed, unpacked or used in arithmetic: {_ADVICE}")

    __getitem__ = __matmul__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse


def _dropout(input: SparseFeatures, p: float, training: bool, inplace: bool) -> SparseFeatures:
    """The result holds its mask, so every layer that reads it sees the same features."""
    check_probability("p", p)
    if not training or p == 0:
        return input
    if inplace:
        raise ValueError("SparseFeatures is constant, so its dropout needs inplace=False")
    return input._with_matrix(input.matrix.with_weights(dropout(input.matrix.edge_weight, p)))


def _linear(input: Any, weight: Tensor, bias: Tensor | None = None, p: float = 0.0) -> Tensor:
    """The result has the dtype of the weight, or that of autocast."""
    check_fits("x", input, weight)
    out = spmm(weight.t(), input.matrix, dropout=p)
    out, device_type = out if bias is None else out.add_(bias), weight.device.type
    is_autocast = torch.is_autocast_enabled(device_type) and out.dtype is not torch.float64
    return out.to(torch.get_autocast_dtype(device_type)) if is_autocast else out


def check_fits(name: str, x: Any, weight: Tensor) -> None:
    """Require what a linear layer with this weight can be applied to. Sparse features may have any dtype."""
    if (shape := tuple(x.shape))[-1:] != weight.shape[-1:]:
        raise ValueError(f"{name} must have the layer's {weight.shape[-1]} channels, got shape {shape}")
    if x.device != weight.device:
        raise ValueError(f"{name} is on {x.device}, but the layer is on {weight.device}")
    is_castable = isinstance(x, SparseFeatures) or x.dtype is weight.dtype
    if not (is_castable or (x.is_floating_point() and torch.is_autocast_enabled(x.device.type))):
        raise TypeError(
            f"{name} has dtype {x.dtype}, but the layer has {weight.dtype}: cast one, or use autocast"
        )


def dropout_linear(x: Tensor | SparseFeatures, linear: nn.Linear, p: float) -> Tensor:
    """linear(dropout(x, p)). Pass p = 0 to evaluate."""
    if not isinstance(x, (Tensor, SparseFeatures)):
        raise TypeError(f"x must be a tensor or SparseFeatures, got {type(x).__name__}")
    if len(x.shape) != 2 or x.shape[1] != linear.in_features:
        raise ValueError(f"x must have shape (n, {linear.in_features}), got {tuple(x.shape)}")
    if isinstance(x, Tensor) and x.layout is torch.strided:
        check_fits("x", x, linear.weight)
        return linear(dropout(x, p))
    return _linear(x if isinstance(x, SparseFeatures) else SparseFeatures(x), linear.weight, linear.bias, p)
