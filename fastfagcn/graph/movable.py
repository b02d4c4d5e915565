"""The methods by which PyG's `Data` moves its attributes. It silently leaves behind any that lack them."""

from typing import Self

import torch

Device = torch.device | str | int


class Movable:
    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """This object on `device`."""
        raise NotImplementedError

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, non_blocking)
