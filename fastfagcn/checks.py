"""Argument checks, each raising an error that names the argument. Kernels trust what has passed them."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

FEATURE_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # A subclass may have no data, as while tracing.
MAX_WIDTH = 2**20


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which features of `dtype` are summed."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def scale_dtype(device: torch.device) -> torch.dtype:
    """The type in which a graph keeps its degrees' inverse square roots."""
    return torch.float32 if device.type == "mps" else torch.float64


def check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")


def check_plain(name: str, tensor: Tensor) -> None:
    """Require a tensor with memory of its own, for what a kernel reads without passing the dispatcher."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be a plain tensor, got {type(tensor).__name__}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device} with the other arguments")


def check_matrix(
    name: str,
    tensor: Tensor,
    rows: int | None = None,
    columns: int | None = None,
    like: Tensor | None = None,
    batched: bool = False,
) -> None:
    """Require a dense floating-point matrix, with the given sizes and the dtype and device of `like`.

    If `batched`, it may have batch dimensions in front: those of `like`, or without that any.
    """
    check_dense(name, tensor)
    shape = (*tensor.shape,)  # A plain tuple is sliced sooner than a `torch.Size`.
    batch = (shape if like is None else (*like.shape,))[:-2] if batched else ()
    if (
        len(shape) < 2
        or shape[:-2] != batch
        or (rows is not None and shape[-2] != rows)
        or (columns is not None and shape[-1] != columns)
    ):
        sizes = (*batch, "n" if rows is None else rows, "F" if columns is None else columns)
        raise ValueError(f"{name} must have shape ({', '.join(map(str, sizes))}), got {tuple(shape)}")
    if like is not None:
        if tensor.dtype is not like.dtype:
            raise TypeError(
                f"{name} must have dtype {like.dtype} like the other arguments, got {tensor.dtype}"
            )
        check_device(name, tensor, like.device)
    else:
        check_floating(name, tensor)


def check_floating(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FEATURE_DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {tensor.dtype}")


def check_vector(name: str, tensor: Tensor, length: int, device: torch.device, per: str) -> None:
    """Require one real number for each edge or node."""
    check_dense(name, tensor)
    if tensor.dim() != 1 or tensor.shape[0] != length:
        raise ValueError(
            f"{name} must have shape ({length},), one value per {per}, got {tuple(tensor.shape)}"
        )
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got {tensor.dtype}")
    check_device(name, tensor, device)


def check_scalar(name: str, tensor: Tensor, device: torch.device) -> None:
    """Require a floating-point tensor with one element."""
    check_dense(name, tensor)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(tensor.shape)}")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {tensor.dtype}")
    check_device(name, tensor, device)


def check_number(name: str, value: object) -> None:
    if not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_finite(name: str, value: float) -> None:
    check_number(name, value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def check_probability(name: str, p: float) -> None:
    check_number(name, p)
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")


def check_count(name: str, value: int, minimum: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def checked_edge_index(edge_index: Tensor, name: str = "edge_index") -> Tensor:
    """An edge list as int64 or int32. Only its form is checked here, and its values as it is sorted."""
    is_dense = isinstance(edge_index, Tensor) and edge_index.layout is torch.strided
    if not is_dense or edge_index.dtype not in INDEX_DTYPES:
        check_dense(name, edge_index)
        raise TypeError(f"{name} must be int64, int32, int16, int8 or uint8, got {edge_index.dtype}")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        hint = "; transpose it" if edge_index.dim() == 2 and edge_index.shape[1] == 2 else ""
        raise ValueError(f"{name} must have shape (2, E), got {tuple(edge_index.shape)}{hint}")
    return edge_index if edge_index.itemsize >= 4 else edge_index.int()


def check_model_arguments(
    in_channels: int, hidden_channels: int, out_channels: int, num_layers: int, dropout: float
) -> None:
    """Check the arguments that every model takes."""
    check_count("in_channels", in_channels, 1)
    check_count("hidden_channels", hidden_channels, 1)
    check_count("out_channels", out_channels, 1)
    check_count("num_layers", num_layers, 1)
    check_probability("dropout", dropout)
