"""Moves tensors, and the objects that hold them, from one device to another."""

from typing import Self

import torch
from torch import Tensor

Device = torch.device | str | int


def move(tensor: Tensor, device: Device, non_blocking: bool = False) -> Tensor:
    """The tensor on `device`. With `non_blocking`, the host does not wait for a copy to a GPU.

    A GPU can fetch only pinned memory by itself. torch keeps that memory from being used again until the copy
    has finished, so the caller need not keep it. A copy to the host is always waited for.
    """
    if (
        non_blocking
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and torch.device(device).type == "cuda"
    ):
        with torch.cuda.device(device):  # Pinning memory may open a context on the current GPU.
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Movable:
    """The methods by which PyG's `Data` moves its attributes. It silently leaves behind any without them."""

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """This object on `device`."""
        raise NotImplementedError

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, non_blocking)
