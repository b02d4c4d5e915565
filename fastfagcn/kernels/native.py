"""The compiled extension, and what its calls need from torch: threads, streams and memory."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from math import prod
from typing import Any

import torch
from torch import Tensor

from fastfagcn.kernels import recycling

# Loaded after torch, so that both use one OpenMP runtime.
extension: Any = import_module("fastfagcn._native")

Place = tuple[int, int, int, Callable[[int], Tensor]]


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised memory for a kernel to fill."""
    if prod(shape) * dtype.itemsize >= recycling.SMALLEST_BYTES and device.type == "cpu":
        return recycling.recycled_tensor(shape, dtype)
    return torch.empty(*shape, dtype=dtype, device=device)  # quicker than a tuple


@cache
def _allocator(device: torch.device) -> Callable[[int], Tensor]:
    return lambda count: new_tensor((count,), torch.uint8, device)


_HOST_ALLOCATOR = _allocator(torch.device("cpu"))


def run_on(tensor: Tensor, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call `method(place, *arguments)` with the tensor's GPU current, on torch's current stream."""
    if not tensor.is_cuda:
        return method((torch.get_num_threads(), -1, 0, _HOST_ALLOCATOR), *arguments)
    index, allocator = tensor.get_device(), _allocator(tensor.device)
    # The public forms of these three calls would add a tenth to a small graph's time.
    previous = torch.cuda._exchange_device(index)
    try:
        return method((1, index, torch._C._cuda_getCurrentRawStream(index), allocator), *arguments)
    finally:
        torch.cuda._maybe_exchange_device(previous)
